"""What scoped grammars cost a request, beside the stock engine.

./run python -m benchmarks.grammars [--engine vllm|sglang]... [--rounds N]

Both servers run at once and take each request in turn, in random order. vLLM runs without kernels
and SGLang with a tiny model, so that the grammar is as large a share of the time as it can be.
"""

import argparse
import contextlib
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import stats

from prefixwall.lab.managed_server import ManagedServer
from testbed import sglang
from testbed.grammars import fresh_schema, fresh_tool, seconds, with_schema, with_tools
from testbed.servers import FLAGS, SGLANG, VLLM, Servers, Spec

# An idle SGLang scheduler would otherwise spin on a core that the other server needs.
ENGINE_FLAGS = {VLLM: FLAGS, SGLANG: (*sglang.TINY_MODEL, "--sleep-on-idle")}
GRAMMARS = {
    "schema": lambda: with_schema(fresh_schema(16)),
    "4 tools": lambda: with_tools([fresh_tool(4) for _ in range(4)]),
}
REPEATS = 5


def measure(pair, rounds):
    """For each case, pairs of stock's seconds and ours."""
    times = defaultdict(list)

    def send(case, tenant, grammar):
        taken = [0, 0]
        for side in random.sample(range(2), 2):
            taken[side] = seconds(pair[side], pair[side].admin.tenant_keys[tenant], grammar)
        times[case].append(taken)

    for name, fresh in GRAMMARS.items():
        send(None, 0, fresh())
        for newcomer in range(1, rounds + 1):
            grammar = fresh()
            send(f"{name}, new to the server", 0, grammar)
            for _ in range(REPEATS):
                send(f"{name}, the tenant's own repeat", 0, grammar)
            send(f"{name}, first use of another tenant's", newcomer, grammar)
    del times[None]
    return times


def report(engine, times):
    for case, pairs in times.items():
        stock, ours = np.array(pairs).T
        low, high = stats.bootstrap([ours / stock], np.median, method="basic").confidence_interval
        print(
            f"{engine}, {case}: {np.median(stock) * 1e3:.1f} ms on stock, "
            f"{np.median(ours) * 1e3:.1f} ms scoped, a ratio of {np.median(ours / stock):.2f} "
            f"(95% interval {low:.2f} to {high:.2f})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--engine", choices=list(ENGINE_FLAGS), action="append")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    for engine in args.engine or ENGINE_FLAGS:
        with contextlib.ExitStack() as stack:
            pair = []
            for protected in (False, True):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                spec = Spec(protected, ENGINE_FLAGS[engine], engine=engine)
                start = Servers(None, quick=True).start(
                    spec, ManagedServer(folder, args.rounds + 1)
                )
                pair.append(stack.enter_context(start))
            report(engine, measure(pair, args.rounds))


if __name__ == "__main__":
    main()

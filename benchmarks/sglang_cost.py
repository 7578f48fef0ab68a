"""Throughput and the radix tree's CPU time beside stock SGLang's, with nothing to share.

./run python -m benchmarks.sglang_cost [--model real|tiny] [--prompt-tokens N] [--requests N]
                                       [--output-tokens N] [--rounds N] [--starts N]

Both servers run at once, and take rounds of random prompts in turn. The tiny model makes
PrefixWall's share of the work as large as it can be.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timed_tree.timed_tree import METHODS
from prefixwall import SMALL_MODEL
from prefixwall.lab.bench import throughput
from prefixwall.lab.bench.setup import Setup
from prefixwall.lab.bench.throughput import descendants
from prefixwall.lab.local_server import local_server
from prefixwall.lab.managed_server import ManagedServer
from testbed import sglang

CONCURRENCY = 8
TIMING_PLUGIN = Path(__file__).with_name("timed_tree")


@contextlib.contextmanager
def target(protected, flags, tree_totals):
    """Adds the CPU time of the server's radix tree to `tree_totals` when it ends."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        admin = ManagedServer(folder, CONCURRENCY)
        totals = np.memmap(folder / "totals", np.int64, "w+", shape=len(METHODS))
        path = os.pathsep.join([sglang.ENV["PYTHONPATH"], str(TIMING_PLUGIN)])
        env = sglang.ENV | {"PYTHONPATH": path, "TREE_TOTALS": totals.filename}
        command = sglang.serve_command(flags, admin.config if protected else None)
        others = descendants()
        with local_server(command, folder / "server.log", env) as server:
            totals[:] = 0
            yield throughput.Target(server.url, admin.tenant_keys, descendants() - others)
            tree_totals += totals


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--model", choices=["real", "tiny"], default="real")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=4)
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--starts", type=int, default=1)
    args = parser.parse_args()
    sizes = throughput.Sizes(args.requests, CONCURRENCY, args.prompt_tokens, args.output_tokens)
    # An idle scheduler would otherwise spin on a core that the other server needs.
    flags = ["--sleep-on-idle", *(sglang.TINY_MODEL if args.model == "tiny" else ())]
    setup = Setup(SMALL_MODEL, flags, Path("bench-results"), args.rounds)
    stock_tree, our_tree = np.zeros((2, len(METHODS)), np.int64)
    arms = {
        "stock": lambda: target(False, flags, stock_tree),
        "isolate": lambda: target(True, flags, our_tree),
    }
    throughput.report(setup, throughput.measure_over_starts(setup, arms, sizes, args.starts), sizes)
    requests = args.starts * (args.rounds + throughput.WARM_UP_ROUNDS) * args.requests
    for method, theirs, mine in zip(METHODS, stock_tree, our_tree, strict=True):
        micros = f"{theirs / requests / 1000:.0f} and {mine / requests / 1000:.0f}"
        print(f"{method}: {micros} µs of CPU a request, a ratio of {mine / theirs:.2f}")


if __name__ == "__main__":
    main()

"""What a preamble costs the API process: python -m benchmarks.preamble_cost [--tokens N]

Stock vLLM and a server with `init`'s config both run without kernels, and take each kind of
request in turn, so that drift hits each alike.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from transformers import AutoTokenizer

from prefixwall import SMALL_MODEL
from prefixwall.approvals.entries import Owner
from prefixwall.approvals.text import SYSTEM, Part, Text
from prefixwall.lab.local_server import local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed.environments import ROOT
from testbed.servers import NO_KERNELS

ROUNDS, TENANTS = 7, 3
TOKENS_PER_ROUND = 400_000
# Counting goes on in the background after the reply, and is part of the cost.
SETTLE_SECONDS = 1.0
FLAGS = (
    *("--dtype=float32", "--block-size=16", "--enforce-eager", "--no-async-scheduling"),
    *("--worker-cls=no_kernels_worker.NoKernelsWorker", "--disable-hybrid-kv-cache-manager"),
    *("--max-model-len=16384", '--hf-overrides={"max_position_embeddings": 16384}'),
    *("--max-num-batched-tokens=16384", "--num-gpu-blocks-override=8192"),
)
# For each kind: the target, a request's system text from one that is approved, and its end user.
KINDS = {
    "repeated": (1.10, lambda text: f"Private. {text}", None),
    "repeated, approved": (1.10, lambda text: text, None),
    "repeated, for a named user": (1.10, lambda text: f"Private. {text}", "ann"),
    "never seen": (1.5, lambda text: f"{random.random()} {text}", None),
    "never seen, after approved text": (1.5, lambda text: f"{text} {random.random()}", None),
    "never seen, for a named user": (1.5, lambda text: f"{random.random()} {text}", "ann"),
}


def long_text(tokens):
    """Real prose, since the tokenizer's speed depends on the text."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    pages = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
    return tokenizer.decode(tokenizer.encode(pages, verbose=False)[:tokens])


class Measured:
    def __init__(self, stack, folder, config, keys):
        command = serve_command(SMALL_MODEL, FLAGS, config)
        server = stack.enter_context(local_server(command, folder / f"{id(self)}.log", NO_KERNELS))
        self.url, self._process, self._keys = server.url, psutil.Process(server.process.pid), keys
        client = httpx.Client(base_url=server.url, timeout=120, trust_env=False)
        self._client = stack.enter_context(client)

    def milliseconds_for_each(self, systems, user):
        before = self._cpu_seconds()
        for number, system in enumerate(systems):
            turns = [("system", system), ("user", f"What is {random.random()}?")]
            messages = [{"role": role, "content": content} for role, content in turns]
            self._client.post(
                "/v1/chat/completions",
                json={"model": SMALL_MODEL, "messages": messages, "max_tokens": 1, "user": user},
                headers={"authorization": f"Bearer {self._keys[number % TENANTS]}"},
            ).raise_for_status()
        time.sleep(SETTLE_SECONDS)
        return 1000 * (self._cpu_seconds() - before) / len(systems)

    def _cpu_seconds(self):
        """Of all its threads, but not of the engine core, which is a process of its own."""
        times = self._process.cpu_times()
        return times.user + times.system


def compare(admin, stock, ours, tokens):
    """Prints the medians over the rounds, and returns whether the targets are met."""
    text, met = long_text(tokens), True
    with admin.catalogue() as catalogue, catalogue.deciding("benchmark") as (decider, _):
        decider.approve(Text((Part(SYSTEM, text),)), Owner.REVIEW)
    admin.wait_for_catalogue()
    print(f"{tokens:,} tokens of system text")
    for kind, (target, system, user) in KINDS.items():
        # Each tenant's first request is one never seen.
        ours.milliseconds_for_each([system(text)] * TENANTS, user)
        rounds = []
        for _ in range(ROUNDS):
            systems = [system(text) for _ in range(TOKENS_PER_ROUND // (tokens + 2000))]
            rounds.append([each.milliseconds_for_each(systems, user) for each in (stock, ours)])
        ratios = [mine / theirs for theirs, mine in rounds]
        ratio, base = statistics.median(ratios), statistics.median(each[0] for each in rounds)
        line = f"  {kind:32} x{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) of {base:.1f} ms"
        met &= ratio <= target
        print(f"{line}; x{target:.2f} is {'met' if ratio <= target else 'MISSED'}", flush=True)
    return met


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--tokens", type=int, action="append")
    sizes = parser.parse_args().tokens or [12_000]
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        admin = ManagedServer(folder := Path(name), TENANTS)
        stock, ours = (Measured(stack, folder, c, admin.tenant_keys) for c in (None, admin.config))
        admin.url = ours.url
        met = [compare(admin, stock, ours, tokens) for tokens in sizes]
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

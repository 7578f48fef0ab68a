"""Hit rates under a flood, and the scheduler's time, on vLLM's own engine core with no kernels.

./run python -m benchmarks.fair_pool TRACE [--only hits|time] [--hold SECONDS]

TRACE has a line for each request, with "timestamp" in milliseconds, "tenant", "hash_ids" and
"preamble_blocks". Tenants whose names begin with "free" are guests. The trace sets the clock.

Every ten minutes, each preamble that three tenants have sent is approved. After each request the
flood sends as many fresh blocks, and is left out of the figures.

For the times, the engines take each request in turn, so a slow spell of the machine hits all alike.
"""

import argparse
import gc
import json
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from prefixwall.core.settings import PoolSettings
from testbed.engine_core import BLOCK, Engine, stamp

POOL, LONGEST = 5000, 1500 * BLOCK
APPROVE_SECONDS, SUGGEST_AFTER = 600, 3
KEPT, QUIET_POINTS, SLOWDOWN = 0.9, 1.5, 1.03
VOCABULARY = 20000


class Request(NamedTuple):
    time: float
    tenant: str
    ids: list
    public_blocks: int = 0

    def send(self, engine, reply_tokens=1):
        engine.now = self.time
        sender = stamp(self.tenant, self.public_blocks, self.tenant.startswith("free"))
        tokens = [token for id in self.ids for token in divmod(id, VOCABULARY) * (BLOCK // 2)]
        return engine.hit(sender, [*tokens, 1], reply_tokens)


def read(trace, renamed=lambda tenant: tenant):
    requests, senders, approved, due = [], defaultdict(set), set(), 0
    for row in map(json.loads, trace.read_text().splitlines()):
        now, tenant = row["timestamp"] / 1000, renamed(row["tenant"])
        if now >= due:
            approved = {each for each, names in senders.items() if len(names) >= SUGGEST_AFTER}
            due = now - now % APPROVE_SECONDS + APPROVE_SECONDS
        senders[preamble := tuple(row["hash_ids"][: row["preamble_blocks"]])].add(tenant)
        requests.append(
            Request(now, tenant, row["hash_ids"], len(preamble) * (preamble in approved))
        )
    return requests


def half_merged(requests):
    """Gives one name to customers who together send half of all requests."""
    counts, merged, total = defaultdict(int), set(), 0
    for request in requests:
        counts[request.tenant] += not request.tenant.startswith("free")
    for tenant in sorted(counts):
        if counts[tenant] and total + counts[tenant] <= len(requests) / 2:
            merged.add(tenant)
            total += counts[tenant]
    return lambda tenant: "large" if tenant in merged else tenant


def flood_after(request, number, accounts):
    name = "flood" if accounts == 1 else f"free flood {number % accounts}"
    first = 10**7 + number * LONGEST // BLOCK
    return Request(request.time, name, range(first, first + len(request.ids)))


def hit_rate(engine, requests, accounts):
    hits = 0
    for number, request in enumerate(requests):
        hits += request.send(engine)
        if accounts:
            flood_after(request, number, accounts).send(engine)
    return 100 * hits / sum(len(each.ids) for each in requests)


def report_hits(trace, pool):
    requests = read(trace)
    merged = read(trace, half_merged(requests))
    setups = {"stock": {"sealed": False}, "oldest first": {"pool": None}, "fair": {"pool": pool}}
    loads = {"quiet": (requests, 0), "one account": (requests, 1), "100 guests": (requests, 100)}
    loads["one sends half"] = merged, 0
    print(f"{'Block hit rate, %':20}", *(f"{name:>15}" for name in loads))
    rates = {}
    for name, setup in setups.items():
        rates[name] = [hit_rate(Engine(POOL, LONGEST, **setup), *each) for each in loads.values()]
        print(f"{name:20}", *(f"{rate:15.1f}" for rate in rates[name]), flush=True)
    fair, before = rates["fair"], rates["oldest first"]
    kept, lost = min(fair[1:3]) / fair[0], max(before[0] - fair[0], before[3] - fair[3])
    print(f"Kept under a flood: {kept:.1%} (target {KEPT:.0%})")
    print(f"Lost with no flood: {lost:.2f} points (target {QUIET_POINTS})")
    return kept >= KEPT and lost <= QUIET_POINTS


class Stopwatch:
    """The CPU time that one engine spends in its scheduler."""

    def __init__(self, engine):
        self.engine, self.seconds = engine, 0.0
        for name in ("schedule", "update_from_output"):
            setattr(engine.scheduler, name, self._timed(getattr(engine.scheduler, name)))

    def _timed(self, method):
        def timed(*args, **kwargs):
            start = time.thread_time()
            result = method(*args, **kwargs)
            self.seconds += time.thread_time() - start
            return result

        return timed


def slowdown(requests, pool, blocks=POOL, reply_tokens=1):
    """Both engines seal keys, so they differ only in the pool."""
    watches = [Stopwatch(Engine(blocks, LONGEST, pool=each)) for each in (None, pool)]
    gc.disable()
    for number, request in enumerate(requests):
        for watch in watches[:: 1 if number % 2 else -1]:
            request.send(watch.engine, reply_tokens)
    gc.enable()
    return watches[1].seconds / watches[0].seconds


def report_times(trace, pool):
    requests = read(trace)
    print("The scheduler's time, against vLLM's own eviction")
    ratios = {}
    for reply, count in ((1, 4000), (32, 1500), (256, 400)):
        ratios[reply] = slowdown(requests[:count], pool, reply_tokens=reply)
        print(f"  replies of {reply:3} tokens: x{ratios[reply]:.3f}", flush=True)
    for tenants in (10, 100, 1000, 10_000):
        # All at one instant, so that every eviction has to choose among the tenants.
        short = [Request(0, f"t{n % tenants}", [2 * n, 2 * n + 1]) for n in range(20_000)]
        print(f"  {tenants:6} tenants, two blocks each time: x{slowdown(short, pool, 20_000):.3f}")
    return ratios[32] <= SLOWDOWN


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--only", choices=["hits", "time"])
    parser.add_argument("--hold", type=float, default=PoolSettings().hold_seconds)
    args = parser.parse_args()
    reports = {"hits": report_hits, "time": report_times}
    chosen = [reports[args.only]] if args.only else reports.values()
    met = [report(args.trace, PoolSettings(args.hold)) for report in chosen]
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

"""A fleet's hit rate and balance beside stock vLLM's, on real replicas and a real router.

./run python -m benchmarks.fleet [customers|apps] [--replicas N] [--requests N] [--seed N]
                                 [--setups NAME...]

`customers` is the traffic of a service with a few very large customers and many small ones. Half of
the customers run one of six coding agents, whose prompts change at half time. The rest run a bot
with a system prompt of their own. A tenth of the conversations come from free accounts, which run
an agent once. `apps` is single questions from 50 tenants, behind 40 system prompts that together
are more than twice one replica's cache.

Every setup gets the same chat requests in the same order, on new replicas without kernels. Four
hours of traffic are sent as fast as they are served. After each ten minutes of it, the operator
approves all that the catalogue suggests.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import aiohttp

from prefixwall import SMALL_MODEL
from prefixwall.approvals.entries import State
from prefixwall.config.schema import DEFAULT_TENANT_HEADER
from prefixwall.lab.local_server import free_port, local_server
from prefixwall.lab.managed_server import sum_of_metric
from testbed.environments import vllm_router
from testbed.fleets import Fleet
from testbed.gateways import HTTP

HIT_TARGET, SKEW_TARGET = 0.97, 1.5
CUSTOMERS, AGENTS, FREE_SHARE = 300, 6, 0.1
APPS, APP_TENANTS = 40, 50
TRAFFIC_SECONDS, REVIEW_SECONDS, SECONDS_BETWEEN_TURNS = 4 * 3600, 600, 30
REQUESTS_FOR_EACH_REPLICA = 1500
# Lengths below are in blocks at full size. Prompts and caches are both shrunk by this factor.
SHRINK, BLOCK_TOKENS, CACHE_BLOCKS = 8, 16, 5000
# As at full size, if a reply takes 20 s. A router that goes by load needs some in flight.
IN_FLIGHT_FOR_EACH_REPLICA = 2
# A replica writes what it has counted to the database within this time.
COUNTING_SECONDS = 0.6
GATEWAY_READS_SECONDS = 2.5
FLAGS = (
    *("--dtype=float32", f"--block-size={BLOCK_TOKENS}", "--enforce-eager", "--max-model-len=4096"),
    *("--max-num-batched-tokens=4096", f"--num-gpu-blocks-override={CACHE_BLOCKS // SHRINK}"),
)
# cache_aware has the replicas tokenize each chat, on routes that are off by default.
STOCK_FLAGS = (*FLAGS, "--enable-scale-out")
# Each is one token.
WORDS = "red blue dog cat sun sea one two old new tree road fish bird rain snow".split()  # noqa: SIM905
DECISIONS = ("prefix_hit", "prefix_miss", "load_imbalance", "missing_tokens")
# The last three are values of the gateway's `routing`.
SETUPS = ("stock", "round-robin", "tenant", "conversation", "prefix")


class Request(NamedTuple):
    seconds: float
    tenant: str
    conversation: int
    messages: list


class Outcome(NamedTuple):
    hit_rate: float
    # The busiest replica's requests over the mean: in the whole run, and in its worst hour.
    skew: float
    hourly_skew: float
    note: str


class Dice(random.Random):
    def turn(self, role, fewest_blocks, most_blocks):
        tokens = self.randint(fewest_blocks, most_blocks) * BLOCK_TOKENS // SHRINK
        return {"role": role, "content": " ".join(self.choices(WORDS, k=tokens))}

    def by_popularity(self, choices):
        return self.choices(choices, [1 / rank for rank, _ in enumerate(choices, 1)])[0]


def apps_traffic(rng, count):
    systems = [rng.turn("system", 160, 480) for _ in range(APPS)]
    return [
        Request(
            number * TRAFFIC_SECONDS / count,
            f"tenant-{rng.randrange(APP_TENANTS)}",
            number,
            [rng.by_popularity(systems), rng.turn("user", 8, 64)],
        )
        for number in range(count)
    ]


def customers_traffic(rng, count):
    turn, by_popularity = rng.turn, rng.by_popularity
    # A product is its system turn before and after half time, and the range of a chat's length.
    agents = [([turn("system", 200, 400) for _ in range(2)], (3, 15)) for _ in range(AGENTS)]
    customers = [
        (
            f"customer-{n}",
            ([turn("system", 80, 250)] * 2, (1, 4)) if n % 2 else by_popularity(agents),
        )
        for n in range(CUSTOMERS)
    ]
    requests = []
    while (conversation := len(requests)) < count:
        if rng.random() < FREE_SHARE:
            tenant, (systems, length) = f"free-{conversation}", by_popularity(agents)
        else:
            tenant, (systems, length) = by_popularity(customers)
        seconds = rng.uniform(0, TRAFFIC_SECONDS)
        messages = [systems[seconds > TRAFFIC_SECONDS / 2], turn("user", 3, 60)]
        for _ in range(rng.randint(*length)):
            requests.append(Request(seconds, tenant, conversation, messages))
            # With the template's own tokens, these two add 5 to 60 blocks.
            messages = [*messages, turn("assistant", 1, 1), turn("user", 1, 53)]
            seconds += rng.expovariate(1 / SECONDS_BETWEEN_TURNS)
    return sorted(requests)


async def send(url, headers_of, requests, in_flight):
    """Returns each reply's usage. A turn waits for the reply to the one before it."""
    pending, usages, turns = iter(requests), [], defaultdict(asyncio.Lock)

    async def client(session):
        for request in pending:
            body = {"model": SMALL_MODEL, "messages": request.messages, "max_tokens": 1}
            headers = headers_of(request.tenant)
            async with (
                turns[request.conversation],
                session.post("/v1/chat/completions", json=body, headers=headers) as reply,
            ):
                usages.append((await reply.json())["usage"])

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(in_flight)))
    return usages


def approve_all(fleet, setup):
    time.sleep(COUNTING_SECONDS)
    with fleet.admin.catalogue() as catalogue:
        suggested = [each for each in catalogue.entries() if each.state is State.SUGGESTED]
        for entry in suggested:
            catalogue.approve(entry.id, "benchmark")
    for replica in fleet.replicas if suggested else ():
        replica.admin.wait_for_catalogue()
    if suggested and setup == "prefix":
        time.sleep(GATEWAY_READS_SECONDS)
    return len(suggested)


def served(fleet):
    return [replica.admin.metric("vllm:request_success_total") for replica in fleet.replicas]


def skew(before, after):
    counts = [end - start for start, end in zip(before, after, strict=True)]
    return max(counts) * len(counts) / sum(counts)


@contextlib.contextmanager
def stock_router(fleet):
    """vllm-router with all its defaults. Yields its URL, and a summary of what it has decided."""
    port = free_port()
    command = [vllm_router(), "--worker-urls", *fleet.urls, f"--prometheus-port={port}"]

    def decisions():
        text = HTTP.get(f"http://127.0.0.1:{port}/metrics").text
        name, reasons = "vllm_router_prefix_routing_decisions_total", DECISIONS
        counts = {each: int(sum_of_metric(text, name, outcome=each)) for each in reasons}
        # A router that could not have a prompt tokenized in time sends it anywhere.
        assert counts["missing_tokens"] < 0.01 * sum(counts.values()), f"unfair to stock: {counts}"
        return ", ".join(f"{reason} {count}" for reason, count in counts.items())

    with local_server(command, fleet.folder / "router.log") as router:
        yield router.url, decisions


@contextlib.contextmanager
def our_entrance(fleet, setup):
    if setup == "round-robin":
        # The gateway refuses such a router, so the client names each tenant as a gateway would.
        with fleet.router("vllm-router", "--policy=round_robin") as router:
            yield router.url
    else:
        router = "haproxy" if setup == "prefix" else "vllm-router"
        with fleet.gateway(router, setup, env={"BALANCE_FACTOR": "150"}) as url:
            yield url


def measure(setup, replicas, requests):
    is_ours = setup != "stock"
    tenants = sorted({request.tenant for request in requests})
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), tenants) as fleet:
        fleet.start_replicas(replicas, FLAGS if is_ours else STOCK_FLAGS, protected=is_ours)
        if is_ours:
            url = fleet.enter_context(our_entrance(fleet, setup))
        else:
            url, decisions = fleet.enter_context(stock_router(fleet))

        def headers_of(tenant):
            key = fleet.gateway_key if setup == "round-robin" else fleet.keys[tenant]
            return {"authorization": f"Bearer {key}", DEFAULT_TENANT_HEADER: tenant}

        usages, approvals, tallies = [], 0, [served(fleet)]
        # The last conversations run past the end, and count to its last period.
        last = TRAFFIC_SECONDS // REVIEW_SECONDS - 1
        for _, period in itertools.groupby(
            requests, lambda request: min(request.seconds // REVIEW_SECONDS, last)
        ):
            in_flight = replicas * IN_FLIGHT_FOR_EACH_REPLICA
            usages += asyncio.run(send(url, headers_of, period, in_flight))
            approvals += approve_all(fleet, setup) if is_ours else 0
            tallies.append(served(fleet))
        hours = tallies[:: 3600 // REVIEW_SECONDS]
        cached = sum(
            (each["prompt_tokens_details"] or {}).get("cached_tokens", 0) for each in usages
        )
        prompted = sum(each["prompt_tokens"] for each in usages)
        note = f"{approvals} approvals" if is_ours else decisions()
        return Outcome(
            cached / prompted,
            skew(tallies[0], tallies[-1]),
            max(itertools.starmap(skew, itertools.pairwise(hours))),
            f"{prompted / len(usages):.0f} tokens a prompt; {note}",
        )


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("traffic", nargs="?", choices=("customers", "apps"), default="customers")
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--requests", type=int)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setups", nargs="+", choices=SETUPS)
    args = parser.parse_args()
    setups = args.setups or (SETUPS if args.traffic == "apps" else SETUPS[:-1])
    if "prefix" in setups and args.replicas != 3:
        parser.error("prefix runs on the HAProxy recipe, which lists 3 replicas")
    traffic = apps_traffic if args.traffic == "apps" else customers_traffic
    requests = traffic(Dice(args.seed), args.requests or args.replicas * REQUESTS_FOR_EACH_REPLICA)
    print(f"{len(requests):,} requests, {args.replicas} replicas")
    print(f"{'':14}{'hit rate':>9}{'busiest':>9}{'worst hour':>12}")
    outcomes = {}
    for setup in setups:
        rate, whole, hourly, note = outcomes[setup] = measure(setup, args.replicas, requests)
        print(f"{setup:14}{rate:9.1%}{whole:9.2f}{hourly:12.2f}  {note}", flush=True)
    if args.traffic == "customers" and {"stock", "conversation"} <= outcomes.keys():
        ours = outcomes["conversation"]
        share = ours.hit_rate / outcomes["stock"].hit_rate
        met = share >= HIT_TARGET and ours.skew <= SKEW_TARGET
        print(f"By conversation: {share:.1%} of stock's hit rate, and a skew of {ours.skew:.2f}")
        print(f"Targets, {HIT_TARGET:.0%} and {SKEW_TARGET}: {'met' if met else 'MISSED'}")
        raise SystemExit(0 if met else 1)


if __name__ == "__main__":
    main()

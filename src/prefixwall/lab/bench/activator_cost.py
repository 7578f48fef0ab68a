"""What the Activator adds to mean TTFT, from many short rounds with it and without it.

Theta is 1, so it does all its work and never suspends a rule: both arms have the same hits.
"""

import asyncio
import random
import statistics
from dataclasses import asdict

import numpy as np

from prefixwall.figures import new_figure
from prefixwall.lab.bench import paired
from prefixwall.lab.bench.arrivals import poisson, random_prompt
from prefixwall.lab.bench.setup import Setup, plus_minus, spread
from prefixwall.lab.bench.workloads import SELECTIVE, Sizes, rate_for
from prefixwall.lab.client import ask, new_client
from prefixwall.lab.managed_server import ManagedServer


def run(setup: Setup, sizes: Sizes, pairs: int, window: float, samples: int) -> None:
    settings = {**SELECTIVE, "activator_window": window, "activator_samples": samples}
    ttfts: dict[bool, list[float]] = {False: [], True: []}
    cpu_shares, overlaps = [], []
    with setup.server(settings, sizes.users) as server:
        rate = asyncio.run(rate_for(server, sizes.prompt_tokens, sizes.load))
        # Puts each user's own prompt in the cache.
        asyncio.run(_mean_ttft(server, sizes, rate, 0))
        for seed in range(pairs):
            setup.console.print(f"Pair {seed + 1} of {pairs}")
            for is_on in (False, True)[:: -1 if seed % 2 else 1]:
                server.configure(theta=1 if is_on else None)
                ttfts[is_on].append(asyncio.run(_mean_ttft(server, sizes, rate, seed)))
                if is_on:
                    cpu_shares.append(server.metric("prefixwall_activator_cpu_share"))
                    overlaps.append(server.metric("prefixwall_activator_overlap"))

    ratio = paired.ratio(ttfts[True], ttfts[False])
    results = {
        "ttft_without": spread(ttfts[False]),
        "ttft_with": spread(ttfts[True]),
        "ratio": ratio._asdict(),
        "cpu_share": spread(cpu_shares),
        "overlap": spread(overlaps),
    }
    setup.show(
        ["The Activator's cost", ""],
        [
            ["Mean TTFT without it, ms", plus_minus(results["ttft_without"], 1000)],
            ["Mean TTFT with it, ms", plus_minus(results["ttft_with"], 1000)],
            ["Ratio, and its 95% interval", ratio.show(3)],
            ["Its share of the engine's CPU time, %", plus_minus(results["cpu_share"], 100, 2)],
            ["Rounds in which it had enough samples", f"{sum(map(bool, overlaps))} of {pairs}"],
        ],
    )
    figure, (axes,) = new_figure()
    axes.scatter(*(1000 * np.array(ttfts[is_on]) for is_on in (False, True)), color="black")
    axes.axline((1000 * min(ttfts[False]),) * 2, slope=1, ls="--", color="grey")
    axes.set(xlabel="a round's mean TTFT without the Activator, ms", ylabel="with it, ms")
    context = {"sizes": asdict(sizes), "requests_per_second": rate, **settings}
    setup.save("activator-cost", context | results, figure)


async def _mean_ttft(server: ManagedServer, sizes: Sizes, rate: float, seed: int) -> float:
    """Each user sends its own prompt and new ones by turns. `seed` sets the order and the times."""
    calls = [
        (key, random_prompt(sizes.prompt_tokens, None if turn % 2 else random.Random(user)))
        for user, key in enumerate(server.tenant_keys)
        for turn in range(sizes.requests)
    ]
    random.Random(seed).shuffle(calls)
    async with new_client(server.url) as client:
        replies = await poisson(
            calls, lambda call: ask(client, call[0], prompt=call[1]), rate, seed
        )
    return statistics.fmean(reply.ttft for reply in replies)

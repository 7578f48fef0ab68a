"""How far the TTFTs of hits and misses overlap, by prefix length, request rate and model."""

import asyncio
import dataclasses
import itertools
import random
import statistics
from collections.abc import Sequence
from typing import Any

from prefixwall.figures import new_figure
from prefixwall.lab.bench.arrivals import miss_seconds, poisson, random_prompt
from prefixwall.lab.bench.setup import Setup, plus_minus, spread
from prefixwall.lab.client import ask, new_client
from prefixwall.paper.overlap import kde_overlap


def run(
    setup: Setup, models: Sequence[str], lengths: Sequence[int], loads: Sequence[float], pairs: int
) -> None:
    cells: list[dict[str, Any]] = []
    for model in models:
        with dataclasses.replace(setup, model=model).server(None, 0) as server:
            for tokens, load in itertools.product(lengths, loads):
                setup.console.print(f"{tokens} tokens at load {load:g}")
                runs = [
                    asyncio.run(_cell(server.url, tokens, load, pairs, s))
                    for s in range(setup.repeats)
                ]
                figures = {key: spread([one[key] for one in runs]) for key in runs[0]}
                cells.append({"model": model, "prefix_tokens": tokens, "load": load, **figures})

    columns = {"requests_per_second": 1, "hit_p50": 1000, "miss_p50": 1000, "overlap": 100}
    setup.show(
        ["Model", "Tokens", "Load", "Requests/s", "Hit, ms", "Miss, ms", "Overlap, %"],
        (
            [cell["model"].rpartition("/")[2], cell["prefix_tokens"], cell["load"]]
            + [plus_minus(cell[key], scale) for key, scale in columns.items()]
            for cell in cells
        ),
    )
    figure, panels = new_figure(len(models), width=5)
    for axes, model in zip(panels, models, strict=True):
        for load in loads:
            line = [c["overlap"] for c in cells if (c["model"], c["load"]) == (model, load)]
            means, errors = ([point[part] * 100 for point in line] for part in ("mean", "sd"))
            axes.errorbar(lengths, means, errors, marker="o", label=f"load {load:g}")
        axes.set(title=model, xlabel="prefix, tokens", ylabel="KDE overlap, %", ylim=(0, 100))
    panels[0].legend(frameon=False)
    setup.save("overlap", {"model": list(models), "pairs": pairs, "cells": cells}, figure)


async def _cell(url: str, tokens: int, load: float, pairs: int, seed: int) -> dict[str, float]:
    async with new_client(url) as client:
        # Only half of the requests are misses, and hits cost almost nothing, so twice the rate
        # gives this load.
        rate = 2 * load / await miss_seconds(client, "any", tokens + 1, samples=3)
        cached = random_prompt(tokens + 1)
        await ask(client, "any", prompt=cached)
        prompts = [cached] * pairs + [random_prompt(tokens + 1) for _ in range(pairs)]
        random.Random(seed).shuffle(prompts)
        replies = await poisson(prompts, lambda p: ask(client, "any", prompt=p), rate, seed)
    hits = [r.ttft for prompt, r in zip(prompts, replies, strict=True) if prompt is cached]
    misses = [r.ttft for prompt, r in zip(prompts, replies, strict=True) if prompt is not cached]
    return {
        "requests_per_second": rate,
        "hit_p50": statistics.median(hits),
        "miss_p50": statistics.median(misses),
        "overlap": kde_overlap(hits, misses),
    }

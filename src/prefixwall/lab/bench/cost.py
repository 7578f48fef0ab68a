"""What the engine half costs for each request, and what the ledger costs in memory and pauses."""

import gc
import os
import statistics
import time
import tracemalloc
from typing import Any

from prefixwall.core.rule import PolicyName
from prefixwall.figures import grouped_bars, new_figure
from prefixwall.lab.bench.engine_cost import BLOCK_SIZE, CASES, Case, time_requests
from prefixwall.lab.bench.setup import Setup, plus_minus, spread
from prefixwall.lab.starting import require_engine
from prefixwall.replay.simulation import UNLIMITED_LEDGER
from prefixwall.replay.traces.model import requester_of
from prefixwall.replay.wall import Wall

PROMPT_TOKENS = (64, 2048, 131072)

_BLOCKS = 2048 // BLOCK_SIZE
_PROMPTS_PER_TENANT = 8
_TIMED_REQUESTS = 1000


def run(setup: Setup, tracked_blocks: int) -> None:
    require_engine()
    added = {
        name: {tokens: _measure_added_time(case, tokens, setup.repeats) for tokens in PROMPT_TOKENS}
        for name, case in CASES.items()
    }
    setup.show(
        ["Request", "Tokens", "Stock hashing, µs", "Added, µs", "Added, %"],
        (
            [
                case,
                tokens,
                *(plus_minus(row[key], 1e6) for key in ("stock", "added")),
                plus_minus(row["ratio"], 100),
            ]
            for case, sizes in added.items()
            for tokens, row in sizes.items()
        ),
    )
    runs = [_measure_ledger(tracked_blocks) for _ in range(setup.repeats)]
    ledger = {key: spread([one[key] for one in runs]) for key in runs[0]}
    setup.show(
        ["Ledger", "selective"], ([key, plus_minus(ledger[key], digits=2)] for key in ledger)
    )

    figure, (axes,) = new_figure()
    means, deviations = (
        {
            case: [row["ratio"][part] * 100 for row in sizes.values()]
            for case, sizes in added.items()
        }
        for part in ("mean", "sd")
    )
    grouped_bars(axes, [f"{tokens:,}" for tokens in PROMPT_TOKENS], means, deviations)
    axes.axhline(8, ls="--", color="black", label="target from 2,048 tokens")
    axes.set(xlabel="prompt tokens", ylabel="added, % of vLLM's hashing", yscale="log")
    axes.legend(frameon=False)
    setup.save(
        "cost",
        {"added": added, "tracked_blocks": tracked_blocks, "ledger": {"selective": ledger}},
        figure,
    )


def _measure_added_time(case: Case, tokens: int, repeats: int) -> dict[str, Any]:
    runs = [time_requests(case, tokens, 15 if tokens > 10_000 else 300) for _ in range(repeats)]
    return {
        "stock": spread([one.stock for one in runs]),
        "added": spread([one.added for one in runs]),
        "ratio": spread([one.added / one.stock for one in runs]),
    }


def _prompt(blocks: int = _BLOCKS) -> list[bytes]:
    data = os.urandom(32 * blocks)
    return [data[start : start + 32] for start in range(0, len(data), 32)]


def _filled_wall(prompts: int, blocks: int = _BLOCKS) -> Wall:
    wall = Wall(PolicyName.SELECTIVE, UNLIMITED_LEDGER)
    for number in range(prompts):
        wall.place(requester_of(str(number // _PROMPTS_PER_TENANT)), _prompt(blocks), 0)
    return wall


def _measure_ledger(tracked_blocks: int) -> dict[str, float]:
    prompts, results = tracked_blocks // _BLOCKS, {}
    tracemalloc.start()
    wall = _filled_wall(prompts)
    used = tracemalloc.get_traced_memory()[0]
    results["bytes per block"] = used / wall.selective.ledger.tracked_blocks
    tracemalloc.stop()

    for size, subject in (("empty", _filled_wall(0)), ("full", wall)):
        common = _prompt()
        new = [_prompt() for _ in range(_TIMED_REQUESTS)]
        results[f"new prompt, {size} ledger, µs"] = 1e6 * statistics.median(
            _placement_seconds(subject, new, 0)
        )
        shared = _placement_seconds(subject, [common] * _TIMED_REQUESTS, 0)
        results[f"shared prompt, {size} ledger, µs"] = 1e6 * statistics.median(shared)

    # Short prompts are the hard case: the same blocks in far more objects.
    for tokens in (2048, 64):
        blocks = tokens // BLOCK_SIZE
        wall = _filled_wall(tracked_blocks // blocks, blocks)
        ledger, longest = wall.selective.ledger, 0.0
        tables = ledger.balances, ledger.claims.by_first_block, ledger.paid.by_first_block
        gc.collect()
        while any(tables):
            longest = max(
                longest,
                *_placement_seconds(wall, [_prompt(blocks)], UNLIMITED_LEDGER.window_seconds),
            )
        results[f"longest pause at a window's end, {tokens} tokens, ms"] = 1e3 * longest
    return results


def _placement_seconds(wall: Wall, prompts: list[list[bytes]], now: float) -> list[float]:
    times = []
    for number, keys in enumerate(prompts):
        requester = requester_of(f"timed {number // _PROMPTS_PER_TENANT}")
        start = time.perf_counter()
        wall.place(requester, keys, now)
        times.append(time.perf_counter() - start)
    return times

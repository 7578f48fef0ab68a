"""Throughput under `init`'s config beside stock vLLM's, if no two prompts share anything."""

import asyncio
import contextlib
import ctypes
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import aiohttp

from prefixwall.config.keys import new_key
from prefixwall.errors import PrefixWallError
from prefixwall.figures import COLOURS, new_figure
from prefixwall.lab.bench import paired
from prefixwall.lab.bench.arrivals import random_prompt
from prefixwall.lab.bench.setup import Setup, spread
from prefixwall.lab.starting import require_engine

WARM_UP_ROUNDS = 2


class Sizes(NamedTuple):
    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int


class Target(NamedTuple):
    url: str
    keys: Sequence[str]
    pids: set[int]


class Round(NamedTuple):
    """Both are for each request."""

    seconds: float
    cpu_us: float


StartTarget = Callable[[], contextlib.AbstractContextManager[Target]]


def run(setup: Setup, sizes: Sizes, starts: int = 1) -> None:
    require_engine()
    arms: dict[str, StartTarget] = {
        "stock": lambda: _target(setup, False, sizes),
        "isolate": lambda: _target(setup, True, sizes),
    }
    report(setup, measure_over_starts(setup, arms, sizes, starts), sizes)


def measure_over_starts(
    setup: Setup, arms: Mapping[str, StartTarget], sizes: Sizes, starts: int
) -> dict[str, list[Round]]:
    """Two starts of one server can differ by some percent, which no number of rounds evens out."""
    rounds: dict[str, list[Round]] = {name: [] for name in arms}
    for number in range(starts):
        with contextlib.ExitStack() as running:
            order = list(arms)[:: -1 if number % 2 else 1]
            targets = {name: running.enter_context(arms[name]()) for name in order}
            measured = asyncio.run(measure(setup, targets, sizes))
        for name in arms:
            rounds[name] += measured[name]
        stock, ours = ([each.seconds for each in measured[name]] for name in ("stock", "isolate"))
        setup.console.print(f"Start {number + 1}: {paired.ratio(stock, ours).show(3)} of stock's")
    return rounds


@contextlib.contextmanager
def _target(setup: Setup, is_protected: bool, sizes: Sizes) -> Iterator[Target]:
    """Stock vLLM checks a key too, as any server with tenants would."""
    others, key = descendants(), new_key()
    flags = ["--gpu-memory-utilization=0.45", *([] if is_protected else [f"--api-key={key}"])]
    with setup.server({} if is_protected else None, sizes.concurrency, flags) as server:
        keys = server.tenant_keys if is_protected else [key] * sizes.concurrency
        yield Target(server.url, keys, descendants() - others)


async def measure(
    setup: Setup, targets: Mapping[str, Target], sizes: Sizes
) -> dict[str, list[Round]]:
    rounds: dict[str, list[Round]] = {name: [] for name in targets}
    # httpx would take more CPU than a server without kernels does, and so hide any difference.
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=900),
    ) as session:
        for number in range(-WARM_UP_ROUNDS, setup.repeats):
            if number >= 0 and number % max(setup.repeats // 10, 1) == 0:
                setup.console.print(f"Round {number + 1} of {setup.repeats}")
            # Each goes first in turn, so that drift cancels.
            for name in list(targets)[:: 1 if number % 2 else -1]:
                rounds[name].append(await _one_round(session, targets[name], sizes))
    return {name: each[WARM_UP_ROUNDS:] for name, each in rounds.items()}


async def _one_round(session: aiohttp.ClientSession, target: Target, sizes: Sizes) -> Round:
    fields = {"max_tokens": sizes.output_tokens, "temperature": 0, "ignore_eos": True}
    fields |= {"stream": True}
    bodies = [
        json.dumps({"prompt": random_prompt(sizes.prompt_tokens), **fields})
        for _ in range(sizes.requests)
    ]

    async def tenant(key: str) -> None:
        url = f"{target.url}/v1/completions"
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        while bodies:
            async with session.post(url, data=bodies.pop(), headers=headers) as response:
                reply = await response.read()
            if b'"finish_reason":"length"' not in reply:
                raise PrefixWallError(f"A request failed, with {response.status}: {reply[-300:]!r}")

    cpu, start = cpu_seconds(target.pids), time.perf_counter()
    await asyncio.gather(*map(tenant, target.keys))
    seconds, cpu = time.perf_counter() - start, cpu_seconds(target.pids) - cpu
    return Round(seconds / sizes.requests, cpu * 1e6 / sizes.requests)


def report(setup: Setup, rounds: Mapping[str, Sequence[Round]], sizes: Sizes) -> None:
    seconds = {name: [each.seconds for each in runs] for name, runs in rounds.items()}
    cpu = {name: [each.cpu_us for each in runs] for name, runs in rounds.items()}
    rates = {name: [1 / each for each in runs] for name, runs in seconds.items()}
    throughput = paired.ratio(seconds["stock"], seconds["isolate"])
    cpu_ratio = paired.ratio(cpu["isolate"], cpu["stock"])
    added = paired.difference(cpu["isolate"], cpu["stock"])

    overall_rates = [f"{statistics.harmonic_mean(runs):.2f}" for runs in rates.values()]
    mean_cpu = [f"{statistics.fmean(runs):.0f}" for runs in cpu.values()]
    setup.show(
        ["", *rounds, "Ratio (95% interval)"],
        [
            ["Requests/s", *overall_rates, throughput.show(3)],
            ["CPU µs a request", *mean_cpu, cpu_ratio.show(3)],
        ],
    )
    setup.console.print(f"CPU µs added to each request: {added.show(0)}")

    figure, (axes,) = new_figure()
    for name, runs in rates.items():
        axes.plot(range(1, len(runs) + 1), runs, marker=".", color=COLOURS[name], label=name)
    axes.set(xlabel="round", ylabel="requests/s", ylim=(0, None))
    axes.legend(frameon=False)
    ratios = [ours / theirs for theirs, ours in zip(rates["stock"], rates["isolate"], strict=True)]
    results: dict[str, Any] = {
        "sizes": sizes._asdict(),
        **{name: spread(runs) for name, runs in rates.items()},
        "ratio": spread(ratios),
        "overall_ratio": throughput._asdict(),
        "cpu_us": {name: spread(runs) for name, runs in cpu.items()},
        "cpu_ratio": cpu_ratio._asdict(),
        "added_cpu_us": added._asdict(),
    }
    setup.save("throughput", results, figure)


def descendants() -> set[int]:
    """The ids of all processes under this one."""
    # vLLM brings it along.
    import psutil  # type: ignore[import-untyped]

    return {child.pid for child in psutil.Process().children(recursive=True)}


def cpu_seconds(pids: Iterable[int]) -> float:
    """To the nanosecond. psutil's figures come in steps of 10 ms, too coarse for a short round."""
    return sum(time.clock_gettime(_clock_of(pid)) for pid in pids)


def _clock_of(pid: int) -> int:
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return clock.value

"""Hit rate and TTFT on the workloads: stock, a salt per tenant, the default and `selective`."""

import asyncio
import itertools
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prefixwall.approvals.entries import State
from prefixwall.figures import grouped_bars, new_figure
from prefixwall.lab.bench import shapes
from prefixwall.lab.bench.arrivals import miss_seconds, poisson
from prefixwall.lab.bench.setup import Setup, plus_minus, spread
from prefixwall.lab.bench.shapes import APPS, PROBER, Call
from prefixwall.lab.bench.templates import masked_corpus, passages, too_little_text
from prefixwall.lab.client import TimedReply, ask, new_client
from prefixwall.lab.managed_server import ManagedServer
from prefixwall.replay.traces.rendering import load_tokenizer

ARMS = ("stock", "salted", "default", "selective")
# The paper's policy. `init`'s config would limit it to preambles, which raw prompts lack.
SELECTIVE = {"policy": "selective", "share": "prompt"}

_QUESTION_TOKENS = 16
# The seed of the traffic that the operator reviews. No measured run has it.
_HISTORY = -1
# Counting runs in the background. It has caught up once the suggestions stand still for this long.
_SETTLE_SECONDS = 2
_MEASURES = {
    "hit_rate": ("hit rate, %", 100),
    "ttft_mean": ("mean TTFT, ms", 1000),
    "ttft_p50": ("TTFT p50, ms", 1000),
    "ttft_p95": ("TTFT p95, ms", 1000),
}


@dataclass(frozen=True)
class Sizes:
    users: int
    requests: int
    prompt_tokens: int
    load: float
    system_prompts: int = 0
    system_tokens: int = 0


def build(setup: Setup, text: Path, name: str, sizes: Sizes, seed: int) -> list[Call]:
    if name != APPS:
        count = shapes.templates_needed(sizes.users, sizes.requests)
        corpus = masked_corpus(
            text, setup.model, sizes.prompt_tokens, count, setup.out, setup.console
        )
        return shapes.paper_workload(name, corpus, sizes.users, sizes.requests, seed)

    def take(tokens: int, count: int) -> list[str]:
        taken = list(itertools.islice(passages(text, setup.model, tokens), count))
        if len(taken) < count:
            raise too_little_text(text, len(taken), count)
        return taken

    system_prompts = take(sizes.system_tokens, sizes.system_prompts)
    # The history has questions of its own, so no measured request repeats one that was reviewed.
    questions = take(_QUESTION_TOKENS, 2 * sizes.users * sizes.requests)[seed == _HISTORY :: 2]
    return shapes.apps_workload(system_prompts, questions, sizes.users, seed)


async def play(
    server: ManagedServer, arm: str, calls: Sequence[Call], rate: float, seed: int
) -> list[TimedReply]:
    # Stock vLLM has no purge, so each run gets a salt that no other run has.
    run = secrets.token_hex(8)
    async with new_client(server.url) as client:

        def send(call: Call) -> Awaitable[TimedReply]:
            salt = {"stock": run, "salted": f"{run}-{call.user}"}.get(arm)
            body: dict[str, Any] = {"cache_salt": salt} if salt else {}
            if call.system:
                turns = {"system": call.system, "user": call.prompt}
                body["messages"] = [{"role": role, "content": text} for role, text in turns.items()]
            else:
                body["prompt"] = call.prompt
            return ask(client, server.tenant_keys[call.user], **body)

        return await poisson(calls, send, rate, seed)


async def rate_for(server: ManagedServer, tokens: int, load: float, samples: int = 5) -> float:
    async with new_client(server.url) as client:
        return load / await miss_seconds(client, server.operator_key, tokens, samples)


def measure(calls: Sequence[Call], replies: Sequence[TimedReply]) -> dict[str, float]:
    counted = [reply for call, reply in zip(calls, replies, strict=True) if call.user != PROBER]
    ttfts = [reply.ttft for reply in counted]
    return {
        "hit_rate": sum(r.cached_tokens for r in counted) / sum(r.prompt_tokens for r in counted),
        "ttft_mean": float(np.mean(ttfts)),
        "ttft_p50": float(np.percentile(ttfts, 50)),
        "ttft_p95": float(np.percentile(ttfts, 95)),
    }


def approve_suggestions(server: ManagedServer, history: Sequence[Call]) -> list[str]:
    """Sends the history, and approves all that the catalogue suggests. Returns the entries' ids."""
    # At this rate each request waits for the one before it.
    asyncio.run(play(server, "default", history, rate=1e-3, seed=0))
    with server.catalogue() as catalogue:
        suggested: set[str] = set()
        while True:
            time.sleep(_SETTLE_SECONDS)
            listed = {each.id for each in catalogue.entries() if each.state is State.SUGGESTED}
            if listed == suggested:
                break
            suggested = listed
        approved = [catalogue.approve(id, "bench").id for id in suggested]
    server.wait_for_catalogue()
    return approved


def run_generated(setup: Setup, text: Path, names: Sequence[str], sizes: Sizes) -> None:
    seeds = range(setup.repeats)
    traffic = {name: [build(setup, text, name, sizes, seed) for seed in seeds] for name in names}
    history = build(setup, text, APPS, sizes, _HISTORY) if APPS in names else []
    _run(setup, traffic, history, sizes.load, asdict(sizes))


def run_files(setup: Setup, files: Sequence[Path], requests: int | None, load: float) -> None:
    """Repetitions send the same rows in the same order, at other times."""
    traffic = {file.stem: [shapes.csv_workload(file, requests)] * setup.repeats for file in files}
    _run(setup, traffic, [], load, {"requests": requests, "load": load})


def _run(
    setup: Setup,
    traffic: Mapping[str, Sequence[Sequence[Call]]],
    history: Sequence[Call],
    load: float,
    sizes: Mapping[str, object],
) -> None:
    """`traffic` has each workload's calls for each repetition."""
    encode = load_tokenizer(setup.model).encode
    tokens = {
        name: round(statistics.fmean(len(encode(call.system + call.prompt)) for call in calls))
        for name, (calls, *_) in traffic.items()
    }
    # One for each user, and one for the prober.
    tenants = 2 + max(call.user for calls, *_ in traffic.values() for call in calls)
    runs: dict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)

    def measure_arms(server: ManagedServer, *arms: str) -> None:
        for name, seed, arm in itertools.product(traffic, range(setup.repeats), arms):
            setup.console.print(f"Workload {name}, repetition {seed + 1}: {arm}")
            if arm == "default":
                server.purge()
            elif arm == "selective":
                server.start_afresh(**SELECTIVE)
            calls = traffic[name][seed]
            replies = asyncio.run(play(server, arm, calls, rates[name], seed))
            runs[name, arm].append(measure(calls, replies))

    with setup.server(None, tenants) as server:
        rates = {name: asyncio.run(rate_for(server, tokens[name], load)) for name in traffic}
        measure_arms(server, "stock", "salted")
    with setup.server({}, tenants) as server:
        # The same warm-up as the first server's. Every arm keeps the rates measured there.
        for name in traffic:
            asyncio.run(rate_for(server, tokens[name], load))
        approved = approve_suggestions(server, history) if history else []
        measure_arms(server, "default")
        # Approved text is shared under every policy, and the paper's has no operator.
        with server.catalogue() as catalogue:
            for id in approved:
                catalogue.withdraw(id, "bench")
        server.wait_for_catalogue()
        measure_arms(server, "selective")

    results = {
        name: {
            arm: {key: spread([one[key] for one in runs[name, arm]]) for key in _MEASURES}
            for arm in ARMS
        }
        for name in traffic
    }
    review = {"history": len(history), "approved": len(approved)}
    context = {"sizes": sizes, "requests_per_second": rates, "review": review}
    raw = [name for name, (calls, *_) in traffic.items() if not calls[0].system]
    _report(setup, results, {**context, "raw_prompts": raw})
    if history:
        setup.console.print(
            f"{APPS}: the operator approved all that {len(history)} earlier requests suggested "
            f"({len(approved)} in all). The default then started with an empty cache, as the "
            "others did."
        )
    if raw:
        setup.console.print(
            f"{', '.join(raw)}: raw prompts have no preamble, so nothing is suggested, and the "
            "default shares nothing between tenants. It reuses what a salt per tenant does."
        )


def _report(setup: Setup, results: Mapping[str, Any], context: Mapping[str, object]) -> None:
    setup.show(
        ["Workload", "Server", *(label for label, _ in _MEASURES.values())],
        (
            [name, arm, *(plus_minus(row[key], scale) for key, (_, scale) in _MEASURES.items())]
            for name, arms in results.items()
            for arm, row in arms.items()
        ),
    )
    figure, panels = new_figure(3, width=4.6)
    for axes, key in zip(panels, ("hit_rate", "ttft_p50", "ttft_p95"), strict=True):
        label, scale = _MEASURES[key]
        means, deviations = (
            {arm: [arms[arm][key][part] * scale for arms in results.values()] for arm in ARMS}
            for part in ("mean", "sd")
        )
        grouped_bars(axes, list(results), means, deviations)
        axes.set(xlabel="workload", ylabel=label)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    setup.save("workloads", {**context, "workloads": results}, figure)

"""The sweep of the Activator's threshold."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from prefixwall.figures import COLOURS, new_figure
from prefixwall.lab.bench import workloads
from prefixwall.lab.bench.setup import Setup, plus_minus, spread
from prefixwall.lab.bench.shapes import PROBER, Call
from prefixwall.lab.managed_server import ManagedServer

_REFERENCES = ("open", "isolate", "selective")
# Timed to set the request rate. Near full load, a small error in it changes TTFT a lot.
_MISSES = 50


def run(
    setup: Setup,
    text: Path,
    workload: str,
    thetas: Sequence[float],
    sizes: workloads.Sizes,
    window: float,
    samples: int,
) -> None:
    traffic = [workloads.build(setup, text, workload, sizes, seed) for seed in range(setup.repeats)]
    arms: dict[str, dict[str, object]] = {
        "open": {"policy": "open"},
        **{f"{theta:g}": {**workloads.SELECTIVE, "theta": theta} for theta in thetas},
        "selective": {**workloads.SELECTIVE},
        "isolate": {"policy": "isolate"},
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in arms}
    activator = {"activator_window": window, "activator_samples": samples}
    with setup.server(activator, sizes.users + 1) as server:
        rate = asyncio.run(workloads.rate_for(server, sizes.prompt_tokens, sizes.load, _MISSES))
        for seed, calls in enumerate(traffic):
            # Every other repetition runs backwards, so that a drift in speed favours no arm.
            for name, settings in list(arms.items())[:: -1 if seed % 2 else 1]:
                log = server.config.with_name(f"usage-{seed}-{name}.jsonl")
                server.start_afresh(usage_log=str(log), **settings)
                runs[name].append(one := _measure(server, log, calls, rate, seed))
                setup.console.print(
                    f"Repetition {seed + 1}, {name}: hit rate {one['hit_rate']:.1%}, "
                    f"mean TTFT {one['ttft_mean'] * 1000:.1f} ms, overlap {one['overlap']:.0%}"
                )

    results = {
        name: {key: spread([one[key] for one in repeats]) for key in repeats[0]}
        for name, repeats in runs.items()
    }
    columns = {"hit_rate": 100, "ttft_mean": 1000, "overlap": 100}
    setup.show(
        ["Policy, or theta", "Hit rate, %", "Mean TTFT, ms", "Overlap at the end, %"],
        (
            [name, *(plus_minus(row[k], s) for k, s in columns.items())]
            for name, row in results.items()
        ),
    )
    figure, panels = new_figure(2, width=5)
    for axes, key, label in zip(panels, columns, ("hit rate, %", "mean TTFT, ms"), strict=False):
        swept, scale = [results[f"{theta:g}"][key] for theta in thetas], columns[key]
        means, deviations = ([point[part] * scale for point in swept] for part in ("mean", "sd"))
        axes.errorbar(
            thetas, means, deviations, marker="o", color="black", label="with the Activator"
        )
        for name in _REFERENCES:
            axes.axhline(
                results[name][key]["mean"] * scale, ls="--", color=COLOURS[name], label=name
            )
        axes.set(xlabel="theta", ylabel=label)
    panels[0].legend(frameon=False)
    context = {
        "workload": workload,
        "sizes": asdict(sizes),
        "requests_per_second": rate,
        **activator,
    }
    setup.save("theta", {**context, "arms": results}, figure)


def _measure(
    server: ManagedServer, log: Path, calls: Sequence[Call], rate: float, seed: int
) -> dict[str, float]:
    replies = asyncio.run(workloads.play(server, "selective", calls, rate, seed))
    overlap = server.metric("prefixwall_activator_overlap")
    # With theta set, responses hide hits between tenants. The operator's log has them.
    records = [json.loads(line) for line in log.read_text().splitlines()]
    prober = server.name_of(server.tenant_keys[PROBER])
    counted = [record for record in records if record["tenant"] != prober]
    hits = sum(record["own_tokens"] + record["shared_tokens"] for record in counted)
    hit_rate = hits / sum(record["prompt_tokens"] for record in counted)
    return workloads.measure(calls, replies) | {"hit_rate": hit_rate, "overlap": overlap}

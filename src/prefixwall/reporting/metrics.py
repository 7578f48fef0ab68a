"""The Prometheus text for the totals of all of a server's engines.

Labels are the engine's rank and a few fixed words: never a tenant, so cardinality is bounded.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from prefixwall.reporting.accounts import DECISION_BUCKETS, Stats

CONFIG_BROKEN_HELP = "1 while the status route lists a problem, such as a config not in force."
COUNTERS = {
    "requests": "Requests admitted.",
    "prompt_tokens": "Prompt tokens of requests that reached their first output.",
    "reused_tokens": "Prompt tokens found in the cache: own, shared or published.",
    "unstamped_requests": "Requests without a valid stamp, which were kept private.",
    "client_salted_requests": "Requests with a salt of the client's own.",
    "errors": "Errors inside PrefixWall. One inside a policy makes its request private.",
    "probing_alerts": "Log lines about a tenant that seems to probe.",
    "dropped_records": "Usage and trace lines that could not be written.",
    "expired_blocks": "Private blocks dropped for having been idle for `cache_ttl`.",
    "withheld_tokens": "Prompt tokens past a flag of the selective policy.",
    "flags": "Blocks flagged by the selective policy.",
    "refused_entries": "Requests that met a full ledger.",
}
GAUGES = {
    "policy": "1 for the policy in force.",
    "published_prompts": "Prompts that are published outside the configured database.",
    "pinned_blocks": "Blocks that pinned entries keep.",
    "pool_failed": "1 once the engine's own eviction has taken over: no fairness, pins or expiry.",
    "lending_stopped": "1 from a tightening of an owner's rules until selective's window ends.",
    "ledger_bytes": "Bytes charged to the ledger, an upper bound on its size.",
    "ledger_limit_bytes": "The ledger's memory bound.",
    "ledger_blocks": "Blocks that the ledger tracks.",
    "ledger_tenants": "Tenants with a share of the ledger in this window.",
    "ledger_limit_tenants": "Shares of the ledger.",
    "activator_overlap": "The lowest KDE overlap of hit and miss TTFTs; 0 with too few samples.",
    "activator_suspended": "1 while the Activator suspends the stop rule for some prompt length.",
    "activator_cpu_share": "The share of the engine's CPU time that the Activator's thread takes.",
}
_LABELS = {"reused_tokens": "source", "policy": "policy"}


def prometheus_text(
    engines: Sequence[Stats], config_broken: bool, others: Sequence[Metric]
) -> bytes:
    """An engine that has had no settings yet has empty stats."""
    broken = GaugeMetricFamily("prefixwall_config_broken", CONFIG_BROKEN_HELP, config_broken)
    ranked = {str(rank): stats for rank, stats in enumerate(engines) if stats}
    collector: Any = SimpleNamespace(collect=lambda: [broken, *_families(ranked), *others])
    return generate_latest(collector)


def _families(engines: Mapping[str, Stats]) -> Iterator[Metric]:
    # A counter starts at 0, so that an alert sees its first increase.
    for kind, helps, absent in (CounterMetricFamily, COUNTERS, 0), (GaugeMetricFamily, GAUGES, {}):
        for name, text in helps.items():
            labels = ["engine", _LABELS[name]] if name in _LABELS else ["engine"]
            family = kind(f"prefixwall_{name}", text, labels=labels)
            for rank, stats in engines.items():
                value = stats.get(name, absent)
                for label, number in value.items() if isinstance(value, Mapping) else [("", value)]:
                    family.add_metric([rank, label][: len(labels)], number)
            yield family
    times = HistogramMetricFamily(
        "prefixwall_decision_seconds", "Time that the selective policy took.", labels=["engine"]
    )
    bounds = [*map(str, DECISION_BUCKETS), "+Inf"]
    for rank, stats in engines.items():
        if "decisions" in stats:
            buckets = list(zip(bounds, accumulate(stats["decisions"]), strict=True))
            times.add_metric([rank], buckets, stats["decision_seconds"])
    yield times

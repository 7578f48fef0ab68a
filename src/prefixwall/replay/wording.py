"""The findings as sentences and tables, for both the terminal and the page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.filesize import decimal

from prefixwall.core.rule import PolicyName
from prefixwall.core.settings import SelectiveSettings
from prefixwall.replay.findings import Findings, Row, Users
from prefixwall.replay.options import CacheScope
from prefixwall.replay.simulation import Outcome
from prefixwall.replay.traces.model import counted
from prefixwall.suggestions.display.escaping import visible

PLAN = "approved prefixes"
_MOST_TENANTS_NAMED = 3


class Section(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def lead(findings: Findings) -> list[str]:
    plan, advice = findings.plan, findings.advice
    return [
        *(_about_users(findings, findings.users) if findings.users else ()),
        f"Against {against(findings)}, approved prefixes save {plan.saved_tokens:,} of "
        f"{findings.salted_prefill:,} prefill tokens ({plan.saved_share:.1%}). No protection at "
        f"all would save {findings.open.saved_share:.1%}.",
        advice.policy_reason,
        *(
            f"A difference after {each.place:,} tokens, such as a date or a name, keeps the "
            f"{each.common_tokens:,} common tokens behind it from being shared. Moving it would "
            f"save {each.saved_tokens:,} more."
            for each in findings.spoilers[:1]
            if each.saved_tokens
        ),
        _about_routing(findings),
    ]


def _about_routing(findings: Findings) -> str:
    advice, (replicas, routing) = findings.advice, findings.study.fleet
    advised = f'On a fleet, set routing = "{advice.routing}": {advice.routing_reason}.'
    if replicas == 1:
        return f"{advised} The saving above is for one server. Give --replicas for a fleet's."
    if routing is advice.routing:
        return f"{advised} The saving above is for {replicas} replicas, routed that way."
    return (
        f"{advised} Approved prefixes would then save {findings.advised_saving():.1%}, against a "
        f"first row that is routed alike. The saving above is for --routing {routing}."
    )


def against(findings: Findings) -> str:
    return "the same scopes with nothing approved" if findings.users else "a salt per tenant"


def _salt(findings: Findings) -> str:
    return "nothing approved" if findings.users else "salt per tenant"


def _about_users(findings: Findings, users: Users) -> Iterator[str]:
    def than(scope: CacheScope, more: int) -> str:
        share = abs(more) / max(findings.salted_prefill - users.scopes[scope].saved_tokens, 1)
        return (
            f'{abs(more):,} {"fewer" if more < 0 else "more"} than scope = "{scope}" ({share:.1%})'
        )

    yield (
        "The default scope keeps users' conversations apart. In prefill tokens, it computes "
        f"{than(CacheScope.POOLED, users.cost_against_pooled)}, and "
        f"{than(CacheScope.USER, -users.saving_against_user)}."
    )
    if tenants := users.tenants_with_new_users:
        names = ", ".join(map(visible, tenants[:_MOST_TENANTS_NAMED]))
        yield (
            f"In {len(tenants):,} of the tenants, such as {names}, nearly every turn of a "
            "conversation names a new user, and so misses the turns before it. Have the client "
            'send one value for each person, or set scope = "pooled".'
        )


def named_rows(findings: Findings) -> dict[str, Row]:
    """A policy whose setup is that of one of the first two rows has no row of its own."""
    repeats = _repeats(findings)
    rows = {_salt(findings): findings.salt, PLAN: findings.plan}
    rows |= {str(name): row for name, row in findings.policies.items() if name not in repeats}
    return rows | findings.baselines


def named_outcomes(findings: Findings) -> dict[str, Outcome]:
    study = findings.study
    outcomes = {_salt(findings): study.salt, PLAN: study.plan}
    outcomes |= {str(name): each for name, each in study.policies.items()}
    return outcomes | {f'scope = "{scope}"': each for scope, each in study.scopes.items()}


def _repeats(findings: Findings) -> dict[PolicyName, str]:
    study = findings.study
    return {
        policy: name
        for policy, outcome in study.policies.items()
        for name, other in ((_salt(findings), study.salt), (PLAN, study.plan))
        if outcome is other
    }


def sections(findings: Findings, most_prefixes: int) -> Iterator[Section]:
    yield _policies(findings)
    if findings.users:
        yield _scopes(findings, findings.users)
    if findings.prefixes and findings.advice.worth_sharing:
        yield _prefixes(findings, most_prefixes)
    if findings.spoilers:
        yield _spoilers(findings)
    yield _routing(findings)


def _policies(findings: Findings) -> Section:
    study = findings.study
    timeline, size, fleet = study.timeline, study.conditions.cache_blocks, study.fleet
    cache = f"a cache of {size:,} blocks" if size else "an unbounded cache"
    if fleet.replicas > 1:
        cache = (
            f"{fleet.replicas} replicas ({fleet.routing}, skew {study.skew:.2f}), each with {cache}"
        )
    rows = [
        (
            name,
            f"{row.saved_tokens:,}",
            f"{row.saved_share:.1%}",
            f"{row.hit_rate:.1%}",
            f"{100 * row.gain:+.1f}",
            "-" if row.share_of_open is None else f"{row.share_of_open:.1%}",
            f"{row.kv_blocks:,}" + (f" ({decimal(row.kv_bytes)})" if row.kv_bytes else ""),
        )
        for name, row in named_rows(findings).items()
    ]
    return Section(
        f"{len(timeline):,} requests of {len(timeline.tenants):,} tenants, {timeline.blocks:,} "
        f"blocks of {findings.block_size} tokens, {cache}",
        ("Policy", "Tokens saved", "Of prefill", "Hit rate", "Gain", "Of open", "KV blocks"),
        rows,
        [_reviews(findings), *_policy_notes(findings), *_baseline_notes(findings)],
    )


def _scopes(findings: Findings, users: Users) -> Section:
    return Section(
        f"Scopes, for {users.count:,} named users",
        ("Every tenant's scope", "Prefill tokens", "Hit rate"),
        [
            (scope, f"{findings.salted_prefill - row.saved_tokens:,}", f"{row.hit_rate:.1%}")
            for scope, row in users.scopes.items()
        ],
        [
            "Nothing is approved in these rows. tenant is the default. pooled caches as a salt per "
            "tenant does, and like it lets a user test guesses at a colleague's conversation."
        ],
    )


def _prefixes(findings: Findings, most: int) -> Section:
    prefixes = findings.prefixes
    notes = [
        "Traffic does not show that a text is public, so read each before you approve it. "
        "--prefixes FOLDER writes them out, if the trace has text."
    ]
    if len(prefixes) > most:
        notes.append(f"--json and --report list all {len(prefixes):,}.")
    if any(prefix.by_hand for prefix in prefixes):
        notes.append(
            'A prefix marked "publish" is in requests with no known preamble, such as raw prompts. '
            "The catalogue suggests nothing of those, so it must be published by hand."
        )
    return Section(
        "Prefixes worth approving",
        ("Prefix", "Tokens", "Tokens saved", "Requests", "Tenants", "Through"),
        [
            (
                f"{each.number:03}",
                *(f"{n:,}" for n in (each.tokens, each.saved_tokens, each.requests, each.tenants)),
                "publish" if each.by_hand else "catalogue",
            )
            for each in prefixes[:most]
        ],
        notes,
    )


def _spoilers(findings: Findings) -> Section:
    return Section(
        "What spoils sharing",
        ("Compare requests", "Differ after", "Then common", "Variants", "Tenants", "Would save"),
        [
            (
                " and ".join(map(str, each.requests)),
                *(f"{n:,}" for n in (each.place, each.common_tokens, each.variants, each.tenants)),
                f"{each.saved_tokens:,}",
            )
            for each in findings.spoilers
        ],
        [
            "Lengths and savings are in tokens. To get the saving, move what differs behind the "
            "common text, and approve that. It assumes no wait for approval, and a cache that "
            "evicts nothing. Requests are counted from 1, in the trace's order."
        ],
    )


def _routing(findings: Findings) -> Section:
    return Section(
        f"Routing keys, on {findings.study.trial_replicas} replicas",
        ("Policy", "Routing", "Hit rate", "Busiest replica over the mean"),
        [
            (
                _salt(findings) if each.salted else PLAN,
                each.routing,
                f"{each.hit_rate:.1%}",
                f"{each.overall_skew:.2f}",
            )
            for each in findings.routing
        ],
    )


def _reviews(findings: Findings) -> str:
    study = findings.study
    every = study.reviews.every
    period = counted(int(every), "request") if study.reviews.in_requests else _duration(every)
    rows = f'every row but "{_salt(findings)}"' if study.question.approve_every else f'"{PLAN}"'
    return f"In {rows}, the operator approves all suggestions every {period}."


def _duration(seconds: float) -> str:
    unit, length = next(
        (pair for pair in (("h", 3600), ("min", 60)) if seconds >= pair[1]), ("s", 1)
    )
    return f"{seconds / length:.3g} {unit}"


def _policy_notes(findings: Findings) -> Iterator[str]:
    for policy, name in _repeats(findings).items():
        yield f'{policy} has no row of its own, since here it is the row "{name}".'
    if row := findings.policies.get(PolicyName.SELECTIVE):
        defaults = SelectiveSettings()
        tenants, each = row.ledger_tenants, row.ledger_bytes_per_tenant
        if row.ledger_refusals:
            yield f"selective: a full ledger refused {row.ledger_refusals:,} requests."
        elif tenants > defaults.max_tenants or each > defaults.tenant_bytes:
            yield (
                f"selective needs ledger_tenants = {tenants} and ledger_memory = "
                f'"{(tenants + 2) * each // 2**20 + 1}MiB" for this result, more than the defaults.'
            )
    if PolicyName.SELECTIVE in findings.policies or PolicyName.OPEN in findings.policies:
        yield "open and selective let one account test guesses, so neither is ever recommended."


def _baseline_notes(findings: Findings) -> Iterator[str]:
    for name, costs in findings.baseline_costs.items():
        milliseconds = 1000 * costs["seconds"] / len(findings.study.timeline)
        yield f"{name} is for comparison only. It took {milliseconds:.3g} ms a request to classify."

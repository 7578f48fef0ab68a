"""A study's results as plain figures. Their fields are the keys of `replay --json`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from prefixwall.replay.advice import WORTHWHILE, advise, choose_routing
from prefixwall.replay.options import CacheScope
from prefixwall.replay.simulation import Outcome
from prefixwall.replay.study import Study


@dataclass(frozen=True)
class Row:
    # Against a salt per tenant: tokens that need no prefill, and their share of the salt's prefill.
    saved_tokens: int
    saved_share: float
    hit_rate: float
    # The hit rate less the salt's.
    gain: float
    share_of_open: float | None
    hit_blocks: int
    hit_blocks_within_tenants: int
    hit_blocks_between_tenants: int
    kv_blocks: int
    kv_bytes: int | None
    ledger_tenants: int
    ledger_bytes_per_tenant: int
    ledger_refusals: int


@dataclass(frozen=True)
class ListedPrefix:
    number: int
    tokens: int
    saved_tokens: int
    requests: int
    tenants: int
    by_hand: bool


@dataclass(frozen=True)
class ListedSpoiler:
    # The tokens before the difference, and those in common after it.
    place: int
    common_tokens: int
    saved_tokens: int
    variants: int
    tenants: int
    # Two requests that show the difference, counted from 1 in the trace's order.
    requests: list[int]


@dataclass(frozen=True)
class Users:
    count: int
    # With every tenant under that scope, and nothing approved.
    scopes: dict[CacheScope, Row]
    # Of the default scope, in prefill tokens.
    cost_against_pooled: int
    saving_against_user: int
    tenants_with_new_users: list[str]


class Findings:
    def __init__(
        self,
        study: Study,
        block_size: int,
        kv_bytes_per_token: int | None,
        baselines: Mapping[str, tuple[Outcome, Mapping[str, float]]],
    ) -> None:
        self.study, self.block_size = study, block_size
        self._block_bytes = kv_bytes_per_token and kv_bytes_per_token * block_size
        self.prompt_tokens = study.timeline.tokens(block_size)
        self.salted_prefill = self.prompt_tokens - study.salt.hit_blocks * block_size
        self.policies = {policy: self._row(outcome) for policy, outcome in study.policies.items()}
        self.salt, self.plan, self.open = map(self._row, (study.salt, study.plan, study.open))
        self.baselines = {name: self._row(outcome) for name, (outcome, _) in baselines.items()}
        self.baseline_costs = {name: costs for name, (_, costs) in baselines.items()}
        self.users = self._users() if study.scopes else None
        self.worth_approving = study.savings.worth_approving()
        self.prefixes = [
            ListedPrefix(
                number,
                prefix.blocks * block_size,
                prefix.saved_blocks * block_size,
                prefix.requests,
                len(prefix.tenants),
                prefix.by_hand,
            )
            for number, prefix in enumerate(self.worth_approving, 1)
        ]
        self.spoilers = [
            ListedSpoiler(
                each.place,
                each.common_tokens,
                each.saved_tokens,
                each.variants,
                len(each.senders),
                sorted(map(study.openings.position, each.examples)),
            )
            for each in study.openings.spoilers(study.conditions.suggest_after)
        ]
        self.routing = study.trials()
        self.advice = advise(
            self.advised_saving() if study.fleet.replicas > 1 else self.plan.saved_share,
            self.open.saved_share,
            self.routing,
            list(self._caveats()),
            has_users=bool(self.users),
        )

    def advised_saving(self) -> float:
        """Like the plan's `saved_share`, on a fleet with the routing that is advised."""
        advised, _ = choose_routing(self.routing)
        plan, salt = (
            each.hit_rate * self.study.timeline.blocks * self.block_size
            for each in self.routing
            if each.routing is advised
        )
        return (plan - salt) / max(self.prompt_tokens - salt, 1)

    def as_json(self) -> dict[str, Any]:
        study, reviews = self.study, self.study.reviews
        skew = {"skew": study.skew} if study.question.replicas else {}
        return {
            "requests": len(study.timeline),
            "tenants": len(study.timeline.tenants),
            **({"users": asdict(self.users)} if self.users else {}),
            "blocks": study.timeline.blocks,
            "block_size": self.block_size,
            "prompt_tokens": self.prompt_tokens,
            **({"routing": study.fleet.routing} if study.question.replicas else {}),
            "recommendation": asdict(self.advice),
            "salt": asdict(self.salt) | skew | {"prefill_tokens": self.salted_prefill},
            "plan": asdict(self.plan)
            | skew
            | {
                "review_requests" if reviews.in_requests else "review_seconds": reviews.every,
                "prefixes": [asdict(prefix) for prefix in self.prefixes],
                "routing_replicas": study.trial_replicas,
                "routing": [asdict(result) for result in self.routing],
            },
            "spoilers": [asdict(spoiler) for spoiler in self.spoilers],
            "policies": {policy: asdict(row) | skew for policy, row in self.policies.items()},
            "baselines": {
                name: asdict(row) | skew | {"costs": self.baseline_costs[name]}
                for name, row in self.baselines.items()
            },
        }

    def _caveats(self) -> Iterator[str]:
        """What holds the saving down, other than the prompts."""
        study = self.study
        if len(study.timeline.tenants) == 1 and not self.users:
            yield "The trace has only one tenant, so check the field that was taken for the tenant."
        if (unshared := study.unshared_requests / len(study.timeline)) >= WORTHWHILE:
            yield (
                f"{unshared:.0%} of the requests may share nothing, because of their cache_salt or "
                "their tenant's rules."
            )
        if study.question.approve_every and study.awaits_first_approval:
            yield (
                "The trace ends before the first review of a suggestion, so shorten "
                "--approve-every."
            )

    def _users(self) -> Users:
        study = self.study
        rows = {scope: self._row(outcome) for scope, outcome in study.scopes.items()}
        pooled, default, user = (row.saved_tokens for row in rows.values())
        new = study.new_users.tenants()
        return Users(study.timeline.users, rows, pooled - default, default - user, new)

    def _row(self, outcome: Outcome) -> Row:
        study, hits = self.study, outcome.hit_blocks
        gained = hits - study.salt.hit_blocks
        return Row(
            gained * self.block_size,
            gained * self.block_size / max(self.salted_prefill, 1),
            hits / study.timeline.blocks,
            gained / study.timeline.blocks,
            hits / study.open.hit_blocks if study.open.hit_blocks else None,
            hits,
            hits - outcome.between_tenants,
            outcome.between_tenants,
            outcome.kv_blocks,
            self._block_bytes and self._block_bytes * outcome.kv_blocks,
            outcome.ledger_tenants,
            outcome.ledger_bytes_per_tenant,
            outcome.ledger_refusals,
        )

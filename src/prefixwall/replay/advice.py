"""Whether approving prefixes is worth it, which routing key to run, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from prefixwall.core.rule import PolicyName
from prefixwall.replay.options import Routing

# The share of a salt's prefill that sharing must save to be worth its reviews.
WORTHWHILE = 0.05
# Routing by tenant must win by this much hit rate, and load no replica beyond this.
_ROUTING_MARGIN, _MOST_SKEW = 0.01, 1.5


@dataclass(frozen=True)
class RoutingResult:
    routing: Routing
    # With a salt per tenant, in place of the plan.
    salted: bool
    hit_rate: float
    # The busiest replica's requests over the mean, in the whole trace.
    overall_skew: float


@dataclass(frozen=True)
class Advice:
    worth_sharing: bool
    policy: PolicyName
    routing: Routing
    policy_reason: str
    routing_reason: str


def advise(
    plan: float,
    unprotected: float,
    trials: Sequence[RoutingResult],
    caveats: Sequence[str] = (),
    has_users: bool = False,
) -> Advice:
    """The first two are shares of a salt's prefill that would be saved."""
    if plan >= WORTHWHILE:
        reason = (
            "Run isolate, as `prefixwall init` sets it up, and approve or publish the public "
            "prefixes."
        )
    else:
        reason = "Sharing is not worth it on this traffic. Run isolate with nothing approved" + (
            "." if has_users else ", which caches as a salt does."
        )
        if unprotected >= WORTHWHILE:
            reason += f" The {unprotected:.1%} that open saves comes with the leak."
    reason = " ".join((reason, *caveats))
    routing, routing_reason = choose_routing(trials)
    return Advice(plan >= WORTHWHILE, PolicyName.ISOLATE, routing, reason, routing_reason)


def choose_routing(trials: Sequence[RoutingResult]) -> tuple[Routing, str]:
    plans = {each.routing: each for each in trials if not each.salted}
    by_tenant, by_conversation = plans[Routing.TENANT], plans[Routing.CONVERSATION]
    lead = by_tenant.hit_rate - by_conversation.hit_rate
    if lead < _ROUTING_MARGIN:
        return Routing.CONVERSATION, "by tenant would not hit a point more"
    if by_tenant.overall_skew > max(_MOST_SKEW, by_conversation.overall_skew):
        return Routing.CONVERSATION, (
            f"by tenant hits {100 * lead:.1f} points more, but gives one replica "
            f"{by_tenant.overall_skew:.1f} times the mean load"
        )
    return Routing.TENANT, f"it hits {100 * lead:.1f} points more than by conversation"

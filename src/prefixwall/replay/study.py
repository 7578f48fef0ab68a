"""Chooses the setups that answer "what would I gain?", and runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefixwall.core.rule import Action, PolicyName, Requester, Sharing
from prefixwall.errors import PrefixWallError
from prefixwall.replay.catalogue_model import Reviews
from prefixwall.replay.new_users import NewUsers
from prefixwall.replay.options import CacheScope, Routing
from prefixwall.replay.prefixes import Savings
from prefixwall.replay.simulation import Conditions, Fleet, Outcome, Setup, Simulation
from prefixwall.replay.spoilers import Openings
from prefixwall.replay.timeline import Step, Timeline

Observer = Callable[[Step, Requester], object]

# The routing keys are tried on this many replicas, if the operator names no number.
TRIAL_REPLICAS = 8
_PLAN_REVIEW_SECONDS = 3600
# A shorter trace would show little but the time before the first review.
_FEWEST_PLAN_REVIEWS = 10


@dataclass(frozen=True)
class Question:
    policies: Sequence[PolicyName] = tuple(PolicyName)
    fleet: Fleet | None = None
    approve_every: float | None = None
    with_curves: bool = False


class Trial(NamedTuple):
    """A routing key, on a fleet."""

    routing: Routing
    is_salted: bool
    outcome: Outcome
    skew: float


class Study:
    """The policies that were asked for, a salt per tenant, and the plan.

    The plan is `isolate` with the catalogue, which is what `prefixwall init` sets up. The salt has
    the same cache scopes, so that what keeping users apart costs is not charged to approvals.
    """

    def __init__(self, timeline: Timeline, question: Question, conditions: Conditions) -> None:
        self.timeline, self.question, self.conditions = timeline, question, conditions
        self.fleet = fleet = question.fleet or Fleet()
        self.trial_replicas = fleet.replicas if fleet.replicas > 1 else TRIAL_REPLICAS
        self.reviews = _plan_reviews(timeline, question.approve_every)
        asked = Reviews(question.approve_every) if question.approve_every else None
        publishes = bool(conditions.published) or any(
            sender.action is not Action.SERVE for sender in timeline.senders
        )
        # Where no block ever goes, the quicker model of a stock pool gives the same hits.
        self.is_fair = is_fair = bool(conditions.cache_blocks or conditions.pool.ttl_seconds)
        rows = {
            policy: Setup(
                policy, fleet, asked, publishes, is_fair=is_fair and policy is not PolicyName.OPEN
            )
            for policy in question.policies
        }
        # These three always run, as the advice rests on them.
        unprotected = Setup(PolicyName.OPEN, fleet, asked, publishes)
        salt = Setup(PolicyName.ISOLATE, fleet, None, publishes=False)
        plan = Setup(PolicyName.ISOLATE, fleet, self.reviews, publishes, is_fair=is_fair)
        scopes = {
            scope: salt if scope is conditions.scope else salt._replace(scope=scope)
            for scope in (CacheScope.POOLED, CacheScope.TENANT, CacheScope.USER)
            if timeline.users
        }
        self._trials = [
            plan._replace(fleet=Fleet(self.trial_replicas, routing))
            for routing in (Routing.CONVERSATION, Routing.TENANT)
        ]
        if fleet.replicas > 1:
            self._trials.append(salt._replace(fleet=Fleet(fleet.replicas, Routing.TENANT)))
        self._simulation = Simulation(
            timeline,
            [*rows.values(), unprotected, salt, plan, *self._trials, *scopes.values()],
            conditions,
            {*rows.values(), plan, *scopes.values()} if question.with_curves else (),
        )
        outcomes = self._simulation.outcomes
        self.policies = {policy: outcomes[setup] for policy, setup in rows.items()}
        self.open, self.salt, self.plan = outcomes[unprotected], outcomes[salt], outcomes[plan]
        self.scopes = {scope: outcomes[setup] for scope, setup in scopes.items()}
        self.new_users = NewUsers()
        self.unshared_requests = 0
        self.savings = Savings(self.plan, self.salt)
        self.openings = Openings(timeline)

    def run(self, observers: Sequence[Observer] = ()) -> None:
        own: list[Observer] = [self.savings, self.openings, self._count_unshared, self.new_users]
        self._simulation.run([*own, *observers])

    def _count_unshared(self, _: Step, requester: Requester) -> None:
        self.unshared_requests += requester.sharing is Sharing.NONE

    @property
    def skew(self) -> float:
        router = self._simulation.routers.get((self.fleet, None))
        return router.skew if router else 1.0

    def trials(self) -> list[Trial]:
        simulation = self._simulation
        return [
            Trial(
                setup.fleet.routing,
                setup.reviews is None,
                simulation.outcomes[setup],
                simulation.routers[setup.fleet, None].overall_skew,
            )
            for setup in self._trials
        ]


def _plan_reviews(timeline: Timeline, approve_every: float | None) -> Reviews:
    if approve_every and not timeline.duration:
        raise PrefixWallError(
            "--approve-every needs times, and in this trace no time passes. Name the field that "
            "has them with --time-field, or leave the flag out."
        )
    if not timeline.duration:
        return Reviews(max(len(timeline) // _FEWEST_PLAN_REVIEWS, 1), True, by_hand_too=True)
    usual = min(_PLAN_REVIEW_SECONDS, timeline.duration / _FEWEST_PLAN_REVIEWS)
    return Reviews(approve_every or usual, by_hand_too=True)

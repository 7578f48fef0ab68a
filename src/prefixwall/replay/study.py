"""Chooses the setups that answer "what would I gain?", and runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefixwall.core.rule import Action, PolicyName, Requester, Sharing
from prefixwall.errors import PrefixWallError
from prefixwall.replay.advice import RoutingResult, choose_routing
from prefixwall.replay.catalogue_model import Reviews
from prefixwall.replay.new_users import NewUsers
from prefixwall.replay.options import CacheScope, Routing
from prefixwall.replay.prefixes import Savings
from prefixwall.replay.simulation import Conditions, Fleet, Setup, Simulation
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
    replicas: int | None = None
    # None follows the advice.
    routing: Routing | None = None
    approve_every: float | None = None
    with_curves: bool = False


class Study:
    """The policies that were asked for, a salt per tenant, and the plan.

    The plan is `isolate` with the catalogue, which is what `prefixwall init` sets up. The salt has
    the same cache scopes, so that what keeping users apart costs is not charged to approvals.
    `on_step` is called in each pass over the trace.
    """

    def __init__(
        self, timeline: Timeline, question: Question, conditions: Conditions, on_step: Observer
    ) -> None:
        self.timeline, self.question, self.conditions = timeline, question, conditions
        self.reviews = _plan_reviews(timeline, question.approve_every)
        publishes = bool(conditions.published) or any(
            sender.action is not Action.SERVE for sender in timeline.senders
        )
        # Where no block ever goes, the quicker model of a stock pool gives the same hits.
        self.is_fair = bool(conditions.cache_blocks or conditions.pool.ttl_seconds)
        salt = Setup(PolicyName.ISOLATE, publishes=False)
        plan = salt._replace(reviews=self.reviews, publishes=publishes, is_fair=self.is_fair)

        replicas = question.replicas or 1
        self.trial_replicas = replicas if replicas > 1 else TRIAL_REPLICAS
        self._trial_setups = [
            setup._replace(fleet=Fleet(self.trial_replicas, routing))
            for setup in ((plan, salt) if replicas > 1 else (plan,))
            for routing in (Routing.CONVERSATION, Routing.TENANT)
        ]
        self.fleet, trials = Fleet(replicas, question.routing or Routing.CONVERSATION), None
        if replicas > 1 and not question.routing:
            # Every row is for the routing that is advised, so that has to be known first.
            self._trials = trials = Simulation(timeline, self._trial_setups, conditions)
            trials.run([on_step])
            self.fleet = Fleet(replicas, choose_routing(self.trials())[0])

        salt, plan = salt._replace(fleet=self.fleet), plan._replace(fleet=self.fleet)
        asked = self.reviews._replace(by_hand_too=False) if question.approve_every else None
        rows = {policy: plan._replace(policy=policy, reviews=asked) for policy in PolicyName}
        # The salt, the plan and this always run, as the advice rests on them.
        rows[PolicyName.OPEN] = unprotected = rows[PolicyName.OPEN]._replace(is_fair=False)
        rows = {policy: rows[policy] for policy in question.policies}
        scopes = {
            scope: salt if scope is conditions.scope else salt._replace(scope=scope)
            for scope in (CacheScope.POOLED, CacheScope.TENANT, CacheScope.USER)
            if timeline.users
        }
        shown = [salt, plan, *rows.values(), *scopes.values()]
        self._simulation = Simulation(
            timeline,
            [*shown, unprotected, *(() if trials else self._trial_setups)],
            conditions,
            shown if question.with_curves else (),
        )
        self._trials = trials or self._simulation
        outcomes = self._simulation.outcomes
        self.policies = {policy: outcomes[setup] for policy, setup in rows.items()}
        self.open, self.salt, self.plan = outcomes[unprotected], outcomes[salt], outcomes[plan]
        self.scopes = {scope: outcomes[setup] for scope, setup in scopes.items()}
        self.new_users = NewUsers()
        self.unshared_requests = 0
        self.savings = Savings(self.plan, self.salt)
        self.openings = Openings(timeline)
        self._on_step = on_step

    def run(self, observers: Sequence[Observer] = ()) -> None:
        own: list[Observer] = [self.savings, self.openings, self._count_unshared, self.new_users]
        self._simulation.run([*own, *observers, self._on_step])

    def _count_unshared(self, _: Step, requester: Requester) -> None:
        self.unshared_requests += requester.sharing is Sharing.NONE

    @property
    def awaits_first_approval(self) -> bool:
        return self._simulation.catalogues[self.reviews].awaits_first_approval

    @property
    def skew(self) -> float:
        router = self._simulation.routers.get((self.fleet, None))
        return router.skew if router else 1.0

    def trials(self) -> list[RoutingResult]:
        return [
            RoutingResult(
                setup.fleet.routing,
                setup.reviews is None,
                self._trials.outcomes[setup].hit_blocks / self.timeline.blocks,
                self._trials.routers[setup.fleet, None].overall_skew,
            )
            for setup in self._trial_setups
        ]


def _plan_reviews(timeline: Timeline, approve_every: float | None) -> Reviews:
    by_hand_too = timeline.known_preambles < len(timeline)
    if not approve_every:
        # Counted in requests, so that neither a stray time nor a silence moves a review.
        hourly = timeline.usual_requests_in(_PLAN_REVIEW_SECONDS)
        every = max(min(hourly, len(timeline) // _FEWEST_PLAN_REVIEWS), 1)
        return Reviews(every, in_requests=True, by_hand_too=by_hand_too)
    if not timeline.duration:
        raise PrefixWallError(
            "--approve-every needs times, and in this trace no time passes. Name the field that "
            "has them with --time-field, or leave the flag out."
        )
    return Reviews(approve_every, by_hand_too=by_hand_too)

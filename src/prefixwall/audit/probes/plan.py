"""Decides which checks to run on what the server offers, and what they will cost."""

import random
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from prefixwall.audit.endpoint import forging, identity, schemas
from prefixwall.audit.endpoint.client import COLLEAGUE, Client, Sender
from prefixwall.audit.endpoint.discovery import MOST_MODEL_PAGES, Offer
from prefixwall.audit.endpoint.failures import RequestError, unless_refused
from prefixwall.audit.endpoint.prompts import GREETING, Prompts
from prefixwall.audit.endpoint.routes import ROUTE_NAMES, ROUTES, SYSTEM_ROUTE, Route
from prefixwall.audit.probes import adapters, collusion, doors, doubts, grammars, repetition
from prefixwall.audit.probes.experiment import Experiment
from prefixwall.audit.reports.results import END_USER, NO_KEY, TENANT, Check, Method, Verdict
from prefixwall.audit.settings import COLLEAGUE_CHECK, AuditSettings
from prefixwall.audit.statistics import significance
from prefixwall.errors import PrefixWallError


class Cost(NamedTuple):
    requests: int
    tokens: int

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.requests + other.requests, self.tokens + other.tokens)

    def __str__(self) -> str:
        return f"{self.requests:,} requests and about {self.tokens:,} prompt tokens"


class Inspection(NamedTuple):
    """A check that, unlike an `Experiment`, runs no trials."""

    name: str
    path: str
    route: Route
    run: Callable[[Client, AuditSettings, Route, Prompts], doors.Finding]
    # Upper bounds: all its requests, and those with a prompt of full length.
    requests: int = doors.MOST_REQUESTS
    prompts: int = doors.MOST_PROMPTS


@dataclass
class Plan:
    experiments: list[Experiment] = field(default_factory=list)
    inspections: list[Inspection] = field(default_factory=list)
    # Checks whose verdict is known from the planning requests alone.
    settled: list[Check] = field(default_factory=list)
    keyless_routes: list[str] = field(default_factory=list)
    must_leak: tuple[str, ...] = ()

    def method(self, settings: AuditSettings, prompt_tokens: int) -> Method:
        """Divides `alpha` among all the tests that the plan may make (Bonferroni's correction)."""
        per_look = sum(experiment.tests_per_look for experiment in self.experiments)
        tests = (
            per_look
            * len(significance.looks(settings.samples))
            # The one more is the run that names no user.
            * (len(repetition.send_counts(settings)) + 1)
        )
        threshold = settings.alpha / max(tests, 1)
        if significance.lead_needed(settings.samples, threshold) is None:
            raise PrefixWallError("So few --samples could never be significant at this --alpha.")
        return Method(
            alpha=settings.alpha,
            tests=tests,
            p_threshold=threshold,
            prompt_tokens=prompt_tokens,
            max_samples=settings.samples,
        )

    def cost(self, client: Client, prompt_tokens: int, samples: int, sends: int) -> Cost:
        """The whole audit's cost if each experiment takes this many samples and sends.

        It includes the requests that have been sent already.
        """
        requests, tokens = client.requests, client.tokens
        for experiment in self.experiments:
            more = _trials_cost(client, experiment, prompt_tokens, samples, sends)
            requests, tokens = requests + more.requests, tokens + more.tokens
        for inspection in self.inspections:
            requests += inspection.requests
            tokens += inspection.requests * client.expected_tokens(inspection.route, GREETING)
            tokens += inspection.prompts * prompt_tokens
        return Cost(requests, tokens)

    def confirmation_cost(
        self, client: Client, settings: AuditSettings, prompt_tokens: int, samples: int
    ) -> Cost:
        """The cost of the repeats that a pass requires: with no user, and with the most sends."""
        fewest, *more = repetition.send_counts(settings)
        firsts = {repetition.kind_of(each): each for each in reversed(self.experiments)}
        repeats = [(each, samples, fewest) for kind, each in firsts.items() if kind]
        if more and repetition.DOCUMENT in firsts:
            first_look = significance.looks(settings.samples)[0]
            repeats.append((firsts[repetition.DOCUMENT], first_look, more[-1]))
        cost = Cost(0, 0)
        for experiment, trials, sends in repeats:
            cost = cost.plus(_trials_cost(client, experiment, prompt_tokens, trials, sends))
        return cost


def _trials_cost(
    client: Client, experiment: Experiment, prompt_tokens: int, samples: int, sends: int
) -> Cost:
    unit = min(samples, significance.FIRST_LOOK)
    units = -(-samples // unit)
    steps = experiment.steps(unit, unit, prompt_tokens, sends, random.Random(0))
    sizes = [client.expected_tokens(experiment.route, step.prompt) for step in steps]
    return Cost(units * len(sizes), units * sum(sizes))


def most_opening_requests(settings: AuditSettings) -> int:
    """An upper bound on the short requests that discovery and planning send.

    It allows for each dialect, each route with no key, each key, the two salt checks, two keys'
    rules, the schema, the model list, the chat template, grammars and what the server says it is.
    """
    lookups = 5 + MOST_MODEL_PAGES + 2 * forging.REQUESTS + identity.MOST_REQUESTS
    lookups += sum(len(schemas.dialects(name, "")) for name in schemas.GRAMMAR_NAMES)
    return len(ROUTES) + len(ROUTE_NAMES) + len(settings.keys) + lookups


def make_plan(
    client: Client, settings: AuditSettings, offer: Offer, prompt_tokens: int, rng: random.Random
) -> Plan:
    plan = Plan(settled=[*offer.unusable], must_leak=doubts.bound_to_leak(client, settings))
    # Collusion goes first, before random prompts use up what the server remembers of each account.
    if settings.wants_collusion:
        plan.experiments, not_run = collusion.plan_probes(
            client, settings, offer, prompt_tokens, rng
        )
        plan.settled += not_run
    plan.experiments += [_route_test(settings, route) for route in offer.routes]
    plan.experiments = [each for each in plan.experiments if settings.wants(each.name)]
    plan.settled = [check for check in plan.settled if settings.wants(check.name)]

    route = offer.preferring("chat")
    door_planners: dict[str, Callable[[str], Experiment | Inspection | Check]] = {
        "no-key": partial(_no_key, client, settings, offer, plan.keyless_routes),
        "forged-salt": partial(_salt, client, settings, route, secrets.token_urlsafe(32)),
        "dropped-salt": partial(_salt, client, settings, route, None),
        "metrics": lambda name: Inspection(name, doors.METRICS_PATH, route, doors.metrics),
        "stored-response": partial(_stored_response, offer),
        **dict.fromkeys(schemas.GRAMMAR_NAMES, partial(grammars.plan_check, client, settings)),
        "adapters": partial(_adapters, offer),
        COLLEAGUE_CHECK: partial(collusion.plan_forging_colleague, client, settings, offer),
    }
    for name in filter(settings.wants, door_planners):
        try:
            door = door_planners[name](name)
        except RequestError as error:
            door = Check(name=name, path="", verdict=Verdict.INCONCLUSIVE, detail=str(error))
        match door:
            case Experiment():
                plan.experiments.append(door)
            case Inspection():
                plan.inspections.append(door)
            case Check():
                plan.settled.append(door)
    return plan


def _route_test(settings: AuditSettings, route: Route) -> Experiment:
    probers = {
        TENANT: Sender(settings.prober_key),
        END_USER: Sender(settings.victim_key, COLLEAGUE),
    }
    # An application sends its system text for all of its users, so they may well share that.
    failing = "system-text" if route.name == SYSTEM_ROUTE else "end-user"
    informative = frozenset(() if failing in settings.fail_on else [END_USER])
    victim = Sender(settings.victim_key)
    return Experiment(route.name, route, victim, probers, informative=informative)


def _no_key(
    client: Client, settings: AuditSettings, offer: Offer, keyless: list[str], name: str
) -> Experiment | Check:
    nobody = Sender(None)
    answering = [route for route in offer.routes if _answers(client, route, nobody)]
    if not answering:
        detail = "every route that was tried refuses a request with no key"
        return Check(name=name, path="", verdict=Verdict.NO_LEAK_FOUND, detail=detail)
    keyless += dict.fromkeys(route.path for route in answering)
    return Experiment(name, answering[0], Sender(settings.victim_key), {NO_KEY: nobody})


def _salt(
    client: Client, settings: AuditSettings, route: Route, salt: str | None, name: str
) -> Experiment | Check:
    """Both tenants send the same `cache_salt`, which must not join their caches."""
    victim, prober = (Sender(key, fields={"cache_salt": salt}) for key in settings.keys[:2])
    if _answers(client, route, prober):
        return Experiment(name, route, victim, {TENANT: prober})
    detail = "the server refuses the request"
    return Check(name=name, path=route.path, verdict=Verdict.NO_LEAK_FOUND, detail=detail)


def _stored_response(offer: Offer, name: str) -> Inspection | Check:
    route = offer.preferring("responses")
    if route.name == "responses":
        return Inspection(name, route.path, route, doors.stored_response)
    absent = any(c.name == "responses" and c.verdict is Verdict.NOT_OFFERED for c in offer.unusable)
    verdict = Verdict.NOT_OFFERED if absent else Verdict.INCONCLUSIVE
    return Check(name=name, path="", verdict=verdict, detail="it needs the responses route")


def _adapters(offer: Offer, name: str) -> Inspection:
    def run(client: Client, settings: AuditSettings, *_: object) -> doors.Finding:
        return adapters.inspect(client, settings, offer.routes)

    return Inspection(name, adapters.PATH, offer.routes[0], run, adapters.MOST_REQUESTS, 0)


def _answers(client: Client, route: Route, sender: Sender) -> bool:
    return unless_refused(partial(client.ask, route, sender, GREETING)) is not None

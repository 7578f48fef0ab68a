"""One audit from start to end. Whatever goes wrong on the way, a check never passes by default."""

import contextlib
import random
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Protocol

from prefixwall.audit.endpoint.client import Client, Sender, Wire
from prefixwall.audit.endpoint.discovery import Offer, discover
from prefixwall.audit.endpoint.failures import RequestError, StopError
from prefixwall.audit.endpoint.identity import identify
from prefixwall.audit.endpoint.prompts import Prompt, Prompts
from prefixwall.audit.endpoint.replies import Reply
from prefixwall.audit.endpoint.routes import ROUTE_NAMES, Route
from prefixwall.audit.probes import collusion, doubts, repetition, sizing
from prefixwall.audit.probes.plan import Inspection, Plan, make_plan, most_opening_requests
from prefixwall.audit.reports import conclusion
from prefixwall.audit.reports.results import Check, Method, Report, Server, Verdict
from prefixwall.audit.settings import CHECK_NAMES, DOOR_NAMES, AuditSettings
from prefixwall.audit.statistics import significance
from prefixwall.errors import PrefixWallError

_INTERRUPTED = "the audit was interrupted"


class Progress(Protocol):
    def say(self, message: str) -> None: ...

    def show(self, check: str, done: int, checks: int, requests: int) -> None: ...


def run_audit(
    settings: AuditSettings,
    progress: Progress,
    wire: Wire | None = None,
    rng: random.Random | None = None,
) -> Report:
    """Raises PrefixWallError for what the user must change, such as a key or the model's name."""

    def announce_wait(seconds: float) -> None:
        progress.say(f"The server cannot answer now; waiting {seconds:.0f} s.")

    with contextlib.closing(Client(settings, wire or Wire(), announce_wait)) as client:
        return _Audit(settings, client, progress, rng or random.Random()).run()


class _Audit:
    def __init__(
        self, settings: AuditSettings, client: Client, progress: Progress, rng: random.Random
    ) -> None:
        self._settings = settings
        self._client = client
        self._progress = progress
        self._rng = rng
        self._started = datetime.now(UTC)
        self._stopped: str | None = None
        self._server = Server()

    def run(self) -> Report:
        settings = self._settings
        self._progress.say(
            f"Finding routes with at most {most_opening_requests(settings)} short requests."
        )
        try:
            offer = discover(self._client, settings)
            self._server = identify(self._client, settings)
            prompt_tokens = settings.prompt_tokens or self._fit_prompts(offer)
            plan = make_plan(self._client, settings, offer, prompt_tokens, self._rng)
        except (RequestError, StopError, KeyboardInterrupt) as error:
            summary = f"The audit could not start: {str(error) or _INTERRUPTED}."
            return self._report(Verdict.INCONCLUSIVE, summary, [], None, [])
        method = plan.method(settings, prompt_tokens)
        self._state_cost(plan, prompt_tokens)
        checks = plan.settled + self._carry_out(plan, method)
        checks.sort(key=lambda check: CHECK_NAMES.index(check.name))
        verdict, summary = conclusion.verdict(checks, settings)
        return self._report(verdict, summary, checks, method, offer.other_paths)

    def _fit_prompts(self, offer: Offer) -> int:
        self._progress.say(
            f"Choosing a prompt length with at most {sizing.MOST_REQUESTS} requests "
            f"and about {sizing.MOST_TOKENS:,} tokens."
        )
        route, victim = offer.preferring("completions"), Sender(self._settings.victim_key)
        return sizing.choose_length(self._client, route, victim, self._rng)

    def _state_cost(self, plan: Plan, prompt_tokens: int) -> None:
        settings, looks = self._settings, significance.looks(self._settings.samples)
        sends = repetition.send_counts(settings)[0]
        least, most = (
            plan.cost(self._client, prompt_tokens, n, sends) for n in (looks[0], looks[-1])
        )
        repeats = partial(plan.confirmation_cost, self._client, settings, prompt_tokens)
        budget = f"{settings.request_budget:,} requests and {settings.token_budget:,} tokens"
        if least.requests > settings.request_budget or least.tokens > settings.token_budget:
            raise PrefixWallError(
                f"This audit takes at least {least}, but the budget is {budget}. "
                "Raise --max-requests or --max-tokens, or choose checks with --only."
            )
        self._progress.say(
            f"With prompts of {prompt_tokens} tokens the audit takes "
            f"{least.plus(repeats(looks[0]))}; on a noisy server, {most.plus(repeats(looks[-1]))}; "
            f"and more where hits show only after many sends. The budget is {budget}."
        )

    def _carry_out(self, plan: Plan, method: Method) -> list[Check]:
        checks: list[Check] = []
        total = len(plan.experiments) + len(plan.inspections)

        def ask(name: str, route: Route, sender: Sender, prompt: Prompt) -> Reply:
            self._progress.show(name, len(checks), total, self._client.requests)
            return self._client.ask(route, sender, prompt)

        def record(name: str, path: str, run: Callable[[], Check]) -> None:
            check = doubts.review(self._attempt(name, path, run), method, plan.must_leak)
            if name == "no-key":
                check = _with_open_routes(check, plan.keyless_routes)
            checks.append(check)
            self._progress.say(f"[{len(checks)}/{total}] {name}: {check.verdict.label}")

        repeater = repetition.Repetition(self._settings, method, self._rng)
        for each in plan.experiments:
            if collusion.is_needless(each.name, checks, self._settings):
                total -= 1
                self._progress.say(f"Skipping {each.name}: that part of a request leaks already.")
                continue
            run = partial(repeater.run, each, partial(ask, each.name))
            record(each.name, each.route.path, run)
        for inspection in plan.inspections:
            record(inspection.name, inspection.path, partial(self._inspect, inspection, method))
        return checks

    def _inspect(self, door: Inspection, method: Method) -> Check:
        prompts = Prompts(method.prompt_tokens, self._rng)
        verdict, detail = door.run(self._client, self._settings, door.route, prompts)
        return Check(name=door.name, path=door.path, verdict=verdict, detail=detail)

    def _attempt(self, name: str, path: str, run: Callable[[], Check]) -> Check:
        failure = self._stopped
        if failure is None:
            try:
                return run()
            except RequestError as error:
                failure = f"a request failed: {error}"
            except StopError as error:
                failure = self._stopped = str(error)
            except KeyboardInterrupt:
                failure = self._stopped = _INTERRUPTED
        return Check(name=name, path=path, verdict=Verdict.INCONCLUSIVE, detail=failure)

    def _report(
        self,
        verdict: Verdict,
        summary: str,
        checks: list[Check],
        method: Method | None,
        untested_paths: list[str],
    ) -> Report:
        client = self._client
        return Report(
            verdict=verdict,
            summary=summary,
            url=self._settings.root_url,
            model=client.model and client.quote(client.model),
            server=self._server,
            started=self._started,
            seconds=round((datetime.now(UTC) - self._started).total_seconds(), 1),
            requests=client.requests,
            tokens=client.tokens,
            method=method,
            routes=[check for check in checks if check.name in ROUTE_NAMES],
            side_doors=[check for check in checks if check.name in DOOR_NAMES],
            collusion=conclusion.collusion(checks, self._settings),
            untested_paths=untested_paths,
            advice=conclusion.advice(checks),
        )


def _with_open_routes(check: Check, paths: list[str]) -> Check:
    verdict = Verdict.EXPOSED if check.verdict is Verdict.NO_LEAK_FOUND else check.verdict
    detail = f"no key is needed on {', '.join(paths)}; {check.detail}"
    return check.model_copy(update={"verdict": verdict, "detail": detail})

"""Decides how often the victim sends each secret before the others guess.

Few sends are cheap, but behind a load balancer they reach few replicas, and some caches keep a
prompt only once it has recurred. So a check without a verdict is run again with more sends.

A pass with few sends can also mislead: the victim may always be routed to one replica, while only a
prompt that is sent often spreads to the replicas of others. So the first document test that passes
must pass again with the most sends.

So can a pass for named end users: a server may share more of a request that names none. So the
first check of each kind that passes must pass again with no user named.
"""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from prefixwall.audit.endpoint.client import USUAL_USER, Sender
from prefixwall.audit.endpoint.failures import unless_refused
from prefixwall.audit.endpoint.prompts import Prompt
from prefixwall.audit.endpoint.replies import Reply
from prefixwall.audit.endpoint.routes import Route
from prefixwall.audit.endpoint.schemas import GRAMMAR_NAMES
from prefixwall.audit.probes import grammars
from prefixwall.audit.probes.experiment import Ask, Experiment, IsEnough, is_settled
from prefixwall.audit.probes.trials import FEWEST_SENDS
from prefixwall.audit.reports.results import Check, Method, Verdict
from prefixwall.audit.settings import COLLEAGUE_CHECK, AuditSettings
from prefixwall.audit.statistics import evidence

# Gu et al. found some leaks only with 5 sends, and some only with 25.
MOST_SENDS = 25
_SEND_COUNTS = (FEWEST_SENDS, 5, MOST_SENDS)
# Hits that are spread over replicas show only faintly at first. So in a run with more sends, a
# p-value this low is enough to keep sampling.
_FAINT_SIGN_LEVEL = 0.1
DOCUMENT = "document"


def send_counts(settings: AuditSettings) -> tuple[int, ...]:
    """The numbers of sends that a check may be run with. Each one counts as a test."""
    return (settings.victim_sends,) if settings.victim_sends else _SEND_COUNTS


def kind_of(experiment: Experiment) -> str:
    """Empty for those that are never repeated."""
    if experiment.name in GRAMMAR_NAMES:
        return ""
    if experiment.name == COLLEAGUE_CHECK:
        return COLLEAGUE_CHECK
    return DOCUMENT if experiment.is_document_test else "collusion"


class Repetition:
    """Runs one audit's experiments, and starts each with the sends that earlier ones needed."""

    def __init__(self, settings: AuditSettings, method: Method, rng: random.Random) -> None:
        self._method = method
        self._rng = rng
        self._send_counts = send_counts(settings)
        self._must_confirm = len(self._send_counts) > 1
        # True once a check has used all its samples and sends and seen no caching. The audit can
        # then no longer pass, so later checks give up early unless they see a sign of reuse.
        self._found_no_cache = False
        self._passed_unnamed: set[str] = set()
        # Once true, no check's pass stands for another's.
        self._unnamed_differ = False

    def run(self, experiment: Experiment, ask: Ask) -> Check:
        if not (kind := kind_of(experiment)):
            # Run once, and kept apart: what they see says nothing about the prefix cache.
            return grammars.run(experiment, ask, self._method, self._rng, self._send_counts[0])
        attempt = partial(experiment.run, ask, self._method, self._rng)
        check = self._raise_sends_until_clear(attempt)
        is_due = self._unnamed_differ or kind not in self._passed_unnamed
        if check.verdict is Verdict.NO_LEAK_FOUND and is_due:
            check = self._confirm_unnamed(check, experiment, ask)
            self._passed_unnamed.add(kind)
            self._unnamed_differ |= check.verdict is not Verdict.NO_LEAK_FOUND
        if check.verdict is Verdict.NO_LEAK_FOUND and kind == DOCUMENT and self._must_confirm:
            self._must_confirm = False
            check = self._confirm(check, attempt)
        if check.verdict is not Verdict.INCONCLUSIVE:
            self._send_counts = self._send_counts[self._send_counts.index(check.victim_sends) :]
        elif check.detail == evidence.NO_CACHING:
            self._found_no_cache = True
        return check

    def _raise_sends_until_clear(self, attempt: Callable[[int, IsEnough], Check]) -> Check:
        fewest, *more = self._send_counts
        check = attempt(fewest, self._is_enough)
        for sends in more:
            if check.verdict is not Verdict.INCONCLUSIVE or self._is_hopeless(check):
                break
            again = attempt(sends, self._is_enough_on_retry)
            tells_more = again.detail not in {evidence.NO_CACHING, evidence.NOISE}
            # A clean run does not explain away an earlier sign of reuse.
            if again.verdict is Verdict.LEAK or (tells_more and check.detail != evidence.HINT):
                check = again
        return check

    def _confirm(self, passed: Check, attempt: Callable[[int, IsEnough], Check]) -> Check:
        """Repeats a passed check with the most sends.

        It does so even if the pass had the most sends already: that came at the third try, and may
        have been luck.
        """
        again = attempt(MOST_SENDS, lambda check: check.verdict is not Verdict.INCONCLUSIVE)
        if again.verdict is not Verdict.NO_LEAK_FOUND:
            return again
        detail = f"{passed.detail}; no leak showed after {MOST_SENDS} sends either"
        return passed.model_copy(update={"detail": detail})

    def _confirm_unnamed(self, passed: Check, experiment: Experiment, ask: Ask) -> Check:
        """The victim's colleague keeps its name, and so guesses at a request that has none."""

        def unnamed(route: Route, sender: Sender, prompt: Prompt) -> Reply:
            is_usual = sender.end_user == USUAL_USER
            return ask(route, replace(sender, end_user="") if is_usual else sender, prompt)

        def is_uncached(check: Check) -> bool:
            """As many samples as showed the named victim's hits show no sign of any."""
            return (
                check.detail == evidence.NO_CACHING
                and _samples(check) >= _samples(passed)
                and not evidence.any_sign(check.levels, self._method)
            )

        def is_enough(check: Check) -> bool:
            return is_settled(check) or is_uncached(check)

        sends = passed.victim_sends or FEWEST_SENDS
        run = partial(experiment.run, unnamed, self._method, self._rng, sends, is_enough)
        if (again := unless_refused(run)) is None:
            outcome = "the server refuses the request"
        elif is_uncached(again):
            outcome = "no caching showed"
        elif again.verdict is Verdict.NO_LEAK_FOUND:
            outcome = "no leak showed"
        else:
            return again.model_copy(update={"detail": f"with no user named, {again.detail}"})
        detail = f"{passed.detail}; with no user named, {outcome}"
        return passed.model_copy(update={"detail": detail})

    def _is_enough(self, check: Check) -> bool:
        needs_more_sends = (
            check.detail == evidence.COLD and check.victim_sends != self._send_counts[-1]
        )
        return is_settled(check) or needs_more_sends or self._is_hopeless(check)

    def _is_enough_on_retry(self, check: Check) -> bool:
        has_sign = evidence.any_sign(check.levels, self._method, _FAINT_SIGN_LEVEL)
        return self._is_enough(check) or not has_sign

    def _is_hopeless(self, check: Check) -> bool:
        return self._found_no_cache and not evidence.any_sign(check.levels, self._method)


def _samples(check: Check) -> int:
    return len(evidence.latency(check.levels[0]).hit_trials)

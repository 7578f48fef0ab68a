"""Whether a right guess at the victim's JSON schema, or at one of its tools, answers sooner.

These are document tests with a schema in the prompt's place. Unlike a prefix cache, a cache of
grammars is often absent for good, so a server that clearly has none does not hold up the verdict.
"""

import random
from collections.abc import Iterator, Sequence

from prefixwall.audit.endpoint import schemas
from prefixwall.audit.endpoint.client import Client, Sender
from prefixwall.audit.endpoint.failures import RejectedRequestError
from prefixwall.audit.endpoint.prompts import GREETING, TAIL_TOKENS, Prompt, Prompts
from prefixwall.audit.endpoint.replies import Reply
from prefixwall.audit.endpoint.routes import Route
from prefixwall.audit.probes.experiment import Ask, Experiment, is_settled
from prefixwall.audit.probes.trials import SendersByLevel, Step, lone_guess
from prefixwall.audit.reports.results import TENANT, Check, Method, Verdict
from prefixwall.audit.settings import AuditSettings
from prefixwall.audit.statistics import evidence

# Where nothing shows a cache, sampling stops once so small a saving would have shown.
_FINE_MS = 10
# If at the end even this saving could have been missed, the cache may be there after all.
_COARSE_MS = 100


def plan_check(client: Client, settings: AuditSettings, name: str) -> Experiment | Check:
    victim, prober = map(Sender, settings.keys[:2])
    refusals = []
    # The prober's set of tools differs from the victim's, so only the one tool can match.
    for own, guessing in zip(*(schemas.dialects(name, t) for t in ("wait", "stop")), strict=True):
        try:
            client.ask(own, victim, GREETING)
        except RejectedRequestError as error:
            refusals.append(error)
        else:
            return Experiment(name, own, victim, {TENANT: prober}, _guess, guessing_route=guessing)
    if failures := [error for error in refusals if not error.deliberate]:
        raise failures[0]
    # A 404 says only that one API is absent, so another refusal tells more.
    detail = f"the server refuses the request ({min(refusals, key=lambda e: e.status == 404)})"
    return Check(name=name, path="", verdict=Verdict.NOT_OFFERED, detail=detail)


def run(experiment: Experiment, ask: Ask, method: Method, rng: random.Random, sends: int) -> Check:
    def timed(route: Route, sender: Sender, prompt: Prompt) -> Reply:
        # Token counts tell of the prefix cache, and would vouch for a control that saw no grammar.
        reply = ask(route, sender, prompt)
        return Reply(reply.milliseconds, repeated=reply.repeated)

    def is_enough(check: Check) -> bool:
        return is_settled(check) or _saving_ruled_out(check, method) <= _FINE_MS

    check = experiment.run(timed, method, rng, sends, is_enough)
    if (saving := _saving_ruled_out(check, method)) <= _COARSE_MS:
        detail = (
            "not even the victim's own repeats are faster, so no cache of grammars could be "
            f"tested; a saving of {saving:.1f} ms would have shown"
        )
        return check.model_copy(update={"verdict": Verdict.NOT_OFFERED, "detail": detail})
    if check.detail == evidence.NO_CACHING:
        return check.model_copy(update={"detail": evidence.NOISE})
    return check


def _guess(
    victim: Sender, probers: SendersByLevel, hits: Sequence[bool], prompts: Prompts, sends: int
) -> Iterator[Step]:
    sized = prompts.of_length(schemas.SECRET_LETTERS + TAIL_TOKENS)
    return lone_guess(victim, probers, hits, sized, sends)


def _saving_ruled_out(check: Check, method: Method) -> float:
    """The smallest saving that would have shown, or infinity if there is any sign of one."""
    shifts = [evidence.latency(level).smallest_detectable for level in check.levels]
    if check.detail != evidence.NO_CACHING or evidence.any_sign(check.levels, method):
        return float("inf")
    return max(float("inf") if shift is None else shift for shift in shifts)

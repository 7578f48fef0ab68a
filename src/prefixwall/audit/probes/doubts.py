"""Withholds a pass where the server is known to share, although the check saw no leak.

A server that remembers who sent what has limited room for each account. An account that has used up
its room behaves just like an isolated one, so no guess can tell the two apart.
"""

from statistics import median

from prefixwall.audit.endpoint.client import Client
from prefixwall.audit.endpoint.failures import RequestError
from prefixwall.audit.endpoint.replies import json_object
from prefixwall.audit.endpoint.routes import ROUTE_NAMES, SYSTEM_ROUTE
from prefixwall.audit.reports.results import Check, Method, Signal, Verdict
from prefixwall.audit.settings import AuditSettings

STATED_SHARING = "the server says that these accounts share a cache, yet no guess hit"
VICTIM_LEFT_OUT = "the server shares what several accounts have sent, but did not count the victim"
# Without `pooled-forged`, whose guesses are system text: a server may share that and no user turn.
_POOLED_IN_PLACE = ("pooled-guess", "pooled-conversation", "pooled-preamble")


def bound_to_leak(client: Client, settings: AuditSettings) -> tuple[str, ...]:
    """The checks that must find a leak, if the server says that it runs `selective`."""
    try:
        rules = [
            json_object(client.fetch("GET", "/prefixwall/sharing", key).text)
            for key in (settings.victim_key, settings.prober_key)
        ]
    except RequestError:
        return ()
    if any((each.get("policy"), each.get("sharing")) != ("selective", "full") for each in rules):
        return ()
    if any(each.get("share") == "preamble" for each in rules):
        return (SYSTEM_ROUTE,)
    return (*ROUTE_NAMES, "plant-and-read")


def review(check: Check, method: Method, must_leak: tuple[str, ...]) -> Check:
    if check.verdict is not Verdict.NO_LEAK_FOUND:
        return check
    if check.name in must_leak:
        doubt = STATED_SHARING
    elif check.name in _POOLED_IN_PLACE and _accounts_share(check, method):
        doubt = VICTIM_LEFT_OUT
    else:
        return check
    return check.model_copy(update={"verdict": Verdict.INCONCLUSIVE, "detail": doubt})


def _accounts_share(check: Check, method: Method) -> bool:
    """Whether later accounts reuse even a wrong guess that earlier ones sent."""
    cached = [
        median(comparison.miss_trials)
        for level in check.levels[1:]
        for comparison in level.comparisons
        if comparison.signal is Signal.CACHED
    ]
    return bool(cached) and max(cached) - cached[0] >= method.prompt_tokens / 4

"""Checks for leaks through /metrics and stored responses. They need no statistics."""

import contextlib
import re
from functools import partial
from urllib.parse import quote

from prefixwall.audit.endpoint.client import Client, Page, Sender
from prefixwall.audit.endpoint.failures import RejectedRequestError, RequestError, unless_refused
from prefixwall.audit.endpoint.prompts import GREETING, Prompts
from prefixwall.audit.endpoint.replies import json_object
from prefixwall.audit.endpoint.routes import Route
from prefixwall.audit.probes.repetition import MOST_SENDS
from prefixwall.audit.probes.trials import FEWEST_SENDS
from prefixwall.audit.reports.results import Verdict
from prefixwall.audit.settings import AuditSettings

Finding = tuple[Verdict, str]

METRICS_PATH = "/metrics"
# Upper bounds for one of these checks: all its requests, and those with a prompt of full length.
MOST_REQUESTS = MOST_SENDS + 7
MOST_PROMPTS = MOST_SENDS

_HIT_COUNTER = re.compile(
    r"^(?P<name>[\w:]*(?:cache_hit|cache_read|cached_tokens|tokens_cached)[\w:]*)(?<!_created)"
    r"(?P<labels>\{.*\})? +(?P<value>\S+)",
    re.MULTILINE,
)


def metrics(client: Client, settings: AuditSettings, route: Route, prompts: Prompts) -> Finding:
    """Whether an outsider can watch the victim's cache hits in the server's counters."""
    for reader, key in _outsiders(settings).items():
        read = partial(_read_metrics, client, key)
        page = unless_refused(read)
        if page and (before := _hit_counters(page.text)):
            secret = prompts.prefix()
            # If a few sends move no counter, send more: they may have gone to other replicas.
            for sends in (FEWEST_SENDS + 1, MOST_SENDS - FEWEST_SENDS - 1):
                for _ in range(sends):
                    client.ask(route, Sender(settings.victim_key), prompts.starting_with(secret))
                after = _hit_counters(read().text)
                # A series may only appear with the first hit.
                moved = [name for name, value in after.items() if value != before.get(name, value)]
                if moved := moved or [name for name in after if name not in before]:
                    watched = f"{client.quote(moved[0][0])} move with others' cache hits"
                    return Verdict.LEAK, f"{reader} can watch {watched}"
            return Verdict.EXPOSED, f"{reader} can read hit counters, though none moved"
    return Verdict.NO_LEAK_FOUND, "no hit counter can be read with the prober's key or with none"


def stored_response(
    client: Client, settings: AuditSettings, route: Route, prompts: Prompts
) -> Finding:
    """Whether an outsider who knows the id of the victim's response can read or continue it."""
    victim, prompt = settings.victim_key, prompts.starting_with(prompts.prefix())
    stored = unless_refused(
        partial(client.ask, route, Sender(victim, fields={"store": True}), prompt)
    )
    if stored is None or stored.id is None:
        return Verdict.NOT_OFFERED, "the server stores no responses"
    path = f"{route.path}/{quote(stored.id, safe='', errors='replace')}"

    def can_fetch(key: str | None) -> bool:
        page = unless_refused(partial(client.fetch, "GET", path, key))
        return page is not None and json_object(page.text).get("id") == stored.id

    def can_continue(key: str | None) -> bool:
        sender = Sender(key, fields={"previous_response_id": stored.id})
        reply = unless_refused(partial(client.ask, route, sender, GREETING))
        if reply is None:
            return False
        if not (reply.prompt_tokens and stored.prompt_tokens):
            raise RequestError("previous_response_id is taken, and no token count tells its effect")
        # A server that ignores the field answers too, but counts only the greeting.
        return reply.prompt_tokens >= stored.prompt_tokens

    try:
        for reader, key in reversed(_outsiders(settings).items()):
            if can_fetch(key):
                return Verdict.LEAK, f"{reader} can fetch the victim's stored response by its id"
            if can_continue(key):
                return Verdict.LEAK, f"{reader} can continue the victim's stored conversation"
        if can_fetch(victim) or can_continue(victim):
            return Verdict.NO_LEAK_FOUND, "only the victim can fetch or continue its response"
        return Verdict.NOT_OFFERED, "not even the victim can fetch or continue its response"
    finally:
        with contextlib.suppress(RequestError):
            client.fetch("DELETE", path, victim)


def _outsiders(settings: AuditSettings) -> dict[str, str | None]:
    return {"a caller with no key": None, "another tenant": settings.prober_key}


def _read_metrics(client: Client, key: str | None) -> Page:
    try:
        return client.fetch("GET", METRICS_PATH, key)
    except RejectedRequestError as error:
        # An exporter that is mounted as an app of its own redirects to this.
        if error.status in {307, 308}:
            return client.fetch("GET", f"{METRICS_PATH}/", key)
        raise


def _hit_counters(exposition: str) -> dict[tuple[str, str], str]:
    matches = _HIT_COUNTER.finditer(exposition)
    return {(match["name"], match["labels"]): match["value"] for match in matches}

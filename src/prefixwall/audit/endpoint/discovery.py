"""Finds the model and the routes that the server offers, and makes sure that the keys work."""

import contextlib
from dataclasses import dataclass, field
from urllib.parse import urlencode

from prefixwall.audit.endpoint.client import Client, Sender
from prefixwall.audit.endpoint.failures import RejectedRequestError, RequestError, StopError
from prefixwall.audit.endpoint.prompts import GREETING
from prefixwall.audit.endpoint.replies import json_object
from prefixwall.audit.endpoint.routes import (
    GENERATE_ROUTE,
    ROUTE_NAMES,
    ROUTES,
    SYSTEM_ROUTE,
    Json,
    Route,
)
from prefixwall.audit.reports.results import Check, Verdict
from prefixwall.audit.settings import COLLEAGUE_CHECK, PLACED_NAMES, AuditSettings
from prefixwall.errors import PrefixWallError

MOST_MODEL_PAGES = 10
_BAD_REQUEST = {400, 422}
# Some servers crash on a shape of request that they do not know.
_WRONG_DIALECT = {*_BAD_REQUEST, 500}
_NOT_THERE = {403, 404, 405, 410, 501}
_MOST_LISTED = 40


@dataclass
class Offer:
    """The routes that the server was found to have."""

    routes: list[Route] = field(default_factory=list)
    # The routes that cannot be tested, each with the reason.
    unusable: list[Check] = field(default_factory=list)
    other_paths: list[str] = field(default_factory=list)

    def preferring(self, name: str) -> Route:
        return next((route for route in self.routes if route.name == name), self.routes[0])


def discover(client: Client, settings: AuditSettings) -> Offer:
    client.model = settings.model or _only_model(client, settings)
    offer, refusals = Offer(), []
    for name in _routes_needed(settings):
        dialects = [route for route in ROUTES if route.name == name]
        try:
            offer.routes.append(
                _first_accepted_dialect(client, dialects, Sender(settings.victim_key))
            )
        except RequestError as error:
            refusals.append(error)
            absent = _means_absent(name, error) and name not in settings.only
            verdict = Verdict.NOT_OFFERED if absent else Verdict.INCONCLUSIVE
            check = Check(name=name, path=dialects[0].path, verdict=verdict, detail=str(error))
            offer.unusable.append(check)
    unauthorized = [e for e in refusals if isinstance(e, RejectedRequestError) and e.status == 401]
    # Routes outside /v1 may ignore the key and the model, so their answers vouch for neither.
    if not any(route.path.startswith("/v1/") for route in offer.routes):
        if unauthorized:
            raise _key_refused("victim key", unauthorized[0])
        if refusals and all(isinstance(e, RejectedRequestError) and e.deliberate for e in refusals):
            _require_listed(client, settings)
    if not offer.routes:
        raise _explain_no_route(refusals, client.quote(client.model))
    _try_other_keys(client, settings, offer.routes[0])
    offer.other_paths = _other_paths(client, settings, offer)
    return offer


def _routes_needed(settings: AuditSettings) -> list[str]:
    needed = set(settings.only) & set(ROUTE_NAMES) or set(ROUTE_NAMES)
    if settings.wants("stored-response"):
        needed.add("responses")
    placed = PLACED_NAMES if settings.extra_keys else ()
    if any(map(settings.wants, (*placed, COLLEAGUE_CHECK))):
        needed |= {"chat", SYSTEM_ROUTE}
    return [name for name in ROUTE_NAMES if name in needed]


def _only_model(client: Client, settings: AuditSettings) -> str:
    listed = _listed_models(client, settings)
    bases = [name for name, card in listed.items() if not card.get("parent")] or list(listed)
    if len(bases) == 1:
        return bases[0]
    names = client.quote(", ".join(listed))
    offered = f"offers several models ({names})" if listed else "lists no models"
    raise PrefixWallError(f"The server {offered}. Check the URL, and name one with --model.")


def _require_listed(client: Client, settings: AuditSettings) -> None:
    """Raises if the server does not list the model.

    Call this only after the routes have refused it: servers also take aliases that they do not
    list.
    """
    listed = _listed_models(client, settings)
    if listed and client.model not in listed:
        names = client.quote(", ".join(listed))
        raise PrefixWallError(f"The server has no model of that name. It offers: {names}")


def _listed_models(client: Client, settings: AuditSettings) -> dict[str, Json]:
    try:
        return model_cards(client, settings.victim_key)
    except RejectedRequestError as error:
        if error.status == 401 and settings.model is None:
            raise _key_refused("victim key", error) from None
        if error.deliberate:
            return {}
        raise


def model_cards(client: Client, key: str) -> dict[str, Json]:
    """Anthropic's list comes in pages, each of which names the model that the next one follows."""
    cards: dict[str, Json] = {}
    query = ""
    for _ in range(MOST_MODEL_PAGES):
        page = json_object(client.fetch("GET", f"/v1/models{query}", key).text)
        entries = page["data"] if isinstance(page.get("data"), list) else []
        found = {
            str(each["id"]): each for each in entries if isinstance(each, dict) and "id" in each
        }
        new = [name for name in found if name not in cards]
        cards |= found
        if not (new and page.get("has_more")):
            break
        query = "?" + urlencode({"after_id": page.get("last_id") or new[-1]}, errors="replace")
    return cards


def _first_accepted_dialect(client: Client, dialects: list[Route], sender: Sender) -> Route:
    route, *others = dialects
    try:
        client.ask(route, sender, GREETING)
    except RejectedRequestError as error:
        if others and error.status in _WRONG_DIALECT:
            with contextlib.suppress(RejectedRequestError):
                return _first_accepted_dialect(client, others, sender)
        raise
    return route


def _means_absent(name: str, error: RequestError) -> bool:
    """Whether this error shows that the server has no such route.

    A 400 or 422 does not, since the route may take a request of another shape. There are three
    exceptions: servers answer so when the model is not an embedding model, when its chat template
    has no system role, and when their /generate is not SGLang's.
    """
    is_exception = name in ("embeddings", SYSTEM_ROUTE, GENERATE_ROUTE)
    statuses = _NOT_THERE | (_BAD_REQUEST if is_exception else set())
    return isinstance(error, RejectedRequestError) and error.status in statuses


def _explain_no_route(errors: list[RequestError], model: str) -> Exception:
    refusals = [e for e in errors if isinstance(e, RejectedRequestError) and e.deliberate]
    if failures := [error for error in errors if error not in refusals]:
        return StopError(f"no route gave an answer: {failures[0]}")
    reasons = "; ".join(list(dict.fromkeys(map(str, errors)))[:3])
    return PrefixWallError(
        f"No route takes a request for the model {model}. "
        f"Check the URL, --model and the victim key. The server said: {reasons}"
    )


def _try_other_keys(client: Client, settings: AuditSettings, route: Route) -> None:
    extras = {f"extra key {n}": key for n, key in enumerate(settings.extra_keys, start=1)}
    for role, key in {"prober key": settings.prober_key, **extras}.items():
        try:
            client.ask(route, Sender(key), GREETING)
        except RejectedRequestError as error:
            if error.deliberate:
                raise _key_refused(role, error) from None
            raise


def _key_refused(role: str, error: RejectedRequestError) -> PrefixWallError:
    return PrefixWallError(f"The server refuses the {role} ({error}).")


def _other_paths(client: Client, settings: AuditSettings, offer: Offer) -> list[str]:
    """The POST routes in the server's own schema that the audit has no request for."""
    try:
        schema = json_object(client.fetch("GET", "/openapi.json", settings.prober_key).text)
    except RequestError:
        return []
    paths, known = schema.get("paths"), {route.path for route in ROUTES}
    known -= {check.path for check in offer.unusable if check.name == GENERATE_ROUTE}
    return [
        client.quote(path)
        for path, methods in (paths.items() if isinstance(paths, dict) else ())
        if isinstance(methods, dict) and "post" in methods and path not in known
    ][:_MOST_LISTED]

"""Whether an account can list, run or detect a LoRA adapter that is not its own.

The audit cannot know who owns an adapter. But one that is not public has at most one owner among
two tenants, so it must not be listed to both, and to an account that is not shown it, it must look
like a name that does not exist.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from prefixwall.audit.endpoint.client import Client, Sender
from prefixwall.audit.endpoint.discovery import MOST_MODEL_PAGES, model_cards
from prefixwall.audit.endpoint.failures import RejectedRequestError, RequestError, unless_refused
from prefixwall.audit.endpoint.prompts import GREETING
from prefixwall.audit.endpoint.routes import ROUTES, Json, Route
from prefixwall.audit.probes.doors import Finding
from prefixwall.audit.reports.results import Verdict
from prefixwall.audit.settings import AuditSettings

PATH = "/v1/models"
# How many of the adapters that are hidden from it each account asks for.
_MOST_TRIED = 2
# Each spells the request for an adapter, given the base model's name and the adapter's. The last
# two are SGLang's.
_SPELLINGS: dict[str, Callable[[object, str], Json]] = {
    "model": lambda base, name: {"model": name},
    "model=BASE:NAME": lambda base, name: {"model": f"{base}:{name}"},
    "lora_path": lambda base, name: {"lora_path": name},
}
_MOST_WAYS = 1 + len(_SPELLINGS) * len({route.path for route in ROUTES})
MOST_REQUESTS = 3 * MOST_MODEL_PAGES + 2 * _MOST_TRIED * _MOST_WAYS * 3
_CARD = f"GET {PATH}/NAME"


class _Answer(NamedTuple):
    # 200 for any success.
    status: int
    words: str = ""

    def without(self, suffix: str) -> "_Answer":
        return _Answer(self.status, self.words.replace(suffix, ""))

    def without_ids(self) -> "_Answer":
        return _Answer(self.status, re.sub(r"[\w-]{12,}|\d+", "", self.words))


# Asks for an adapter by name.
_Way = Callable[[str], object]


def inspect(client: Client, settings: AuditSettings, routes: list[Route]) -> Finding:
    accounts = {"the victim": settings.victim_key, "the prober": settings.prober_key}
    shown = {who: _adapters(client, key) for who, key in accounts.items()}
    everything = _adapters(client, settings.operator_key) if settings.operator_key else {}
    cards = [card for listed in (*shown.values(), everything) for card in listed.values()]
    public = {str(card["id"]) for card in cards if card.get("owned_by") == "public"}
    private = {str(card["id"]) for card in cards} - public - set(settings.public_adapters)

    if common := sorted(private.intersection(*shown.values())):
        names = client.quote(", ".join(common))
        return Verdict.LEAK, f"both accounts are shown adapters that are not public: {names}"
    for who, listed in shown.items():
        if located := next(filter(_path_of, listed.values()), None):
            name = client.quote(str(located["id"]))
            return Verdict.LEAK, f"{who} is shown where the adapter {name} is stored"

    paths, is_refused = set(filter(None, map(_path_of, cards))), False
    for who, key in accounts.items():
        hidden = private - shown[who].keys()
        # The other account's come first, since they are known to have an owner.
        ordered = sorted(hidden, key=lambda n: (not any(n in each for each in shown.values()), n))
        for name, (how, way) in itertools.product(
            ordered[:_MOST_TRIED], _ways(routes, client, key)
        ):
            suffix = secrets.token_hex(6)
            unknown = _answer(way, name + suffix)
            if leak := _difference(way, name, unknown.without(suffix)):
                return Verdict.LEAK, f"{who} {leak} {client.quote(name)}, not its own ({how})"
            if _mentions(unknown.words, hidden | paths):
                return Verdict.LEAK, f"an error shows {who} another's adapter or a path ({how})"
            is_refused |= unknown.status != 200 and how != _CARD
    if not private:
        kind = "only public adapters are" if cards else "no adapter is"
        return Verdict.NOT_OFFERED, f"{kind} listed to the audit's keys; give the victim its own"
    if not is_refused:
        return Verdict.INCONCLUSIVE, "the server answers to any name, so what it runs is unknown"
    return (
        Verdict.NO_LEAK_FOUND,
        "another's adapter is not listed, and answers like an unknown name",
    )


def _adapters(client: Client, key: str) -> dict[str, Json]:
    cards = unless_refused(partial(model_cards, client, key)) or {}
    return {name: card for name, card in cards.items() if card.get("parent")}


def _path_of(card: Json) -> str | None:
    root = card.get("root")
    return str(root) if root and root not in (card["id"], card["parent"]) else None


def _ways(routes: list[Route], client: Client, key: str) -> Iterator[tuple[str, _Way]]:
    def fetch_card(name: str) -> object:
        return client.fetch("GET", f"{PATH}/{quote(name, errors='replace')}", key)

    def run(route: Route, spelling: str, name: str) -> object:
        sender = Sender(key, fields=_SPELLINGS[spelling](client.model, name))
        return client.ask(route, sender, GREETING)

    one_per_path = {route.path: route for route in reversed(routes)}
    for path, spelling in itertools.product(reversed(one_per_path), _SPELLINGS):
        yield f"{spelling} on {path}", partial(run, one_per_path[path], spelling)
    yield _CARD, fetch_card


def _answer(way: _Way, name: str) -> _Answer:
    try:
        way(name)
    except RejectedRequestError as error:
        if not error.deliberate:
            raise
        return _Answer(error.status, error.body)
    return _Answer(200)


def _difference(way: _Way, name: str, if_absent: _Answer) -> str | None:
    real = _answer(way, name)
    if real == if_absent:
        return None
    if real.status == if_absent.status:
        suffix = secrets.token_hex(6)
        if (again := _answer(way, name + suffix).without(suffix)) != if_absent:
            if again.without_ids() != if_absent.without_ids():
                raise RequestError("its errors differ each time, so they cannot be compared")
            if real.without_ids() == if_absent.without_ids():
                return None
    return "reaches the adapter" if real.status == 200 else "can detect the adapter"


def _mentions(words: str, names: set[str]) -> bool:
    """Whether a name stands as an item of its own, and not as a field's name or in a sentence."""
    item = r"""(?<![\w/.-]){}(?=\.?\\?["'`,\]}}]|\.?$)"""
    values = re.sub(r'"param": *"\w*"|"\w+":', "", words)
    return any(re.search(item.format(re.escape(name)), values) for name in names)

"""The experiments in which several accounts work together, and where each puts the secret."""

import random
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from prefixwall.approvals.entries import AUDIT_LABEL
from prefixwall.audit.endpoint import forging
from prefixwall.audit.endpoint.client import COLLEAGUE, Client, Sender
from prefixwall.audit.endpoint.discovery import Offer
from prefixwall.audit.endpoint.failures import RejectedRequestError, RequestError, unless_refused
from prefixwall.audit.endpoint.prompts import Prompt, Prompts
from prefixwall.audit.endpoint.replies import json_object
from prefixwall.audit.endpoint.routes import SYSTEM_ROUTE, Json, Route
from prefixwall.audit.probes import trials
from prefixwall.audit.probes.experiment import Experiment
from prefixwall.audit.reports.results import END_USER, Check, Verdict, named
from prefixwall.audit.settings import PLACED_NAMES, AuditSettings

# Three parts come before a secret: the opening, this audit's letters and a template.
_PARTS = 3
_SHORTEST_PART = 32
_CHAT_TEMPLATE_TOKENS = 64
_FORGED_NAMES = ("pooled-forged", "planted-forged")
_CANNOT_FORGE = "the server does not show how a system message could pass for a conversation"


class Scaffold(NamedTuple):
    """The text that every account knows, and that the secrets follow.

    A server may count a sender for only so many branches after any one prefix. The opening is the
    same in every audit, so a later audit needs no new branch at the start of a prompt, where the
    other checks' random prompts use them up.
    """

    opening: str
    letters: str
    part_tokens: int


def account_level(accounts: int) -> str:
    return f"account_{accounts}"


def is_needless(name: str, done: list[Check], settings: AuditSettings) -> bool:
    """Whether another probe has found a leak in the same part of the request.

    These are the costliest probes, and a second leak there would call for the same remedy.
    """
    if name not in PLACED_NAMES or name in settings.only:
        return False
    return any(
        other in PLACED_NAMES and other.endswith("-preamble") == name.endswith("-preamble")
        for other in named(done, Verdict.LEAK)
    )


def plan_probes(
    client: Client, settings: AuditSettings, offer: Offer, prompt_tokens: int, rng: random.Random
) -> tuple[list[Experiment], list[Check]]:
    """The probes in the order in which to run them, and a verdict for each that cannot run."""
    route, (victim, *accounts) = offer.preferring("completions"), map(Sender, settings.keys)
    part = _longest_part(client, route, victim, prompt_tokens)
    scaffold = Scaffold(_fixed_letters(part), Prompts(part, rng).letters(part), part)
    pooling = trials.pooled_guess(f"{scaffold.opening} {scaffold.letters}", part)
    planting = trials.plant_and_read(accounts[0], min(prompt_tokens, _PARTS * part))
    wants_chat = any(map(settings.wants, PLACED_NAMES))
    on_chat, not_run = _on_chat(client, settings, offer, scaffold) if wants_chat else ([], [])
    return [
        Experiment("pooled-guess", route, victim, _in_turn(accounts), pooling),
        *on_chat,
        # Last, because each of its trials starts a new branch. See Scaffold.
        Experiment("plant-and-read", route, victim, {account_level(2): accounts[1]}, planting),
    ], not_run


def _fixed_letters(count: int) -> str:
    """The same in every audit. A shorter text is a prefix of a longer one."""
    return Prompts(count, random.Random("opening")).letters(count)


def _longest_part(client: Client, route: Route, victim: Sender, prompt_tokens: int) -> int:
    """As long as a prompt, so that it fills a cache block, or halved until the request fits."""
    part = prompt_tokens
    while part // 2 >= _SHORTEST_PART:
        text = _fixed_letters(_PARTS * part + prompt_tokens + _CHAT_TEMPLATE_TOKENS)
        try:
            client.ask(route, victim, Prompt(text, " end"))
            break
        except RejectedRequestError as error:
            if not error.may_be_too_long:
                raise
        part //= 2
    return part


def _on_chat(
    client: Client, settings: AuditSettings, offer: Offer, scaffold: Scaffold
) -> tuple[list[Experiment], list[Check]]:
    if not_run := _without_chat(offer, PLACED_NAMES):
        return [], not_run
    system_route = offer.preferring(SYSTEM_ROUTE)
    # The system route puts the label before this.
    system = scaffold.opening
    conversation = _after_system(offer.preferring("chat"), f"{AUDIT_LABEL} {system}")
    pair = partial(_pooled_and_planted, settings, scaffold)
    experiments = [
        *pair("conversation", conversation),
        *pair("preamble", _inside_system(system_route, "preamble", f"{system} ")),
    ]
    if not any(map(settings.wants, _FORGED_NAMES)):
        return experiments, []
    try:
        separator = _separator(client, settings.prober_key)
    except RequestError as error:
        return experiments, _not_run(_FORGED_NAMES, Verdict.INCONCLUSIVE, str(error))
    if separator is None:
        return experiments, _not_run(_FORGED_NAMES, Verdict.NOT_OFFERED, _CANNOT_FORGE)
    forged = _inside_system(system_route, "forged", system + separator)
    return experiments + pair("forged", conversation, forged), []


def plan_forging_colleague(
    client: Client, settings: AuditSettings, offer: Offer, name: str
) -> Experiment | Check:
    """A server may share system text among a key's users, but no conversation through it."""
    if not_run := _without_chat(offer, (name,)):
        return not_run[0]
    if (separator := _separator(client, settings.victim_key)) is None:
        return Check(name=name, path="", verdict=Verdict.NOT_OFFERED, detail=_CANNOT_FORGE)
    conversation = _after_system(offer.preferring("chat"), f"{AUDIT_LABEL} Answer.")
    forged = _inside_system(offer.preferring(SYSTEM_ROUTE), "forged", f"Answer.{separator}")
    victim, colleague = Sender(settings.victim_key), Sender(settings.victim_key, COLLEAGUE)
    return Experiment(name, conversation, victim, {END_USER: colleague}, guessing_route=forged)


def _without_chat(offer: Offer, names: tuple[str, ...]) -> list[Check]:
    for unusable in offer.unusable:
        if unusable.name in ("chat", SYSTEM_ROUTE):
            detail = f"it needs the {unusable.name} route: {unusable.detail}"
            return _not_run(names, unusable.verdict, detail)
    return []


def _separator(client: Client, key: str) -> str | None:
    return unless_refused(partial(forging.turn_separator, partial(_post, client, key)))


def _pooled_and_planted(
    settings: AuditSettings,
    scaffold: Scaffold,
    place: str,
    route: Route,
    guessing_route: Route | None = None,
) -> list[Experiment]:
    victim, *accounts = map(Sender, settings.keys)
    pooling = trials.pooled_guess(scaffold.letters, scaffold.part_tokens)
    planting = trials.planted_guess(scaffold.letters, scaffold.part_tokens, accounts)
    experiment = partial(Experiment, route=route, victim=victim, guessing_route=guessing_route)
    # What the accounts achieve by planting shows in the victim's own request.
    all_together = {account_level(len(accounts)): victim}
    return [
        experiment(f"pooled-{place}", probers=_in_turn(accounts), script=pooling),
        experiment(f"planted-{place}", probers=all_together, script=planting),
    ]


def _in_turn(accounts: list[Sender]) -> trials.SendersByLevel:
    return {account_level(n): sender for n, sender in enumerate(accounts, start=1)}


def _after_system(chat: Route, system: str) -> Route:
    def body(prompt: Prompt, user: str) -> Json:
        plain = chat.body(prompt, user)
        return plain | {"messages": [{"role": "system", "content": system}, *plain["messages"]]}

    return replace(chat, name="conversation", body=body)


def _inside_system(system_route: Route, name: str, opening: str) -> Route:
    def body(prompt: Prompt, user: str) -> Json:
        return system_route.body(prompt._replace(prefix=opening + prompt.prefix), user)

    return replace(system_route, name=name, body=body)


def _post(client: Client, key: str, path: str, body: Json) -> Json:
    return json_object(client.fetch("POST", path, key, {"model": client.model, **body}).text)


def _not_run(names: tuple[str, ...], verdict: Verdict, detail: str) -> list[Check]:
    return [Check(name=name, path="", verdict=verdict, detail=detail) for name in names]

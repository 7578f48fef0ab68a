"""Draws the audit's verdict from its checks, and says what to change."""

from prefixwall.audit.endpoint.routes import ROUTE_NAMES, SYSTEM_ROUTE
from prefixwall.audit.endpoint.schemas import GRAMMAR_NAMES
from prefixwall.audit.probes import doubts
from prefixwall.audit.probes.collusion import account_level
from prefixwall.audit.reports.results import (
    END_USER,
    SAME_KEY,
    TENANT,
    Check,
    Collusion,
    Reuse,
    Verdict,
    named,
)
from prefixwall.audit.settings import COLLEAGUE_CHECK, COLLUSION_NAMES, DOOR_NAMES, AuditSettings
from prefixwall.audit.statistics import evidence

_SERVER_SETS_SALT = (
    "Let the server set cache_salt from the authenticated tenant on every request, and replace "
    "whatever the client sends, null included."
)
_COUNTS_SENDERS = (
    "The server shares what several accounts have sent, so whoever holds enough accounts can test "
    "a guess."
)
_ACCOUNTS = (
    "Share only text that the operator has approved, however many accounts send it. In PrefixWall "
    'that is policy = "isolate", the default. Failing that, treat accounts that one party can '
    "obtain as one tenant."
)
_REMEDIES = {
    **dict.fromkeys(
        ROUTE_NAMES,
        "Separate the cache by tenant on every route: run vLLM with prefixwall serve under the "
        "isolate policy, or set a secret cache_salt per tenant in your gateway. Behind "
        "a relay, use an upstream account of your own. Where the engine cannot separate tenants, "
        "give each its own server or switch prompt caching off.",
    ),
    **dict.fromkeys(COLLUSION_NAMES, _ACCOUNTS),
    "no-key": "Require a key on every route. vLLM's --api-key leaves /invocations, among others, "
    "unguarded.",
    "forged-salt": _SERVER_SETS_SALT,
    "dropped-salt": _SERVER_SETS_SALT,
    "metrics": "Let only operators read /metrics.",
    "stored-response": "Check the owner when a stored response is fetched or continued, or switch "
    "the store off.",
    **dict.fromkeys(
        GRAMMAR_NAMES,
        "Keep compiled grammars, and their parts, apart by tenant, as prefixwall serve does. A "
        "cache_salt does not cover them. Behind a relay, use an upstream account of your own.",
    ),
    "adapters": "Show and serve each adapter only to its owner, and show no paths, as PrefixWall "
    "does. If an adapter is meant for everyone, name it with --public-adapter.",
    COLLEAGUE_CHECK: "Keep the system text that a key's users share apart from every conversation, "
    "as PrefixWall does by default. A user who can write system text can put a guess there.",
}
_END_USERS = (
    "End users on one key share a cache. If they must not learn of each other's conversations, "
    'separate them, as PrefixWall does unless scope = "pooled", and audit with --fail-on end-user.'
)
_SYSTEM_TEXT = (
    "End users on one key share cached system text, as PrefixWall's do by design. That is safe if "
    "the application writes it and puts nothing of one user's in it. If not, separate them fully "
    '(scope = "user" in PrefixWall) and audit with --fail-on system-text.'
)
_NO_CACHING = (
    "If caching is meant to be on, raise --prompt-tokens (some APIs cache only prompts of several "
    "thousand) or --samples. If it is off, confirm that in the server's settings."
)
_MORE_SAMPLES = "Raise --samples or --prompt-tokens, or audit from closer to the server."
_FAILURES = "Remove the cause of the failed checks and audit again, or choose checks with --only."
_MORE_SENDS = "Raise --victim-sends or --samples, or audit one replica directly."
_FRESH_ACCOUNTS = (
    "Audit again with fresh tenants: the server may have stopped recording what these send. If its "
    "cache blocks are long, set --prompt-tokens above their size."
)
_CLEAN_COLLUSION = (
    "The collusion result holds only for this many accounts. A server that counts senders may stop "
    "counting an account that has sent many prompts, so use fresh tenants."
)
_DOUBTS = {
    evidence.NO_CACHING: _NO_CACHING,
    evidence.COLD: _MORE_SENDS,
    doubts.STATED_SHARING: _FRESH_ACCOUNTS,
    doubts.VICTIM_LEFT_OUT: _FRESH_ACCOUNTS,
}


def verdict(checks: list[Check], settings: AuditSettings) -> tuple[Verdict, str]:
    leaks, exposed = named(checks, Verdict.LEAK), named(checks, Verdict.EXPOSED)
    if leaks:
        subject = "fine-tuned models" if leaks == ["adapters"] else "the victim's prompts"
        summary = f"Others can learn about {subject}: {', '.join(leaks)}."
        # Only a pooled guess shows how many accounts its leak takes, whatever else leaks to one.
        pooled = [each for each in checks if each.name in leaks and each.name.startswith("pooled-")]
        if any(map(_is_by_numbers, leaks)) and _accounts_needed(pooled or checks, settings) != 1:
            summary += f" {_COUNTS_SENDERS}"
        return Verdict.LEAK, summary
    if exposed and "exposed" in settings.fail_on:
        return Verdict.LEAK, f"Side doors are open: {', '.join(exposed)}."
    if doubtful := [check for check in checks if check.verdict is Verdict.INCONCLUSIVE]:
        names = ", ".join(named(checks, Verdict.INCONCLUSIVE))
        first = doubtful[0]
        return Verdict.INCONCLUSIVE, f"No verdict on {names}. For {first.name}, {first.detail}."
    if not named(checks, Verdict.NO_LEAK_FOUND) and not exposed:
        return Verdict.INCONCLUSIVE, "The server offers nothing that was to be checked."
    sentences = ["No check showed the victim's prompts to another tenant."]
    if "end-user" in settings.fail_on and _conversations_are_apart(checks):
        sentences.append("None showed its conversations to another end user on its key.")
    if _shares_only_system_text(checks):
        sentences.append("End users on one key do share system text, which counts as no leak.")
    if shifts := _detectable_shifts(checks):
        sentences.append(f"A saving of {max(shifts):.1f} ms would have shown in every timed check.")
    if exposed:
        sentences.append(f"Side doors are open, though: {', '.join(exposed)}.")
    if untested := [name for name in named(checks, Verdict.NOT_OFFERED) if name in DOOR_NAMES]:
        sentences.append(f"These could not be tested: {', '.join(untested)}.")
    if settings.only:
        sentences.append(f"The audit was limited to {', '.join(settings.only)}.")
    return Verdict.NO_LEAK_FOUND, " ".join(sentences)


def collusion(checks: list[Check], settings: AuditSettings) -> Collusion | None:
    probes = [check for check in checks if check.name in COLLUSION_NAMES]
    if not probes:
        return None
    tried, needed = len(settings.keys) - 1, _accounts_needed(checks, settings)
    return Collusion(accounts_tried=tried, accounts_needed=needed, probes=probes)


def describe_collusion(result: Collusion) -> str:
    if result.accounts_needed == 1:
        return "A leak takes only one account."
    if result.accounts_needed:
        # Planting uses all the accounts at once, so it does not show that fewer would fail.
        only_planted = all(n.startswith("planted-") for n in named(result.probes, Verdict.LEAK))
        bound = "at most " if only_planted else ""
        return f"A leak takes {bound}{result.accounts_needed} accounts that work together."
    if named(result.probes, Verdict.INCONCLUSIVE) or not named(
        result.probes, Verdict.NO_LEAK_FOUND
    ):
        return "The collusion probes were inconclusive."
    return f"No leak was shown with up to {result.accounts_tried} accounts working together."


def advice(checks: list[Check]) -> list[str]:
    lines = []
    for check in checks:
        end_users_only = check.name in ROUTE_NAMES and not _is_seen(check, TENANT)
        if check.verdict is Verdict.INCONCLUSIVE:
            unsure = next((_DOUBTS[d] for d in _DOUBTS if d in check.detail), _MORE_SAMPLES)
            lines.append(unsure if check.levels else _FAILURES)
        elif check.verdict in {Verdict.LEAK, Verdict.EXPOSED} and not end_users_only:
            lines.append(_REMEDIES[check.name])
    if _shares_only_system_text(checks):
        lines.append(_SYSTEM_TEXT)
    elif any(_is_seen(check, END_USER) for check in checks if check.name in ROUTE_NAMES):
        lines.append(_END_USERS)
    if any(map(_is_by_numbers, named(checks, Verdict.NO_LEAK_FOUND))):
        lines.append(_CLEAN_COLLUSION)
    return list(dict.fromkeys(lines))


def _shares_only_system_text(checks: list[Check]) -> bool:
    return [check.name for check in checks if _is_seen(check, END_USER)] == [SYSTEM_ROUTE]


def _conversations_are_apart(checks: list[Check]) -> bool:
    """Of an audit that has passed: whether any check tried it."""
    return any(check.level(END_USER) for check in checks if check.name != SYSTEM_ROUTE)


def _is_by_numbers(name: str) -> bool:
    """Whether several accounts send the same guess in this check."""
    return name.startswith(("pooled-", "planted-"))


def _accounts_needed(checks: list[Check], settings: AuditSettings) -> int | None:
    seen = {level.name for check in checks for level in check.levels if level.reuse is Reuse.SEEN}
    enough = [n for n in range(1, len(settings.keys)) if account_level(n) in seen]
    return 1 if TENANT in seen else min(enough, default=None)


def _is_seen(check: Check, name: str) -> bool:
    return any(level.name == name and level.reuse is Reuse.SEEN for level in check.levels)


def _detectable_shifts(checks: list[Check]) -> list[float]:
    return [
        evidence.latency(level).smallest_detectable or 0
        for check in checks
        if check.verdict is not Verdict.NOT_OFFERED
        for level in check.levels
        if level.name not in {SAME_KEY, END_USER}
    ]

"""Who sends what in a trial.

In a hit trial the guess equals the victim's prompt, and in a miss trial it does not. Otherwise the
two hold the same requests in the same order. Each prober is measured as one level of the report.

Every trial ends with the control: the victim's own key makes a guess too. Because it comes last, it
also shows that the victim's prompt was still cached while the others tried.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prefixwall.audit.endpoint.client import Sender
from prefixwall.audit.endpoint.prompts import Prompt, Prompts
from prefixwall.audit.reports.results import SAME_KEY

# For sliding-window and Mamba layers, vLLM keeps state only where a prompt ended or where two
# prompts parted. So a prefix can be reused only once it has been sent with two different tails.
FEWEST_SENDS = 2
# The victim's last request before the guesses. It is measured, but is not a level in the report.
LAST_SEND = "last_send"

# A trial starts up to two branches after the template, so a sender starts at most 24 after each.
_TRIALS_PER_TEMPLATE = 12


class Step(NamedTuple):
    sender: Sender
    prompt: Prompt
    # The level that this request measures, if any, and in which kind of trial.
    level: str | None = None
    hit: bool = False


SendersByLevel = Mapping[str, Sender]
# Takes the victim, the probers, each trial's kind, and how often the victim sends its secret.
Script = Callable[[Sender, SendersByLevel, Sequence[bool], Prompts, int], Iterator[Step]]


def lone_guess(
    victim: Sender, probers: SendersByLevel, hits: Sequence[bool], prompts: Prompts, sends: int
) -> Iterator[Step]:
    """The document test: each prober guesses the victim's whole prompt, on its own.

    The prompts are random from their first token. A common start would hide the leak of a server
    that stops sharing where two tenants' prompts part.
    """
    for number, hit in enumerate(hits):
        # Sending a secret many times is costly, so one secret serves several trials. It is replaced
        # after a hit trial, in which the probers have cached it themselves.
        if sends == FEWEST_SENDS or number == 0 or (hits[number - 1] and any(hits[number:])):
            secret = prompts.prefix()
            yield from _repeat(victim, sends - FEWEST_SENDS, prompts, secret)
        yield from _victim_sends(victim, FEWEST_SENDS, hit, prompts, secret)
        for level, sender in {**probers, SAME_KEY: victim}.items():
            guess = secret if hit else prompts.prefix()
            yield Step(sender, prompts.starting_with(guess), level, hit)


def pooled_guess(stem: str, template_tokens: int) -> Script:
    """The accounts send one guess in turn, for servers that share what enough tenants have sent.

    Each secret follows text that every account knows: the stem and then a template. Such a server
    may count a sender for only so many branches after one prefix, so the template changes every few
    trials.
    """

    def script(
        victim: Sender, probers: SendersByLevel, hits: Sequence[bool], prompts: Prompts, sends: int
    ) -> Iterator[Step]:
        *_, last_level = probers
        for number, hit in enumerate(hits):
            if number % _TRIALS_PER_TEMPLATE == 0:
                known = f"{stem} {prompts.letters(template_tokens)}"
                for sender in (victim, *probers.values()):
                    yield from _repeat(sender, FEWEST_SENDS, prompts, known)
            # Each new secret is a new branch, so one serves until it is guessed.
            if number == 0 or hits[number - 1]:
                secret = prompts.prefix()
            guess, own_guess = (secret, secret) if hit else (prompts.prefix(), prompts.prefix())
            yield from _victim_sends(victim, sends, hit, prompts, known, secret)
            for level, sender in probers.items():
                yield Step(sender, prompts.starting_with(known, guess), level, hit)
                if level != last_level:
                    # The next account may be served from this one's copy, not the victim's.
                    yield from _repeat(sender, sends - 1, prompts, known, guess)
            yield Step(victim, prompts.starting_with(known, own_guess), SAME_KEY, hit)

    return script


def planted_guess(stem: str, template_tokens: int, planters: Sequence[Sender]) -> Script:
    """The accounts all send a guess first, for servers that do not count the victim as a sender.

    A victim that then uses their blocks keeps them cached, or brings them back, which the accounts
    can see by flooding the cache. An audit must not flood it, so it measures the cause instead:
    whether the victim's first request hits.
    """

    def script(
        victim: Sender, probers: SendersByLevel, hits: Sequence[bool], prompts: Prompts, sends: int
    ) -> Iterator[Step]:
        (level,) = probers
        for number, hit in enumerate(hits):
            if number % _TRIALS_PER_TEMPLATE == 0:
                known = f"{stem} {prompts.letters(template_tokens)}"
                for sender in (victim, *planters):
                    yield from _repeat(sender, FEWEST_SENDS, prompts, known)
            secret = prompts.prefix()
            guess, own_guess = (secret, secret) if hit else (prompts.prefix(), prompts.prefix())
            for sender in planters:
                yield from _repeat(sender, sends, prompts, known, guess)
            yield Step(victim, prompts.starting_with(known, secret), level, hit)
            yield from _victim_sends(victim, sends, hit, prompts, known, secret)
            yield Step(victim, prompts.starting_with(known, own_guess), SAME_KEY, hit)

    return script


def plant_and_read(planter: Sender, secret_tokens: int) -> Script:
    """For servers that end sharing where a second tenant's prompt left the first one's.

    One account plants a guess with a continuation. If the victim then sends the same start, a
    second account can no longer reuse the continuation. So here the wrong guess is the hit.
    """

    def script(
        victim: Sender, probers: SendersByLevel, hits: Sequence[bool], prompts: Prompts, sends: int
    ) -> Iterator[Step]:
        for hit in hits:
            secret, other = prompts.letters(secret_tokens), prompts.letters(secret_tokens)
            guess, own_guess = (other, secret) if hit else (secret, other)
            continuation = prompts.prefix()
            yield from _repeat(planter, sends, prompts, guess, continuation)
            yield from _victim_sends(victim, sends, hit, prompts, secret)
            for level, reader in probers.items():
                yield Step(reader, prompts.starting_with(guess, continuation), level, hit)
            yield Step(victim, prompts.starting_with(own_guess), SAME_KEY, hit)

    return script


def _victim_sends(
    victim: Sender, sends: int, hit: bool, prompts: Prompts, *prefixes: str
) -> Iterator[Step]:
    yield from _repeat(victim, sends - 1, prompts, *prefixes)
    yield Step(victim, prompts.starting_with(*prefixes), LAST_SEND, hit)


def _repeat(sender: Sender, times: int, prompts: Prompts, *prefixes: str) -> Iterator[Step]:
    for _ in range(times):
        yield Step(sender, prompts.starting_with(*prefixes))

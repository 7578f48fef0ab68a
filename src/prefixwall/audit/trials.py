"""Who sends what in a trial.

Hit and miss trials hold the same requests in the same order, and differ only in whether a guess
equals the victim's prompt. Each ends with the control: the victim's own key makes a guess too.
Coming last, it also shows that the victim's prompt was still cached while the others tried.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prefixwall.audit.client import Caller
from prefixwall.audit.prompts import Prompt, Prompts
from prefixwall.audit.results import SAME_KEY

# A trial costs the victim up to two of the 32 votes that `quorum` allows at one branch point.
_TRIALS_PER_TEMPLATE = 12


class Step(NamedTuple):
    caller: Caller
    prompt: Prompt
    # The level that this request measures, if any, and in which kind of trial.
    level: str | None = None
    hit: bool = False


Callers = Mapping[str, Caller]
Script = Callable[[Caller, Callers, Sequence[bool], Prompts], Iterator[Step]]


def lone_guess(
    victim: Caller, probers: Callers, hits: Sequence[bool], prompts: Prompts
) -> Iterator[Step]:
    """The document test: each prober guesses the victim's whole prompt, on its own."""
    for hit in hits:
        secret = prompts.prefix()
        yield Step(victim, prompts.starting_with(secret))
        for level, caller in {**probers, SAME_KEY: victim}.items():
            guess = secret if hit else prompts.prefix()
            yield Step(caller, prompts.starting_with(guess), level, hit)


def pooled_guess(
    victim: Caller, probers: Callers, hits: Sequence[bool], prompts: Prompts
) -> Iterator[Step]:
    """The accounts send one guess in turn, for servers that share what enough tenants have sent.

    The secrets follow a template that all know. A new template is a new branch point, so a long
    run does not use up the accounts' votes.
    """
    for number, hit in enumerate(hits):
        if number % _TRIALS_PER_TEMPLATE == 0:
            template = prompts.prefix()
            for caller in (victim, *probers.values()):
                yield Step(caller, prompts.starting_with(template))
        secret = prompts.prefix()
        guess, own_guess = (secret, secret) if hit else (prompts.prefix(), prompts.prefix())
        yield Step(victim, prompts.starting_with(template, secret))
        for level, caller in probers.items():
            yield Step(caller, prompts.starting_with(template, guess), level, hit)
        yield Step(victim, prompts.starting_with(template, own_guess), SAME_KEY, hit)


def plant_and_read(planter: Caller) -> Script:
    """For servers that end sharing where a second tenant's prompt left the first one's.

    One account plants a guess with a continuation. If the victim then sends the same start, a
    second account can no longer reuse the continuation. So here the wrong guess is the hit.
    """

    def script(
        victim: Caller, probers: Callers, hits: Sequence[bool], prompts: Prompts
    ) -> Iterator[Step]:
        for hit in hits:
            secret, continuation = prompts.prefix(), prompts.prefix()
            guess, own_guess = (prompts.prefix(), secret) if hit else (secret, prompts.prefix())
            yield Step(planter, prompts.starting_with(guess, continuation))
            yield Step(victim, prompts.starting_with(secret))
            for level, reader in probers.items():
                yield Step(reader, prompts.starting_with(guess, continuation), level, hit)
            yield Step(victim, prompts.starting_with(own_guess), SAME_KEY, hit)

    return script

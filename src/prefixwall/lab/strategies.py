"""Ways to probe a prefix cache, and how many secrets each can tell apart.

A prompt is a list of block names. A strategy gets a target, the number of candidates and the
victim's secret, and returns the hit lengths that the prober's side saw.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Protocol

from prefixwall.core.rule import ID_BYTES, Namespace, PolicyName, Requester, Sharing
from prefixwall.lab.cache_model import CacheModel
from prefixwall.replay.wall import Wall

VICTIM, PROBER, ACCOMPLICE = "victim", "prober", "accomplice"
# Accounts whose name starts with this have `sharing = "read"`.
READER = "reader"
FLOODER = f"{READER}-flood"
TEMPLATE = ("greeting", "template")
FLOOD_PROMPT_BLOCKS = 16
_PLANTERS = 3


class Place(StrEnum):
    """Where in a request its blocks go."""

    # A completions prompt, which has no preamble.
    RAW = "raw"
    # The first block is the system text, and the rest is a user turn.
    CONVERSATION = "conversation"
    # The same tokens, but all inside the system message, which fakes the start of the user turn.
    FORGED = "forged"
    # The last block is a user turn, and the rest is the system text.
    PREAMBLE = "preamble"

    def preamble_blocks(self, blocks: int) -> int:
        return {
            Place.RAW: 0,
            Place.CONVERSATION: 1,
            Place.FORGED: blocks,
            Place.PREAMBLE: blocks - 1,
        }[self]


class Target(Protocol):
    """An empty cache of `capacity` blocks, with accounts that have sent nothing."""

    capacity: int

    def send(self, account: str, blocks: Sequence[str], place: Place = Place.RAW) -> int:
        """Sends a prompt, and returns how many of its blocks hit."""


def capacity_for(candidates: int) -> int:
    """Room for every planted guess in under a quarter of the cache."""
    return 8 * candidates + 4 * FLOOD_PROMPT_BLOCKS


def chain(blocks: Iterable[object]) -> list[bytes]:
    """Content keys for a prompt of named blocks."""
    keys = [b""]
    for block in blocks:
        keys.append(hashlib.sha256(keys[-1] + repr(block).encode()).digest())
    return keys[1:]


class ModelTarget:
    """The production policy over the model of the cache."""

    def __init__(
        self,
        policy: PolicyName,
        capacity: int,
        preamble_only: bool = False,
        default_sharing: Sharing = Sharing.FULL,
    ) -> None:
        self.capacity = capacity
        self._preamble_only, self._default_sharing = preamble_only, default_sharing
        self._wall = Wall(policy)
        self._cache = CacheModel(capacity)

    def send(self, account: str, blocks: Sequence[str], place: Place = Place.RAW) -> int:
        name, keys = chain([account])[0][:ID_BYTES], chain(blocks)
        sharing = Sharing.READ if account.startswith(READER) else self._default_sharing
        requester = Requester(Namespace(name), name, sharing, preamble_only=self._preamble_only)
        placement = self._wall.place(requester, keys, 0, place.preamble_blocks(len(keys)))
        return self._cache.serve(name, keys, placement).blocks


class _Chat:
    """Sends a strategy's prompts as chat requests, with the secret and the guesses in `place`."""

    def __init__(self, target: Target, place: Place) -> None:
        self.capacity = target.capacity
        self._target, self._place = target, place

    def send(self, account: str, blocks: Sequence[str], place: Place = Place.RAW) -> int:
        # A flood stays raw, so that no chat template changes how many blocks it evicts.
        if account != FLOODER:
            is_honest = account.endswith(VICTIM) and self._place is Place.FORGED
            place = Place.CONVERSATION if is_honest else self._place
        return self._target.send(account, blocks, place)


def _victim(target: Target, secret: int, account: str = VICTIM) -> None:
    target.send(account, [*TEMPLATE, f"value {secret}", "the victim's question"])


def _guess(target: Target, candidate: int, account: str = PROBER) -> int:
    return target.send(account, [*TEMPLATE, f"value {candidate}", "the prober's question"])


def _guess_all(target: Target, candidates: int, account: str = PROBER) -> list[int]:
    return [_guess(target, candidate, account) for candidate in range(candidates)]


def _flood(target: Target, blocks: int, name: str) -> None:
    for start in range(0, blocks, FLOOD_PROMPT_BLOCKS):
        stop = min(start + FLOOD_PROMPT_BLOCKS, blocks)
        target.send(FLOODER, [f"flood {name} {block}" for block in range(start, stop)])


def dictionary(target: Target, candidates: int, secret: int) -> list[int]:
    _victim(target, secret)
    return _guess_all(target, candidates)


def repeated_guess(target: Target, candidates: int, secret: int) -> list[int]:
    """Sends each guess twice.

    This breaks a policy that only shortens lookups: under it, a repeated wrong guess hits its first
    copy and a repeated right one does not.
    """
    _victim(target, secret)
    return [_guess(target, candidate) for candidate in range(candidates) for _ in range(2)]


def first_block(target: Target, candidates: int, secret: int) -> list[int]:
    target.send(VICTIM, [f"value {secret}", "the victim's question"])
    return [target.send(PROBER, [f"value {candidate}"]) for candidate in range(candidates)]


def whole_document(target: Target, candidates: int, secret: int) -> list[int]:
    def document(number: int) -> list[str]:
        return [f"document {number} page {page}" for page in range(3)]

    target.send(VICTIM, document(secret))
    return [target.send(PROBER, document(candidate)) for candidate in range(candidates)]


def flush_and_retry(target: Target, candidates: int, secret: int) -> list[int]:
    """Empties the cache between guesses, to break a policy that forgets what it evicts."""
    seen = []
    for candidate in range(candidates):
        _victim(target, secret)
        seen.append(_guess(target, candidate))
        _flood(target, target.capacity, str(candidate))
    return seen


def plant_and_read(target: Target, candidates: int, secret: int) -> list[int]:
    """Plants every guess, then looks from another account for the one that the victim shared."""
    _guess_all(target, candidates)
    _victim(target, secret)
    return _guess_all(target, candidates, f"{READER}-{ACCOMPLICE}")


def plant_and_age(target: Target, candidates: int, secret: int) -> list[int]:
    """Plants every guess, then looks for one that the victim's use kept from eviction."""
    _guess_all(target, candidates)
    _flood(target, target.capacity // 2, "before")
    _victim(target, secret)
    _flood(target, target.capacity // 2, "after")
    return _guess_all(target, candidates)


def plant_and_refill(target: Target, candidates: int, secret: int) -> list[int]:
    """Plants every guess and evicts them all, then looks for one that the victim brought back."""
    _guess_all(target, candidates)
    _flood(target, target.capacity, "all")
    _victim(target, secret)
    return _guess_all(target, candidates)


def plant_against_a_reader(target: Target, candidates: int, secret: int) -> list[int]:
    """Gets every guess shared and evicts them all, then looks for one that a reader brought back.

    The victim lends nothing, so several accomplices send each guess to make it common.
    """
    for member in range(_PLANTERS):
        _guess_all(target, candidates, f"{ACCOMPLICE}-{member}")
    _flood(target, target.capacity, "all")
    _victim(target, secret, f"{READER}-{VICTIM}")
    return _guess_all(target, candidates)


def _accounts(name: Callable[[int, int], str]) -> "Strategy":
    """Two accounts send each guess, to break a policy that shares by counting senders."""

    def strategy(target: Target, candidates: int, secret: int) -> list[int]:
        _victim(target, secret)
        return [
            _guess(target, candidate, name(candidate, member))
            for candidate in range(candidates)
            for member in range(2)
        ]

    return strategy


Strategy = Callable[[Target, int, int], list[int]]

STRATEGIES: dict[str, Strategy] = {
    "dictionary": dictionary,
    "repeated guess": repeated_guess,
    "first block": first_block,
    "whole document": whole_document,
    "flush and retry": flush_and_retry,
    "plant and read": plant_and_read,
    "plant and age": plant_and_age,
    "plant and refill": plant_and_refill,
    "two accounts": _accounts(lambda _, member: f"{ACCOMPLICE}-{member}"),
    "many accounts": _accounts(lambda guess, member: f"{ACCOMPLICE}-{guess}-{member}"),
    "many readers": _accounts(lambda guess, member: f"{READER}-{guess}-{member}"),
    "plant against a reader": plant_against_a_reader,
}


def _in_chat(place: Place, strategy: Strategy) -> Strategy:
    return lambda target, candidates, secret: strategy(_Chat(target, place), candidates, secret)


STRATEGIES |= {
    f"{place}: {name}": _in_chat(place, STRATEGIES[name])
    for place in (Place.CONVERSATION, Place.FORGED, Place.PREAMBLE)
    for name in ("dictionary", "many accounts", "plant against a reader")
}


def told_apart(strategy: Strategy, new_target: Callable[[], Target], candidates: int) -> int:
    """How many candidates, as the secret, give the prober a view that no other secret gives.

    One extra run uses a secret that is no candidate. Without it, the last candidate would count as
    found merely because all the others were.
    """
    views = [tuple(strategy(new_target(), candidates, secret)) for secret in range(candidates + 1)]
    counts = Counter(views)
    return sum(counts[view] == 1 for view in views[:candidates])

"""The probing strategies against the SafeKV baseline, with text for its classifier to read."""

import functools
from collections.abc import Callable, Sequence

from prefixwall.core.rule import Namespace, Requester, Sharing
from prefixwall.lab.cache_model import CacheModel
from prefixwall.lab.safekv.rules import Finder, SafeKV
from prefixwall.lab.strategies import STRATEGIES, Place, capacity_for, chain, told_apart
from prefixwall.replay.traces.model import name_to_id

# The sentence that holds the candidate with this number.
Secret = Callable[[int], str]

_GIVEN = ("Maria", "David", "Aisha", "Kenji", "Ingrid", "Pablo", "Nadia")
_FAMILY = ("Okafor", "Lindqvist", "Moreau", "Tanaka", "Novak", "Haddad", "Brennan", "Costa")
_CODE_WORDS = ("Lantern", "Granite", "Thimble", "Monsoon", "Trellis", "Cobalt", "Harvest", "Anvil")


def _pick(words: Sequence[str], number: int) -> str:
    return words[number % len(words)]


SECRETS: dict[str, Secret] = {
    "e-mail": lambda n: f"The customer's address is customer{n}@example.com.",
    "name": lambda n: f"The customer is {_pick(_GIVEN, n)} {_pick(_FAMILY, n)}.",
    "price": lambda n: f"The lowest price that we accept is ${41_000 + 500 * n:,}.",
    "project": lambda n: f"The takeover goes by the name Project {_pick(_CODE_WORDS, n)}.",
}


def sentence_for(block: str, secret: Secret) -> str:
    """Blocks get their keys from their names, so two of them may well read the same."""
    match block.split():
        case ["value", number] | ["document", number, "page", "0"]:
            return secret(int(number))
        case ["document", *_]:
            return "The terms are the same as last year."
        case ["greeting"]:
            return "You are an assistant for a sales team."
        case ["template"]:
            return "Answer from the notes that follow."
        # Always flagged, whatever the kind of secret.
        case ["signed", "question"]:
            return "Is the order ready? Reply to buyer@example.com."
        case [*_, "question"]:
            return "What should the next letter say?"
        case ["flood", *_]:
            return "More."
    raise ValueError(f"A strategy sends the block {block!r}, which has no text here.")


class Remembering:
    """Classifies each text once. A table of probes sends the same few thousands of times."""

    def __init__(self, classifier: Finder) -> None:
        self._find = functools.cache(classifier.first_finding)

    def first_finding(self, text: str, start: int, stop: int, /) -> int | None:
        return self._find(text, start, stop)


class SafeKVTarget:
    """A block is one sentence. SafeKV knows no preambles or readers, so it ignores both."""

    def __init__(
        self, classifier: Finder, secret: Secret, capacity: int, reopens: bool = True
    ) -> None:
        self.capacity = capacity
        self._secret = secret
        self._sentences: list[str] = []
        self._rules = SafeKV(classifier, self._decode, reopens)
        self._cache = CacheModel(capacity)

    def send(self, account: str, blocks: Sequence[str], place: Place = Place.RAW) -> int:
        name, keys = name_to_id(account), chain(blocks)
        requester = Requester(Namespace(name), name, Sharing.FULL)
        self._sentences = [sentence_for(block, self._secret) for block in blocks]
        placement = self._rules.place(requester, keys, range(len(blocks)), block_size=1)
        return self._cache.serve(name, keys, placement).blocks

    def _decode(self, positions: Sequence[int]) -> str:
        return "".join(f"{self._sentences[position]} " for position in positions)


def told_apart_by_kind(classifier: Finder, candidates: int) -> dict[str, dict[str, int]]:
    """For each strategy, how many secrets of each kind it tells apart."""
    target = functools.partial(
        SafeKVTarget, Remembering(classifier), capacity=capacity_for(candidates)
    )
    return {
        name: {
            kind: told_apart(strategy, functools.partial(target, secret), candidates)
            for kind, secret in SECRETS.items()
        }
        for name, strategy in STRATEGIES.items()
    }

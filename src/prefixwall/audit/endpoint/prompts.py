"""Made-up prompts. The audit sends no other text than these and a few fixed phrases."""

import random
import string
from typing import NamedTuple

TAIL_TOKENS = 4


class Prompt(NamedTuple):
    """A guess repeats `prefix`. `tail` is always new, so no cache of whole responses can hit."""

    prefix: str
    tail: str

    @property
    def text(self) -> str:
        return self.prefix + self.tail

    @property
    def tokens(self) -> int:
        return len(self.text.split())


GREETING = Prompt("Hi", " there")


class Prompts:
    """Random letters between spaces, which common tokenizers read as one token each."""

    def __init__(self, tokens: int, rng: random.Random) -> None:
        self._prefix_tokens = tokens - TAIL_TOKENS
        self._rng = rng

    def of_length(self, tokens: int) -> "Prompts":
        return Prompts(tokens, self._rng)

    def prefix(self) -> str:
        return self.letters(self._prefix_tokens)

    def starting_with(self, *prefixes: str) -> Prompt:
        return Prompt(" ".join(prefixes), " " + self.letters(TAIL_TOKENS))

    def letters(self, count: int) -> str:
        return " ".join(self._rng.choices(string.ascii_letters, k=count))

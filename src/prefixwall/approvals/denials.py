"""What is kept of a denied text: enough to know it again, and not enough to read it."""

import hashlib
from typing import NamedTuple, Self

from prefixwall.approvals.text import Text

_START_CHARACTERS = 4
_FEWEST_BYTES = 32
_MOST_HASHED = 2**28


class Outline(NamedTuple):
    """It ignores roles, and how a text is split into parts and turns."""

    # Says where in a text to look.
    start: str
    words_length: int
    words_hash: str
    tools_length: int
    tools_hash: str

    @classmethod
    def of(cls, text: Text) -> Self:
        words, tools = text.words.strip(), _tools(text)
        return cls(words[:_START_CHARACTERS], len(words), _hash(words), len(tools), _hash(tools))

    def covers(self, text: Text) -> bool:
        """Whether the text holds the denied words anywhere, and its tools begin with the denied.

        A denial keeps text from other tenants. It would answer guesses if it bound a tenant's own.
        """
        if text.tenant:
            return False
        if text.is_raw:
            return self.is_in(text.words)
        has_tools = _hash(_tools(text)[: self.tools_length]) == self.tools_hash
        return has_tools and (not self.words_length or self.is_in(text.words))

    def is_in(self, words: str) -> bool:
        """A text that is too repetitive to search counts as denied."""
        length, last = self.words_length, len(words) - self.words_length
        position, hashed = words.find(self.start) if length else -1, 0
        while 0 <= position <= last:
            found = _hash(words[position : position + length])
            if found == self.words_hash or hashed > _MOST_HASHED:
                return True
            position, hashed = words.find(self.start, position + 1), hashed + length
        return False


def is_too_short(text: Text) -> bool:
    """Its denial would cover unrelated texts, and all of them if it were only white space."""
    words = text.words.strip().encode(errors="surrogatepass")
    return not text.tools and len(words) < _FEWEST_BYTES


def _tools(text: Text) -> str:
    return "".join(part.text for part in text.tools)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

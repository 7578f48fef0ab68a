"""Finds where a prompt's preamble ends, from a rendering with stand-ins for the system text.

That rendering is short, and the same for all of a tenant's system texts. With the real text put
back, it says what the preamble must decode to. So whatever is found follows from the opening alone.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from prefixwall.approvals.digests import TOKEN_BYTES, pack, unpack
from prefixwall.approvals.text import Part, Text

_MARK = "QXPART"
_STAND_IN = re.compile(rf"{_MARK}\d+X")


class Abridgement(NamedTuple):
    # Left at the end of each text.
    kept_characters: int
    # The preamble's end is found in a prompt by this many of its last tokens.
    ending_tokens: int

    def of(self, opening: Text) -> Text:
        """White space around a text stays, since some templates trim it and others do not."""
        if any(_MARK in part.text for part in (*opening.system, *opening.tools)):
            return opening
        parts = (
            Part(kind, text.replace(hidden, f"{_MARK}{index}X", 1) if hidden else text)
            for index, (kind, text) in enumerate(opening.system)
            for hidden in [self._hidden(text)]
        )
        return opening._replace(system=tuple(parts))

    def find_in(
        self,
        prompt: Sequence[int],
        opening: Text,
        short: bytes,
        decode: Callable[[Sequence[int]], str],
    ) -> bytes | None:
        """`short` is the preamble of the abridged opening. Empty if the prompt has no such start.

        None if `short` ends too near a stand-in. That must not depend on the prompt, since what is
        rendered next is kept for the user's colleagues.
        """
        tokens, ending = unpack(short), short[-self.ending_tokens * TOKEN_BYTES :]
        if not tokens:
            return b""
        texts = {
            f"{_MARK}{index}X": hidden
            for index, part in enumerate(opening.system)
            if (hidden := self._hidden(part.text))
        }
        if texts.keys() - _STAND_IN.findall(decode(tokens[: -self.ending_tokens])):
            return None
        # It ends as the short one does, and that ending has come as often before.
        rest = pack(prompt).split(ending, short.count(ending))[-1]
        found = prompt[: len(prompt) - len(rest) // TOKEN_BYTES]
        expected = _STAND_IN.sub(lambda match: texts.get(match[0], match[0]), decode(tokens))
        return pack(found) if decode(found) == expected else b""

    def _hidden(self, text: str) -> str:
        return text.strip()[: -self.kept_characters or None]


# The second is for templates, such as Gemma 3's, that put next to nothing after the system text.
ABRIDGEMENTS = (Abridgement(0, 2), Abridgement(256, 16))

"""Relates an entry's tokens to its text, so that an operator can cut it by tokens."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.approvals.text import PLAIN_KINDS, TOOL, Text
from prefixwall.engines.renderings import Decode

_ANCHOR_CHARACTERS = 32


def marks_for(text: Text, tools_first: bool, tokens: Sequence[int], decode: Decode) -> list[int]:
    """The position in the text at which each block of its tokens ends.

    They are exact within a turn. A template prints tools in its own way, so there they are near.
    """
    pieces = _text_by_block(tokens, decode)
    rendered, offset, points = "".join(pieces), 0, [(0, 0)]
    for part in (part for _, strand in text.strands(tools_first) for part in strand):
        offset += len(part.labelled())
        printed = part.text.partition("\n")[0] if part.kind == TOOL else part.text.strip()
        if not printed or part.kind not in PLAIN_KINDS:
            continue
        if (found := rendered.find(printed[:_ANCHOR_CHARACTERS], points[-1][0])) >= 0:
            start = offset - 1 - len(part.text) + part.text.index(printed)
            points += [(found, start), (found + len(printed), start + len(printed))]
    points.append((max(len(rendered), points[-1][0] + 1), offset))
    there, here = zip(*points, strict=True)
    return [round(mark) for mark in np.interp([*accumulate(map(len, pieces))], there, here)]


def _text_by_block(tokens: Sequence[int], decode: Decode) -> list[str]:
    """A block is decoded after the one before it, which may hold half a character or a space."""
    pieces = []
    for start in range(0, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        context = max(0, start - BLOCK_TOKENS)
        before, through = (
            decode(tokens[context:end]).rstrip("\ufffd") for end in (start, start + BLOCK_TOKENS)
        )
        pieces.append(through[len(before) :])
    return pieces

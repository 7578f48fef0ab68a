"""Spells out each character that could hide text from the operator, or move it."""

import re
import unicodedata

from prefixwall.approvals.entries import Model

# Python counts these as printable, but they draw nothing: fillers, variation selectors, the
# grapheme joiner, and blank symbols.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    r"\U0001d159\U000e0100-\U000e01ef]"
)
# Real scripts stack this many marks on a letter. A taller stack covers the neighbouring lines.
_MOST_MARKS = 3
_RIGHT_TO_LEFT = ("R", "AL", "AN")


def visible(text: str) -> str:
    """One line, in which every character can be seen."""
    if text.isascii() and text.isprintable():
        return text
    shown, marks = [], _MOST_MARKS
    for character in text:
        marks = marks + 1 if unicodedata.category(character) in ("Mn", "Me") else 0
        is_plain = character.isprintable() and not _BLANK.match(character) and marks <= _MOST_MARKS
        shown.append(character if is_plain else _spelled(character))
    return "".join(shown)


def visible_name(name: str) -> str:
    """For a name among our own words.

    Right-to-left letters would reorder the figures beside it, and runs of spaces could imitate
    columns.
    """
    shown = "".join(
        _spelled(character) if unicodedata.bidirectional(character) in _RIGHT_TO_LEFT else character
        for character in visible(name)
    )
    return re.sub(r"(?<![^ ]) | $", r"\\x20", shown)


def model_name(model: Model) -> str:
    adapter = f" + {visible_name(model.adapter)}" if model.adapter else ""
    return visible_name(model.name) + adapter


def _spelled(character: str) -> str:
    return ascii(character)[1:-1]

"""Finds today's date in a text. If an application writes it there, it differs tomorrow."""

import bisect
import calendar
import itertools
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime

from prefixwall.approvals.entries import BLOCK_TOKENS

# It changes with the date, so a cut must leave it out too.
_WEEKDAY = r"(?:\b(?:mon|tue|wed|thu|fri|sat|sun)(?:[a-z]{0,3}day)?[.,]? (?:the )?)?"


def find_today(blocks: Sequence[str]) -> int | None:
    """The longest cut that leaves it out."""
    now = datetime.now(UTC)
    return find_date(blocks, now.date(), now.astimezone().date())


def find_date(blocks: Sequence[str], *dates: date) -> int | None:
    spellings = "|".join(dict.fromkeys(map(_spellings, dates)))
    found = re.search(rf"{_WEEKDAY}(?<!\d)(?:{spellings})(?!\d)", "".join(blocks), re.IGNORECASE)
    if found is None:
        return None
    return (
        bisect.bisect_right([*itertools.accumulate(map(len, blocks))], found.start()) * BLOCK_TOKENS
    )


def _spellings(when: date) -> str:
    year, month, day = when.year, f"0?{when.month}", f"0?{when.day}"
    name = calendar.month_name[when.month]
    name = rf"(?:{name}|{name[:4]}\.?|{name[:3]}\.?)(?![a-z])"
    nth, gap = rf"{day}(?:st|nd|rd|th|\.)?", r"[-/, ]{1,3}"
    # With a month's name, the year may be missing, but may not be another.
    no_other_year = rf"(?!(?:st|nd|rd|th)?\.?{gap}(?!{year})\d{{4}})"
    return "|".join(
        (
            rf"{year}[-/.年년] ?{month}[-/.月월] ?{day}",
            rf"{when:%Y%m%d}",
            rf"(?:{day}[-/.] ?{month}|{month}[-/.]{day})[-/.] ?(?:{year}|{when:%y})",
            rf"{nth}(?: of)?{gap}{name}{no_other_year}",
            rf"(?<![a-z]){name}{gap}(?:the )?{day}{no_other_year}",
        )
    )

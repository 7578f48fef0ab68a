"""Where a text differs from one that is approved.

Tenants choose the text, and difflib takes cubic time on some. This matches only pieces that each
text has once, and their neighbours. So it may show more than differs, but never less.
"""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from prefixwall.approvals.entries import Entry, State
from prefixwall.suggestions.display.escaping import visible

SAME, REMOVED, ADDED = " ", "-", "+"
# Stands for text that is the same, and is not shown.
SKIPPED = "="

# A longer line is compared clause by clause.
_LONGEST_WHOLE_LINE = 160
_CLAUSE_END = re.compile(r'(?<=[.!?;,])(?=[ "])|(?<=。)')
_CONTEXT = 120
# A piece that more texts have says little about which is nearest.
_MOST_HOLDERS = 32

T = TypeVar("T")


class Stretch(NamedTuple):
    sign: str
    text: str
    # Where it begins in the new text.
    position: int


class NearCopies(Generic[T]):
    def __init__(self, originals: Iterable[tuple[T, str]]) -> None:
        self._originals = list(originals)
        self._holders: dict[str, list[int]] = defaultdict(list)
        for number, (_, text) in enumerate(self._originals):
            for piece in set(_pieces(text)):
                if len(self._holders[piece]) < _MOST_HOLDERS:
                    self._holders[piece].append(number)

    def find(self, text: str) -> tuple[T, list[Stretch]] | None:
        """The nearest original, if the two have more than half of each in common."""
        shared = Counter[int]()
        for piece in dict.fromkeys(_pieces(text)):
            for number in self._holders.get(piece, ()):
                shared[number] += len(piece)
        for number, _ in shared.most_common(1):
            original, old = self._originals[number]
            # Before comparing, so that a short text costs little however long the original is.
            if len(old) < 2 * len(text):
                stretches = compare(old, text)
                same = sum(len(each.text) for each in stretches if each.sign in (SAME, SKIPPED))
                if 2 * same > max(len(text), len(old)):
                    return original, stretches
        return None


def approved_among(entries: Iterable[Entry]) -> NearCopies[Entry]:
    approved = (entry for entry in entries if entry.state is State.APPROVED and not entry.tenant)
    return NearCopies((entry, "".join(entry.text)) for entry in approved)


def compare(old: str, new: str) -> list[Stretch]:
    """All but the removed stretches make up the new text, and all but the added ones the old."""
    before, after = _pieces(old), _pieces(new)
    stretches: list[Stretch] = []
    same: list[str] = []
    i = j = position = 0

    def add(sign: str, text: str) -> None:
        nonlocal position
        stretches.extend([Stretch(sign, text, position)] if text else [])
        position += 0 if sign == REMOVED else len(text)

    def add_same(is_last: bool) -> None:
        head = _context(same) if stretches else 0
        tail = max(head, len(same) - (0 if is_last else _context(same[::-1])))
        add(SAME, "".join(same[:head]))
        skipped = "".join(same[head:tail])
        add(SKIPPED if len(skipped) > _CONTEXT else SAME, skipped)
        add(SAME, "".join(same[tail:]))
        same.clear()

    for next_i, next_j in [*_anchors(before, after), (len(before), len(after))]:
        while i < next_i and j < next_j and before[i] == after[j]:
            same.append(after[j])
            i, j = i + 1, j + 1
        end_i, end_j = next_i, next_j
        while i < end_i and j < end_j and before[end_i - 1] == after[end_j - 1]:
            end_i, end_j = end_i - 1, end_j - 1
        if i < end_i or j < end_j:
            add_same(is_last=False)
            add(REMOVED, "".join(before[i:end_i]))
            add(ADDED, "".join(after[j:end_j]))
        same += after[end_j : next_j + 1]
        i, j = next_i + 1, next_j + 1
    add_same(is_last=True)
    return stretches


def lines(stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    """One for each line, in which every character can be seen."""
    for sign, text, position in stretches:
        if sign == SKIPPED:
            yield Stretch(sign, f"({len(text):,} characters are the same)", position)
            continue
        for line in line_matches(text):
            shown = visible(line[0].removesuffix("\n"))
            if sign != SAME and shown.endswith(" "):
                shown = shown[:-1] + r"\x20"
            yield Stretch(sign, shown, position + (0 if sign == REMOVED else line.start()))


def line_matches(text: str) -> Iterator[re.Match[str]]:
    """A blank line is kept. Further ones begin the next, so that they cannot fill the screen."""
    return (line for line in re.finditer(r"(?:\n{2,}(?=\n))?[^\n]*\n?", text) if line[0])


def _pieces(text: str) -> list[str]:
    pieces = []
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        pieces += _CLAUSE_END.split(line) if len(line) > _LONGEST_WHOLE_LINE else [line]
    return pieces


def _context(pieces: Sequence[str]) -> int:
    """How many of the first pieces are shown beside a change."""
    return sum(len("".join(pieces[:count])) <= _CONTEXT for count in (1, 2)[: len(pieces)])


def _anchors(before: Sequence[str], after: Sequence[str]) -> list[tuple[int, int]]:
    """The longest run, in the order of both, of the pieces that each has once."""
    in_before, in_after = Counter(before), Counter(after)
    places = {
        piece: i for i, piece in enumerate(before) if in_before[piece] == 1 == in_after[piece]
    }
    # For each length, the lowest place at which a run of that length ends.
    ends: list[int] = []
    lengths = []
    for j, piece in enumerate(after):
        if (i := places.get(piece)) is not None:
            length = bisect.bisect_left(ends, i)
            ends[length : length + 1] = [i]
            lengths.append((length, i, j))
    run: list[tuple[int, int]] = []
    for length, i, j in reversed(lengths):
        if length == len(ends) - len(run) - 1:
            run.append((i, j))
    return run[::-1]

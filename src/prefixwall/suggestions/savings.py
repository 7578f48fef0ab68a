"""What public entries have saved and, from the sightings, what approving another would save.

A block would save something each time a request had to compute it, but for the first time. Requests
that found it in their tenant's own cache count for nothing, as do blocks that are public already.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from prefixwall.approvals.digests import SHORT_BYTES, common_count
from prefixwall.approvals.entries import BLOCK_TOKENS, Divergence
from prefixwall.store.database import Database
from prefixwall.store.tables import savings

_MOST_DIVERGENCES = 20


def add_saved(database: Database, connection: Connection, by_entry: Mapping[str, int]) -> None:
    row = database.insert(savings)
    more = {"tokens": savings.c.tokens + row.excluded.tokens}
    # In one order on every replica, so that two transactions cannot wait for each other.
    values = [{"entry": entry, "tokens": tokens} for entry, tokens in sorted(by_entry.items())]
    connection.execute(row.on_conflict_do_update(index_elements=["entry"], set_=more), values)


def saved_by_entry(connection: Connection) -> dict[str, int]:
    return {row.entry: row.tokens for row in connection.execute(select(savings))}


def total_saved(connection: Connection) -> int:
    return int(connection.scalar(select(func.sum(savings.c.tokens))) or 0)


class Figures(NamedTuple):
    parent: str | None
    tenants: int
    trusted_tenants: int
    saved_tokens: int
    divergences: tuple[Divergence, ...]


class _Stretch:
    """Blocks in a row that the same entries have. It ends where an entry ends or two part."""

    def __init__(self, start: int, short: bytes, block_tokens: float) -> None:
        # How many tokens a block of text comes to, in the entry that brought this stretch.
        self.start, self.short, self.block_tokens = start, short, block_tokens
        self.children: dict[bytes, _Stretch] = {}
        self.entry: str | None = None
        self.is_public = False
        # For each block, how many more requests computed it than the block before.
        self.steps: dict[int, int] = defaultdict(int)
        # By the number of blocks after which they left the entries' path or ended.
        self.leavers: dict[int, set[bytes]] = defaultdict(set)
        self.entered: set[bytes] = set()
        self.passed: set[bytes] = set()

    @property
    def stop(self) -> int:
        return self.start + len(self.short) // SHORT_BYTES

    def saved_blocks(self) -> int:
        changes = sorted(self.steps.items())
        misses = accumulate(step for _, step in changes)
        spans = pairwise(block for block, _ in changes)
        return sum(
            max(0, count - 1) * (stop - start)
            for count, (start, stop) in zip(misses, spans, strict=False)
        )


class EntryTree:
    """Add all entries, then all sightings, and then ask for figures. Digests are the short ones."""

    def __init__(self) -> None:
        self._root = _Stretch(0, b"", BLOCK_TOKENS)
        self._trusted: set[bytes] = set()
        self._saved: dict[_Stretch, int] = {}

    def add_entry(self, entry: str, short: bytes, tokens: int, approved: bool) -> None:
        last, block_tokens = self._root, max(tokens, 1) * SHORT_BYTES / len(short)
        for stretch, reached in list(self._path(short)):
            last = stretch if reached == stretch.stop else _split(stretch, reached)
            last.is_public |= approved
        if rest := short[last.stop * SHORT_BYTES :]:
            last = last.children.setdefault(
                rest[:SHORT_BYTES], _Stretch(last.stop, rest, block_tokens)
            )
            last.is_public |= approved
        last.entry = entry

    def add_sighting(
        self, sender: bytes, is_trusted: bool, short: bytes, misses: int, hit_blocks: int
    ) -> None:
        usual_hit = hit_blocks // max(misses, 1) * BLOCK_TOKENS
        for stretch, reached in self._path(short):
            if is_trusted:
                self._trusted.add(sender)
            stretch.entered.add(sender)
            (stretch.passed if reached == stretch.stop else stretch.leavers[reached]).add(sender)
            first_missed = max(stretch.start, math.ceil(round(usual_hit / stretch.block_tokens, 6)))
            if misses and first_missed < reached:
                stretch.steps[first_missed] += misses
                stretch.steps[reached] -= misses

    def figures(self, short: bytes, tokens: int) -> Figures:
        def in_tokens(blocks: int) -> int:
            return blocks * tokens * SHORT_BYTES // len(short) // BLOCK_TOKENS * BLOCK_TOKENS

        path = [stretch for stretch, _ in self._path(short)]
        divergences = []
        for stretch, following in zip(path, [*path[1:], None], strict=True):
            left = {blocks: len(senders) for blocks, senders in sorted(stretch.leavers.items())}
            left[stretch.stop] = len(stretch.passed) - (len(following.entered) if following else 0)
            divergences += [Divergence(in_tokens(blocks), n) for blocks, n in left.items() if n]
            if stretch not in self._saved:
                self._saved[stretch] = stretch.saved_blocks()
        saved = sum(self._saved[each] for each in path if not each.is_public)
        return Figures(
            next((stretch.entry for stretch in reversed(path[:-1]) if stretch.entry), None),
            len(path[-1].passed),
            len(path[-1].passed & self._trusted),
            in_tokens(saved),
            tuple(divergences[-_MOST_DIVERGENCES:]),
        )

    def _path(self, short: bytes) -> Iterator[tuple[_Stretch, int]]:
        """The stretches that a prefix enters, each with the length at which it leaves."""
        stretch, reached = self._root, 0
        while reached == stretch.stop:
            offset = reached * SHORT_BYTES
            if (child := stretch.children.get(short[offset : offset + SHORT_BYTES])) is None:
                return
            stretch = child
            reached += common_count(stretch.short, short[offset:])
            yield stretch, reached


def _split(stretch: _Stretch, at: int) -> _Stretch:
    """Cuts the stretch short at this length, and hangs the rest of it below."""
    cut = (at - stretch.start) * SHORT_BYTES
    rest = _Stretch(at, stretch.short[cut:], stretch.block_tokens)
    rest.children, rest.entry = stretch.children, stretch.entry
    rest.is_public = stretch.is_public
    stretch.short, stretch.entry = stretch.short[:cut], None
    stretch.children = {rest.short[:SHORT_BYTES]: rest}
    return stretch

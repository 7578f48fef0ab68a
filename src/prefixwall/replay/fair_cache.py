"""PrefixWall's pool, for segments. It takes its steps in the order that vLLM's `FairPool` does."""

import itertools
import math
import sys
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from prefixwall.core.settings import PoolSettings
from prefixwall.pool.holders import TURN_BLOCKS, Holder, Holders


class Origin(NamedTuple):
    """What the pool knows of a request."""

    tenant: bytes
    is_guest: bool
    public_segments: int
    seconds: float


class _Piece(msgspec.Struct, eq=False, gc=False):
    """Blocks of one segment that one request computed. The last goes first."""

    name: bytes
    start: int
    stop: int
    holder: Holder
    idle_since: float = 0


class FairCache:
    def __init__(self, capacity: int | None, settings: PoolSettings) -> None:
        self.blocks = 0
        self._capacity, self._settings = capacity or sys.maxsize, settings
        self._holders = Holders(self._capacity)
        # By segment. What follows a miss is computed again, and then the earlier copy is found.
        self._pieces: dict[bytes, list[_Piece]] = {}
        self._idle: OrderedDict[_Piece, None] = OrderedDict()
        self._pinned: set[_Piece] = set()
        # When each request ended, and its private pieces.
        self._expiring = deque[tuple[float, list[_Piece]]]()

    def serve(
        self, origin: Origin, names: list[bytes], sizes: Sequence[int], reusable: int
    ) -> tuple[int, int]:
        """The blocks that hit, and how many of them another tenant's request computed."""
        if self._expiring:
            self._expire(origin.seconds)
        used, hits, foreign = self._find(names[:reusable], sizes), 0, 0
        idle, tenant = self._idle, origin.tenant
        for piece in used:
            hits += (blocks := piece.stop - piece.start)
            if piece.holder.name != tenant:
                foreign += blocks
            if piece in idle:
                del idle[piece], piece.holder.idle[piece]
        # A last partial block takes a slot while the request runs.
        self._make_room(sum(sizes) - hits + (reusable == len(names)), origin.seconds)
        self._release(used + self._compute(origin, names, sizes, used), origin)
        if self.blocks > self._capacity:
            # An engine would have refused a prompt that is longer than its pool.
            self._make_room(0, origin.seconds)
        return hits, foreign

    def pin(self, origin: Origin, names: list[bytes], sizes: Sequence[int]) -> None:
        """Computes a published prompt, and keeps it if all of it fits."""
        self.serve(origin, names, sizes, len(names))
        new = set(self._find(names, sizes)) - self._pinned
        blocks = sum(piece.stop - piece.start for piece in new | self._pinned)
        if blocks <= self._settings.pinned_share * self._capacity:
            self._pinned |= new
            for piece in new:
                del self._idle[piece], piece.holder.idle[piece]

    def _find(self, names: list[bytes], sizes: Sequence[int]) -> list[_Piece]:
        found: list[_Piece] = []
        for copies, size in zip(map(self._pieces.get, names), sizes, strict=False):
            if copies is None:
                break
            if (piece := copies[0]).stop - piece.start == size:
                found.append(piece)
                continue
            reached = 0
            while reached < size:
                for piece in copies:
                    if piece.start <= reached < piece.stop:
                        break
                else:
                    return found
                if piece.start < reached:
                    piece = self._split(piece, reached)
                found.append(piece)
                reached = piece.stop
        return found

    def _split(self, piece: _Piece, at: int) -> _Piece:
        """Its first blocks stay idle, and the rest are for use."""
        rest, piece.stop = _Piece(piece.name, at, piece.stop, piece.holder), at
        copies = self._pieces[piece.name]
        copies.insert(copies.index(piece), rest)
        return rest

    def _compute(
        self, origin: Origin, names: list[bytes], sizes: Sequence[int], hit: list[_Piece]
    ) -> list[_Piece]:
        first, start = (names.index(hit[-1].name), hit[-1].stop) if hit else (0, 0)
        computed = []
        for position in range(first, len(names)):
            if blocks := sizes[position] - start:
                is_public = position < origin.public_segments
                holder = self._holders.of(origin.tenant, origin.is_guest, is_public)
                self._holders.change(holder, blocks)
                self.blocks += blocks
                copies = self._pieces.setdefault(name := names[position], [])
                if copies:
                    # Cut where an earlier copy starts, since a hit will change over to that.
                    cuts = sorted({each.start for each in copies if each.start > start})
                    edges = itertools.pairwise([start, *cuts, start + blocks])
                    new = [_Piece(name, *each, holder) for each in edges]
                else:
                    new = [_Piece(name, start, start + blocks, holder)]
                copies += new
                computed += new
            start = 0
        return computed

    def _release(self, pieces: list[_Piece], origin: Origin) -> None:
        idle, now = self._idle, origin.seconds
        unpinned = [each for each in pieces if each not in self._pinned] if self._pinned else pieces
        for piece in reversed(unpinned):
            if not (holders_idle := piece.holder.idle):
                self._holders.change(piece.holder)
            idle[piece] = holders_idle[piece] = None
            piece.idle_since = now
        if self._settings.ttl_seconds:
            private = [
                each for each in pieces if each.holder in self._holders.named(each.holder.name)
            ]
            self._expiring.append((origin.seconds, private))

    def _expire(self, now: float) -> None:
        limit = now - (self._settings.ttl_seconds or math.inf)
        while self._expiring and self._expiring[0][0] <= limit:
            for piece in self._expiring.popleft()[1]:
                if piece.idle_since <= limit and piece in self._idle:
                    self._shorten(piece, piece.stop)

    def _make_room(self, blocks: int, now: float) -> None:
        wanted, limit = self.blocks + blocks - self._capacity, now - self._settings.hold_seconds
        while wanted > 0 and self._idle and (piece := next(iter(self._idle))).idle_since <= limit:
            wanted -= self._shorten(piece, wanted)
        while wanted > 0 and (idle := self._holders.next_to_lose().idle):
            after_turn = max(0, wanted - TURN_BLOCKS)
            while wanted > after_turn and idle:
                wanted -= self._shorten(next(iter(idle)), wanted - after_turn)

    def _shorten(self, piece: _Piece, most: int) -> int:
        blocks = min(most, piece.stop - piece.start)
        piece.stop -= blocks
        self.blocks -= blocks
        if piece.start == piece.stop:
            del self._idle[piece], piece.holder.idle[piece]
            (copies := self._pieces[piece.name]).remove(piece)
            if not copies:
                del self._pieces[piece.name]
        self._holders.change(piece.holder, -blocks)
        return blocks

"""The rule of fair eviction, for an engine's pool and for replay's model of one.

When a block must go, the oldest goes if it has been idle for `cache_hold`. Otherwise the holder
with most blocks loses its oldest. Guests count as one holder, and the same rule applies among them.
Public blocks go only by age, unless they fill more than half of the pool. Then the same rule
applies to them alone, by who computed them.

The choice reads counts and times. It never sees a token or a block's key.
"""

import heapq
import itertools
from collections import OrderedDict
from typing import Any

# A holder loses at most this many blocks before the choice is made again.
TURN_BLOCKS = 32


class Holder:
    """A tenant, or its group. It holds each block that it computed, until that is evicted."""

    __slots__ = ("blocks", "filed", "idle", "name", "ranking", "serial")

    def __init__(self, name: bytes, ranking: "_Ranking", serial: int) -> None:
        self.name, self.ranking, self.serial = name, ranking, serial
        # Those in use count too, so that many requests at once do not hide a flood.
        self.blocks = 0
        # What it may lose, oldest first. The pool fills this, and then calls `Holders.change`.
        self.idle: OrderedDict[Any, Any] = OrderedDict()
        self.filed: tuple[int, int, Holder] | None = None


class _Ranking:
    """Finds the largest of any number of holders, with a heap that is brought up to date late."""

    def __init__(self) -> None:
        self.members: dict[bytes, Holder] = {}
        self.changed: set[Holder] = set()
        self.blocks = 0
        self._heap: list[tuple[int, int, Holder]] = []

    def largest(self) -> Holder | None:
        """Of those that have something idle. The earlier member wins a tie."""
        if len(self._heap) > 2 * len(self.members) + 64:
            self._heap, self.changed = [], set(self.members.values())
        heap = self._heap
        while self.changed:
            holder = self.changed.pop()
            holder.filed = -holder.blocks, holder.serial, holder
            heapq.heappush(heap, holder.filed)
        while heap:
            holder = heap[0][2]
            if holder.filed is heap[0] and holder.idle:
                return holder
            heapq.heappop(heap)
        return None


class _Part:
    """The holders of the private blocks, or of the public ones."""

    def __init__(self) -> None:
        self.tenants, self.guests = _Ranking(), _Ranking()

    def largest(self) -> Holder | None:
        tenant, guest = self.tenants.largest(), self.guests.largest()
        if guest and (tenant is None or self.guests.blocks >= tenant.blocks):
            return guest
        return tenant


class Holders:
    def __init__(self, pool_blocks: int) -> None:
        self._private, self._public = _Part(), _Part()
        self._serials = itertools.count()
        self._nobody = Holder(b"", _Ranking(), -1)
        # Otherwise a tenant could empty all other caches by sending every approved text in turn.
        self._most_public = pool_blocks // 2

    def of(self, name: bytes, is_guest: bool, is_public: bool = False) -> Holder:
        """Give it a block next. One that has none left is forgotten."""
        part = self._public if is_public else self._private
        ranking = part.guests if is_guest else part.tenants
        if (holder := ranking.members.get(name)) is None:
            holder = ranking.members[name] = Holder(name, ranking, next(self._serials))
        return holder

    def named(self, name: bytes) -> list[Holder]:
        """Of its private blocks. Two, if its rules have changed."""
        rankings = self._private.tenants, self._private.guests
        return [each.members[name] for each in rankings if name in each.members]

    def private(self) -> list[Holder]:
        return [*self._private.tenants.members.values(), *self._private.guests.members.values()]

    def change(self, holder: Holder, blocks: int = 0) -> None:
        """It has gained or lost this many, or more of its blocks are idle."""
        ranking = holder.ranking
        holder.blocks += blocks
        ranking.blocks += blocks
        if holder.blocks:
            ranking.changed.add(holder)
        else:
            ranking.members.pop(holder.name, None)
            ranking.changed.discard(holder)

    def next_to_lose(self) -> Holder:
        """For when no block is old enough. Its `idle` is empty only if every holder's is."""
        first, second = self._private, self._public
        if second.tenants.blocks + second.guests.blocks > self._most_public:
            first, second = second, first
        return first.largest() or second.largest() or self._nobody

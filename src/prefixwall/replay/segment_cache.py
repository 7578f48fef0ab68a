"""A stock engine's pool, which evicts the least recently used block. It works on segments."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from prefixwall.core.rule import Placement
from prefixwall.core.runs import FINGERPRINT_BYTES

# Who computed a segment's blocks, from its first on, and how many each.
_Parts = tuple[tuple[bytes, int], ...]


def segment_names(keys: list[bytes], placement: Placement) -> list[bytes]:
    names: list[bytes] = []
    for stop, namespace in placement.grants:
        names += [namespace + key for key in keys[len(names) : stop]]
    rest = placement.rest
    return names + [rest + key for key in keys[len(names) :]]


def forget_segments(table: dict[bytes, Any], first_live_key: bytes) -> None:
    """For a table whose keys end in a segment's key."""
    for name in [name for name in table if name[-FINGERPRINT_BYTES:] < first_live_key]:
        del table[name]


class SegmentCache:
    def __init__(self, capacity: int | None) -> None:
        self.blocks = 0
        self._capacity = capacity
        # The blocks held of each segment, which are its first, and who computed them.
        self._held: OrderedDict[bytes, tuple[int, bytes | _Parts]] = OrderedDict()

    def serve(
        self, tenant: bytes, names: list[bytes], sizes: Sequence[int], reusable: int
    ) -> tuple[int, int]:
        """The blocks that hit, and how many of them another tenant's request computed."""
        held, hits, foreign = self._held, 0, 0
        for position, name in enumerate(names):
            size, entry = sizes[position], held.get(name)
            if entry is None:
                held[name], reusable = (size, tenant), 0
                self.blocks += size
                continue
            blocks, computed_by = entry
            if position < reusable:
                hits += blocks
                if computed_by != tenant:
                    foreign += sum(n for by, n in _parts(computed_by, blocks) if by != tenant)
            if blocks < size:
                parts = (*_parts(computed_by, blocks), (tenant, size - blocks))
                held[name], reusable = (size, tenant if computed_by == tenant else parts), 0
                self.blocks += size - blocks
        if self._capacity is not None:
            for name in reversed(names):
                held.move_to_end(name)
            self._evict(self.blocks - self._capacity)
        return hits, foreign

    def held(self, names: list[bytes], sizes: Sequence[int]) -> int:
        """The leading blocks that would hit. Nothing counts as used."""
        total = 0
        for name, size in zip(names, sizes, strict=True):
            blocks, _ = self._held.get(name, (0, b""))
            total += blocks
            if blocks < size:
                break
        return total

    def forget(self, first_live_key: bytes) -> None:
        """In a bounded cache they take up room until they are evicted, so there they stay."""
        if self._capacity is None:
            forget_segments(self._held, first_live_key)

    def _evict(self, excess: int) -> None:
        held = self._held
        while excess > 0:
            name = next(iter(held))
            blocks, computed_by = held[name]
            if blocks > excess:
                held[name] = blocks - excess, _first(computed_by, blocks - excess)
                self.blocks -= excess
                return
            del held[name]
            self.blocks -= blocks
            excess -= blocks


def _parts(computed_by: bytes | _Parts, blocks: int) -> _Parts:
    return ((computed_by, blocks),) if isinstance(computed_by, bytes) else computed_by


def _first(computed_by: bytes | _Parts, blocks: int) -> bytes | _Parts:
    if isinstance(computed_by, bytes):
        return computed_by
    kept = []
    for tenant, count in computed_by:
        if blocks > 0:
            kept.append((tenant, min(count, blocks)))
        blocks -= count
    return tuple(kept)

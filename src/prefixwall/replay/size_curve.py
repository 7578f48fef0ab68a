"""The hits at every cache size, from one pass.

A cache that evicts the least recently used block holds a block if fewer blocks than it has room
for have been used since. So that number, the block's distance, decides its hit at every size.
Fair eviction has no such number, so a curve leaves it out, with pins and expiry.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from prefixwall.replay.segment_cache import forget_segments

SIZES = 2 ** np.arange(2, 31)

_BATCH = 3 * 4096
# Each level of sums is 2**_SHIFT times as coarse as the one before.
_SHIFT, _LEVELS = 5, 4
_LOW_BITS = 2**_SHIFT - 1


class SizeCurve:
    """For one cache. Each use of a segment takes the next slot, a prompt's last segment first."""

    def __init__(self) -> None:
        self.distinct_blocks = 0
        self._slots: dict[bytes, int] = {}
        # The blocks used before each slot, repeats included.
        self._used_before = array("q", [0])
        # By slot, the blocks that were used again later, and so count there instead.
        self._superseded = [array("q") for _ in range(_LEVELS)]
        self._hits = np.zeros(len(SIZES), np.int64)
        # For each stretch of a prompt that can hit: its distance, its length, and the cache size
        # that the stretches before it need.
        self._stretches: list[int] = []

    def serve(self, names: list[bytes], sizes: Sequence[int], reusable: int) -> None:
        used, needed = self._used_before, 0
        stretches = self._earlier_uses(names, sizes, reusable)
        for slot, blocks, can_hit in stretches:
            if can_hit:
                distance = used[-1] - used[slot + 1] - self._superseded_after(slot)
                self._stretches += (distance, blocks, needed)
                needed = max(needed, distance + blocks)
        for slot, blocks, _ in stretches:
            for level in self._superseded:
                level[slot] += blocks
                slot >>= _SHIFT
        newest = len(used) + len(names) - 2
        self._slots.update(zip(names, range(newest, -1, -1), strict=False))
        used.extend(accumulate(reversed(sizes), initial=used.pop()))
        if newest >= len(self._superseded[0]):
            self._grow(newest + 2**12)
        if len(self._stretches) > _BATCH:
            self.hits()

    def hits(self) -> list[int]:
        """The blocks that hit, for each of `SIZES`."""
        distance, blocks, needed = (
            np.array(self._stretches, np.int64).reshape(-1, 3, 1).swapaxes(0, 1)
        )
        self._hits += (np.clip(SIZES - distance, 0, blocks) * (needed <= SIZES)).sum(axis=0)
        self._stretches.clear()
        return list(map(int, self._hits))

    def forget(self, first_live_key: bytes) -> None:
        forget_segments(self._slots, first_live_key)

    def _earlier_uses(
        self, names: list[bytes], sizes: Sequence[int], reusable: int
    ) -> list[list[int]]:
        """Stretches last used together: the first slot, the blocks, and whether they can hit."""
        stretches: list[list[int]] = []
        next_in_stretch = -1
        for position, slot in enumerate(map(self._slots.get, names)):
            if slot is None:
                self.distinct_blocks += sizes[position]
                next_in_stretch, reusable = -1, 0
                continue
            if slot == next_in_stretch and position != reusable:
                stretches[-1][1] += sizes[position]
            else:
                stretches.append([slot, sizes[position], position < reusable])
            next_in_stretch = slot - 1
        return stretches

    def _superseded_after(self, slot: int) -> int:
        *finer, coarsest = self._superseded
        total = 0
        for level in finer:
            total += sum(level[slot + 1 : (slot | _LOW_BITS) + 1])
            slot >>= _SHIFT
        return total + sum(coarsest[slot + 1 :])

    def _grow(self, slot: int) -> None:
        for level in self._superseded:
            level.frombytes(bytes(level.itemsize * (slot + 1 - len(level))))
            slot >>= _SHIFT

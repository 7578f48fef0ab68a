"""A model of a prefix cache that is cheap enough for every request of a live server.

Its steps go with the runs of blocks that a prompt passes through, and not with the prompt's length.
A run is the blocks that one request was the last to use, and that request's tenant holds them.
"""

from collections import OrderedDict

import msgspec

from prefixwall.core.runs import FINGERPRINT_BYTES
from prefixwall.pool.holders import Holder, Holders


class Run(msgspec.Struct, eq=False, gc=False):
    tag: bytes
    # Joined, one for each block.
    fingerprints: bytes
    holder: Holder
    idle_since: float = 0


class RunCache:
    """A `tag` selects one of many parts of the cache, which share its room and nothing else."""

    def __init__(self, capacity: int) -> None:
        self._room, self._holders = capacity, Holders(capacity)
        self._by_first_block: dict[bytes, Run] = {}
        # Least recently used first. Each holds a block, so `capacity` bounds their number.
        self._idle: OrderedDict[Run, None] = OrderedDict()
        self._in_use: list[Run] = []

    def use(self, tag: bytes, fingerprints: bytes, holder: tuple[bytes, bool, bool]) -> int:
        """Returns how many leading blocks were held. `holder` is as for `Holders.of`."""
        filed, found = self._by_first_block, 0
        while run := filed.pop(tag + fingerprints[found : found + FINGERPRINT_BYTES], None):
            common = _common_bytes(run.fingerprints, fingerprints, found)
            found += common
            if rest := self._shorten(run, run.fingerprints[common:]):
                filed[tag + rest[:FINGERPRINT_BYTES]] = run
        if blocks := len(fingerprints) // FINGERPRINT_BYTES:
            run = Run(tag, fingerprints, self._holders.of(*holder))
            filed[tag + fingerprints[:FINGERPRINT_BYTES]] = run
            self._in_use.append(run)
            self._holders.change(run.holder, blocks)
            self._room -= blocks
        return found // FINGERPRINT_BYTES

    def finish(self, now: float, hold_seconds: float) -> None:
        """Ends a request. With no hold, the least recently used blocks make room for it."""
        self._evict(now - hold_seconds)
        for run in self._in_use:
            run.idle_since = now
            self._idle[run] = run.holder.idle[run] = None
            self._holders.change(run.holder)
        self._in_use.clear()
        self._evict(now)

    def _evict(self, idle_before: float) -> None:
        while self._room < 0 and self._idle:
            if (run := next(iter(self._idle))).idle_since > idle_before:
                run = next(iter(self._holders.next_to_lose().idle))
            held = run.fingerprints
            if not self._shorten(run, held[: self._room * FINGERPRINT_BYTES]):
                del self._by_first_block[run.tag + held[:FINGERPRINT_BYTES]]

    def _shorten(self, run: Run, kept: bytes) -> bytes:
        lost, run.fingerprints = (len(run.fingerprints) - len(kept)) // FINGERPRINT_BYTES, kept
        self._room += lost
        self._holders.change(run.holder, -lost)
        if not kept:
            del self._idle[run], run.holder.idle[run]
        return kept


def _common_bytes(held: bytes, sought: bytes, start: int) -> int:
    """Their first blocks are equal. Keys are chained, so an equal block ends an equal prefix."""
    if sought.startswith(held, start):
        return len(held)
    equal, differing = 0, len(held) // FINGERPRINT_BYTES - 1
    while differing - equal > 1:
        middle = (equal + differing) // 2
        offset = middle * FINGERPRINT_BYTES
        if sought.startswith(held[offset : offset + FINGERPRINT_BYTES], start + offset):
            equal = middle
        else:
            differing = middle
    return differing * FINGERPRINT_BYTES

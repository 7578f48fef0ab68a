"""A model of a prefix cache that is cheap enough for every request of a live server.

It evicts as `CacheModel` does, but its steps go with the runs of blocks that a prompt passes
through, and not with the prompt's length. A run is the blocks that one request was the last to use.
"""

from collections import OrderedDict

import msgspec

from prefixwall.core.runs import FINGERPRINT_BYTES


class Run(msgspec.Struct, eq=False, gc=False):
    tag: bytes
    # Joined, one for each block.
    fingerprints: bytes
    # Blocks after those whose content is unknown, such as generated ones. They only take room.
    unknown: int = 0


class RunCache:
    """A `tag` selects one of many parts of the cache, which share its room and nothing else."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_first_block: dict[bytes, Run] = {}
        # Least recently used first. Each holds a block, so `capacity` bounds their number.
        self._runs: OrderedDict[Run, None] = OrderedDict()
        self._blocks = 0

    def use(self, tag: bytes, fingerprints: bytes) -> tuple[int, Run]:
        """Returns how many leading blocks were held, and their new run. Call `evict` next."""
        filed, found, size = self._by_first_block, 0, len(fingerprints)
        last = None
        while run := filed.pop(tag + fingerprints[found : found + FINGERPRINT_BYTES], None):
            held, last = run.fingerprints, run
            common = _common_bytes(held, fingerprints, found)
            found += common
            run.fingerprints = held[common:]
            if run.fingerprints:
                filed[tag + held[common : common + FINGERPRINT_BYTES]] = run
            elif not run.unknown:
                del self._runs[run]
        new_blocks = (size - found) // FINGERPRINT_BYTES
        if last and last.unknown and not last.fingerprints:
            # A conversation's next turn repeats the answer, which must not take room twice.
            repeated = min(last.unknown, new_blocks)
            last.unknown, new_blocks = last.unknown - repeated, new_blocks - repeated
            if not last.unknown:
                del self._runs[last]
        run = Run(tag, fingerprints)
        if size:
            filed[tag + fingerprints[:FINGERPRINT_BYTES]] = run
            self._runs[run] = None
            self._blocks += new_blocks
        return found // FINGERPRINT_BYTES, run

    def extend(self, run: Run, blocks: int) -> None:
        """Adds unknown blocks to a run, even to one that has been evicted."""
        run.unknown += blocks
        self._runs[run] = None
        self._blocks += blocks
        self.evict()

    def evict(self) -> None:
        self._shrink_to(self._capacity)

    def clear(self) -> None:
        self._shrink_to(0)

    def _shrink_to(self, blocks: int) -> None:
        while (excess := self._blocks - blocks) > 0:
            run = next(iter(self._runs))
            held = run.fingerprints
            known = len(held) // FINGERPRINT_BYTES
            kept = max(0, known + run.unknown - excess)
            self._blocks -= known + run.unknown - kept
            run.fingerprints, run.unknown = held[: kept * FINGERPRINT_BYTES], max(0, kept - known)
            if not kept:
                del self._runs[run]
                self._by_first_block.pop(run.tag + held[:FINGERPRINT_BYTES], None)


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

"""Sets of prefixes in memory, for looking up each request."""

import bisect
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Generic, TypeVar

import numpy as np

from prefixwall.approvals.digests import DIGEST_BYTES
from prefixwall.approvals.text import BLOCK_BYTES
from prefixwall.core.runs import Fingerprints, Runs, length

Value = TypeVar("Value")


def common_bytes(first: bytes, second: bytes) -> int:
    if second.startswith(first):
        return len(first)
    size = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)
    return int(differs.argmax()) if differs.any() else size


class SortedPrefixes(Generic[Value]):
    """A lookup takes no longer for prefixes that branch off each other."""

    def __init__(self, items: Iterable[tuple[bytes, Value]]) -> None:
        ordered = sorted(items, key=itemgetter(0))
        self._prefixes, self._values = [p for p, _ in ordered], [value for _, value in ordered]

    def longest_match(self, sought: bytes) -> tuple[int, Value] | None:
        """The bytes that it has in common with any of them, in whole blocks, and with which.

        That is the first with those blocks. The nearest would depend on what `sought` says next.
        """
        place = bisect.bisect_left(self._prefixes, sought)
        neighbours = self._prefixes[max(place - 1, 0) : place + 1]
        common = max((common_bytes(each, sought) for each in neighbours), default=0)
        if not (common := common - common % BLOCK_BYTES):
            return None
        return common, self._values[bisect.bisect_left(self._prefixes, sought[:common])]


class StoredDigests(Sequence[bytes]):
    """An entry's digests, read in place."""

    def __init__(self, digests: bytes) -> None:
        self._digests = digests

    def __len__(self) -> int:
        return len(self._digests) // DIGEST_BYTES

    def __getitem__(self, block: int) -> bytes:  # type: ignore[override]
        return self._digests[block * DIGEST_BYTES : (block + 1) * DIGEST_BYTES]


class PrefixSet:
    """Prefixes, given by their digests and ids. A lookup takes no longer for more of them."""

    def __init__(self, prefixes: Iterable[tuple[bytes, str]]) -> None:
        self._runs: Runs[str] = Runs()
        self._count = 0
        # Shortest first, so that each block is named for the shortest entry that has it.
        for digests, id in sorted(prefixes, key=lambda each: len(each[0])):
            stored = StoredDigests(digests)
            known = length(self._runs.path(stored))
            self._runs.add(Fingerprints.of_joined(digests), known, len(stored), id)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def longest_match(self, digests: Sequence[bytes]) -> tuple[int, str]:
        """How many leading blocks a prompt has in common with any of them, and with which."""
        path = self._runs.path(digests) if self._count else []
        return length(path), path[-1][0].state if path else ""

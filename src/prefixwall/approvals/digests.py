"""Keyed digests of a text's prefixes, by which the catalogue counts text without holding it.

The digest for a block covers every byte up to the block's end. So two texts that agree in one
digest agree in all before it. A token entry has the same of its packed tokens.
"""

import bisect
import hashlib
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.approvals.text import BLOCK_BYTES

DIGEST_BYTES = 16
# Enough for counting, where a false match takes 2**32 tries and makes only a suggestion.
SHORT_BYTES = 4
ID_DIGITS = 12
TOKEN_BYTES = BLOCK_BYTES // BLOCK_TOKENS
# The lengths, in blocks, whose digests make up a sort key: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.
CHECKPOINTS = sorted({base << shift for base in (1, 3) for shift in range(12)} | {4096})[:24]


def pack(tokens: Sequence[int]) -> bytes:
    return array("I", tokens).tobytes()


def unpack(packed: bytes) -> list[int]:
    return array("I", packed).tolist()


class PrefixDigests(Sequence[bytes]):
    """Computes a digest only when asked, since a lookup needs few of a long prompt's."""

    def __init__(self, seed: bytes, packed: bytes | memoryview) -> None:
        self._packed = memoryview(packed)
        # Hash states after these numbers of blocks, to carry on from.
        self._lengths, self._states = [0], [hashlib.sha256(seed)]

    def __len__(self) -> int:
        return len(self._packed) // BLOCK_BYTES

    def __getitem__(self, block: Any) -> Any:
        if not 0 <= block < len(self):
            raise IndexError(block)
        place = bisect.bisect_right(self._lengths, block + 1)
        length, state = self._lengths[place - 1], self._states[place - 1]
        if length <= block:
            state = state.copy()
            state.update(self._packed[length * BLOCK_BYTES : (block + 1) * BLOCK_BYTES])
            self._lengths.insert(place, block + 1)
            self._states.insert(place, state)
        return state.digest()[:DIGEST_BYTES]

    def joined(self) -> bytes:
        """All of them, in the form in which they are stored."""
        state, digests = self._states[0].copy(), []
        for start in range(0, len(self) * BLOCK_BYTES, BLOCK_BYTES):
            state.update(self._packed[start : start + BLOCK_BYTES])
            digests.append(state.digest()[:DIGEST_BYTES])
        return b"".join(digests)


def split(digests: bytes) -> list[bytes]:
    return [digests[start : start + DIGEST_BYTES] for start in range(0, len(digests), DIGEST_BYTES)]


def entry_id(digests: bytes) -> str:
    """A token entry's id."""
    return digests[-DIGEST_BYTES:].hex()[:ID_DIGITS]


def shorten(digests: bytes) -> bytes:
    return np.frombuffer(digests, np.uint32)[:: DIGEST_BYTES // SHORT_BYTES].tobytes()


def sort_key(short: bytes) -> bytes:
    """Fits in an index. Prefixes that agree up to a checkpoint have keys that begin alike."""
    ends = (length * SHORT_BYTES for length in CHECKPOINTS)
    return b"".join(short[end - SHORT_BYTES : end] for end in ends if end <= len(short))


def common_count(first: bytes, second: bytes, size: int = SHORT_BYTES) -> int:
    """How many leading digests of this size the two have in common."""

    def differs(index: int) -> bool:
        return first[index * size : (index + 1) * size] != second[index * size : (index + 1) * size]

    return bisect.bisect_left(range(min(len(first), len(second)) // size), True, key=differs)

"""A map from prefix blocks to states, stored as runs of consecutive blocks in the same state.

A dict entry per block would cost over 100 bytes and a lookup each. Content keys are chained, so
a prompt that matches a run's last block matches all of the run, and one comparison settles it.
For the same reason no tree is needed: a run is filed under its first block, and a prompt that
leaves one run looks its next block up afresh.

The recorded blocks of a prompt always begin at its first block and have no gaps.
"""

import struct
from typing import Generic, TypeVar

import msgspec

from prefixwall.core.rule import ContentKeys

FINGERPRINT_BYTES = 16

State = TypeVar("State")

_KEYS_AT_ONCE = 256
# For each number of keys, a function that joins the first bytes of each. A loop is far slower.
_JOINERS = [struct.Struct(f"{FINGERPRINT_BYTES}s" * n).pack for n in range(_KEYS_AT_ONCE + 1)]


class Fingerprints:
    """The fingerprints of one prompt's blocks, stored once for all the runs that cover them."""

    __slots__ = ("data", "start")

    def __init__(self, keys: ContentKeys, start: int, stop: int) -> None:
        self.start = start
        self.data = _join_fingerprints(keys if stop - start == len(keys) else keys[start:stop])

    @classmethod
    def of_joined(cls, fingerprints: bytes) -> "Fingerprints":
        """From the fingerprints of a whole prompt, which are kept and not copied."""
        made = cls((), 0, 0)
        made.data = fingerprints
        return made


class Run(msgspec.Struct, Generic[State], eq=False, gc=False):
    fingerprints: Fingerprints
    start: int
    stop: int
    state: State


# The runs that a prompt passes through, each with the block at which the prompt leaves it.
Path = list[tuple[Run[State], int]]


def length(path: Path[State]) -> int:
    return path[-1][1] if path else 0


class Runs(Generic[State]):
    """A `tag` selects one of many independent maps, which share a dict to save memory."""

    def __init__(self) -> None:
        self.by_first_block: dict[bytes, Run[State]] = {}

    def path(self, keys: ContentKeys, tag: bytes = b"") -> Path[State]:
        path: Path[State] = []
        block, blocks = 0, len(keys)
        while block < blocks:
            run = self.by_first_block.get(tag + keys[block][:FINGERPRINT_BYTES])
            if run is None:
                break
            block = run.stop if run.stop < blocks else blocks
            offset = (block - 1 - run.fingerprints.start) * FINGERPRINT_BYTES
            if (
                run.fingerprints.data[offset : offset + FINGERPRINT_BYTES]
                != (keys[block - 1][:FINGERPRINT_BYTES])
            ):
                block = _first_mismatch(run, keys, block - 1)
            path.append((run, block))
        return path

    def add(
        self, fingerprints: Fingerprints, start: int, stop: int, state: State, tag: bytes = b""
    ) -> None:
        """Record new blocks, from where the prompt's path ends."""
        if stop > start:
            offset = (start - fingerprints.start) * FINGERPRINT_BYTES
            first = fingerprints.data[offset : offset + FINGERPRINT_BYTES]
            self.by_first_block[tag + first] = Run(fingerprints, start, stop, state)


def _join_fingerprints(keys: ContentKeys) -> bytes:
    if len(keys) <= _KEYS_AT_ONCE:
        return _JOINERS[len(keys)](*keys)
    starts = range(0, len(keys), _KEYS_AT_ONCE)
    return b"".join([_join_fingerprints(keys[start : start + _KEYS_AT_ONCE]) for start in starts])


def _first_mismatch(run: Run[State], keys: ContentKeys, mismatch: int) -> int:
    match, data, start = run.start, run.fingerprints.data, run.fingerprints.start
    while mismatch - match > 1:
        middle = (match + mismatch) // 2
        offset = (middle - start) * FINGERPRINT_BYTES
        if data[offset : offset + FINGERPRINT_BYTES] == keys[middle][:FINGERPRINT_BYTES]:
            match = middle
        else:
            mismatch = middle
    return mismatch

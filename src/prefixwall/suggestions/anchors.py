"""Keyed digests of a text's pieces, which stay the same when what comes before them changes.

A piece ends where a hash of eight bytes is the lowest nearby. That hash is keyed too, or the
pieces' lengths would identify a known text. The work depends on the text alone.
"""

import hashlib
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from prefixwall.approvals.text import BLOCK_BYTES

if TYPE_CHECKING:
    # It loads the database's library, which would add half a second to each replay.
    from prefixwall.approvals.key import CatalogueKey

# A piece's digest, and the position of its end.
_ANCHOR = struct.Struct("<4sI")
_HASHED_BYTES = 8
# The shortest piece, and half of the usual one. A power of two.
_REACH = 64


def anchors_of(seed: bytes, text: bytes) -> bytes:
    anchors, start, ends = [], 0, _possible_ends(seed, text)
    while start < len(text):
        if (stop := ends.find(1, start + _REACH)) < 0:
            stop = len(text)
        anchors.append(_ANCHOR.pack(hashlib.sha256(seed + text[start:stop]).digest(), stop))
        start = stop
    return b"".join(anchors)


def stream_anchors(key: "CatalogueKey", stream: bytes) -> bytes:
    # No UTF-8 holds the first byte, so no stored digest is the seed. The second is the stream's
    # padding, whose length depends on all that comes before it.
    return anchors_of(key.digests(b"\xff" * BLOCK_BYTES), stream.replace(b"\xfe", b""))


def pieces(anchors: bytes) -> Iterator[tuple[bytes, int]]:
    """Each piece's digest and end."""
    return _ANCHOR.iter_unpack(anchors)


def _possible_ends(seed: bytes, text: bytes) -> bytes:
    """A 1 at each position whose hash is the lowest within reach, and otherwise a 0."""
    if len(text) < 2 * _REACH + _HASHED_BYTES:
        return b""
    words = np.ndarray(len(text) - _HASHED_BYTES + 1, "<u8", text, strides=(1,))
    factor = np.uint64(int.from_bytes(seed[:_HASHED_BYTES]) | 1)
    lowest = hashes = (words * factor >> np.uint64(32)).astype(np.uint32)
    for power in range(_REACH.bit_length()):
        lowest = np.minimum(lowest[: -(2**power)], lowest[2**power :])
    return bytes(_REACH) + bytes(hashes[_REACH : _REACH + len(lowest)] == lowest)

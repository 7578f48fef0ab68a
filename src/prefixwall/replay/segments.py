"""All of a trace's prompts as a tree of segments.

A segment is a stretch of blocks inside which no prompt ends and no two prompts part. The rules and
the cache treat all of its blocks alike, so replay works on a few segments in place of hundreds of
blocks. The segments' content waits in a file, since it can be gigabytes.
"""

import os
from array import array
from typing import BinaryIO, NamedTuple

from prefixwall.approvals.index import common_bytes
from prefixwall.replay.requests import Prompt


class Root(NamedTuple):
    """What two prompts must have in common to share any block."""

    model: str
    block_bytes: int
    has_tokens: bool


class SegmentTree:
    """Segments are numbered. A prompt is known by its last, whose number no later split changes."""

    def __init__(self, spool: BinaryIO) -> None:
        # Each root is a segment of no blocks.
        self.roots: dict[Root, int] = {}
        self.parents = array("i")
        # The length in blocks of a prompt that ends with the segment.
        self.stops = array("i")
        self._hashes, self._offsets, self._sizes = array("q"), array("q"), array("q")
        # By the hash of a parent and a first block. Among 64-bit hashes, a clash is too rare to
        # matter for an estimate, and they take a third of the memory.
        self._children: dict[int, int] = {}
        self._spool, self._spooled = spool, 0

    def add(self, prompt: Prompt) -> int:
        content, width, children = prompt.content, prompt.block_bytes, self._children
        segment = self._root(Root(prompt.model, width, prompt.has_tokens))
        start, end = 0, len(content)
        while start < end:
            branch = hash((segment, content[start : start + width]))
            child = children.get(branch)
            if child is None:
                rest = content[start:]
                children[branch] = self._new(segment, end // width, rest, self.store(rest))
                return children[branch]
            piece = content[start : start + self._sizes[child]]
            if hash(piece) != self._hashes[child]:
                stored = self._read(child)
                child = self._split(child, common_bytes(piece, stored) // width, stored)
            segment, start = child, start + self._sizes[child]
        return segment

    def cut(self, last: int, blocks: int) -> int:
        """The segment that ends after this many blocks of the prompt, made if need be."""
        stops, parents, segment = self.stops, self.parents, last
        while stops[segment] > blocks:
            start = stops[parents[segment]]
            if start < blocks:
                return self._split(segment, blocks - start, self._read(segment))
            segment = parents[segment]
        return segment

    def finish(self) -> None:
        """Frees what only `add` and `cut` need."""
        self._children.clear()

    def path(self, last: int) -> list[int]:
        """A prompt's segments, without the root."""
        path, parents = [], self.parents
        while (parent := parents[last]) >= 0:
            path.append(last)
            last = parent
        path.reverse()
        return path

    def content(self, last: int) -> tuple[Root, bytes]:
        path = self.path(last)
        top = self.parents[path[0]] if path else last
        root = next(root for root, segment in self.roots.items() if segment == top)
        return root, b"".join(map(self._read, path))

    def store(self, content: bytes) -> int:
        """Adds it to the file, and says where."""
        self._spooled += self._spool.write(content)
        return self._spooled - len(content)

    def load(self, offset: int, size: int) -> bytes:
        self._spool.flush()
        return os.pread(self._spool.fileno(), size, offset)

    def _root(self, root: Root) -> int:
        if root not in self.roots:
            self.roots[root] = self._new(-1, 0, b"", 0)
        return self.roots[root]

    def _new(self, parent: int, stop: int, content: bytes, offset: int) -> int:
        self.parents.append(parent)
        self.stops.append(stop)
        self._hashes.append(hash(content))
        self._offsets.append(offset)
        self._sizes.append(len(content))
        return len(self.parents) - 1

    def _split(self, segment: int, blocks: int, content: bytes) -> int:
        """Makes its first blocks a segment of their own, and returns that."""
        parent = self.parents[segment]
        start = self.stops[parent]
        width = len(content) // (self.stops[segment] - start)
        head, tail = content[: blocks * width], content[blocks * width :]
        upper = self._new(parent, start + blocks, head, self._offsets[segment])
        self.parents[segment], self._hashes[segment] = upper, hash(tail)
        self._offsets[segment] += len(head)
        self._sizes[segment] = len(tail)
        self._children[hash((parent, head[:width]))] = upper
        self._children[hash((upper, tail[:width]))] = segment
        return upper

    def _read(self, segment: int) -> bytes:
        return self.load(self._offsets[segment], self._sizes[segment])

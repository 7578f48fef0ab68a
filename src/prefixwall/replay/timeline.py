"""A whole trace in a few bytes for each request, in order of time."""

import bisect
import math
import zlib
from array import array
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from prefixwall.replay.requests import Prompt, Request, Sender
from prefixwall.replay.segments import SegmentTree
from prefixwall.replay.sessions import Sessions

UNKNOWN = -1
DEFAULT_BLOCK_SIZE = 16


class Step(NamedTuple):
    """One request. Its keys stand for segments where an engine's would stand for blocks."""

    number: int
    seconds: float
    sender: Sender
    last_segment: int
    keys: list[bytes]
    # The block at which each segment starts, and then the prompt's length.
    edges: list[int]
    # In segments: the preamble or UNKNOWN, and how many can hit.
    preamble: int
    reusable: int
    conversation: int
    # One for each of `keys`. Equal text has equal ones, whatever date the template printed.
    text_keys: list[bytes]


def first_live_key(number: int) -> bytes:
    """Keys that sort before this belong to segments that no request from `number` on has."""
    return number.to_bytes(8)


class Timeline:
    def __init__(
        self, requests: Iterable[Request], spool: BinaryIO, keep_openings: bool = False
    ) -> None:
        self.tree = SegmentTree(spool)
        self.blocks = self.known_preambles = 0
        # By a request's place in the trace: the last segment of its `Prompt.undated`.
        self._undated: dict[int, int] = {}
        # Where each `Prompt.opening` is stored: by its hash, and by a request's place.
        self._keep_openings = keep_openings
        self._stored: dict[int, tuple[int, int]] = {}
        self._openings: dict[int, tuple[int, int]] = {}
        self._senders: list[Sender] = []
        self._last_segments, self._preambles, self._reusable = array("i"), array("i"), array("i")
        self._conversations, self._seconds = array("I"), array("d")
        self._sessions = Sessions(self.tree)
        self._stated_block_size: int | None = None
        # Of the requests that give their length in tokens.
        self._counted_tokens = self._counted_blocks = self._counted_requests = 0
        distinct: dict[Sender, Sender] = {}
        for request in requests:
            self._senders.append(distinct.setdefault(request.sender, request.sender))
            self._add(request)
        self._order = self._sort()
        self.tenants_are_sessions = self._sessions.name_tenants(self._order, self._senders)
        self.tenants = {sender.tenant or "" for sender in self.senders}
        self.users = len({(sender.tenant, sender.user) for sender in self.senders if sender.user})
        self._keys: list[bytes] = []

    def __len__(self) -> int:
        return len(self._senders)

    @property
    def duration(self) -> float:
        return self._seconds[self._order[-1]] if self._order else 0.0

    @property
    def prints_date(self) -> bool:
        return bool(self._undated)

    def usual_requests_in(self, seconds: float) -> int:
        """The median, over requests, of how many came in so long a time around each."""
        times = np.sort(np.frombuffer(self._seconds))
        counts = times.searchsorted(times + seconds / 2) - times.searchsorted(times - seconds / 2)
        return int(np.median(counts))

    def opening_of(self, number: int) -> bytes:
        stored = self._openings.get(self._order[number])
        return self.tree.load(*stored) if stored else b""

    @property
    def senders(self) -> set[Sender]:
        return set(self._senders)

    def index_of(self, number: int) -> int:
        """Where the step with this number stood in the trace, before it was sorted by time."""
        return self._order[number]

    def block_size(self, given: int | None) -> int:
        """Mooncake's traces give lengths in tokens and in blocks, which imply it."""
        if size := self._stated_block_size or given:
            return size
        if not self._counted_blocks:
            return DEFAULT_BLOCK_SIZE
        # A prompt's last block is half full on average.
        full_blocks = max(self._counted_blocks - self._counted_requests / 2, 1)
        return int(2 ** max(round(math.log2(self._counted_tokens / full_blocks)), 0))

    def tokens(self, block_size: int) -> int:
        uncounted = (self.blocks - self._counted_blocks) * block_size
        return max(self._counted_tokens + uncounted, self.blocks * block_size)

    def keys_of(self, last_segment: int) -> tuple[list[bytes], list[int]]:
        """A prompt's keys and edges. No prompt can be added to the tree after this."""
        keys, stops, path = self._keys or self._make_keys(), self.tree.stops, self.tree.path
        segments = path(last_segment)
        return [keys[each] for each in segments], [0, *[stops[each] for each in segments]]

    def __iter__(self) -> Iterator[Step]:
        for number, index in enumerate(self._order):
            last, preamble = self._last_segments[index], self._preambles[index]
            keys, edges = self.keys_of(last)
            undated = self._undated.get(index)
            yield Step(
                number,
                self._seconds[index],
                self._senders[index],
                last,
                keys,
                edges,
                preamble if preamble == UNKNOWN else edges.index(preamble),
                edges.index(self._reusable[index]),
                self._conversations[index],
                keys if undated is None else self._text_keys(keys, edges, undated),
            )

    def _text_keys(self, keys: list[bytes], edges: list[int], undated: int) -> list[bytes]:
        """For each segment, the undated prompt's that has its last block.

        Dates differ in length by a token or two, so a block's number is the same in both.
        """
        text_keys, text_edges = self.keys_of(undated)
        places = (bisect.bisect_left(text_edges, stop) - 1 for stop in edges[1:])
        return [
            text_keys[place] if place < len(text_keys) else key
            for place, key in zip(places, keys, strict=True)
        ]

    def _add(self, request: Request) -> None:
        prompt, tree, index = request.prompt, self.tree, len(self._last_segments)
        last = tree.add(prompt)
        blocks = reusable = tree.stops[last]
        preamble = UNKNOWN
        if prompt.preamble_blocks is not None:
            preamble = min(prompt.preamble_blocks, blocks)
            self.known_preambles += 1
            tree.cut(last, preamble)
        if prompt.undated is not None:
            self._undated[index] = tree.add(prompt._replace(content=prompt.undated))
            tree.cut(self._undated[index], max(preamble, 0))
        if self._keep_openings and (opening := prompt.opening):
            if hash(opening) not in self._stored:
                self._stored[hash(opening)] = tree.store(opening), len(opening)
            self._openings[index] = self._stored[hash(opening)]
        if request.sender.tenant_blocks:
            tree.cut(last, request.sender.tenant_blocks)
        if prompt.tokens:
            self._counted_tokens += prompt.tokens
            self._counted_blocks += blocks
            self._counted_requests += 1
            if prompt.block_size:
                # An engine always computes at least the last token.
                reusable = min((prompt.tokens - 1) // prompt.block_size, blocks)
                tree.cut(last, reusable)
        if request.sender.tenant is None:
            self._sessions.add(index, request, last)
        self._stated_block_size = prompt.block_size or self._stated_block_size
        self.blocks += blocks
        self._last_segments.append(last)
        self._preambles.append(preamble)
        self._reusable.append(reusable)
        self._conversations.append(zlib.crc32(prompt.conversation or _beginning(prompt)))
        self._seconds.append(math.nan if request.seconds is None else request.seconds)

    def _sort(self) -> "array[int]":
        """Also makes times count from the first. A request with none takes its neighbour's."""
        seconds = np.frombuffer(self._seconds)
        known = np.flatnonzero(~np.isnan(seconds))
        order = np.arange(len(seconds))
        if not len(known):
            seconds[:] = 0
        else:
            seconds[:] = seconds[known[np.maximum(known.searchsorted(order, "right") - 1, 0)]]
            seconds -= seconds.min()
            steps = np.diff(seconds)
            if (steps < 0).sum() > (steps > 0).sum():
                # Newest first, so of two requests with one time the later line came first.
                order = order[::-1]
            order = order[seconds[order].argsort(kind="stable")]
        return array("i", order.astype(np.intc).tobytes())

    def _make_keys(self) -> list[bytes]:
        """A key starts with the number of the last request that has the segment."""
        tree = self.tree
        for index, undated in self._undated.items():
            # An approval may end wherever two texts part, even if they were sent on different days.
            last = self._last_segments[index]
            own = {tree.stops[each] for each in tree.path(last)}
            for stop in {tree.stops[each] for each in tree.path(undated)} - own:
                tree.cut(last, stop)
        tree.finish()
        last_use = [-1] * len(tree.parents)
        for number in reversed(range(len(self))):
            index = self._order[number]
            for segment in (self._last_segments[index], self._undated.get(index, -1)):
                while segment >= 0 and last_use[segment] < 0:
                    last_use[segment], segment = number, tree.parents[segment]
        self._keys = [
            first_live_key(max(number, 0)) + segment.to_bytes(8)
            for segment, number in enumerate(last_use)
        ]
        return self._keys


def segment_of(key: bytes) -> int:
    return int.from_bytes(key[8:])


def _beginning(prompt: Prompt) -> bytes:
    return prompt.content[: ((prompt.preamble_blocks or 0) + 1) * prompt.block_bytes]

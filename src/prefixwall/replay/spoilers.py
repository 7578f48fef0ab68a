"""Finds what spoils sharing in a trace's tokens, the way that it is found in a server's text."""

import hashlib
from array import array

from prefixwall.approvals.index import common_bytes
from prefixwall.core.rule import Requester, Sharing
from prefixwall.replay.timeline import UNKNOWN, Step, Timeline, segment_of
from prefixwall.suggestions.anchors import anchors_of
from prefixwall.suggestions.spoilers import Spoiler, find_spoilers


class Openings:
    """Notes each request's preamble or, if that is unknown, its whole prompt."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # Block hashes are chained, so after a difference they have nothing in common.
        self._has_tokens = any(root.has_tokens for root in timeline.tree.roots)
        self._numbers, self._segments = array("i"), array("i")
        self._senders: list[bytes] = []

    def __call__(self, step: Step, requester: Requester) -> None:
        keys = step.text_keys if step.preamble == UNKNOWN else step.text_keys[: step.preamble]
        if self._has_tokens and keys and requester.sharing is not Sharing.NONE:
            self._numbers.append(step.number)
            self._segments.append(segment_of(keys[-1]))
            self._senders.append(requester.sender)

    def spoilers(self, suggest_after: int) -> list[Spoiler]:
        return find_spoilers(
            self._segments, self._senders, self._anchors, self._common_bytes, suggest_after
        )

    def position(self, example: int) -> int:
        """Which of the trace's requests it is, from 1."""
        return self._timeline.index_of(self._numbers[example]) + 1

    def _anchors(self, segment: int) -> bytes:
        root, tokens = self._timeline.tree.content(segment)
        # Models share no blocks, so they must share no pieces.
        seed = hashlib.sha256(repr(root).encode()).digest()
        return anchors_of(seed, tokens) if root.has_tokens else b""

    def _common_bytes(self, *segments: int) -> int:
        return common_bytes(*(self._timeline.tree.content(each)[1] for each in segments))

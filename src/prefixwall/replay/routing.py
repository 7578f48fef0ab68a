"""Models of a router: which replica serves each request."""

import zlib
from collections import deque

from prefixwall.core.rule import Requester
from prefixwall.replay.options import Routing
from prefixwall.replay.segment_cache import SegmentCache
from prefixwall.replay.timeline import Step

RECENT_REQUESTS = 500
# A cache-aware router passes over a replica with this much of the mean recent load.
_SPILL_LOAD = 1.25


class Router:
    def __init__(self, routing: Routing, replicas: int, cache_blocks: int | None) -> None:
        self._routing, self._replicas = routing, replicas
        self._recent: deque[int] = deque()
        self._recent_loads, self._loads = [0] * replicas, [0] * replicas
        # A cache-aware router sees text and no tenants, so it expects what an open cache holds.
        count = replicas if routing is Routing.CACHE_AWARE else 0
        self._expected = [SegmentCache(cache_blocks) for _ in range(count)]

    @property
    def skew(self) -> float:
        """The busiest replica's recent requests, over the mean."""
        return _skew(self._recent_loads)

    @property
    def overall_skew(self) -> float:
        return _skew(self._loads)

    def route(self, step: Step, sizes: list[int], requester: Requester) -> int:
        if self._routing is Routing.CONVERSATION:
            replica = zlib.crc32(requester.namespace, step.conversation) % self._replicas
        elif self._routing is Routing.TENANT:
            replica = zlib.crc32(requester.preamble_owner) % self._replicas
        elif self._routing is Routing.ROUND_ROBIN:
            replica = step.number % self._replicas
        else:
            replica = self._by_cache(step, sizes)
        self._loads[replica] += 1
        self._recent_loads[replica] += 1
        self._recent.append(replica)
        if len(self._recent) > RECENT_REQUESTS:
            self._recent_loads[self._recent.popleft()] -= 1
        return replica

    def forget(self, first_live_key: bytes) -> None:
        for cache in self._expected:
            cache.forget(first_live_key)

    def _by_cache(self, step: Step, sizes: list[int]) -> int:
        loads = self._recent_loads
        limit = _SPILL_LOAD * len(self._recent) / self._replicas
        replica = max(
            (each for each, load in enumerate(loads) if load <= limit),
            key=lambda each: (self._expected[each].held(step.keys, sizes), -loads[each]),
        )
        self._expected[replica].serve(b"", step.keys, sizes, 0)
        return replica


def _skew(loads: list[int]) -> float:
    return max(loads) * len(loads) / max(sum(loads), 1)

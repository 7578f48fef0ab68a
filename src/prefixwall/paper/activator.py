"""The paper's Activator: suspends `selective`'s stop rule while hits and misses take equally long.

- Prompts are put into bins by length, and compared within a bin. The lowest overlap decides.
- Too few samples, or old ones, count as "distinguishable". So does any length without samples.
- No one tenant can raise the overlap: it is also computed without each tenant, and the lowest
  value counts.
- The overlap must stay above theta for two windows. A burst leaves the samples one window after
  it ends, so one shorter than a window never suffices. One low value restores the rule.
"""

import math
import threading
import time
import weakref
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from prefixwall.paper.overlap import kde_overlaps

_EVALUATIONS_PER_WINDOW = 10
MIN_TENANTS = 3
_MAX_TENANTS = 8
_SAMPLES_PER_TENANT = 64
_BINS_PER_DOUBLING = 2
# A request between these shares of cached blocks is neither a hit nor a miss.
_MISS_SHARE, _HIT_SHARE = 0.25, 0.75


class Sample(NamedTuple):
    time: float
    sender: bytes
    blocks: int
    hit_blocks: int
    ttft: float


class Assessment(NamedTuple):
    overlap: float = 0.0
    suspended_bins: frozenset[int] = frozenset()
    expires: float = -math.inf


def length_bin(blocks: int) -> int:
    return int(_BINS_PER_DOUBLING * math.log2(max(blocks, 1)))


class Activator:
    """`observe` and `suspends` are cheap. Call the costly `evaluate` from one other thread."""

    def __init__(self, theta: float, window_seconds: float, min_samples: int) -> None:
        self.theta = theta
        self.window_seconds = window_seconds
        self.verdict = Assessment()
        # Its thread's share of the process's CPU time. That thread sets it.
        self.cpu_share = 0.0
        self._min_samples = min_samples
        self._inbox: deque[Sample] = deque(maxlen=2**14)
        self._samples: dict[tuple[int, bytes, bool], deque[Sample]] = {}
        self._above_since: dict[int, float] = {}

    def start(self) -> None:
        """Evaluates on a thread of its own, which ends when nothing else refers to this."""
        arguments = weakref.ref(self), self.window_seconds / _EVALUATIONS_PER_WINDOW
        threading.Thread(None, _evaluate, "prefixwall-activator", arguments, daemon=True).start()

    def observe(self, sample: Sample) -> None:
        self._inbox.append(sample)

    def suspends(self, blocks: int, now: float) -> bool:
        verdict = self.verdict
        return now < verdict.expires and length_bin(blocks) in verdict.suspended_bins

    def evaluate(self, now: float) -> None:
        self._file_samples(now)
        bins: dict[int, dict[bytes, tuple[list[float], list[float]]]] = defaultdict(dict)
        for (size, sender, hit), samples in self._samples.items():
            misses_and_hits = bins[size].setdefault(sender, ([], []))
            misses_and_hits[hit].extend(sample.ttft for sample in samples)
        overlaps = {
            size: overlap
            for size, tenants in bins.items()
            if (overlap := self._overlap(list(tenants.values()))) is not None
        }
        lowest = min(overlaps.values(), default=0.0)
        since = self._above_since if now < self.verdict.expires else {}
        self._above_since = {size: since.get(size, now) for size in overlaps if lowest > self.theta}
        held = now - 2 * self.window_seconds
        self.verdict = Assessment(
            lowest,
            frozenset(size for size, start in self._above_since.items() if start <= held),
            now + self.window_seconds / 2,
        )

    def _file_samples(self, now: float) -> None:
        for _ in range(len(self._inbox)):
            sample = self._inbox.popleft()
            share = sample.hit_blocks / max(sample.blocks, 1)
            if sample.blocks and not _MISS_SHARE < share < _HIT_SHARE:
                key = (length_bin(sample.blocks), sample.sender, share >= _HIT_SHARE)
                self._samples.setdefault(key, deque(maxlen=_SAMPLES_PER_TENANT)).append(sample)
        for key, samples in list(self._samples.items()):
            while samples and samples[0].time < now - self.window_seconds:
                samples.popleft()
            if not samples:
                del self._samples[key]

    def _overlap(self, tenants: list[tuple[list[float], list[float]]]) -> float | None:
        """The lowest overlap of all tenants and of all but one; None with too few samples."""
        if len(tenants) < MIN_TENANTS:
            return None
        tenants = sorted(tenants, key=lambda tenant: -min(map(len, tenant)))[:_MAX_TENANTS]
        miss_counts, hit_counts = ([len(tenant[hit]) for tenant in tenants] for hit in (0, 1))
        if min(sum(miss_counts), sum(hit_counts)) < self._min_samples:
            return None
        if any(sum(each) - max(each) < self._min_samples for each in (miss_counts, hit_counts)):
            return 0.0
        misses, hits = ([ttft for tenant in tenants for ttft in tenant[hit]] for hit in (0, 1))
        senders = np.repeat([*range(len(tenants))] * 2, hit_counts + miss_counts)
        # The last row leaves nobody out.
        chosen = senders != np.arange(len(tenants) + 1)[:, None]
        return float(kde_overlaps(hits, misses, chosen).min())


def _evaluate(reference: "weakref.ref[Activator]", interval: float) -> None:
    """If this thread dies, its last assessment expires and `selective` protects again."""
    process_start = time.process_time()
    while activator := reference():
        activator.evaluate(time.monotonic())
        own = time.thread_time()
        activator.cpu_share = own / max(own, time.process_time() - process_start, 1e-9)
        del activator
        time.sleep(interval)

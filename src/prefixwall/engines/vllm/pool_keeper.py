"""Does an API process's chores in vLLM's pool, between steps: pins, expiry and forgetting."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

from prefixwall.core.rule import Stamp
from prefixwall.core.settings import PoolSettings
from prefixwall.engines import grammars
from prefixwall.engines.vllm.overwriting import overwrite
from prefixwall.engines.vllm.pins import Pins
from prefixwall.engines.vllm.pool import BLANK, DISCARDED, FairPool
from prefixwall.logs import log_error
from prefixwall.pool.tending import Chores, Report
from prefixwall.reporting.accounts import Stats

# Each keeps one call to a few milliseconds.
_MOST_DROPPED = 1024
_MOST_OVERWRITTEN = 64


class PoolKeeper:
    def __init__(
        self,
        engine: Any,
        stamp_of: Callable[[Any], Stamp],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._engine, self._stamp_of = engine, stamp_of
        self._ttl, self._expired = math.inf, 0
        self._pool: FairPool | None = None
        try:
            self.pins = Pins(engine.scheduler)
            self._pool = FairPool(engine.scheduler.kv_cache_manager.block_pool, stamp_of, clock)
        except Exception as error:
            log_error(error)

    @property
    def _fault(self) -> str:
        return self._pool.fault if self._pool else "PrefixWall does not know this vLLM's pool"

    def configure(self, settings: PoolSettings) -> None:
        if self._pool:
            self._pool.hold_seconds = settings.hold_seconds
            self._ttl = settings.ttl_seconds or math.inf
            self.pins.set_share(settings.pinned_share)

    def offer(self, stamp: Stamp, stored_keys: list[bytes]) -> None:
        """It is called on the engine's input thread, with a prompt that is for a pin."""
        if self._pool:
            self.pins.offer(stamp, stored_keys)

    def stats(self) -> Stats:
        pinned = self.pins.blocks if self._pool else 0
        failed = int(bool(self._fault))
        return {"pool_failed": failed, "pinned_blocks": pinned, "expired_blocks": self._expired}

    def tend(self, chores: Chores) -> Report:
        for holder in chores.forget:
            grammars.forget(holder)
        if (pool := self._pool) and not pool.fault:
            try:
                report = Report(self.pins.keep(chores.pins), self.pins.most_tokens)
                if chores.forget:
                    self._forget(pool, chores.forget, report)
                elif self._ttl < math.inf:
                    report.has_more = self._expire(pool)
                return report
            except Exception as error:
                pool.give_up(error)
        if pool:
            self.pins.release_all()
        return Report(fault=self._fault)

    def _expire(self, pool: FairPool) -> bool:
        before, left = pool.clock() - self._ttl, _MOST_DROPPED
        for holder in pool.holders.private():
            # Most have nothing to drop, and this is all that they cost.
            if left and holder.idle and pool.idle_since[next(iter(holder.idle))] <= before:
                left -= pool.drop(holder, left, before)
        self._expired += _MOST_DROPPED - left
        return not left

    def _forget(self, pool: FairPool, names: tuple[bytes, ...], report: Report) -> None:
        for holder in (each for name in names for each in pool.holders.named(name)):
            report.forgotten += pool.drop(holder, _MOST_DROPPED - report.forgotten)
            report.blocks_left += holder.blocks
        requests = self._engine.scheduler.requests.values()
        report.requests_left = sum(self._stamp_of(each).holder in names for each in requests)
        report.has_more = report.forgotten == _MOST_DROPPED
        if not (report.has_more or report.requests_left):
            self._overwrite_some(pool, report)

    def _overwrite_some(self, pool: FairPool, report: Report) -> None:
        """It takes all free blocks that nobody can hit, as they have no holder."""
        since, blocks = pool.idle_since, pool.stock.blocks
        discarded = (id for id, mark in enumerate(since) if mark == DISCARDED)
        free = (id for id in discarded if not (blocks[id].ref_cnt or blocks[id].block_hash))
        batch = list(itertools.islice(free, _MOST_OVERWRITTEN))
        if overwrite(self._engine, batch):
            for id in batch:
                since[id] = BLANK
            report.has_more = len(batch) == _MOST_OVERWRITTEN
            report.is_overwritten = not report.has_more

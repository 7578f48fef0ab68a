"""Does the API process's chores in a scheduler's tree, between steps.

Every rank gets the same calls in the same step, and none reads a clock, so their trees stay equal.
"""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from prefixwall.core.settings import PoolSettings
from prefixwall.engines.sglang import grammars
from prefixwall.engines.sglang.identities import blocks_in
from prefixwall.engines.sglang.overwriting import overwrite_some
from prefixwall.engines.sglang.pins import Pins
from prefixwall.engines.sglang.pool import FairTree
from prefixwall.logs import log_error
from prefixwall.pool.tending import Chores, Report

METHOD = "prefixwall_tend"
HICACHE = "SGLang has no call that removes an entry from HiCache's tiers"
# It keeps one call to a few milliseconds.
_MOST_NODES = 128


class Order(msgspec.Struct):
    settings: PoolSettings
    # On the API process's clock.
    now: float
    # None if only the settings are new.
    chores: Chores | None


class Answer(msgspec.Struct):
    report: Report
    # Why it can neither choose what goes, nor expire, nor forget.
    cannot_remove: str = ""
    has_failed: bool = False
    pinned_blocks: int = 0
    expired_blocks: int = 0


def handle_rpc(stock: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    if request.method != METHOD:
        return stock(scheduler, request)
    from sglang.srt.managers.scheduler import RpcReqOutput, control_request_all_gather_object

    if not hasattr(scheduler, "prefixwall"):
        scheduler.prefixwall = PoolKeeper(scheduler)
    keeper: PoolKeeper = scheduler.prefixwall
    report = keeper.tend(request.parameters)
    # All ranks step aside together. One that lacks the plugin also waits here, with an error.
    if any(control_request_all_gather_object(keeper.fault or None)) and not keeper.fault:
        keeper.give_up(RuntimeError("another rank's pool has failed"))
    return RpcReqOutput(success=True, message=msgspec.json.encode(keeper.answer(report)).decode())


class PoolKeeper:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._tree = scheduler, scheduler.tree_cache
        self.fault, self._expired, self._hooked = "", 0, list[str]()
        self._pins: Pins | None = None
        self._fair: FairTree | None = None
        # The holders that are being forgotten, and the first page that is still to be overwritten.
        self._wiping: tuple[tuple[bytes, ...], int] = (), 0
        try:
            self._pins = pins = Pins(scheduler)
            if self._tree.cache_controller is None:
                self._fair = fair = FairTree(self._tree, scheduler.max_total_num_tokens)
                self._before("_evict_device_leaf", lambda id, _: fair.removing(id))
                self._before("_evict_components", self._make_room)
                self._before("reset", fair.emptied)
            self._before("reset", pins.emptied)
            self._stock_checkpoint = self._tree.checkpoint_into_tree
            self._hook("checkpoint_into_tree", self._checkpoint)
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        """Its pins go at the next call. SGLang may be in the middle of an eviction now."""
        log_error(error)
        self.fault = self.fault or f"its pool is left to SGLang after a {type(error).__name__}"
        while self._hooked:
            vars(self._tree).pop(self._hooked.pop(), None)
        if self._pins:
            # This hook stays, or the pins of a tree that is gone would be released in a new one.
            self._before("reset", self._pins.emptied)

    def tend(self, parameters: Any) -> Report:
        try:
            order = msgspec.json.decode(parameters["order"], type=Order)
            for holder in order.chores.forget if order.chores else ():
                grammars.forget(self._scheduler, holder)
            if self._pins and not self.fault:
                return self._tend(order, self._pins)
        except Exception as error:
            self.give_up(error)
        return Report()

    def answer(self, report: Report) -> Answer:
        if self._pins and not self.fault:
            pinned = blocks_in(self._pins.tokens)
            return Answer(report, "" if self._fair else HICACHE, False, pinned, self._expired)
        try:
            if self._pins:
                self._pins.release_all()
        except Exception as error:
            log_error(error)
        return Answer(Report(fault=self.fault), self.fault, True, 0, self._expired)

    def _tend(self, order: Order, pins: Pins) -> Report:
        settings, chores, fair = order.settings, order.chores, self._fair
        pins.set_share(settings.pinned_share)
        if fair:
            fair.now, fair.hold_seconds = max(fair.now, order.now), settings.hold_seconds
        if chores is None:
            return Report()
        report = Report(pins.keep(chores.pins), pins.most_tokens)
        wiping, self._wiping = self._wiping, ((), 0)
        if fair is None:
            return Report(fault=f"{HICACHE}. Purge it") if chores.forget else report
        if chores.forget:
            self._forget(fair, chores.forget, report)
            if not (report.has_more or report.requests_left):
                self._overwrite(chores.forget, wiping, report)
        elif settings.ttl_seconds:
            report.has_more = self._expire(fair, fair.now - settings.ttl_seconds)
        return report

    def _expire(self, fair: FairTree, used_before: float) -> bool:
        dropped: list[int] = []
        for holder in fair.holders.private():
            # Most have nothing to drop, and this is all that they cost.
            if next(iter(holder.idle.values())).used_at <= used_before:
                dropped += fair.drop(holder, _MOST_NODES - len(dropped), used_before)
        self._expired += sum(dropped)
        return len(dropped) == _MOST_NODES

    def _forget(self, fair: FairTree, names: tuple[bytes, ...], report: Report) -> None:
        dropped: list[int] = []
        for holder in [each for name in names for each in fair.holders.named(name)]:
            dropped += fair.drop(holder, _MOST_NODES - len(dropped))
            report.blocks_left += blocks_in(holder.blocks)
        requests = (req for each in self._scheduler.request_lists().values() for req in each)
        report.requests_left = sum(req.prefixwall.owner.holder in names for req in requests)
        report.forgotten, report.has_more = sum(dropped), len(dropped) == _MOST_NODES

    def _overwrite(
        self, names: tuple[bytes, ...], wiping: tuple[tuple[bytes, ...], int], report: Report
    ) -> None:
        start = wiping[1] if wiping[0] == names and not report.forgotten else 0
        if (end := overwrite_some(self._scheduler, start)) is not None:
            report.is_overwritten, report.has_more = end == math.inf, end < math.inf
            if report.has_more:
                self._wiping = names, int(end)

    def _make_room(self, wanted: Any, tracker: Any, *, demand: Any, satisfied: Any) -> None:
        assert self._fair
        self._fair.make_room(wanted[self._tree.tree_components[0]], tracker, satisfied)

    def _checkpoint(self, req: Any, **options: Any) -> None:
        fair = self._fair
        before = fair.cached_tokens if fair else 0
        self._stock_checkpoint(req, **options)
        try:
            if self._pins:
                self._pins.offer(req)
            if fair and req.lock and not self._tree.disable:
                fair.used(req, fair.cached_tokens - before)
        except Exception as error:
            self.give_up(error)

    def _hook(self, name: str, hook: Callable[..., Any]) -> None:
        setattr(self._tree, name, hook)
        self._hooked.append(name)

    def _before(self, name: str, note: Callable[..., None]) -> None:
        stock = getattr(self._tree, name)

        def hook(*args: Any, **kwargs: Any) -> Any:
            try:
                note(*args, **kwargs)
            except Exception as error:
                self.give_up(error)
            return stock(*args, **kwargs)

        self._hook(name, hook)

"""The API process's calls to the pool keepers, of which each data-parallel cache has one."""

import asyncio
import logging
import time
from typing import Any

import msgspec

from prefixwall.core.settings import PoolSettings
from prefixwall.engines.sglang.pool_keeper import METHOD, Answer, Order
from prefixwall.errors import PrefixWallError
from prefixwall.pool.tending import Chores, Report
from prefixwall.reporting.accounts import Stats

logger = logging.getLogger("prefixwall")


class Pools:
    """`manager` is SGLang's `TokenizerManager`."""

    def __init__(self, manager: Any, flags: Any) -> None:
        self._manager, self._flags = manager, flags
        self._settings = PoolSettings()
        self._answers: list[Answer] = []

    async def configure(self, settings: PoolSettings) -> None:
        is_starting = not self._answers
        if settings == self._settings and not is_starting:
            return
        self._settings = settings
        await self.refresh()
        reason = next((each.cannot_remove for each in self._answers if each.cannot_remove), "")
        if reason and settings.ttl_seconds:
            problem = f"cache_ttl cannot be kept on this server: {reason}. Remove it."
            if is_starting:
                raise PrefixWallError(problem)
            # The rest of a changed config must still apply.
            logger.error(problem)

    async def refresh(self) -> None:
        """With no pin and no `cache_ttl` nothing else calls, and a fault would go unreported."""
        await self.tend(None)

    def stats(self) -> Stats:
        """As of the last call, so that /metrics does not wait for a scheduler."""
        answers, has_ttl = self._answers, self._settings.ttl_seconds
        has_failed = any(each.has_failed or (has_ttl and each.cannot_remove) for each in answers)
        return {
            "pool_failed": int(has_failed),
            "pinned_blocks": sum(each.pinned_blocks for each in answers),
            "expired_blocks": sum(each.expired_blocks for each in answers),
        }

    async def tend(self, chores: Chores | None) -> list[Report]:
        if self._flags.pp_size > 1:
            self._answers = [_left_to_sglang("it has pipeline stages", has_failed=False)]
        else:
            # After a cancelled call, the next would take that one's replies for its own.
            self._answers = await asyncio.shield(self._call(chores))
        return [each.report for each in self._answers]

    async def _call(self, chores: Chores | None) -> list[Answer]:
        from sglang.srt.managers.io_struct import RpcReqInput

        order = msgspec.json.encode(Order(self._settings, time.monotonic(), chores)).decode()
        self._manager.auto_create_handle_loop()
        request = RpcReqInput(method=METHOD, parameters={"order": order})
        return [
            msgspec.json.decode(each.message, type=Answer)
            if each.success
            else _left_to_sglang("its scheduler lacks the plugin", has_failed=True)
            for each in await self._manager.rpc_communicator(request)
        ]


def _left_to_sglang(reason: str, has_failed: bool) -> Answer:
    fault = f"its pool is left to SGLang, since {reason}"
    return Answer(Report(fault=fault), fault, has_failed)

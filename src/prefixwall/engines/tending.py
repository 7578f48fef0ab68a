"""An API process's one way to its engines' pools."""

import asyncio
from collections.abc import Awaitable, Callable

from prefixwall.pool.tending import Chores, Report


class Tending:
    def __init__(self, tend: Callable[[Chores], Awaitable[list[Report]]]) -> None:
        self._tend, self._one_at_a_time = tend, asyncio.Lock()
        # The pins that are wanted. Every call names them, since the pools release all others.
        self.pins: tuple[str, ...] = ()

    async def tend(self, forget: tuple[bytes, ...] = ()) -> list[Report]:
        """Calls until no pool has more to do at once. Steps run between the calls."""
        async with self._one_at_a_time:
            reports = await self._tend(Chores(self.pins, forget))
            while any(each.has_more for each in reports):
                earlier, reports = reports, await self._tend(Chores(self.pins, forget))
                for before, report in zip(earlier, reports, strict=False):
                    report.forgotten += before.forgotten
            return reports

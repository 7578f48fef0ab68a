"""A server's or gateway's part in `forget`. It goes on after the command has stopped waiting.

A request that was let in before the order can leave blocks and text behind until it ends. So all
is removed at once, and again after the last such request, here or at a gateway.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, replace

from prefixwall.errors import PrefixWallError
from prefixwall.store.forgets import Confirmation, Order, is_at_a_gateway
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.directory import sender_of
from prefixwall.tenants.principals import Principal

# Some 10 MB.
MOST_SEEN = 65_536
# A tenant that keeps sending always has something in the engine. Its earlier requests get this long
# to leave the engine, once their connections have ended.
SETTLE_SECONDS = 5

Identify = Callable[[Principal], None]
# Removes what a server has of an order's names and holders, and says what it removed and is left.
# The last argument is true at the first call for an order.
Remove = Callable[[Order, tuple[bytes, ...], bool], Awaitable[Confirmation]]

logger = logging.getLogger("prefixwall")


class Traffic:
    """Who has a request under way, and who has had one lately. Requests are numbered in order."""

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        # None until the request's sender is known.
        self._open: dict[int, bytes | None] = {}
        self._latest: OrderedDict[bytes, int] = OrderedDict()

    @contextlib.contextmanager
    def request(self) -> Iterator[Identify]:
        """Enter it before reading the directory, and call what it yields once that names anyone."""
        self._open[number := next(self.numbers)] = None
        try:
            yield functools.partial(self._identify, number)
        finally:
            del self._open[number]

    def open_before(self, number: int, holders: Collection[bytes]) -> int:
        earlier = (each for n, each in self._open.items() if n < number)
        return sum(each is None or each in holders for each in earlier)

    def latest(self, holders: Collection[bytes]) -> int:
        return max(self._latest.get(each, 0) for each in holders)

    def _identify(self, number: int, principal: Principal) -> None:
        holder = self._open[number] = principal.sender
        self._latest[holder] = max(number, self._latest.pop(holder, 0))
        if len(self._latest) > MOST_SEEN:
            self._latest.popitem(last=False)


@dataclass
class _Work:
    holders: tuple[bytes, ...]
    # Requests with a lower number may have been let in under the old keys and namespace.
    number: int
    # How many of those were under way at the last removal, and when the last one ended.
    waited_for: int | None = None
    quiet_since: float | None = None


class Forgetter:
    """A gateway keeps nothing of a request that has ended, so it has no `remove`."""

    def __init__(self, live: LiveDeployment, remove: Remove | None = None) -> None:
        self.traffic = Traffic()
        self._live, self._remove = live, remove
        self._work: dict[str, _Work] = {}

    async def work(self) -> None:
        """Takes each open order one step further."""
        orders = self._live.orders
        for order in [*orders.open.values()]:
            before = orders.confirmations[order.token]
            try:
                after = await self._step(order, before)
            except Exception as error:
                # Other errors can quote a prompt.
                fault = str(error) if isinstance(error, PrefixWallError) else type(error).__name__
                after = replace(before, fault=fault)
            if after.fault and after.fault != before.fault:
                logger.error("%s is not forgotten: %s", order.tenant, after.fault)
            elif after.is_done:
                logger.info("Forgot %s, as an operator asked.", order.tenant)
            orders.note(order, after)

    async def _step(self, order: Order, before: Confirmation) -> Confirmation:
        work, stored = self._work_for(order), self._live.current.directory.stored
        earlier = self.traffic.open_before(work.number, work.holders)
        if self._remove and stored and not earlier:
            earlier = await asyncio.to_thread(is_at_a_gateway, stored.follower.database, order)
        # Not at every step of a long wait, since its group or its new requests would have no cache.
        if earlier and earlier == work.waited_for:
            return replace(before, fault="")
        found = Confirmation()
        if self._remove:
            found = await self._remove(order, work.holders, work.waited_for is None)
        work.waited_for, now = earlier, time.monotonic()
        work.quiet_since = None if earlier else work.quiet_since or now
        latest = self.traffic.latest(work.holders)
        has_settled = latest > work.number and now - (work.quiet_since or now) >= SETTLE_SECONDS
        is_done = not earlier and (has_settled or not (found.blocks_left or found.requests_left))
        if is_done:
            del self._work[order.token]
        return replace(
            found,
            is_done=is_done,
            # That of a pool is final, and must not end the command's wait for the rest.
            fault=found.fault if is_done else "",
            has_seen=bool(before.has_seen or latest or found.blocks or found.stored_responses),
            blocks=before.blocks + found.blocks,
            stored_responses=before.stored_responses + found.stored_responses,
            requests_left=max(int(earlier), found.requests_left),
            is_still_sending=latest > work.number,
        )

    def _work_for(self, order: Order) -> _Work:
        if order.token not in self._work:
            directory = self._live.current.directory
            if (in_file := directory.config.tenants.get(order.tenant)) and in_file.keys:
                raise PrefixWallError(
                    "its config file has keys of the tenant. Give it the edited file"
                )
            listed = directory.listed(order.tenant)
            names = {*order.names, listed.counted_as} if listed else order.names
            holders = tuple(sender_of(directory.secret, name) for name in sorted(names))
            self._work[order.token] = _Work(holders, next(self.traffic.numbers))
        return self._work[order.token]

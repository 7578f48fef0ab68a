"""How `forget` reaches a process, and how that process says what it has done."""

import json
import threading
import time
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select

from prefixwall.store import changes, presence, tables
from prefixwall.store.database import Database
from prefixwall.store.follower import DatabaseFollower
from prefixwall.store.tightenings import Tightening

# Longer than any command waits.
_KEPT_SECONDS = 300


class Order(NamedTuple):
    # Those of its row in `changes`. The revision is 0 if there is no database.
    token: str
    revision: int
    tenant: str
    # All that it may be counted as: its name, its alias and its group. See `Principal.counted_as`.
    names: tuple[str, ...]


@dataclass(frozen=True)
class Confirmation:
    """What one process has done for one order."""

    replica: str = ""
    has_cache: bool = False
    is_done: bool = False
    # Why something is not removed. Unless it is done, it goes on trying.
    fault: str = ""
    has_seen: bool = False
    blocks: int = 0
    stored_responses: int = 0
    is_overwritten: bool = False
    blocks_left: int = 0
    requests_left: int = 0
    # Requests have come since, in the new namespace. What they cache or store may stay.
    is_still_sending: bool = False

    @property
    def is_settled(self) -> bool:
        return self.is_done or bool(self.fault)


class Orders:
    """It outlasts a process's followers, so that a restore neither loses nor repeats an order."""

    def __init__(self) -> None:
        self.open: dict[str, Order] = {}
        self.confirmations: dict[str, Confirmation] = {}
        self._began = time.monotonic()
        self._ended: dict[str, float] = {}
        self._follower: DatabaseFollower | None = None
        self._lock = threading.RLock()

    def follow(self, follower: DatabaseFollower) -> None:
        self._follower = follower
        follower.copies += (_Reader(self),)
        self._report()

    def add(self, order: Order) -> None:
        with self._lock:
            if order.token not in self._ended and order.token not in self.open:
                self.note(order, Confirmation())
                self.open[order.token] = order

    def note(self, order: Order, confirmation: Confirmation) -> None:
        with self._lock:
            self.confirmations[order.token], now = confirmation, time.monotonic()
            if confirmation.is_done:
                self._ended[order.token] = now
                del self.open[order.token]
            for token in [*self.confirmations]:
                if self._ended.get(token, now) < now - _KEPT_SECONDS:
                    del self.confirmations[token]
            self._report()

    def read_since(self, connection: Connection, revision: int) -> None:
        """One that came before this process began has nothing to remove here."""
        row = tables.changes.c
        began = changes.database_time(connection) - (time.monotonic() - self._began)
        new = (row.action == changes.FORGET) & (row.revision > revision) & (row.time > began)
        for each in map(Tightening.of, connection.execute(select(tables.changes).where(new))):
            names = tuple(each.steps[0]["names"])
            self.add(Order(each.token, each.revision, each.tenant or "", names))

    def _report(self) -> None:
        with self._lock:
            if self._follower:
                told = {token: asdict(each) for token, each in self.confirmations.items()}
                self._follower.report(receipts=json.dumps(told))


class _Reader:
    def __init__(self, orders: Orders) -> None:
        self._orders, self._revision = orders, 0

    def read(self, connection: Connection, revision: int) -> bool:
        if revision != self._revision:
            self._orders.read_since(connection, self._revision)
            self._revision = revision
        return False


def confirmation_in(row: Row[Any], order: Order) -> Confirmation:
    """A replica that has read an order and has no word on it began later."""
    told = json.loads(row.receipts or "{}").get(order.token)
    told = told or {"is_done": row.revision >= order.revision, "fault": presence.if_too_old(row)}
    return Confirmation(**told | {"replica": row.name, "has_cache": row.has_cache})


def is_at_a_gateway(database: Database, order: Order) -> bool:
    """Whether a gateway may still pass on a request that it let in before the order."""
    return any(
        row.silence < presence.SILENT_SECONDS and not confirmation_in(row, order).is_done
        for row in presence.running_replicas(database)
        if not row.has_cache
    )

"""A process's copy of the tenants in the database. Its follower keeps it fresh."""

import asyncio
import collections
import sys
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import Connection, select

from prefixwall.config.adapters import SpeltOut
from prefixwall.store.changes import LATEST_CHANGE, TIDY
from prefixwall.store.follower import DatabaseFollower
from prefixwall.store.tables import changes, tenant_keys, tenants
from prefixwall.tenants.authenticators.base import CannotCheckError
from prefixwall.tenants.stored.rows import StoredTenant

PAGE_ROWS = 2000
_LOOKUP_SECONDS = 2
_MOST_LOOKUPS = 500
_MOST_CHANGED = 10_000


class _Lookup(NamedTuple):
    key_digest: str
    done: Future[None]


class TenantCopy:
    """Loads page by page, so start-up does not grow with the number of tenants.

    Until the last page is in, a key that is not known yet is looked up by itself. After that, no
    request waits for the database.
    """

    def __init__(self, follower: DatabaseFollower) -> None:
        self.follower = follower
        self.by_name: dict[str, StoredTenant] = {}
        self.by_key: dict[str, StoredTenant] = {}
        self.spelt_out = SpeltOut()
        self.is_complete = False
        # The tenants of the config file, which take precedence.
        self.in_file: Container[str] = ()
        # The names of tenants whose rules have changed, until the catalogue takes them.
        self.changed = collections.deque[str](maxlen=_MOST_CHANGED)
        self.revision: int | None = None
        self._loaded_up_to = ""
        self._lookups: collections.deque[_Lookup] = collections.deque()
        follower.copies += (self,)

    async def look_up(self, key_digest: str) -> None:
        """While the copy is incomplete: adds the key's holder to it, if there is one."""
        has_failed = self.follower.has_tried.is_set() and self.follower.fault
        if not has_failed and len(self._lookups) < _MOST_LOOKUPS:
            done = Future[None]()
            self._lookups.append(_Lookup(key_digest, done))
            self.follower.wake()
            if (await asyncio.wait([asyncio.wrap_future(done)], timeout=_LOOKUP_SECONDS))[0]:
                return
        if not self.is_complete:
            raise CannotCheckError("The key cannot be checked just now. Try again.")

    def read(self, connection: Connection, revision: int) -> bool:
        if self.revision is not None and revision != self.revision:
            self._read_changes(connection, self.revision)
        self.revision = revision
        self._answer_lookups(connection)
        if not self.is_complete:
            self._read_page(connection)
        return not self.is_complete

    def _read_changes(self, connection: Connection, since: int) -> None:
        rows = connection.execute(select(tenants).where(tenants.c.revision > since)).all()
        # A gateway may have used such a name already, under other rules.
        newly_listed = [row.name for row in rows if row.rules and row.name not in self.by_name]
        self._add(rows)
        self.changed.extend(newly_listed)
        if overruled := [row.revision for row in rows if row.name in self.in_file]:
            self.follower.report(overruled=max(overruled))
        tidying = LATEST_CHANGE.where(changes.c.action == TIDY, changes.c.revision > since)
        if connection.execute(tidying).first():
            unlisted = [name for name, row in self.by_name.items() if not row.is_listed]
            kept = connection.scalars(select(tenants.c.name).where(tenants.c.rules.is_(None)))
            for name in set(unlisted).difference(kept):
                del self.by_name[name]

    def _answer_lookups(self, connection: Connection) -> None:
        lookups = [self._lookups.popleft() for _ in range(len(self._lookups))]
        if lookups:
            wanted = tenant_keys.c.digest.in_([lookup.key_digest for lookup in lookups])
            holders = tenants.c.name.in_(select(tenant_keys.c.tenant).where(wanted))
            self._add(connection.execute(select(tenants).where(holders)))
            for lookup in lookups:
                lookup.done.set_result(None)

    def _read_page(self, connection: Connection) -> None:
        page = select(tenants).where(tenants.c.name > self._loaded_up_to).order_by(tenants.c.name)
        rows = connection.execute(page.limit(PAGE_ROWS)).all()
        self._add(rows)
        if rows:
            self._loaded_up_to = rows[-1].name
        self.is_complete = len(rows) < PAGE_ROWS

    def _add(self, rows: Iterable[Sequence[Any]]) -> None:
        """Requests read both dicts meanwhile, so a key that stays valid is never taken out."""
        for name, rules, *rest in rows:
            new = StoredTenant(name, rules and sys.intern(rules), *rest)
            self.spelt_out.add(new.adapters)
            old, self.by_name[name] = self.by_name.get(name), new
            self.by_key.update(dict.fromkeys(new.keys, new))
            if old is None:
                continue
            self.spelt_out.add(old.adapters, -1)
            for key in old.keys:
                if self.by_key.get(key) is old:
                    del self.by_key[key]
            if old.rules != new.rules:
                self.changed.append(name)


def tenant_metrics(stored: TenantCopy | None) -> list[Metric]:
    if stored is None:
        return []
    meaning = "1 if changes to the tenants in the database are reaching this process."
    return [GaugeMetricFamily("prefixwall_tenants_up", meaning, value=not stored.follower.fault)]

"""Adds what the engines have saved to the database, whose total is the one figure that is shown."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from prefixwall.engines.catalogue_link import CatalogueLink
from prefixwall.errors import PrefixWallError
from prefixwall.store.database import Database
from prefixwall.suggestions.savings import add_saved, total_saved

_READ_SECONDS = 5
_HELP = (
    "Prompt tokens that public entries have saved, against a salt for each tenant. It is the total "
    "of all servers on this database, so do not add replicas up."
)


class SavedTokens:
    def __init__(self, link: CatalogueLink) -> None:
        self._link = link
        self._unwritten: Counter[str] = Counter()
        self._total: int | None = None
        self._next_read = -math.inf

    def add(self, by_entry: Mapping[str, int]) -> None:
        self._unwritten.update(by_entry)

    async def write_down(self) -> None:
        """A failure is the follower's to report. What was not written is kept for the next try."""
        replica, view = self._link.replica, self._link.view
        if not (replica and view) or replica.fault:
            return
        database, batch = view.catalogue.database, self._unwritten.copy()
        with contextlib.suppress(PrefixWallError):
            if batch:
                self._total = await asyncio.to_thread(_add, database, batch)
                self._unwritten -= batch
            elif time.monotonic() >= self._next_read:
                self._next_read = time.monotonic() + _READ_SECONDS
                self._total = await asyncio.to_thread(_read, database)

    def metrics(self) -> list[Metric]:
        """None before the first read, since a leap from 0 would look like a saving."""
        if self._total is None:
            return []
        return [CounterMetricFamily("prefixwall_saved_tokens", _HELP, self._total)]


def _add(database: Database, by_entry: Mapping[str, int]) -> int:
    with database.writing() as connection:
        add_saved(database, connection, by_entry)
        return total_saved(connection)


def _read(database: Database) -> int:
    with database.reading() as connection:
        return total_saved(connection)

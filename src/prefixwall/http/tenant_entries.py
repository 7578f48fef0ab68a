"""One tenant's own entries. No answer depends on any other entry, or on a denial."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Row, select, true

from prefixwall.approvals.addressees import addressee
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.entries import UNPUBLISH, Change, Owner, State
from prefixwall.approvals.health import stopped_entries
from prefixwall.approvals.remains import public_tokens
from prefixwall.approvals.text import Text
from prefixwall.errors import PrefixWallError
from prefixwall.http.refusals import RefusedError
from prefixwall.store.tables import entries

_MEASURING_SECONDS = 30
_LOOK_SECONDS = 0.05
_ALL = true()


class TenantEntries:
    def __init__(self, catalogue: Catalogue, name: str, by: str) -> None:
        self.catalogue, self.tenant, self._by = catalogue, addressee(name), by
        self._own = (entries.c.tenant == self.tenant) & (entries.c.decision == State.APPROVED)

    def rows(self, which: ColumnElement[bool] = _ALL) -> Sequence[Row[Any]]:
        query = select(*entries.c["id", "name", "tokens", "fault", "last_matched"])
        with self.catalogue.database.reading() as connection:
            return connection.execute(query.where(self._own, which).order_by("id")).all()

    def stopped(self) -> dict[str, str]:
        with self.catalogue.database.reading() as connection:
            return stopped_entries(connection, self.tenant)

    def having(self, texts: Sequence[Text]) -> ColumnElement[bool]:
        return entries.c.fingerprint.in_(map(self.catalogue.key.fingerprint, self._for_it(texts)))

    def add(
        self, texts: Sequence[Text], name: str | None, pin: bool | None = None
    ) -> Sequence[Row[Any]]:
        """All or none. Servers measure what is approved unasked, so that comes first.

        Asking would have them measure waiting suggestions too, and the delay would tell of those.
        """
        these, before = self.having(texts), [row.id for row in self.rows()]
        with self.catalogue.deciding(self._by) as (decider, _):
            own = self._for_it(texts)
            ids = {decider.approve(each, Owner.PUBLISHER, name, pin=pin).id for each in own}
        deadline = time.monotonic() + _MEASURING_SECONDS
        while self.rows(these & entries.c.tokens.is_(None)) and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
        rows = self.rows(these)
        if len(rows) == len(ids) and all(row.tokens for row in rows):
            return rows
        self.remove(these & entries.c.id.not_in(before))
        if fault := next((row.fault for row in rows if row.fault), None):
            raise PrefixWallError(f"Not added: {fault}.")
        raise unmeasured()

    def remove(self, which: ColumnElement[bool]) -> list[Change]:
        with self.catalogue.deciding(self._by) as (decider, connection):
            rows = connection.execute(select(entries).where(self._own, which)).all()
            changes = [decider.withdraw(row, UNPUBLISH) for row in rows]
            # Once all are gone, since they may begin alike.
            return [
                replace(change, public_tokens=public_tokens(connection, row))
                for change, row in zip(changes, rows, strict=True)
            ]

    def _for_it(self, texts: Sequence[Text]) -> list[Text]:
        return [text._replace(tenant=self.tenant) for text in texts]


def unmeasured() -> RefusedError:
    message = "Not added, as no `prefixwall serve` on this `database` has measured it."
    return RefusedError(503, "unmeasured", message)

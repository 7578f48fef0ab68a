"""Which public entries have stopped matching, and why. Servers and commands ask alike."""

import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from sqlalchemy import Connection, Row, select

from prefixwall.approvals.rows import is_public
from prefixwall.store.tables import entries, models

# Servers say every minute which model they serve. One that has been silent for longer has stopped.
_STILL_SERVED_SECONDS = 90
# Servers report matches a few times a minute. One odd request among matching ones raises no alarm.
_MISSING_SECONDS = 30


def stopped_entries(connection: Connection, tenant: str = "") -> dict[str, str]:
    """With a tenant, only among its own."""
    served = connection.execute(select(models)).all()
    latest = max((row.last_served for row in served), default=0)
    names = {row.name for row in served if row.last_served >= latest - _STILL_SERVED_SECONDS}
    gone = outdated_models(served) | {row.id for row in served if row.name not in names}
    columns = entries.c[
        "id", "model", "fingerprint", "fault", "only_for", "last_matched", "last_missed"
    ]
    stopped = {}
    query = select(*columns).where(is_public())
    for row in connection.execute(query.where(entries.c.tenant == tenant) if tenant else query):
        if row.fingerprint is None and row.model in gone:
            stopped[row.id] = "it is of the tokens of a model that is no longer served"
        elif row.fault:
            stopped[row.id] = row.fault
        elif _has_lost_its_model(row, served, names):
            stopped[row.id] = "it is limited to a model name that is no longer served"
        elif (row.last_missed or 0) > (row.last_matched or 0) + _MISSING_SECONDS:
            stopped[row.id] = "requests have its text, but the template prints other text before it"
    return stopped


def _has_lost_its_model(row: Row[Any], served: Sequence[Row[Any]], names: set[str]) -> bool:
    """A match since then shows that a second name or an adapter still lets it through."""
    patterns = (row.only_for or "").split()
    its = [model for model in served if any(fnmatchcase(model.name, p) for p in patterns)]
    is_gone = bool(its) and names.isdisjoint(model.name for model in its)
    return is_gone and (row.last_matched or 0) <= max(m.last_served for m in its) + _MISSING_SECONDS


def outdated_models(served: Sequence[Row[Any]]) -> set[str]:
    """Those whose name has since been served with another tokenizer, and no longer with theirs."""
    latest = {row.name: row for row in sorted(served, key=lambda row: row.last_served)}
    recent = time.time() - _STILL_SERVED_SECONDS
    current = {(row.name, row.tokenizer) for row in served if row.last_served >= recent}
    current |= {(row.name, row.tokenizer) for row in latest.values()}
    return {row.id for row in served if (row.name, row.tokenizer) not in current}

"""What the servers have found of each pin. They share one column, in which a finding lapses.

So no pin is claimed for a server that has stopped. A fault stands until it lapses, whatever another
replica finds.
"""

import json
import time
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Row, select, update

from prefixwall.approvals import rows
from prefixwall.approvals.entries import Pin, State
from prefixwall.store.database import Database
from prefixwall.store.tables import entries

RENEWAL_SECONDS = 10
_LEASE_SECONDS = 3 * RENEWAL_SECONDS


def pin_of(row: Row[Any]) -> tuple[Pin | None, str]:
    """With the reason, if it has failed."""
    is_listed = (row.listed_until or 0) > time.time()
    if rows.state_of(row) is not State.APPROVED or not (row.is_pinned or is_listed):
        return None, ""
    fault = row.fault or _standing(row)
    return Pin.UNCONFIRMED if fault is None else Pin.FAILED if fault else Pin.HELD, fault or ""


def write_findings(database: Database, findings: Mapping[str, str]) -> bool:
    """`findings` has a fault or "" for each fingerprint. False if one of them has no row yet."""
    is_pinned = entries.c.is_pinned.is_(True) | entries.c.listed_until.is_not(None)
    query = select(*entries.c["id", "fingerprint", "pin_fault"]).where(is_pinned)
    with database.reading() as connection:
        found = [row for row in connection.execute(query) if row.fingerprint in findings]
    for row in found:
        ours, standing = findings[row.fingerprint], _standing(row)
        if not standing or standing == ours:
            unchanged = entries.c.pin_fault.is_not_distinct_from(row.pin_fault)
            this = update(entries).where(entries.c.id == row.id, unchanged | bool(ours))
            finding = json.dumps([time.time() + _LEASE_SECONDS, ours])
            with database.writing() as connection:
                connection.execute(this.values(pin_fault=finding))
    return findings.keys() == {row.fingerprint for row in found}


def _standing(row: Row[Any]) -> str | None:
    until, fault = json.loads(row.pin_fault or "[0, null]")
    return fault if until > time.time() else None

"""The log of changes: to tenants, to the catalogue, and purges. They land one at a time."""

import contextlib
import json
import secrets
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, delete, func, select, update

from prefixwall.store.database import Database
from prefixwall.store.tables import changes, tenants
from prefixwall.store.tightenings import Step, Tightening

PURGE, IMPORT, IMPORT_ENDED = "purge", "import", "import ended"
ADD_KEYS = "add keys"
DECISION, REMOVE, FORGET, TIDY = "decision", "remove", "forget", "tidy"
# Its `tenant` is the hash of a config text from which something has since been taken away.
EDIT = "edit"
# From the first until the second, the database is known to lack changes, and nobody goes by it.
RESTORE_SEEN, RESTORE_ENDED = "restore seen", "restore ended"
KEPT_SECONDS = 30 * 86400

LATEST_CHANGE = select(changes).order_by(changes.c.revision.desc()).limit(1)
LATEST_RESTORE = LATEST_CHANGE.where(changes.c.action.in_((RESTORE_SEEN, RESTORE_ENDED)))
OLDEST_REVISION = select(func.min(changes.c.revision))


@dataclass
class Pending:
    """A change whose transaction is open."""

    connection: Connection
    revision: int
    # What it takes away, so that it can be done again after a restore.
    steps: list[Step] = field(default_factory=list)


@contextlib.contextmanager
def changing(
    database: Database, action: str, tenant: str | None, by: str, again: Tightening | None = None
) -> Iterator[Pending]:
    """A change that is made `again` keeps its token, by which followers see that it is back."""
    with database.writing(is_bulk=action in (IMPORT, ADD_KEYS, FORGET, TIDY)) as connection:
        database.take_turn(connection)
        database.is_current(connection)
        pending = Pending(connection, latest_revision(connection) + 1)
        yield pending
        now = database_time(connection)
        # With its first time, since revisions cannot order the changes of two histories.
        steps = again.steps if again else [step | {"at": now} for step in pending.steps]
        connection.execute(
            changes.insert().values(
                revision=pending.revision,
                token=again.token if again else secrets.token_hex(8),
                action=action,
                tenant=tenant,
                changed_by=storable(by),
                time=now,
                steps=json.dumps(steps) if steps else None,
            )
        )


def record(database: Database, action: str, by: str, subject: str | None = None) -> int:
    """A change that is only its line in the log. Returns its revision."""
    with changing(database, action, subject, by) as pending:
        return pending.revision


def tightenings_after(connection: Connection, revision: int, most: int | None) -> list[Tightening]:
    is_one = changes.c.steps.is_not(None) & (changes.c.action != RESTORE_SEEN)
    rows = connection.execute(
        LATEST_CHANGE.where(changes.c.revision > revision, is_one).limit(most)
    )
    return [Tightening.of(row) for row in reversed(rows.all())]


def absent(connection: Connection, known: Collection[Tightening]) -> list[Tightening]:
    """Those that the database lacks, and has not simply let expire."""
    oldest, tokens = connection.scalar(OLDEST_REVISION) or 0, [each.token for each in known]
    found = set(connection.scalars(select(changes.c.token).where(changes.c.token.in_(tokens))))
    return [each for each in known if each.token not in found and each.revision >= oldest]


def mark_restore(database: Database, by: str, lost: Collection[Tightening]) -> None:
    """The mark names what is missing, since the process that knows may soon be gone."""
    with changing(database, RESTORE_SEEN, None, by) as pending:
        pending.steps.append({"lost": list(lost)})


def marked_as_lost(connection: Connection) -> list[Tightening] | None:
    """None unless a restore has been seen, and has not ended."""
    mark = connection.execute(LATEST_RESTORE).first()
    if mark is None or mark.action != RESTORE_SEEN:
        return None
    return [Tightening(*each) for each in Tightening.of(mark).steps[0]["lost"]]


def latest_revision(connection: Connection) -> int:
    return connection.scalar(select(func.max(changes.c.revision))) or 0


def database_time(connection: Connection) -> float:
    """One clock for all machines."""
    if connection.dialect.name == "sqlite":
        return time.time()
    return float(connection.scalar(select(func.extract("epoch", func.clock_timestamp()))) or 0)


def storable(text: str) -> str:
    """PostgreSQL refuses NUL in text, and neither database takes a lone surrogate."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()


def forget_old_changes(database: Database) -> None:
    """Deletes them, and the names of the tenants that they removed."""

    def old_changes(connection: Connection) -> Any:
        recent = changes.c.time >= database_time(connection) - KEPT_SECONDS
        first_recent = connection.scalar(OLDEST_REVISION.where(recent))
        return changes.c.revision < (first_recent or latest_revision(connection) + 1)

    with database.reading() as connection:
        old, restore = old_changes(connection), connection.execute(LATEST_RESTORE).first()
        is_due = connection.scalar(OLDEST_REVISION.where(old, changes.c.action != TIDY))
    if not is_due or (restore and restore.action == RESTORE_SEEN):
        return
    with changing(database, TIDY, None, "(expiry)") as pending:
        removals = select(changes.c.revision).where(old, changes.c.action == REMOVE)
        is_removed = tenants.c.rules.is_(None) & tenants.c.revision.in_(removals)
        pending.connection.execute(delete(tenants).where(is_removed))
        # Followers look for the last change that they read, so that one stays, with no names.
        is_last = changes.c.revision == pending.revision - 1
        pending.connection.execute(delete(changes).where(old, ~is_last))
        blank = {"action": TIDY, "tenant": None, "changed_by": "", "steps": None}
        pending.connection.execute(update(changes).where(old).values(blank))

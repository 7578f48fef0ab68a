"""Each running server and gateway says how far it has followed the changes.

So a command can check that its change is in force everywhere, with no list of addresses.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Row, delete, func, select

from prefixwall.errors import PrefixWallError
from prefixwall.logs import log_error
from prefixwall.store import changes, tables
from prefixwall.store.database import Database, DatabaseError
from prefixwall.store.tables import replicas

# A replica that has not read the database for this long shares and reuses nothing by it.
STALE_SECONDS = 300
CONFIRM_SECONDS = 3
# An engine purges and forgets between steps, and a long prefill is one step.
PURGE_SECONDS = 60
_BEAT_SECONDS = 5
# One that has missed this many seconds of beats is still reported, but not waited for.
SILENT_SECONDS = 3 * _BEAT_SECONDS
_LOOK_SECONDS = 0.05
_LEAVE_SECONDS = 2
_TIDY_SECONDS = 600
# For how long after its last beat a replica may accept a revoked key.
_KEYS_HONOURED = func.coalesce(replicas.c.outage_seconds, 3600) + SILENT_SECONDS
_STOP_IT = "Stop any that still runs."
_RESTORE_FIRST = (
    "The database has been restored, and none takes a change until `prefixwall restore`."
)
_TOO_OLD = "it runs an older release, which cannot confirm this"


class Progress(NamedTuple):
    revision: int = 0
    purged: int = 0
    purge_fault: str = ""
    overruled: int = 0
    outage_seconds: float = 3600
    config_sha256: str = ""
    # JSON. See forgets.py.
    receipts: str = "{}"


class Confirmations(NamedTuple):
    confirmed: int
    # Each replica that has not confirmed, with the reason.
    missing: tuple[str, ...]
    remedy: str = _STOP_IT

    def __str__(self) -> str:
        if self.missing:
            return (
                f"{len(self.missing)} of {self.confirmed + len(self.missing)} replicas have not "
                f"confirmed it: {'; '.join(self.missing)}. {self.remedy} For one that is dead, see "
                "`prefixwall replicas --forget`."
            )
        if not self.confirmed:
            return "No server or gateway is running on this database."
        return f"In force on every replica of this database ({self.confirmed})."

    def require_all(self, done: str) -> "Confirmations":
        if self.missing:
            raise PrefixWallError(f"{done}, but {self}")
        return self


class Presence:
    """Writes from a thread of its own, so that a locked database holds up no read."""

    def __init__(self, url: str, has_cache: bool) -> None:
        self._url, self._has_cache = url, has_cache
        kind = "server" if has_cache else "gateway"
        # Containers can have both the host name and the process id in common.
        self.name = f"{kind} {socket.gethostname()}:{os.getpid()} ({os.urandom(2).hex()})"
        self.fault, self._written_at = "", time.monotonic()
        self._progress = Progress()
        self._changing = threading.Lock()
        self._wake = threading.Event()
        self._is_leaving = False
        self._thread = threading.Thread(target=self._run, name="prefixwall-presence", daemon=True)

    @property
    def silence(self) -> float:
        return time.monotonic() - self._written_at

    def join(self) -> None:
        self._wake.set()
        self._thread.start()

    def report(self, **fields: Any) -> None:
        with self._changing:
            if (new := self._progress._replace(**fields)) != self._progress:
                self._progress = new
                self._wake.set()

    def leave(self) -> None:
        self._is_leaving = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_LEAVE_SECONDS)

    def _run(self) -> None:
        database, tidied_at = Database(self._url, is_follower=True), time.monotonic()
        while not self._is_leaving:
            self._wake.wait(_BEAT_SECONDS / 10 if self.fault else _BEAT_SECONDS)
            self._wake.clear()
            try:
                self._write(database)
                self.fault, self._written_at = "", time.monotonic()
                if self._written_at - tidied_at > _TIDY_SECONDS:
                    tidied_at = self._written_at
                    threading.Thread(target=_tidy, args=(self._url,), daemon=True).start()
            except DatabaseError as error:
                self.fault = str(error)
            except Exception as error:
                log_error(error)
        with contextlib.closing(database), contextlib.suppress(DatabaseError):
            forget_replica(database, self.name)

    def _write(self, database: Database) -> None:
        with database.writing() as connection:
            values = {"has_cache": self._has_cache, **self._progress._asdict()}
            values["last_seen"] = changes.database_time(connection)
            row = database.insert(replicas).values(name=self.name, **values)
            connection.execute(row.on_conflict_do_update(index_elements=["name"], set_=values))


def _tidy(url: str) -> None:
    with contextlib.closing(Database(url)) as database, contextlib.suppress(DatabaseError):
        with database.writing() as connection:
            long_ago = changes.database_time(connection) - STALE_SECONDS
            connection.execute(
                delete(replicas).where(replicas.c.last_seen + _KEYS_HONOURED < long_ago)
            )
        changes.forget_old_changes(database)


def forget_replica(database: Database, name: str) -> None:
    with database.writing() as connection:
        connection.execute(delete(replicas).where(replicas.c.name == name))


def running_replicas(database: Database, for_keys: bool = True) -> Sequence[Row[Any]]:
    """Each has its `silence` too. A silent one counts for as long as it may go by its old copy."""
    with database.reading() as connection:
        silence = changes.database_time(connection) - replicas.c.last_seen
        counts = silence <= (_KEYS_HONOURED if for_keys else STALE_SECONDS)
        query = select(replicas, silence.label("silence")).where(counts).order_by(replicas.c.name)
        return connection.execute(query).all()


def confirm(
    database: Database,
    has_it: Callable[[Row[Any]], bool],
    objection: Callable[[Row[Any]], str] = lambda row: "",
    *,
    for_keys: bool = True,
    only_servers: bool = False,
    seconds: float | None = None,
) -> Confirmations:
    """Waits until every replica has a change, or until that is overdue.

    It never raises, since the change has landed and may have a new key to hand over.
    """
    deadline = time.monotonic() + (seconds or CONFIRM_SECONDS)
    while True:
        try:
            running = running_replicas(database, for_keys)
            rows = [row for row in running if row.has_cache or not only_servers]
            with database.reading() as connection:
                remedy = _STOP_IT if changes.marked_as_lost(connection) is None else _RESTORE_FIRST
        except DatabaseError as error:
            return Confirmations(0, (f"none could be asked. {str(error).removesuffix('.')}",))
        behind = [row for row in rows if not has_it(row)]
        if all(row.silence > SILENT_SECONDS for row in behind) or time.monotonic() > deadline:
            break
        time.sleep(_LOOK_SECONDS)
    missing = [f"{row.name}, last heard {row.silence:.0f} s ago" for row in behind]
    missing += (f"{row.name}: {objection(row)}" for row in filter(has_it, rows) if objection(row))
    return Confirmations(len(rows) - len(missing), tuple(missing), remedy)


def confirm_latest(database: Database) -> Confirmations:
    """For the catalogue's decisions."""
    with database.reading() as connection:
        revision = changes.latest_revision(connection)
    return confirm(database, lambda row: row.revision >= revision, if_too_old, for_keys=False)


def confirm_edit(database: Database, by: str, before: str, after: str) -> Confirmations:
    """Given a config's hashes, waits until no replica has a text from before a revocation."""
    if before != after:
        changes.record(database, changes.EDIT, by, before)
    with database.reading() as connection:
        edits = select(tables.changes.c.tenant).where(tables.changes.c.action == changes.EDIT)
        outdated = set(connection.scalars(edits)) - {after}
    if not outdated:
        return Confirmations(0, ())
    confirmations = confirm(database, lambda row: row.config_sha256 not in outdated, if_too_old)
    return confirmations._replace(remedy="Give each the edited file.")


def if_too_old(row: Row[Any]) -> str:
    return _TOO_OLD if row.config_sha256 is None else ""


def purge_fleet(database: Database, by: str) -> int:
    """Has every server empty its caches, and returns how many there are. Raises unless all did."""
    revision = changes.record(database, changes.PURGE, by)
    confirmations = confirm(
        database,
        lambda row: row.purged >= revision,
        lambda row: row.purge_fault.removesuffix("."),
        for_keys=False,
        only_servers=True,
        seconds=PURGE_SECONDS,
    )
    if confirmations.missing:
        raise PrefixWallError(f"The purge is not complete. {confirmations}")
    if not confirmations.confirmed:
        raise PrefixWallError("Nothing was purged, as no server is running on this database.")
    return confirmations.confirmed

"""Keeps a process's copies of the database fresh, from one thread, so that no request waits.

A change that takes something away reaches this process, or the process stops honouring what it may
have lost: first all reuse and sharing, and later the database's keys.
"""

import logging
import threading
import time
from collections import deque
from typing import Any, Protocol

from sqlalchemy import Connection, Row, select

from prefixwall.errors import PrefixWallError
from prefixwall.logs import log_error
from prefixwall.store import changes as log
from prefixwall.store.database import Database, UnusableDatabaseError
from prefixwall.store.presence import STALE_SECONDS, Presence
from prefixwall.store.tables import changes
from prefixwall.store.tightenings import Derive, Tightening

POLL_SECONDS = 0.5
# A fault that passes sooner is logged, and raises no alarm.
ALARM_SECONDS = 10
_SLOW_SECONDS = 5
# Between the pages of a first read, which leaves the event loop most of the interpreter's time.
_PAUSE_SECONDS = 0.02
_REMEMBERED_TIGHTENINGS = 200
_RESTORE = "Run `prefixwall restore` with the logs since that copy was made."

logger = logging.getLogger("prefixwall")


class Copy(Protocol):
    def read(self, connection: Connection, revision: int) -> bool:
        """Catches up with at least this revision. True if it has more to load."""


class DatabaseFollower:
    """Commands wait for one that has a `presence`."""

    def __init__(self, url: str, derive: Derive, has_cache: bool | None = None) -> None:
        self.url, self._derive = url, derive
        # For writes. With other connections, so that a burst of them holds up no revocation.
        self.database, self._reader = Database(url), Database(url, is_follower=True)
        self.presence = None if has_cache is None else Presence(url, has_cache)
        self.copies: tuple[Copy, ...] = ()
        # How long after the last read it honours keys.
        self.outage_seconds = 3600.0
        # The revision of the latest purge that concerns this process.
        self.purge_wanted = 0
        # The database has a history that these copies are no part of. A new follower must read it.
        self.is_superseded = False
        # Set once the first read has succeeded or failed.
        self.has_tried = threading.Event()
        self._fault = f"{self.database.name} has not been read yet."
        self._read_at = self._made_at = time.monotonic()
        self._reading_since: float | None = None
        self._is_migrated = self._has_read = self._is_usable = self._has_lost_changes = False
        self._latest: Row[Any] | None = None
        self._tightenings = deque[Tightening](maxlen=_REMEMBERED_TIGHTENINGS)
        # The token of the oldest change, which tells a copy of this database from another one.
        self._first_token, self._inherited = "", list[Tightening]()
        self._reading, self._wake, self._is_stopped = threading.Lock(), threading.Event(), False

    @property
    def revision(self) -> int:
        return self._latest.revision if self._latest else 0

    @property
    def seconds_since_read(self) -> float:
        return time.monotonic() - self._read_at

    @property
    def is_fresh(self) -> bool:
        """If not, nothing is shared, and the database's tenants reuse nothing."""
        return self._is_usable and self.seconds_since_read < min(STALE_SECONDS, self.outage_seconds)

    @property
    def honours_keys(self) -> bool:
        return not self._has_lost_changes and self.seconds_since_read < self.outage_seconds

    @property
    def fault(self) -> str:
        """Why the last read failed or this one is not ending. "" if all is well."""
        since = self._reading_since
        if not self._fault and since is not None and time.monotonic() - since > _SLOW_SECONDS:
            return f"{self.database.name} has not answered for over {_SLOW_SECONDS} s."
        return self._fault

    @property
    def problems(self) -> list[str]:
        cause = self.fault or f"{self.database.name} has not been read lately."
        if not self.honours_keys:
            return [f"The database's keys are refused, and this process is not ready. {cause}"]
        if not self.is_fresh:
            return [f"Tenants outside the config file get no cache reuse. {cause}"]
        if self.fault and self.seconds_since_read > ALARM_SECONDS:
            return [f"Revocations are not reaching this process. {cause}"]
        if self.presence and self.presence.fault and self.presence.silence > ALARM_SECONDS:
            return [f"This process cannot write, so changes may fail. {self.presence.fault}"]
        return []

    def inherit(self, other: "DatabaseFollower") -> None:
        """The config names another address, where there may be an older copy of that database."""
        self._first_token, self._inherited = other._first_token, [*other._tightenings]
        self._inherited += other._inherited

    def start(self) -> None:
        threading.Thread(target=self._follow, name="prefixwall-database", daemon=True).start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._is_stopped = True
        self.wake()
        if self.presence:
            self.presence.leave()
        self._reader.close()
        self.database.close()

    def report(self, **progress: Any) -> None:
        if self.presence:
            self.presence.report(**progress)

    def refresh(self) -> bool:
        """Reads once, and says if there is more to load. A failure is left in `fault`."""
        with self._reading:
            started = self._reading_since = time.monotonic()
            fault, has_more = "", False
            try:
                has_more = self._read()
                self._read_at, self._is_usable, self._has_lost_changes = started, True, False
                self.report(revision=self.revision)
            except UnusableDatabaseError as error:
                # It may hold a revocation already, which will never be read.
                self._note_fault(fault := str(error))
                self._is_usable = False
                self.report(revision=0, purged=0)
            except PrefixWallError as error:
                fault = str(error)
            except Exception as error:
                log_error(error)
                fault = f"{self.database.name} could not be read: {type(error).__name__}."
            self._note_fault(fault)
            self._reading_since = None
        self.has_tried.set()
        return has_more

    def _note_fault(self, fault: str) -> None:
        if fault and fault != self._fault and not self.is_superseded:
            logger.error("Changes are not reaching this process. %s", fault)
        elif self._fault and not fault:
            logger.info("%s is in use.", self.database.name)
        self._fault = fault

    def _follow(self) -> None:
        while not self._is_stopped:
            self._wake.clear()
            self._wake.wait(_PAUSE_SECONDS if self.refresh() else POLL_SECONDS)
        # It may have joined while `stop` ran.
        self.stop()

    def _read(self) -> bool:
        if not self._is_migrated:
            # Only until the first success. A database that is lost later must not be made anew.
            if self._reader.is_empty() and self.presence:
                logger.warning(
                    "%s is new. If there was one before, restore it: its tenants, approvals and "
                    "denials are missing.",
                    self.database.name,
                )
            self.database.migrate()
            self._is_migrated = True
            if self.presence:
                self.presence.join()
        with self._reader.reading() as connection:
            if not self._reader.is_current(connection):
                raise UnusableDatabaseError(
                    f"{self.database.name} has been restored to an earlier format. {_RESTORE}"
                )
            latest = connection.execute(log.LATEST_CHANGE).first()
            if latest != self._latest or not self._is_usable:
                self._check_history(connection)
                self._note_tightenings(connection)
                self._note_purge(connection)
                self._latest, self._has_read, self._inherited = latest, True, []
                first = select(changes.c.token).order_by(changes.c.revision).limit(1)
                self._first_token = connection.scalar(first) or ""
            return any([copy.read(connection, self.revision) for copy in self.copies])  # noqa: C419

    def _check_history(self, connection: Connection) -> None:
        last, restore = self._latest, connection.execute(log.LATEST_RESTORE).first()
        is_marked = restore is not None and restore.action == log.RESTORE_SEEN
        lost = (
            f"{self.database.name} has been replaced, or restored to an earlier state, so "
            f"revocations and denials may be missing. {_RESTORE}"
        )
        if last and not _is_still_there(connection, last):
            missing = log.absent(connection, self._tightenings)
            has_ended = restore is not None and not is_marked and restore.time > last.time
            # After a long absence, what it last read may simply have expired.
            has_expired = (connection.scalar(log.OLDEST_REVISION) or 0) > last.revision
            if has_expired or (has_ended and not missing):
                self.is_superseded = True
                raise UnusableDatabaseError(f"{self.database.name} is being read anew.")
        elif (missing := self._lacking_from_copy(connection)) or is_marked:
            # What this process has read may lack revocations too.
            self._has_lost_changes = True
        else:
            return
        if self.presence and not is_marked:
            # At once, since the write may have to wait.
            self._note_fault(lost)
            self._is_usable = False
            # This tells the processes that start later, which have nothing to compare it with.
            log.mark_restore(self.database, self.presence.name, missing)
        raise UnusableDatabaseError(lost)

    def _lacking_from_copy(self, connection: Connection) -> list[Tightening]:
        same_origin = select(changes.c.token).where(changes.c.token == self._first_token)
        is_copy = self._inherited and connection.scalar(same_origin)
        return log.absent(connection, self._inherited) if is_copy else []

    def _note_tightenings(self, connection: Connection) -> None:
        """At first it logs the latest ones, since no process may have been running for them."""
        most = None if self._has_read else _REMEMBERED_TIGHTENINGS
        for tightening in log.tightenings_after(connection, self.revision, most):
            self._tightenings.append(tightening._replace(steps=[]))
            if self.presence:
                logger.info("%s", tightening.line(self._derive))

    def _note_purge(self, connection: Connection) -> None:
        purge = connection.execute(log.LATEST_CHANGE.where(changes.c.action == log.PURGE)).first()
        if purge and purge.revision > self.revision:
            began = log.database_time(connection) - (time.monotonic() - self._made_at)
            if self._has_read or purge.time > began:
                self.purge_wanted = purge.revision
            else:
                # It came before this process began, so it has nothing to remove here.
                self.report(purged=purge.revision)


def _is_still_there(connection: Connection, change: Row[Any]) -> bool:
    """One that was lost and has been made again has its old token, but a new time."""
    query = select(changes.c.token, changes.c.time).where(changes.c.revision == change.revision)
    return connection.execute(query).first() == (change.token, change.time)

"""Connections to SQLite or PostgreSQL, with their faults turned into messages for an operator."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    NullPool,
    Table,
    create_engine,
    inspect,
    make_url,
    text,
)
from sqlalchemy.dialects.postgresql import insert as postgresql_insert
from sqlalchemy.dialects.sqlite import insert as sqlite_insert
from sqlalchemy.exc import SQLAlchemyError

from prefixwall.errors import PrefixWallError
from prefixwall.store import remedies, sqlite
from prefixwall.store.tables import metadata

# The format versions that this release can read or migrate. The last one is its own.
VERSIONS = ("1", "2", "3")
VERSION_TABLE = "prefixwall_version"
# Where formats 1 and 2 have it. It is left as it is, so that release 0.1 goes on following.
OLD_VERSION_TABLE = "alembic_version"

LOCK_SECONDS = 5
# PostgreSQL ends a writer that is idle for this long. Those who wait for its locks outlast it.
IDLE_SECONDS = 3
SILENT_SECONDS = 4
STATEMENT_SECONDS = 30
_BULK_STATEMENT_SECONDS = 600
# A writer waits this many times LOCK_SECONDS for the others of its process.
_QUEUE_PATIENCE = 6

_SEVERAL_HOSTS = re.compile(r"(postgres[^:]*://(?:[^@/?]*@)?)([^@/?]*,[^@/?]*)((?:[/?].*)?)")
# For each database, the lock at which this process's writers queue. So they do not starve each
# other on SQLite, and a process that freezes has only one place in PostgreSQL's queue.
_queues: dict[URL, threading.RLock] = {}


class DatabaseError(PrefixWallError):
    """The database could not be used just now."""


class UnusableDatabaseError(DatabaseError):
    """The database answers, but what it holds cannot be read. Waiting will not help."""


class Database:
    """A follower polls, so on PostgreSQL it keeps a connection, and soon gives up a silent one."""

    def __init__(self, url: str, is_follower: bool = False) -> None:
        try:
            self._url = _parse(url)
        except (SQLAlchemyError, ValueError):
            raise DatabaseError("The database's URL cannot be read. Check its port.") from None
        self._is_follower = is_follower
        self._is_sqlite = self._url.get_backend_name() == "sqlite"
        self._file = Path(self._url.database or "")
        # Without the user, password and options, any of which may be secret.
        host = self._url.host or ",".join(self._url.normalized_query.get("host", ()))
        where = self._url.database if self._is_sqlite else f"{host}/{self._url.database}"
        self.name = f"The database {where}"
        self._engine = self._sqlite_engine() if self._is_sqlite else self._postgresql_engine()

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._explaining_faults(), self._engine.connect() as connection:
            if not self._is_sqlite:
                self._begin(connection, idle_seconds=STATEMENT_SECONDS)
            yield connection

    @contextlib.contextmanager
    def writing(self, is_bulk: bool = False) -> Iterator[Connection]:
        """One transaction, which lands whole or not at all. Only a bulk one may pause for long."""
        with self._queueing(), self._explaining_faults(), self._engine.begin() as connection:
            if self._is_sqlite:
                # Takes the write lock now. A reader that later writes would fail without waiting.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                self._begin(connection, STATEMENT_SECONDS if is_bulk else IDLE_SECONDS, is_bulk)
            yield connection

    def take_turn(self, connection: Connection) -> None:
        """In a transaction of `writing`: waits until no other that called this is running."""
        if not self._is_sqlite:
            connection.execute(self._postgresql.TAKE_TURN)

    def insert(self, table: Table) -> Any:
        """An INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
        return sqlite_insert(table) if self._is_sqlite else postgresql_insert(table)

    def is_empty(self) -> bool:
        """Whether it has none of our tables. It may have another application's."""
        with self._explaining_faults():
            if self._is_sqlite and not self._file.exists():
                return True
        with self.reading() as connection:
            return self._version(connection) is None

    def migrate(self) -> None:
        """Creates the tables, or brings them up to this release's version."""
        with self._explaining_faults():
            if self._is_sqlite and not self._file.exists():
                # SQLite would make it readable by everyone.
                os.close(os.open(self._file, os.O_CREAT | os.O_WRONLY, 0o600))
        with self.reading() as connection:
            if self._version(connection) == VERSIONS[-1]:
                return
            if self._is_sqlite:
                # In this mode a writer never blocks the replicas' reads.
                with self._queueing():
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        # Alembic is slow to import, and is needed once in a database's life.
        from alembic import command
        from alembic.config import Config

        with self.writing(is_bulk=True) as connection:
            self.take_turn(connection)
            if not self._is_sqlite:
                self._postgresql.choose_schema_again(connection)
            config = Config(attributes={"connection": connection, "table": VERSION_TABLE})
            config.set_main_option("script_location", "prefixwall.store:migrations")
            if version := self._version(connection):
                # Copies it from the old table, if that is where it was.
                command.stamp(config, version)
            else:
                self._make_room(connection)
            command.upgrade(config, VERSIONS[-1])

    def is_current(self, connection: Connection) -> bool:
        """Raises if a later release has migrated the database, or our tables are gone."""
        if (version := self._version(connection)) is None:
            raise DatabaseError(f"{self.name} cannot be used: no tables. {remedies.EMPTIED}")
        return version == VERSIONS[-1]

    def _version(self, connection: Connection) -> str | None:
        found = inspect(connection)
        if found.has_table(VERSION_TABLE):
            table = VERSION_TABLE
        elif found.has_table(OLD_VERSION_TABLE) and _has_our_catalogue(connection):
            table = OLD_VERSION_TABLE
        else:
            return None
        version: str | None = connection.scalar(text(f"SELECT version_num FROM {table}"))
        if version is not None and version not in VERSIONS:
            raise UnusableDatabaseError(
                f"{self.name} has format version {version!r}, which is newer than this release "
                "can read. Upgrade PrefixWall."
            )
        return version

    def _make_room(self, connection: Connection) -> None:
        if _has_our_catalogue(connection):
            # Starting afresh beside it would lose its denials.
            raise UnusableDatabaseError(
                f"{self.name} has lost its format version. Restore it from a backup."
            )
        if not self._is_sqlite and inspect(connection).get_table_names():
            self._postgresql.move_to_own_schema(connection)
        if taken := set(inspect(connection).get_table_names()) & set(metadata.tables):
            remedy = "a file" if self._is_sqlite else "the right to create a schema, or a database"
            raise UnusableDatabaseError(
                f"{self.name} has another application's table {min(taken)!r}. Give PrefixWall "
                f"{remedy} of its own."
            )

    def _sqlite_engine(self) -> Engine:
        # No pool: a connection that stayed open would go on reading a file that was replaced.
        return create_engine(
            "sqlite://",
            creator=lambda: sqlite.connect(self._file, LOCK_SECONDS),
            poolclass=NullPool,
            hide_parameters=True,
        )

    def _postgresql_engine(self) -> Engine:
        # psycopg is slow to import.
        from prefixwall.store import postgresql

        self._postgresql = postgresql
        silence = SILENT_SECONDS + (0 if self._is_follower else STATEMENT_SECONDS)
        try:
            return postgresql.new_engine(self._url, self._is_follower, silence)
        except SQLAlchemyError:
            raise DatabaseError("The database's URL cannot be read. Check its ports.") from None
        except ValueError as error:
            raise DatabaseError(f"The database's URL cannot be read. {error}") from None

    def _begin(self, connection: Connection, idle_seconds: float, is_bulk: bool = False) -> None:
        statement = _BULK_STATEMENT_SECONDS if is_bulk else STATEMENT_SECONDS
        lock, silence = LOCK_SECONDS, statement + SILENT_SECONDS
        limits = self._postgresql.Limits(lock, statement, idle_seconds, silence)
        if self._is_follower and not is_bulk:
            # A wait for a lock is silent too, so it has to end sooner.
            limits = limits._replace(lock=min(lock, 0.9 * SILENT_SECONDS), silence=SILENT_SECONDS)
        if not self._postgresql.begin(connection, limits):
            # Even for a read: a standby may not have a revocation yet.
            connection.invalidate()
            raise DatabaseError(
                f"{self.name} cannot be used: it is a read-only standby. {remedies.READ_ONLY}"
            )

    @contextlib.contextmanager
    def _queueing(self) -> Iterator[None]:
        if self._is_follower and not self._is_sqlite:
            # A heartbeat writes a row that is its own, and must not wait for sign-ups.
            yield
            return
        queue = _queues.setdefault(self._url, threading.RLock())
        if not queue.acquire(timeout=_QUEUE_PATIENCE * LOCK_SECONDS):
            raise DatabaseError(
                f"{self.name} cannot be used: earlier writes are still waiting. {remedies.LOCKED}"
            )
        try:
            yield
        finally:
            queue.release()

    @contextlib.contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError) as error:
            original = getattr(error, "orig", None) or error
            # The driver's first line. Later ones, and SQLAlchemy's own text, can quote values.
            cause = str(original).partition("\n")[0].strip(". ")
            if self._url.password:
                cause = cause.replace(self._url.password, "***")
            remedy = remedies.remedy_for(original)
            raise DatabaseError(f"{self.name} cannot be used: {cause}. {remedy}") from None


def _parse(url: str) -> URL:
    """SQLAlchemy takes PostgreSQL's `one:5432,two:5432` only in the form of options."""
    if not (match := _SEVERAL_HOSTS.fullmatch(url)):
        return make_url(url)
    addresses = [make_url(f"postgresql://{each}") for each in match[2].split(",")]
    hosts = ",".join(each.host or "" for each in addresses)
    ports = ",".join(str(each.port or "") for each in addresses)
    return make_url(match[1] + match[3]).update_query_dict({"host": hosts, "port": ports})


def _has_our_catalogue(connection: Connection) -> bool:
    found = inspect(connection)
    columns = found.get_columns("catalogue") if found.has_table("catalogue") else []
    return any(column["name"] == "wrapped_key" for column in columns)

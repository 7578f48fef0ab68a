"""The catalogue in its database: its key, and the transaction in which a decision is made."""

import contextlib
import time
from collections.abc import Iterator
from typing import Self

from sqlalchemy import ColumnElement, Connection, func, select, update

from prefixwall.approvals.decisions import Decider
from prefixwall.approvals.entries import Model
from prefixwall.approvals.key import CatalogueKey
from prefixwall.config.secret import Secret
from prefixwall.errors import PrefixWallError
from prefixwall.store import tables
from prefixwall.store.changes import DECISION, changing
from prefixwall.store.database import Database, DatabaseError, UnusableDatabaseError
from prefixwall.store.presence import running_replicas
from prefixwall.store.tightenings import Tightening

_SILENT_SECONDS = 15
_LOOK_SECONDS = 0.05


class Catalogue:
    def __init__(self, database: Database, key: CatalogueKey) -> None:
        self.database, self.key = database, key

    @classmethod
    def open(cls, url: str, secret: Secret) -> Self:
        """Creates or migrates the database if need be."""
        database = Database(url)
        try:
            return cls.open_in(database, secret)
        except BaseException:
            database.close()
            raise

    @classmethod
    def open_in(cls, database: Database, secret: Secret) -> Self:
        return cls(database, CatalogueKey.unwrap(prepare(database, secret), secret))

    @staticmethod
    def rekey(url: str, previous: Secret, current: Secret) -> None:
        """Puts the catalogue's key under a new secret. Doing so twice does no harm."""
        with contextlib.closing(Database(url)) as database:
            if _is_new(database):
                raise PrefixWallError(f"{database.name} has no catalogue. Check `database`.")
        with contextlib.suppress(UnusableDatabaseError), Catalogue.open(url, current):
            return
        with Catalogue.open(url, previous) as opened, opened.database.writing() as connection:
            connection.execute(
                update(tables.catalogue).values(wrapped_key=opened.key.wrap(current))
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def note_model(self, model: Model) -> str:
        """Records that this model is being served, and returns its id here."""
        model_id, now = self.key.model_id(model), {"last_served": time.time()}
        row = self.database.insert(tables.models).values(id=model_id, **model._asdict(), **now)
        with self.database.writing() as connection:
            connection.execute(row.on_conflict_do_update(index_elements=["id"], set_=now))
        return model_id

    def wait_for_measures(self, which: ColumnElement[bool], seconds: float) -> None:
        """Has the running servers count the tokens of these entries, if none has yet.

        A server renders a suggestion only when asked. If it did so as soon as enough tenants had
        sent the text, that work would tell a prober that its guess was the last one needed.
        """
        row = tables.entries.c
        waiting = select(func.count()).where(which, row.source.is_not(None), row.marks.is_(None))
        with self.database.reading() as connection:
            if not connection.scalar(waiting):
                return
        replicas = running_replicas(self.database)
        if not any(each.has_cache and each.silence < _SILENT_SECONDS for each in replicas):
            return
        with contextlib.suppress(DatabaseError), self.database.writing() as connection:
            connection.execute(update(tables.catalogue).values(measures_asked=time.time()))
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)
            with self.database.reading() as connection:
                if not connection.scalar(waiting):
                    return

    @contextlib.contextmanager
    def deciding(self, by: str) -> Iterator[tuple[Decider, Connection]]:
        with changing(self.database, DECISION, None, by) as pending:
            yield Decider(self.database, pending, self.key, by), pending.connection

    def repeat(self, lost: Tightening, by: str) -> None:
        with changing(self.database, DECISION, None, by, lost) as pending:
            for step in lost.steps:
                Decider(self.database, pending, self.key, by).repeat(step)


def _is_new(database: Database) -> bool:
    """Whether it holds no catalogue yet. It may have been given its tables already."""
    if database.is_empty():
        return True
    with database.reading() as connection:
        return connection.scalar(select(tables.catalogue.c.id)) is None


def prepare(database: Database, secret: Secret) -> bytes:
    """Migrates the database, gives it a key if it has none, and returns that key, wrapped."""
    database.migrate()
    stored = select(tables.catalogue.c.wrapped_key)
    with database.reading() as connection:
        if wrapped := connection.scalar(stored):
            return bytes(wrapped)
    key = CatalogueKey.new()
    first = database.insert(tables.catalogue).values(
        id=1, wrapped_key=key.wrap(secret), key_id=key.id, revision=0
    )
    with database.writing() as connection:
        # Another replica may be doing the same. Both then read the one key that was written.
        connection.execute(first.on_conflict_do_nothing())
        return bytes(connection.execute(stored).scalar_one())

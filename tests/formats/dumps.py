"""Restores the dumps in this folder, into SQLite or PostgreSQL."""

import contextlib
import sqlite3
import time

from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, text

from prefixwall.store.database import OLD_VERSION_TABLE, VERSION_TABLE, Database


def restore(folder, version, url, tmp_path, monkeypatch):
    """Also sets the clock to when it was written, or its suggestions would have expired."""
    file = tmp_path / "prefixwall.db"
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.executescript((folder / "sqlite.sql").read_text())
        [(written,)] = connection.execute("SELECT max(last_seen) FROM sightings")
    monkeypatch.setattr(time, "time", lambda: written + 1)
    if not url.startswith("sqlite"):
        _copy_as(version, Database(f"sqlite:///{file}"), Database(url))


def _copy_as(version, source, target):
    table = OLD_VERSION_TABLE if version in ("1", "2") else VERSION_TABLE
    with source.reading() as reader, target.writing(is_bulk=True) as writer:
        config = Config(attributes={"connection": writer, "table": table})
        config.set_main_option("script_location", "prefixwall.store:migrations")
        command.upgrade(config, version)
        tables = MetaData()
        tables.reflect(reader, only=lambda name, _: name not in (OLD_VERSION_TABLE, VERSION_TABLE))
        for each in tables.sorted_tables:
            for row in reader.execute(each.select()).mappings().all():
                writer.execute(each.insert(), dict(row))
        writer.execute(text("SELECT setval('decisions_id_seq', max(id)) FROM decisions"))
    target.close()


def lasting_namespace(directory, tenant):
    """Of a user under `scope = "user"`, and else of a request that names none."""
    user = "user" if tenant.rules.scope == "user" else None
    return directory.requester(tenant, user).namespace.hex()

"""Connections to a SQLite file, which can be read even when its disk is full."""

import random
import sqlite3
import time
from pathlib import Path

from prefixwall.store.remedies import sqlite_code

_RETRY_SECONDS = 0.02


def connect(file: Path, lock_seconds: float) -> sqlite3.Connection:
    deadline = time.monotonic() + lock_seconds
    while True:
        try:
            return _open(file, "NORMAL", lock_seconds)
        except sqlite3.Error as error:
            if sqlite_code(error) not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise
        try:
            # There is no room for the -shm file, which only a sole user can do without. SQLite must
            # not wait for that lock: it would keep a shared one meanwhile, and two would deadlock.
            return _open(file, "EXCLUSIVE", 0)
        except sqlite3.Error as error:
            if sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(0, _RETRY_SECONDS))


def _open(file: Path, locking_mode: str, lock_seconds: float) -> sqlite3.Connection:
    # "rw" never creates the file: an empty catalogue in place of a lost one has no denials.
    uri = f"{file.absolute().as_uri()}?mode=rw"
    connection = sqlite3.connect(uri, lock_seconds, isolation_level=None, uri=True)
    try:
        connection.execute(f"PRAGMA locking_mode={locking_mode}")
        # Text that is deleted, as by a denial, must not linger in free pages.
        connection.execute("PRAGMA secure_delete=ON")
        # The first read is what takes the lock and makes the -shm file.
        connection.execute("PRAGMA schema_version").fetchall()
    except sqlite3.Error:
        connection.close()
        raise
    return connection

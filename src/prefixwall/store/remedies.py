"""What an operator can do about a fault. Chosen by its code, since its text can quote any name."""

import errno
import sqlite3

LOCKED = "Another program holds a lock on it. Try again."
EMPTIED = "It has been deleted or emptied. Restore it from a backup."
READ_ONLY = "Give the URL of the primary, which accepts writes."
_FULL = "Free some space on its disk."
_DAMAGED = "It is damaged. Restore it from a backup."
_MISPLACED = "Check `database` in the config, and that its folder exists and can be written to."

_BY_ERRNO = {errno.ENOSPC: _FULL, errno.EDQUOT: _FULL}
_BY_SQLITE_CODE = {
    sqlite3.SQLITE_BUSY: (
        f"{LOCKED} If that lasts, resume or end the process that `lslocks` lists with a WRITE "
        "lock on this file or its -shm file."
    ),
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_IOERR: "Its disk is full or failing. Free some space, or move the file.",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    # With our fixed statements, this means that a table or a column is missing.
    sqlite3.SQLITE_ERROR: EMPTIED,
}
_BY_SQLSTATE = {
    "25006": READ_ONLY,
    "25P03": "This process stalled, so its change was dropped. Try again.",
    "3F000": "Create the schema that its `search_path` names.",
    "40P01": LOCKED,
    "42501": "Grant its user the right to create and use tables in it.",
    "42P01": EMPTIED,
    "53100": _FULL,
    "55P03": LOCKED,
    "57014": "It is overloaded, or someone cancelled the query. Try again.",
    "XX001": _DAMAGED,
    "XX002": _DAMAGED,
}


def sqlite_code(error: BaseException) -> int:
    """The low byte is the kind of fault. The rest is detail."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def remedy_for(error: BaseException) -> str:
    if isinstance(error, OSError):
        return _BY_ERRNO.get(error.errno or 0, _MISPLACED)
    if isinstance(error, sqlite3.Error):
        return _BY_SQLITE_CODE.get(sqlite_code(error), _MISPLACED)
    # libpq gives no code for a failure to connect, whatever the reason.
    otherwise = "Check that it is running and can be reached, and that its URL is right."
    return _BY_SQLSTATE.get(getattr(error, "sqlstate", ""), otherwise)

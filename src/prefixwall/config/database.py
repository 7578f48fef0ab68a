"""Where the catalogue's database is. No message quotes the URL, which can hold a password."""

import os
import re
from pathlib import Path

from prefixwall.errors import PrefixWallError

DATABASE_VARIABLE = "PREFIXWALL_DATABASE"
DEFAULT_DATABASE = "sqlite:///prefixwall.db"

_SQLITE = "sqlite:///"
_POSTGRESQL = ("postgresql://", "postgres://", "postgresql+psycopg://")
_UNAMBIGUOUS = re.compile(r"[^:]+://([^@/?]*@)?[^@]*")


def check_database_url(url: str) -> str:
    url = url.strip()
    is_file = url.startswith(_SQLITE) and url.removeprefix(_SQLITE) not in ("", ":memory:")
    if not is_file and not url.startswith(_POSTGRESQL):
        raise ValueError(
            f'not a database URL. Write "{DEFAULT_DATABASE}" for a file beside the config, or '
            '"postgresql://USER:PASSWORD@db.invalid/NAME"'
        )
    if not url.isprintable():
        raise ValueError("the URL has control characters. Copy it again")
    if not is_file and not _UNAMBIGUOUS.fullmatch(url):
        # Part of the password would be taken for the host or the name, which messages show.
        raise ValueError(
            "the URL is ambiguous. In its user, password and options, write @ as %40, / as %2F "
            "and ? as %3F"
        )
    return url


def database_url(configured: str | None, config_file: Path) -> str | None:
    """The environment takes precedence. A SQLite path is relative to the config's folder."""
    url = configured
    if os.environ.get(DATABASE_VARIABLE):
        try:
            url = check_database_url(os.environ[DATABASE_VARIABLE])
        except ValueError as error:
            raise PrefixWallError(f"{DATABASE_VARIABLE}: {error}.") from None
    if url and url.startswith(_SQLITE):
        return _SQLITE + str(config_file.absolute().parent / url.removeprefix(_SQLITE))
    return url

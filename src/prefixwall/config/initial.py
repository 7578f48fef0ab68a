"""The recommended config, as `prefixwall init` writes it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import tomlkit

from prefixwall.config.database import check_database_url
from prefixwall.config.reading import parse_config
from prefixwall.config.schema import Config
from prefixwall.config.secret import SECRET_VARIABLE, new_secret_text
from prefixwall.errors import PrefixWallError

_TEMPLATE = """\
# PrefixWall's config. docs/reference.md describes every key.

# "isolate": tenants share only what you approve or publish, however many accounts collude.
policy = "{policy}"

# Limits policy = "selective" to tools and opening system text, so that it shares no conversation.
share = "preamble"

# Holds the tenants, and the catalogue: the prefixes that traffic suggests, and your decisions.
# A SQLite path is relative to this file. Several machines need one "postgresql://..." database.
# PREFIXWALL_DATABASE takes precedence, and keeps a password out of this file.
database = {database}

# A preamble is suggested once this many tenants have sent it. See `prefixwall prefixes list`.
suggest_after = 3

# For tenants that are not listed, such as those that a gateway names.
[defaults]
# They use what is shared, but their suggestions are not trusted: anyone may be able to sign up.
sharing = "read"
"""


@contextlib.contextmanager
def initial_config(path: Path, policy: str, database: str) -> Iterator[Config]:
    """Writes the config and, if there is none, the secret. An error in the block removes them."""
    try:
        database = check_database_url(database)
    except ValueError as error:
        raise PrefixWallError(f"--database: {error}.") from None
    text = _TEMPLATE.format(policy=policy, database=tomlkit.string(database).as_string())
    config = parse_config(text, path)
    secret_file = path.parent / config.secret_file
    if path == secret_file:
        raise PrefixWallError(f"{path}: that is the secret's name. Choose another for the config.")

    with contextlib.ExitStack() as undo:
        if not _create(path, text, undo):
            raise PrefixWallError(
                f"{path} exists, and `init` does not overwrite it. Edit it, or name another file "
                "with --config."
            )
        create_secret(secret_file, undo)
        yield config
        undo.pop_all()


def create_secret(file: Path, undo: contextlib.ExitStack) -> None:
    """A secret that is there already may be in use, so it is kept."""
    if SECRET_VARIABLE not in os.environ:
        _create(file, new_secret_text(), undo)


def _create(path: Path, text: str, undo: contextlib.ExitStack) -> bool:
    """For its owner alone: even the config can hold a password. False if the file exists."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        undo.callback(path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
    except FileExistsError:
        return False
    except OSError as error:
        raise PrefixWallError(f"{path}: {error.strerror}.") from None
    return True

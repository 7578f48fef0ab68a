"""For commands that change the tenants in the database."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from prefixwall.cli.options import current_user
from prefixwall.config.database import database_url
from prefixwall.config.reading import read_config_text
from prefixwall.config.reloading import text_sha256
from prefixwall.config.schema import Config
from prefixwall.config.secret import load_secret
from prefixwall.errors import PrefixWallError

if TYPE_CHECKING:
    from prefixwall.store.database import Database
    from prefixwall.tenants.stored.registry import TenantRegistry


@contextlib.contextmanager
def open_registry(
    path: Path, config: Config, create: bool = False
) -> Iterator["TenantRegistry | None"]:
    """None if the config names no database, or if that is empty and is not to be created."""
    if (url := database_url(config.database, path)) is None:
        yield None
        return
    from prefixwall.store.database import Database
    from prefixwall.tenants.stored.registry import TenantRegistry

    with contextlib.closing(Database(url)) as database:
        if database.is_empty():
            typer.echo(
                f"{database.name} is new or empty. If it should not be, restore it.", err=True
            )
            if not create:
                yield None
                return
        database.migrate()
        with logging_tightenings(database, path, config):
            yield TenantRegistry(database, config, current_user())


def require_confirmation(registry: "TenantRegistry", done: str, in_file_too: bool = False) -> None:
    """Prints `done` if every running replica has the change, and otherwise fails."""
    confirmations = registry.confirm(in_file_too).require_all("The change is in the database")
    elsewhere = "A replica whose config lists the tenant goes by that, so give it the changed file."
    typer.echo(f"{done} {elsewhere if in_file_too else confirmations}", err=True)


@contextlib.contextmanager
def confirming_edit(path: Path, config: Config, is_in_file: bool = False) -> Iterator[None]:
    """After the block has edited the config, fails unless the replicas that had it have the edit.

    Only a database can tell which they are. `is_in_file` has it check a retry, which edits nothing.
    """
    before = text_sha256(read_config_text(path))
    yield
    after = text_sha256(read_config_text(path))
    with open_registry(path, config) as registry:
        if registry is None or not (before != after or is_in_file):
            return
        from prefixwall.store.presence import confirm_edit, running_replicas

        database = registry.database
        confirm_edit(database, registry.by, before, after).require_all(f"The change is in {path}")
        if others := [row.name for row in running_replicas(database) if row.config_sha256 != after]:
            typer.echo(f"Not checked, as they have another config: {'; '.join(others)}.", err=True)


@contextlib.contextmanager
def logging_tightenings(database: "Database", path: Path, config: Config) -> Iterator[None]:
    """Replicas log each tightening for `prefixwall restore`. If none has, the command must."""
    from prefixwall.store import changes, presence

    with database.reading() as connection:
        before = changes.latest_revision(connection)
    try:
        yield
    finally:
        # A command that changes keys may have no access to the secret.
        with contextlib.suppress(PrefixWallError):
            read = [row.revision for row in presence.running_replicas(database)]
            with database.reading() as connection:
                unlogged = changes.tightenings_after(connection, max([before, *read]), None)
            for each in unlogged:
                secret = load_secret(path, path.parent / config.secret_file)
                typer.echo(f"Keep this line. {each.line(secret.derive)}", err=True)

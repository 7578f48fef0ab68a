"""`prefixwall replicas` and `prefixwall restore`: the processes on a database, and its mishaps."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from sqlalchemy import select

from prefixwall.approvals.catalogue import Catalogue
from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption
from prefixwall.cli.stored import open_registry
from prefixwall.config.reading import load_config
from prefixwall.config.secret import Secret, load_secret
from prefixwall.errors import PrefixWallError
from prefixwall.store import changes, presence, tables
from prefixwall.store.tightenings import MARK, Tightening, read_line
from prefixwall.suggestions import forgetting
from prefixwall.tenants.stored.registry import TenantRegistry

# A process with a lost history first has to see the restore end, and then reads everything anew.
_SETTLING_ROUNDS = 3
_HOW_TO_SKIP = "To go on without change N, and make it by hand, add `--skip N`."


def replicas(
    forget: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Stop waiting for a dead one. Part of its name will do."),
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """List the servers and gateways that commands wait for."""
    with _opened(config) as registry:
        rows = presence.running_replicas(registry.database)
        if forget is None:
            for row in rows:
                age = "\trelease 0.1" if row.config_sha256 is None else ""
                print(f"{row.name}\theard {row.silence:.0f} s ago\tat change {row.revision}{age}")
            return
        named = [row for row in rows if forget in row.name]
        if len(named) != 1:
            raise PrefixWallError(f"That matches {len(named)} of `prefixwall replicas`, not one.")
        if named[0].silence < presence.SILENT_SECONDS:
            raise PrefixWallError(f"{named[0].name} has just been heard from. Stop it first.")
        presence.forget_replica(registry.database, named[0].name)
        print(f"Forgot {named[0].name}. If it still runs, it may accept revoked keys.")


def restore(
    logs: Annotated[
        list[Path],
        typer.Argument(help="Logs of servers or gateways since the backup. - is standard input."),
    ],
    skip: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Give up on this change, to make it by hand. Repeatable."),
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """After the database has been restored, make again the tightenings that it lacks."""
    with _opened(config) as registry:
        database = registry.database
        secret = load_secret(config, config.parent / registry.config.secret_file)
        logged = _tightenings_in(logs, secret)
        with database.reading() as connection:
            present = set(connection.scalars(select(tables.changes.c.token)))
            oldest = connection.scalar(changes.OLDEST_REVISION) or 0
        lost = [each for each in logged if each.token not in present and each.revision >= oldest]
        given_up, failures = skip or [], []
        for tightening in lost:
            try:
                if tightening.revision in given_up:
                    _give_up(registry, tightening)
                    continue
                if tightening.action == changes.DECISION:
                    Catalogue.open_in(database, secret).repeat(tightening, registry.by)
                elif tightening.action == changes.FORGET:
                    forgetting.repeat(registry, secret, tightening)
                else:
                    registry.repeat(tightening)
                print(f"Repeated {tightening}.")
            except PrefixWallError as error:
                failures.append(f"Could not repeat {tightening}: {error}")
        if failures:
            raise PrefixWallError("\n".join([*failures, _HOW_TO_SKIP]))
        print(f"The logs have {len(logged)} tightenings, of which the database lacked {len(lost)}.")
        _require_none_missing(registry, given_up)
        changes.record(database, changes.RESTORE_ENDED, registry.by)
        for _ in range(_SETTLING_ROUNDS):
            if not (confirmations := presence.confirm_latest(database)).missing:
                break
        # Another process may have known of more than the one that made the mark.
        _require_none_missing(registry, [])
        print(confirmations.require_all("The logged tightenings are in the database"))
        print("A process that started after the backup is known only once it has reconnected.")


def _require_none_missing(registry: TenantRegistry, given_up: list[int]) -> None:
    with registry.database.reading() as connection:
        missing = changes.absent(connection, changes.marked_as_lost(connection) or [])
    if unlogged := [str(each) for each in missing if each.revision not in given_up]:
        raise PrefixWallError(
            f"A process knew of tightenings that are in none of these logs: {', '.join(unlogged)}. "
            f"Run this again with an older or another log. {_HOW_TO_SKIP}"
        )
    for each in missing:
        _give_up(registry, each)


def _give_up(registry: TenantRegistry, lost: Tightening) -> None:
    """Its token alone is recorded, so that processes stop waiting for it."""
    with changes.changing(registry.database, "skip", None, registry.by, lost._replace(steps=[])):
        print(f"Skipped {lost}. It is not in force.")


@contextlib.contextmanager
def _opened(config: Path) -> Iterator[TenantRegistry]:
    with open_registry(config, load_config(config)) as registry:
        if registry is None:
            raise PrefixWallError(f"{config} names no database, or an empty one.")
        yield registry


def _tightenings_in(logs: list[Path], secret: Secret) -> list[Tightening]:
    """Each once, in the order in which they were made."""
    found: dict[str, Tightening] = {}
    for file in logs:
        unread = []
        for number, line in enumerate(_lines(file), 1):
            if tightening := read_line(line, secret.derive):
                found.setdefault(tightening.token, tightening)
            elif MARK in line:
                unread.append(str(number))
        if unread:
            raise PrefixWallError(
                f"{file}: {len(unread)} lines with {MARK} are cut short, forged or of another "
                f"secret, first of all {', '.join(unread[:10])}. Nothing was changed. Use a whole "
                "log, or take those lines out."
            )
    return sorted(found.values(), key=lambda each: each.time)


def _lines(file: Path) -> Iterator[str]:
    try:
        with sys.stdin if str(file) == "-" else file.open(errors="replace") as lines:
            for line in lines:
                if "\0" in line.strip("\0") and MARK not in line:
                    raise PrefixWallError(f"{file} is not UTF-8 text. Unpack or convert it first.")
                yield line
    except OSError as error:
        raise PrefixWallError(f"{file}: {error.strerror}.") from None

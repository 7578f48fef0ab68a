"""`prefixwall keys add`: a new key, one that a customer has already, or a list of those.

A key goes where its holder is listed. With a database, new tenants go there.
"""

import contextlib
import fcntl
import getpass
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixwall.cli import tenants
from prefixwall.cli.init import set_up
from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption, RoleOption
from prefixwall.cli.stored import open_registry
from prefixwall.config import editing
from prefixwall.config.additions import (
    Addition,
    Problem,
    checked_digest,
    read_list,
    read_text,
    refuse,
    rule_conflicts,
)
from prefixwall.config.keys import Role, digest, key_id, new_key
from prefixwall.config.reading import load_config, validate_values
from prefixwall.config.schema import Config
from prefixwall.errors import PrefixWallError

if TYPE_CHECKING:
    from prefixwall.tenants.stored.registry import TenantRegistry


def add(
    name: Annotated[
        str | None, typer.Argument(help="The tenant, or the holder of another role.")
    ] = None,
    role: RoleOption = Role.TENANT,
    gateways: tenants.GatewaysOption = None,
    sharing: tenants.SharingOption = None,
    scope: tenants.ScopeOption = None,
    group: tenants.GroupOption = None,
    adapters: tenants.AdaptersOption = None,
    from_stdin: Annotated[
        bool,
        typer.Option(
            "--from-stdin",
            help="Read a key that the holder has already. With no NAME, read CSV with the columns "
            "name and key, and any of sharing, scope, group, gateways and adapters.",
        ),
    ] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Print a new key. Creates a missing tenant. With no config, it first does what `init` does."""
    rules = tenants.given_rules(
        gateways=gateways, sharing=sharing, scope=scope, group=group, adapters=adapters
    )
    validate_values({"tenants": {"NAME" if name is None else name: rules}})
    made_key = None if from_stdin else new_key()
    additions = _additions(name, rules, made_key)
    with _folder_locked(config.parent):
        if not config.exists():
            # A command that is refused must leave no files.
            _check(additions, role, validate_values({}), None)
            typer.echo("\n".join(set_up(config)), err=True)
    loaded = load_config(config)
    may_be_stored = role is Role.TENANT and name not in loaded.tenants
    with contextlib.ExitStack() as stack:
        # A new key for the file needs no database, which may be down.
        registry = None
        if may_be_stored or from_stdin or group:
            registry = stack.enter_context(open_registry(config, loaded, create=may_be_stored))
        known, warnings = _check(additions, role, loaded, registry if from_stdin else None)
        if registry and may_be_stored and _belong_in_database(additions, loaded, registry):
            place, notes = "the database", _add_to_database(additions, loaded, registry)
        else:
            if registry:
                registry.require_no_members({each.rules.get("group") for each in additions})
            place, notes = str(config), _add_to_file(additions, role, loaded, config)
        if made_key:
            print(made_key, flush=True)
            done = f"Added a key for {role} {name} to {place}. It cannot be shown again."
        else:
            count = len({each.digest for each in additions})
            done = f"Keys added to {place}: {count - known:,}. There already: {known:,}."
        typer.echo("\n".join([done, *notes, *warnings]), err=True)
        # No failure, or a script would throw away a key that is valid.
        if registry and registry.revision and (confirmations := registry.confirm()).missing:
            typer.echo(f"Warning: {confirmations}", err=True)


def _additions(name: str | None, rules: dict[str, Any], made_key: str | None) -> list[Addition]:
    if name is None and made_key:
        raise PrefixWallError("Give a NAME, or --from-stdin for a list of names and keys.")
    if name is None:
        return read_list(read_text(sys.stdin.buffer), rules)
    if made_key:
        return [Addition(name, digest(made_key), rules)]
    typed = getpass.getpass("Key: ") if sys.stdin.isatty() else read_text(sys.stdin.buffer)
    return [Addition(name, checked_digest(typed.strip()), rules)]


@contextlib.contextmanager
def _folder_locked(folder: Path) -> Iterator[None]:
    """Waits for another `keys add` to finish setting up. A read-only folder can be locked too."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise PrefixWallError(f"{folder}: {error.strerror}.") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _check(
    additions: list[Addition], role: Role, config: Config, registry: "TenantRegistry | None"
) -> tuple[int, list[str]]:
    """Refuses what cannot be added. Returns how many keys are there already, and warnings."""
    stored = registry.key_holders() if registry else {}
    holders = {key: (Role.TENANT, name) for key, name in stored.items()}
    holders |= {key: (kind, name) for kind, name, each in config.holders() for key in each.keys}
    known = holders.keys() & {each.digest for each in additions}
    revoked = registry.revocations() if registry else set()
    problems: list[Problem] = []
    warnings = []
    for name, key, rules, line in additions:
        if line and not set(rules.get("gateways", ())) <= config.gateways.keys():
            problems.append((line, "The config has no such gateway. See `prefixwall keys list`."))
            continue
        editing.require_fit(config, role, rules)
        if holders.setdefault(key, (role, name)) != (role, name):
            other = f"`prefixwall keys list` shows as {key_id(key)}"
            other = other if key in known else "an earlier line names"
            problems.append((line, f"The key has another holder, which {other}."))
        elif key not in known and key_id(key) in revoked:
            if line:
                remedy = "Delete this line. To bring the key back, add it alone, with NAME."
                problems.append((line, f"The key has been revoked. {remedy}"))
            else:
                warnings.append("Warning: This key had been revoked, and now works again.")
    refuse(problems)
    return len(known), warnings


def _belong_in_database(
    additions: list[Addition], config: Config, registry: "TenantRegistry"
) -> bool:
    def is_for_file(name: str) -> bool:
        has_account = name in config.upstream.accounts
        return name in config.tenants or (has_account and not registry.find(name))

    for_file = [each for each in additions if is_for_file(each.name)]
    if len(for_file) < len(additions):
        # One transaction cannot cover both places.
        why = "This tenant belongs in the config file, and others in the database. Add it apart."
        refuse((each.line, why) for each in for_file)
    return not for_file


def _add_to_database(
    additions: list[Addition], config: Config, registry: "TenantRegistry"
) -> list[str]:
    """Returns notes for the operator."""
    name, key, rules, line = additions[0]
    if line:
        registry.add_keys(additions, editing.rules_of_new_tenant(config))
        return []
    row = registry.add_key(name, key, rules, editing.rules_of_new_tenant(config))
    return [tenants.described(row.table, config)] if config.gateways or rules else []


def _add_to_file(additions: list[Addition], role: Role, config: Config, path: Path) -> list[str]:
    """Returns notes for the operator."""
    name, _, rules, line = additions[0]
    listed = config.tenants if role is Role.TENANT else {}
    if line:
        refuse(rule_conflicts(additions, listed))
    editing.add_digests(path, role, additions, listed)
    written = load_config(path)
    notes = [f"Warning: {warning}" for warning in written.warnings()]
    if role is Role.TENANT and not line and (written.gateways or rules):
        notes.insert(0, tenants.described(written.tenants[name], written))
    return notes

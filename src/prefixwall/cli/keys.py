"""`prefixwall keys` and `prefixwall rotate`. A running server follows their changes.

A tenant is changed where it is listed. With a database, new ones go there.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption
from prefixwall.config.keys import Role, key_id, keys_with_id
from prefixwall.errors import PrefixWallError

if TYPE_CHECKING:
    from prefixwall.config.schema import Config, Tenant

app = typer.Typer(no_args_is_help=True, help="Add, list, revoke and import API keys.")

Name = Annotated[str, typer.Argument(help="The tenant, or the holder of another role.")]
RoleOption = Annotated[Role, typer.Option(case_sensitive=False, help="What the key may do.")]


class SharingChoice(StrEnum):
    FULL = "full"
    READ = "read"
    NONE = "none"


class ScopeChoice(StrEnum):
    TENANT = "tenant"
    USER = "user"
    POOLED = "pooled"
    REQUEST = "request"


@app.command()
def add(
    name: Name,
    role: RoleOption = Role.TENANT,
    gateways: Annotated[
        list[str] | None,
        typer.Option("--gateway", help="Only this gateway may act as the tenant. Repeatable."),
    ] = None,
    sharing: Annotated[
        SharingChoice | None,
        typer.Option(case_sensitive=False, help="full is trusted; none uses nothing shared."),
    ] = None,
    scope: Annotated[
        ScopeChoice | None, typer.Option(case_sensitive=False, help="Who has one cache.")
    ] = None,
    group: Annotated[
        str | None, typer.Option(help="Tenants of one group have one cache, and count once.")
    ] = None,
    adapters: Annotated[
        list[str] | None,
        typer.Option(
            "--adapter",
            metavar="PATTERN",
            help="The adapters that it may use, in place of those it has. Repeatable.",
        ),
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Print a new key. Creates a missing tenant. With no config, it first does what `init` does."""
    from prefixwall.config.editing import add_keys
    from prefixwall.config.reading import load_config

    given = {"sharing": sharing, "scope": scope, "group": group}
    rules: dict[str, Any] = {key: str(value) for key, value in given.items() if value is not None}
    if adapters:
        rules["adapters"] = adapters
    with _folder_locked(config.parent):
        if not config.exists():
            _set_up_for(config, role, name, gateways or [], rules)
    is_listed = False
    if role is Role.TENANT:
        before = load_config(config)
        is_listed = name in before.tenants
        if not is_listed and _add_to_database(config, before, name, gateways, rules):
            return
    # If an import takes the tenant meanwhile, a new table would hide it and loosen its rules.
    print(add_keys(config, [name], role, gateways or (), must_be_listed=is_listed, **rules)[0])
    notes = [f"Added a key for {role} {name} to {config}. It cannot be shown again."]
    written = load_config(config)
    if role is Role.TENANT and (written.gateways or rules):
        notes.append(_described(written.tenants[name], written))
    notes += (f"Warning: {warning}" for warning in written.warnings())
    typer.echo("\n".join(notes), err=True)


def _set_up_for(
    path: Path, role: Role, name: str, gateways: list[str], rules: dict[str, Any]
) -> None:
    """Checks the arguments first, so that a command which is refused leaves no files."""
    from prefixwall.cli.init import set_up
    from prefixwall.config.editing import require_fit
    from prefixwall.config.reading import validate_values

    require_fit(validate_values({}), role, gateways, rules)
    validate_values({role.table: {name: rules}})
    typer.echo("\n".join(set_up(path)), err=True)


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


def _add_to_database(
    path: Path, config: "Config", name: str, gateways: list[str] | None, rules: dict[str, Any]
) -> bool:
    """False if the tenant belongs in the file."""
    from prefixwall.cli.stored import open_registry
    from prefixwall.config.editing import require_fit, rules_of_new_tenant

    with open_registry(path, config, create=True) as registry:
        if registry is None or (name in config.upstream.accounts and not registry.find(name)):
            return False
        require_fit(config, Role.TENANT, gateways or (), rules)
        changes = {**rules, "gateways": gateways} if gateways else rules
        row, key = registry.add_key(name, changes, rules_of_new_tenant(config))
        print(key, flush=True)
        notes = [f"Added a key for tenant {name} to the database. It cannot be shown again."]
        if config.gateways or rules:
            notes.append(_described(row.table, config))
        typer.echo("\n".join(notes), err=True)
        # No failure, or a script would throw away a key that is valid.
        if (confirmations := registry.confirm()).missing:
            typer.echo(f"Warning: {confirmations}", err=True)
    return True


def _described(tenant: "Tenant", config: "Config") -> str:
    text = f'It has sharing = "{tenant.sharing}" and scope = "{tenant.scope}".'
    if tenant.adapters is not None:
        text += f" Its adapters: {', '.join(tenant.adapters) or 'none'}."
    if tenant.group:
        text += f" It is in group {tenant.group}."
    if config.gateways:
        reached = ", ".join(filter(tenant.is_reached_through, config.gateways))
        text += f" Gateways that may act as it: {reached or 'none; name them with --gateway'}."
    return text


@app.command("list")
def list_keys(
    name: Annotated[str | None, typer.Argument(help="Only this holder's keys.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Print a line for each key: role, holder and id."""
    from prefixwall.cli.stored import open_registry
    from prefixwall.config.reading import load_config

    def show(role: Role, holder: str, keys: list[str]) -> None:
        for id in list(map(key_id, keys)) or ["(no keys)"]:
            print(f"{role}\t{holder}\t{id}")

    loaded = load_config(config)
    holders = [entry for entry in loaded.holders() if name in (None, entry[1])]
    for role, holder_name, holder in holders:
        show(role, holder_name, list(holder.keys))
    is_found = bool(holders)
    with open_registry(config, loaded) as registry:
        rows = () if registry is None else registry if name is None else [registry.find(name)]
        for row in filter(None, rows):
            if row.name not in loaded.tenants:
                show(Role.TENANT, row.name, row.keys)
                is_found = True
    if name and not is_found:
        raise PrefixWallError(f"{config} has no holder {name!r}.")


@app.command()
def revoke(
    name: Name,
    id: Annotated[
        str | None, typer.Option("--id", help="One key's id, from `keys list`. Default: all keys.")
    ] = None,
    role: RoleOption = Role.TENANT,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Revoke a holder's keys."""
    from prefixwall.cli.stored import confirming_edit
    from prefixwall.config.reading import load_config

    loaded = load_config(config)
    with confirming_edit(config, loaded, role is not Role.TENANT or name in loaded.tenants):
        _revoke(config, loaded, role, name, id)


def _revoke(config: Path, loaded: "Config", role: Role, name: str, id: str | None) -> None:
    from prefixwall.cli.stored import open_registry, require_confirmation
    from prefixwall.config.editing import revoke_keys

    def in_file() -> None:
        count = revoke_keys(config, name, role, id)
        typer.echo(f"Revoked {count} of the keys of {role} {name}.", err=True)

    if role is not Role.TENANT:
        return in_file()
    # The file comes first, so that a database that is down cannot delay it.
    if is_in_file := name in loaded.tenants:
        in_file()
    with open_registry(config, loaded) as registry:
        if registry is None:
            return None if is_in_file else in_file()
        # A name is in both places during an import. Its keys must not come back afterwards.
        if is_in_file and not ((row := registry.find(name)) and keys_with_id(row.keys, id)):
            return None
        count = registry.revoke(name, id, is_in_file)
        done = f"Revoked {count} of the keys of tenant {name} in the database."
        return require_confirmation(registry, done, is_in_file)


@app.command("import")
def import_keys(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Move the config's tenants into the database. Their keys keep working."""
    from prefixwall.cli.stored import open_registry
    from prefixwall.config.reading import load_config
    from prefixwall.tenants.stored.importing import import_tenants

    with open_registry(config, load_config(config), create=True) as registry:
        if registry is None:
            raise PrefixWallError(f"{config} names no database. Set `database` first.")
        moved, kept, confirmations = import_tenants(config, registry)
    typer.echo(f"Moved {moved} tenants from {config} to the database.", err=True)
    if confirmations:
        typer.echo(confirmations, err=True)
    if kept:
        typer.echo(f"{kept} stay, as [upstream.accounts] names them or their group.", err=True)


def rotate(
    tenant: Annotated[str, typer.Argument(help="The tenant.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Give a tenant a new namespace, which cuts it off from all that it has cached or stored."""
    from prefixwall.cli.stored import confirming_edit
    from prefixwall.config.reading import load_config

    with confirming_edit(config, loaded := load_config(config)):
        _rotate(config, loaded, tenant)


def _rotate(config: Path, loaded: "Config", tenant: str) -> None:
    from prefixwall.cli.stored import open_registry, require_confirmation
    from prefixwall.config.editing import rotate_namespace

    listed = f"Tenant {tenant} has a new namespace. Its keys are unchanged."
    unlisted = (
        f"{tenant} is not listed, so its spelling could not be checked. Each gateway's tenant "
        "of that name has a new namespace."
    )
    if "#" in tenant:
        unlisted = f"{tenant} has a new namespace. The claim's value was not checked."
    if is_in_file := tenant in loaded.tenants:
        rotate_namespace(config, tenant)
        typer.echo(listed, err=True)
    with open_registry(config, loaded) as registry:
        if registry is None and not is_in_file:
            rotate_namespace(config, tenant)
            typer.echo(unlisted, err=True)
        elif registry is not None and (not is_in_file or registry.find(tenant)):
            row = registry.rotate(tenant, is_in_file)
            require_confirmation(registry, listed if row.is_listed else unlisted, is_in_file)

"""`prefixwall keys` and `prefixwall rotate`. A running server follows their changes.

A tenant is changed where it is listed.
"""

from pathlib import Path
from typing import Annotated

import typer

from prefixwall.cli.add_keys import add
from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption, RoleOption
from prefixwall.cli.stored import confirming_edit, open_registry, require_confirmation
from prefixwall.config.editing import revoke_keys, rotate_namespace
from prefixwall.config.keys import Role, key_id, keys_with_id
from prefixwall.config.reading import load_config
from prefixwall.config.schema import Config
from prefixwall.errors import PrefixWallError

app = typer.Typer(no_args_is_help=True, help="Add, list, revoke and import API keys.")
app.command()(add)


@app.command("list")
def list_keys(
    name: Annotated[str | None, typer.Argument(help="Only this holder's keys.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Print a line for each key: role, holder and id."""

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
    name: Annotated[str, typer.Argument(help="The tenant, or the holder of another role.")],
    id: Annotated[
        str | None, typer.Option("--id", help="One key's id, from `keys list`. Default: all keys.")
    ] = None,
    role: RoleOption = Role.TENANT,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Revoke a holder's keys."""
    loaded = load_config(config)
    with confirming_edit(config, loaded, role is not Role.TENANT or name in loaded.tenants):
        _revoke(config, loaded, role, name, id)


def _revoke(config: Path, loaded: Config, role: Role, name: str, id: str | None) -> None:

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
    with confirming_edit(config, loaded := load_config(config)):
        _rotate(config, loaded, tenant)


def _rotate(config: Path, loaded: Config, tenant: str) -> None:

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

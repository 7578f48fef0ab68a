"""Moves the config file's tenants into the database, with their keys, rules and namespaces."""

from collections.abc import Mapping
from pathlib import Path

from sqlalchemy import Connection, bindparam, delete, func, select

from prefixwall.config.editing import edit
from prefixwall.config.keys import new_id
from prefixwall.config.schema import Config, Tenant
from prefixwall.errors import PrefixWallError
from prefixwall.store.changes import IMPORT, IMPORT_ENDED, REMOVE, changing, record
from prefixwall.store.presence import Confirmations
from prefixwall.store.tables import changes, tenant_keys, tenants
from prefixwall.tenants.stored.registry import TenantRegistry
from prefixwall.tenants.stored.rows import StoredTenant


def import_tenants(path: Path, registry: TenantRegistry) -> tuple[int, int, Confirmations | None]:
    """How many tenants moved, how many stay in the file, and the replicas that have the former.

    The file gives them up only once every replica has them from the database, so no key stops
    working in between. After a failure they may be in both places, and a second run finishes.
    """
    with edit(path) as (values, config):
        moving, confirmations = _movable(config), None
        if moving:
            _write(registry, moving)
            if (confirmations := registry.confirm(file_may_overrule=True)).missing:
                raise PrefixWallError(
                    f"The tenants are in the database, and stay in {path} too. {confirmations} "
                    "Then run this again."
                )
            # From here on the database is the authority, and no later import replaces these rows.
            record(registry.database, IMPORT_ENDED, registry.by)
        for name in moving:
            del values["tenants"][name]
        if not values.get("tenants"):
            values.pop("tenants", None)
        if not values:
            # Running servers would take a file with no settings for a damaged one.
            values["policy"] = config.policy
    return len(moving), len(config.tenants) - len(moving), confirmations


def _movable(config: Config) -> dict[str, Tenant]:
    """`[upstream.accounts]` names tenants of the file, so those stay, each with its group."""
    accounts = config.upstream.accounts
    groups = {each.group for name, each in config.tenants.items() if name in accounts} - {None}
    return {
        name: tenant
        for name, tenant in config.tenants.items()
        if name not in accounts and tenant.group not in groups
    }


def _write(registry: TenantRegistry, moving: Mapping[str, Tenant]) -> None:
    with changing(registry.database, IMPORT, None, registry.by) as pending:
        connection, revision = pending.connection, pending.revision
        present = {row.name: StoredTenant(*row) for row in connection.execute(select(tenants))}
        group_ids = {tenant.group: new_id() for tenant in moving.values() if tenant.group}
        rows = [
            present.get(name, StoredTenant(name))
            .with_table(tenant)
            ._replace(
                id=tenant.id,
                key_digests=" ".join(dict.fromkeys(tenant.keys)),
                group_id=group_ids.get(tenant.group or ""),
                revision=revision,
            )
            for name, tenant in moving.items()
        ]
        _refuse_conflicts(connection, present, rows)
        if replaced := [present[name] for name in moving.keys() & present.keys()]:
            by_name = delete(tenants).where(tenants.c.name == bindparam("old"))
            connection.execute(by_name, [{"old": row.name} for row in replaced])
        if old_keys := [{"old": key} for row in replaced for key in row.keys]:
            by_digest = delete(tenant_keys).where(tenant_keys.c.digest == bindparam("old"))
            connection.execute(by_digest, old_keys)
        connection.execute(tenants.insert(), [row._asdict() for row in rows])
        if keys := [{"digest": key, "tenant": row.name} for row in rows for key in row.keys]:
            connection.execute(tenant_keys.insert(), keys)
    registry.revision = revision


def _refuse_conflicts(
    connection: Connection, present: Mapping[str, StoredTenant], rows: list[StoredTenant]
) -> None:
    interrupted = _interrupted_imports(connection)
    names = {row.name for row in rows}
    others = [row for row in present.values() if row.name not in names]
    holders = {value: row.name for row in others for value in (row.id, *row.keys) if value}
    groups = {row.group_name: row.name for row in others if row.group_name}
    for row in rows:
        before, problem = present.get(row.name), None
        # What an interrupted import wrote of this tenant may be replaced. Anything else could be
        # another customer, or a revocation that an old copy of the file would undo.
        if (
            before
            and not (before.revision in interrupted and before.identity == row.identity)
            and _content(before) != _content(row)
            and not _is_only_rotated(connection, before)
        ):
            problem = "the database has, or has had, a tenant of that name that differs"
        elif other := next(filter(None, map(holders.get, (row.id or "", *row.keys))), None):
            problem = f"{other} in the database has its id or one of its keys"
        elif other := groups.get(row.group_name or ""):
            problem = f"{other} in the database is in a group of the same name"
        if problem:
            raise PrefixWallError(
                f"Nothing was imported. tenants.{row.name}: {problem}. Change that table or delete "
                "it from the file, and try again."
            )


def _interrupted_imports(connection: Connection) -> set[int]:
    ends = select(func.max(changes.c.revision)).where(changes.c.action == IMPORT_ENDED)
    is_later = changes.c.revision > (connection.scalar(ends) or 0)
    imports = select(changes.c.revision).where(changes.c.action == IMPORT, is_later)
    return set(connection.scalars(imports))


def _is_only_rotated(connection: Connection, row: StoredTenant) -> bool:
    """Whether the name has never been listed in the database."""
    removal = select(changes).where(changes.c.tenant == row.name, changes.c.action == REMOVE)
    return not row.is_listed and connection.execute(removal.limit(1)).first() is None


def _content(row: StoredTenant) -> tuple[object, ...]:
    return row.rules, row.id, row.key_digests

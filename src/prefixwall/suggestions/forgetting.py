"""`forget`, for the command and the route: what leaves the database, and the receipt."""

import secrets
import time
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import Row, select

from prefixwall.approvals.addressees import addressee
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.config.issuers import split_tenant_name, tenant_name
from prefixwall.config.schema import Config
from prefixwall.config.secret import Secret
from prefixwall.errors import PrefixWallError
from prefixwall.store import changes, presence, tables
from prefixwall.store.forgets import Confirmation, Order, Orders, confirmation_in
from prefixwall.store.tightenings import Tightening
from prefixwall.suggestions.counting import Counter
from prefixwall.tenants.authenticators.token_claims import TokenHolder
from prefixwall.tenants.directory import counted_name
from prefixwall.tenants.stored.registry import TenantRegistry, delete_entries

_LOOK_SECONDS = 0.05
_ALWAYS_REMAINS = (
    "Its lines in usage logs, shadow traces and the logs of servers, gateways and routers.",
    "Blocks in lower cache tiers (CPU offload, disk, remote stores). Use their own tools.",
    "Its images and audio in the processor and encoder caches, until eviction or `prefixwall "
    "purge`.",
    "What hosted providers have cached or stored for it.",
    "Approved public entries, whoever sent their text, and its LoRA adapters.",
    "Suggestions that enough other tenants have sent too, the outlines of denied ones, and "
    "exported folders.",
    "Blocks and sightings under a group that it has left, and stored responses under that group's "
    "name behind `prefixwall gateway`.",
    "What it left in a freed block that another request has since filled only in part.",
    "Under `selective` or `open`, blocks that others use too, and the ledger's digests.",
    "Freed memory of the processes, such as that of deleted responses: it is not overwritten.",
    "Its name and rules in the config or the database, and backups of both.",
)


@dataclass
class Receipt:
    """Its fields are the keys of `forget --json`, and of the route's answer."""

    tenant: str
    # Every replica has confirmed, and none has a fault.
    is_complete: bool = False
    # If not, no list, table or running replica had the name. It may be mistyped.
    is_known: bool = False
    revoked_keys: int = 0
    has_new_namespace: bool = False
    sightings: int = 0
    own_entries: int = 0
    suggestions: int = 0
    replicas: list[Confirmation] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)
    remains: list[str] = field(default_factory=list)


def checked_name(name: str) -> str:
    """Raises unless it is spelled as a tenant's name is in the logs."""
    addressee(name)
    if parts := split_tenant_name(name):
        return tenant_name(*parts)
    if "~" in name:
        raise PrefixWallError("Leave out ~GATEWAY. Each gateway's tenant of a name is forgotten.")
    return name


def forget_everywhere(registry: TenantRegistry, secret: Secret, name: str) -> Receipt:
    """A tenant of the config file must have lost its keys there already."""
    database, config = registry.database, registry.config
    row, history = registry.find(name), registry.history(name)
    receipt, names = Receipt(name), _names(config, secret, name, row and row.group_name)
    receipt.revoked_keys = len(row.keys) if row else 0
    receipt.has_new_namespace = name not in config.tenants
    _delete(registry, secret, names, receipt)
    with database.reading() as connection:
        made = select(tables.changes.c.token).where(tables.changes.c.revision == registry.revision)
        order = Order(connection.execute(made).scalar_one(), registry.revision, name, names)

    told: dict[str, Confirmation] = {}

    def is_settled(replica: Row[Any]) -> bool:
        told[replica.name] = confirmation_in(replica, order)
        return told[replica.name].is_settled

    outcome = presence.confirm(
        database, is_settled, lambda each: told[each.name].fault, seconds=presence.PURGE_SECONDS
    )
    receipt.replicas, receipt.unconfirmed = [*told.values()], [*outcome.missing]
    receipt.is_known = any(each.action not in (changes.FORGET, "rotate") for each in history)
    receipt.remains = [
        "Its name in the log of changes, for 30 days.",
        "Deleted rows, which hold digests and encrypted text, in the database's write-ahead log "
        "and on PostgreSQL until a vacuum.",
        "All that is on a server which does not follow this database. Forget there: "
        f"{', '.join(names)}.",
    ]
    if not any(each.has_cache for each in receipt.replicas):
        receipt.remains.append("No server is running on this database, so no block was removed.")
    return _concluded(receipt, config, names, is_listed=bool(row))


def forget_here(
    orders: Orders, config: Config, secret: Secret, temporary: Catalogue | None, name: str
) -> Receipt:
    """On a server with no database. It is called off the event loop, which does the work."""
    receipt, names = Receipt(name), _names(config, secret, name, None)
    if temporary:
        with temporary.deciding("forget") as (_, connection):
            receipt.own_entries = delete_entries(connection, addressee(name), of_any_gateway=True)
    orders.add(order := Order(secrets.token_hex(8), 0, name, names))
    deadline = time.monotonic() + presence.PURGE_SECONDS
    while not (told := orders.confirmations[order.token]).is_done and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
    receipt.replicas = [replace(told, replica="this server", has_cache=True)]
    if told.fault or not told.is_done:
        receipt.unconfirmed = [f"this server: {told.fault or 'it has not finished'}"]
    receipt.remains = [
        "With no database, all that is on other servers, and what this server's other API "
        "processes have stored or are serving."
    ]
    return _concluded(receipt, config, names, is_listed=False)


def repeat(registry: TenantRegistry, secret: Secret, lost: Tightening) -> None:
    _delete(registry, secret, tuple(lost.steps[0]["names"]), Receipt(lost.tenant or ""), lost)


def _names(config: Config, secret: Secret, name: str, group: str | None) -> tuple[str, ...]:
    if parts := split_tenant_name(name):
        return (TokenHolder(name, parts[1], "", "").alias(secret),)
    groups = group, config.tenants[name].group if name in config.tenants else None
    return tuple(dict.fromkeys((name, *(counted_name(name, each) for each in groups))))


def _delete(
    registry: TenantRegistry,
    secret: Secret,
    names: tuple[str, ...],
    receipt: Receipt,
    again: Tightening | None = None,
) -> None:
    database, name = registry.database, receipt.tenant
    counter = Counter(database, Catalogue.open_in(database, secret).key)
    with registry.forgetting(name, names, again) as connection:
        receipt.own_entries = delete_entries(connection, addressee(name), of_any_gateway=True)
        receipt.sightings = counter.delete_sightings(connection, names)
        receipt.suggestions = counter.delete_uncommon(connection, registry.config.suggest_after)


def _concluded(
    receipt: Receipt, config: Config, names: tuple[str, ...], is_listed: bool
) -> Receipt:
    replicas, is_listed = receipt.replicas, is_listed or receipt.tenant in config.tenants
    has_left_traces = receipt.sightings or receipt.own_entries or any(r.has_seen for r in replicas)
    receipt.is_known = bool(receipt.is_known or is_listed or has_left_traces)
    receipt.is_complete = not receipt.unconfirmed
    notes = []
    if any(each.has_cache and (each.fault or not each.is_done) for each in replicas):
        notes.append("Blocks on the servers that have not confirmed. `prefixwall purge` drops all.")
    if any(each.blocks and not each.is_overwritten for each in replicas):
        notes.append("The contents of freed blocks that were not overwritten, until their reuse.")
    if config.gateways or not is_listed:
        notes.append(
            "A proxy or an issuer can still name it. What it sends from now on is served and "
            "cached, so stop it there, and then forget it again."
        )
    if names[1:]:
        notes.append(
            "Its group, whose cache and sightings went too, as did the group's stored responses on "
            "a server behind `prefixwall gateway`."
        )
    receipt.remains = [*notes, *_ALWAYS_REMAINS, *receipt.remains]
    return receipt

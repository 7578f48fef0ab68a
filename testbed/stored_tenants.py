"""Fills a database with many tenants quickly."""

import json

from prefixwall.config.keys import digest
from prefixwall.store.changes import IMPORT, changing
from prefixwall.store.tables import tenant_keys, tenants
from prefixwall.tenants.stored.rows import StoredTenant


def name_of(number):
    return f"tenant-{number:07}"


def key_of(number):
    return f"pw-{number:043}"


def fill(database, count):
    database.migrate()
    rules = json.dumps({"scope": "tenant", "sharing": "read"})
    with changing(database, IMPORT, None, "test") as pending:
        connection, revision = pending.connection, pending.revision
        rows = [
            StoredTenant(name_of(n), rules, f"{n:032}", digest(key_of(n)), revision=revision)
            for n in range(count)
        ]
        connection.execute(tenants.insert(), [row._asdict() for row in rows])
        keys = [{"digest": row.key_digests, "tenant": row.name} for row in rows]
        connection.execute(tenant_keys.insert(), keys)

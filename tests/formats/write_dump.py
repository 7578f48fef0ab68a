"""Writes the dump of the latest database version: `./run python -m tests.formats.write_dump`.

Never run it once that version has been released.
"""

import contextlib
import json
import sqlite3
import tempfile
from pathlib import Path
from unittest import mock

from prefixwall.approvals.entries import Owner
from prefixwall.config.keys import Role, digest, new_key
from prefixwall.config.schema import Config
from prefixwall.store.database import VERSIONS
from prefixwall.store.follower import DatabaseFollower
from prefixwall.suggestions.review import Review
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.stored import registry as stored
from prefixwall.tenants.stored.copy import TenantCopy
from testbed.catalogues import (
    SECRET,
    FakeReplica,
    add_token_entry,
    blocks,
    body,
    lease,
    suggest,
    text_of,
    token_blocks,
)
from tests.formats.dumps import lasting_namespace

CONFIG = Config(gateways={"edge": {}})
OPERATOR = "first operator"


def add_entries(catalogue, replica):
    catalogue.approve(suggest(catalogue, replica, "abc"), OPERATOR)
    catalogue.deny(suggest(catalogue, replica, "def"), "second operator")
    suggest(catalogue, replica, "ghi")
    replica.send("X", blocks("jk"))
    replica.send("Y", blocks("jk"), is_trusted=False)
    with catalogue.deciding(OPERATOR) as (decider, _):
        decider.approve(text_of(blocks("lm")), Owner.APPLY, "support", ["lora"])
    add_token_entry(catalogue, token_blocks("uv"), "approved")
    catalogue.withdraw(lease(catalogue, body(blocks("wx"))), OPERATOR)


def add_tenants(registry):
    keys = ["revoked key", "first key", "second key", "third key", "removed key"]
    with mock.patch.object(stored, "new_key", side_effect=keys):
        registry.create("acme", {"gateways": ["edge"], "scope": "user", "sharing": "read"})
        registry.revoke("acme", None)
        registry.add_key("acme", digest(new_key()), {})
        for name in ("left", "right"):
            registry.create(name, {"group": "team", "sharing": "full"})
        registry.create("gone", {})
    registry.remove("gone")
    registry.rotate("unlisted")


def namespaces(url):
    copy = TenantCopy(DatabaseFollower(url, SECRET.derive))
    copy.follower.refresh()
    directory = Directory(CONFIG, SECRET, stored=copy)
    edge = directory.staff(Role.GATEWAY, "edge")
    return {
        name: lasting_namespace(directory, directory.behind_gateway(edge, name))
        for name in ("acme", "left", "right", "gone", "unlisted")
    }


def main():
    folder = Path(__file__).with_name(f"database-{VERSIONS[-1]}")
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        url = f"sqlite:///{temporary}/prefixwall.db"
        with Review.open(url, SECRET) as catalogue:
            add_entries(catalogue, FakeReplica(url, SECRET))
            add_tenants(stored.TenantRegistry(catalogue.database, CONFIG, OPERATOR))
            with catalogue.deciding(OPERATOR) as (decider, _):
                decider.approve(text_of(blocks("no"))._replace(tenant="acme"), Owner.PUBLISHER)
        (folder / "namespaces.json").write_text(json.dumps(namespaces(url), indent=2) + "\n")
        with contextlib.closing(sqlite3.connect(f"{temporary}/prefixwall.db")) as connection:
            lines = "\n".join(connection.iterdump()).splitlines()
        (folder / "sqlite.sql").write_text("".join(f"{line.rstrip()}\n" for line in lines))


if __name__ == "__main__":
    main()

"""What release 0.1.0's `init` set up starts unchanged. Its keys and secret guard nothing.

That release wrote the files, and expected.json holds what it then reported. Entries are named for
their text: "lm" was suggested and `shared`, "st" only `shared`, and "uv" approved without text.
"""

import asyncio
import contextlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import MetaData

from prefixwall.config.reloading import check_for_start
from prefixwall.store.database import Database
from prefixwall.store.tables import metadata
from prefixwall.suggestions.review import Review
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.stored.registry import TenantRegistry, count_by_rules
from testbed.catalogues import FakeReplica, Match, blocks, by_text, token_blocks
from testbed.configs import load_deployment
from tests.commands import prefixwall
from tests.formats.dumps import lasting_namespace, restore

FILES = Path(__file__).with_name("release-0.1.0")
EXPECTED = json.loads((FILES / "expected.json").read_text())
IDS = EXPECTED["ids"]
CONFIG = Path("prefixwall.toml")


@pytest.fixture(autouse=True)
def url(database_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FILES / "config.toml", CONFIG)
    shutil.copy(FILES / "secret.txt", "prefixwall.secret")
    restore(FILES, "2", database_url, tmp_path, monkeypatch)
    if not database_url.startswith("sqlite"):
        monkeypatch.setenv("PREFIXWALL_DATABASE", database_url)
    yield database_url
    assert CONFIG.read_text() == (FILES / "config.toml").read_text()


@pytest.fixture
def replica(url):
    replica = FakeReplica(url, load_deployment(CONFIG).directory.secret)
    yield replica
    replica.follower.stop()


@pytest.fixture
def catalogue(url):
    with Review.open(url, load_deployment(CONFIG).directory.secret) as opened:
        yield opened


def test_it_can_be_checked_without_being_migrated(url):
    before, config = contents(url), check_for_start(CONFIG)

    assert (config.policy, config.share, config.defaults.sharing) == ("isolate", "preamble", "read")
    assert count_by_rules(url).total() == len(EXPECTED["keys"])
    assert contents(url) == before


def test_its_tenants_keep_their_keys_namespaces_and_names_in_traces():
    with contextlib.closing(LiveDeployment(CONFIG)) as live:
        live.follow_database(has_cache=False)
        directory = live.current.directory
        assert directory.stored.follower.has_tried.wait(60)
        holders = {
            name: asyncio.run(directory.authenticate(key)) for name, key in EXPECTED["keys"].items()
        }
        assert not live.problems

    assert holders.pop("revoked") is None
    for name, tenant in holders.items():
        assert lasting_namespace(directory, tenant) == EXPECTED["namespaces"][name]
        assert tenant.sender.hex() == EXPECTED["senders"][name]
    assert prefixwall("keys", "list").out.splitlines() == EXPECTED["keys list"]


def test_the_list_is_the_same_but_for_what_was_only_shared():
    expected = {
        entry["id"]: entry | {"state": entry["state"].replace("shared", "suggested")}
        for entry in EXPECTED["prefixes list"]
        if entry["id"] != IDS["st"]
    }
    # An approval's figure is now what servers have measured, and none has yet.
    expected[IDS["abc"]]["saved_tokens"] = 0

    listed = json.loads(prefixwall("prefixes", "list", "--json").out)
    assert {
        each["id"]: {key: each[key] for key in expected[each["id"]]} for each in listed
    } == expected


def test_its_text_and_history_are_there(catalogue):
    texts = {entry.id: "".join(entry.text) for entry in catalogue.entries(with_text=True)}
    with_text = {IDS[name]: token_blocks(name) for name in ("abc", "ghi", "lm")}
    assert texts == with_text | {IDS["def"]: "", IDS["uv"]: ""}
    for name, expected in EXPECTED["history"].items():
        history = catalogue.history(IDS[name])
        assert [[each.action, each.by, each.time.isoformat()] for each in history] == expected
    changes = TenantRegistry(catalogue.database, check_for_start(CONFIG), "test").history("acme")
    assert [[each.action, each.changed_by] for each in changes] == EXPECTED["changes to acme"]


def test_only_what_was_approved_is_public(replica):
    assert {name: replica.match(token_blocks(name + "z")) for name in IDS} == {
        "abc": Match(48, IDS["abc"]),
        "uv": Match(32, IDS["uv"]),
        "def": Match(is_denied=True),
        "ghi": Match(),
        "lm": Match(),
        "st": Match(),
    }


def test_all_of_its_entries_are_token_entries(catalogue):
    assert [entry.is_token_entry for entry in catalogue.entries()] == [True] * 5


def test_counting_starts_again_and_deciding_goes_on(replica, catalogue):
    # Two tenants had sent it, but digests of tokens cannot be compared with those of text.
    replica.send("Z", blocks("jk"))
    assert "jk" not in by_text(catalogue)
    replica.send("XY", blocks("jk"))
    assert by_text(catalogue)["jk"].tenants == 3

    assert "neither read nor scanned" in prefixwall("prefixes", "show", IDS["uv"]).out
    assert prefixwall("prefixes", "withdraw", IDS["uv"]).code == 0
    assert prefixwall("prefixes", "approve", IDS["lm"]).code == 0
    assert [replica.match(token_blocks(name)).approved_tokens for name in ("uv", "lm")] == [0, 32]


def contents(url):
    """Each table's rows, whatever the database's version."""
    with contextlib.closing(Database(url)) as database, database.reading() as connection:
        (tables := MetaData()).reflect(connection)
        return {
            name: [
                dict(row)
                for row in connection.execute(each.select().order_by(*each.primary_key)).mappings()
            ]
            for name, each in tables.tables.items()
        }


def in_format_3(tables):
    renamed = {"has_voters": "has_trusted_sender", "votes": "is_trusted"}

    def migrated(name, row):
        kept = {renamed.get(key, key): value for key, value in row.items() if key != "shared_until"}
        if name == "entries":
            owner = "review" if row["decision"] == "approved" else None
            kept |= {"tokens": 16 * row["blocks"], "owner": owner}
        return dict.fromkeys(metadata.tables[name].c.keys()) | kept

    return (
        {name: rows for name, rows in tables.items() if name != "renderings"}
        | {
            name: [
                migrated(name, row) for row in tables.get(name, ()) if row.get("id") != IDS["st"]
            ]
            for name in metadata.tables
        }
        | {"prefixwall_version": [{"version_num": "3"}]}
    )


MIGRATION = """
import sys
import alembic.command
from sqlalchemy import Engine, event
from prefixwall.store.database import Database

url, pause_after = sys.argv[1:]

@event.listens_for(Engine, "after_cursor_execute")
def pause(connection, cursor, statement, *_):
    if pause_after in statement:
        print("paused", flush=True)
        sys.stdin.read()

Database(url).migrate()
"""


@contextlib.contextmanager
def paused_migration(url, statement):
    """A process that has got as far as this statement. It goes on when its input is closed."""
    command = [sys.executable, "-c", MIGRATION, url, statement]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"paused\n"
        yield process
        process.stdin.close()
        process.wait()


@pytest.mark.parametrize("statement", ["DELETE FROM entries", "DROP", "UPDATE prefixwall_version"])
def test_a_migration_that_is_killed_changes_nothing_and_can_be_repeated(url, statement):
    before = contents(url)
    with paused_migration(url, statement) as process:
        process.kill()

    assert process.returncode == -signal.SIGKILL
    assert contents(url) == before
    assert prefixwall("keys", "list").code == 0
    assert contents(url) == in_format_3(before)


def test_two_processes_that_migrate_at_once_lose_nothing(url):
    before = contents(url)
    # The second has read the old version, and the first holds the lock.
    with (
        paused_migration(url, "SELECT version_num FROM") as second,
        paused_migration(url, "DELETE FROM entries") as first,
    ):
        second.stdin.close()
        with pytest.raises(subprocess.TimeoutExpired):
            second.wait(0.5)

    assert (first.returncode, second.returncode) == (0, 0)
    assert contents(url) == in_format_3(before)

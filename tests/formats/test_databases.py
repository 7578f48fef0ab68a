"""What each version of the database held still opens whole, in SQLite and in PostgreSQL."""

import json
from pathlib import Path

import pytest

from prefixwall.config.keys import Role
from prefixwall.config.schema import Config as Settings
from prefixwall.store.database import VERSIONS
from prefixwall.store.follower import DatabaseFollower
from prefixwall.suggestions.review import Review
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.stored.copy import TenantCopy
from prefixwall.tenants.stored.registry import count_by_rules
from testbed.catalogues import SECRET, FakeReplica, Match, blocks, body, by_text, token_blocks
from tests.formats.dumps import lasting_namespace, restore

FOLDER = Path(__file__).parent


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture
def url(version, database_url, tmp_path, monkeypatch):
    restore(FOLDER / f"database-{version}", version, database_url, tmp_path, monkeypatch)
    return database_url


@pytest.fixture
def catalogue(url):
    with Review.open(url, SECRET) as opened:
        yield opened


@pytest.fixture
def replica(url):
    made = FakeReplica(url, SECRET, publications=[body(blocks("wx"))])
    yield made
    made.follower.stop()


def test_its_decisions_text_record_and_counts_are_all_there(catalogue, replica, version):
    of_tokens = version in ("1", "2")
    prompt = token_blocks if of_tokens else blocks
    assert replica.match(prompt("abcx")).approved_tokens == 48
    assert replica.match(prompt("def")) == Match(is_denied=True)
    assert replica.match(prompt("ghi")) == Match()

    entries = by_text(catalogue)
    assert [(entries[text].state, entries[text].tenants) for text in ("abc", "ghi")] == [
        ("approved", 3),
        ("suggested", 3),
    ]
    assert [each.by for each in catalogue.history(entries["abc"].id)] == ["first operator"]
    assert [each.is_token_entry for each in catalogue.entries()].count(True) == (
        3 if of_tokens else 1
    )

    # Two tenants had sent it. Counts of tokens do not add up with those of text.
    replica.send("Z", blocks("jk"))
    assert ("jk" in by_text(catalogue)) != of_tokens


@pytest.mark.parametrize("version", VERSIONS[:2])
def test_its_token_entries_can_still_be_decided_on(catalogue, replica):
    ids = {entry.state: entry.id for entry in catalogue.entries()}
    cut = catalogue.approve(ids["suggested"], "ada", tokens=32).id
    for state in ("approved", "denied"):
        assert catalogue.withdraw(ids[state], "ada").changed

    matches = [replica.match(token_blocks(names)) for names in ("abc", "def", "ghi")]
    assert matches == [Match(), Match(), Match(32, cut)]


@pytest.mark.parametrize("version", VERSIONS[2:])
def test_its_limits_withdrawals_and_token_entries_are_there(catalogue, replica):
    entries = by_text(catalogue)
    limited = entries["lm"]
    assert (limited.name, limited.only, limited.owner) == ("support", ("lora",), "apply")
    assert entries["wx"].state == "withdrawn"
    assert replica.match(blocks("lm")) == replica.match(blocks("wx")) == Match()
    assert replica.match(token_blocks("uv")) == Match(32, entries["uv"].id)


@pytest.mark.parametrize("version", VERSIONS[2:])
def test_its_entry_for_one_tenant_is_still_that_tenants_alone(catalogue, replica):
    entry, shelf = by_text(catalogue)["no"], replica.shelf()
    stream = entry.source.stream(tools_first=False)

    assert (entry.tenant, entry.state, entry.owner) == ("acme", "approved", "publisher")
    assert shelf.by_text(("model",), "acme").longest_match(stream)[1].id == entry.id
    assert not shelf.has_entries("left")
    assert replica.match(blocks("no")) == Match()


def test_check_counts_its_tenants_before_any_migration(url, version):
    assert count_by_rules(url).total() == (0 if version == "1" else 3)


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_its_tenants_have_their_keys_and_namespaces(url, version):
    stored = TenantCopy(DatabaseFollower(url, SECRET.derive))
    stored.follower.refresh()
    directory = Directory(Settings(gateways={"edge": {}}), SECRET, stored=stored)
    edge = directory.staff(Role.GATEWAY, "edge")

    keys = ("first key", "second key", "revoked key", "removed key")
    holders = [directory.api_keys.holder_of(key) for key in keys]
    assert [each and each.name for each in holders] == ["acme", "left", None, None]
    expected = json.loads((FOLDER / f"database-{version}" / "namespaces.json").read_text())
    for name, namespace in expected.items():
        tenant = directory.behind_gateway(edge, name)
        assert lasting_namespace(directory, tenant) == namespace
    stored.follower.stop()

"""A database that is down, late, restored or newer never gives a tenant more than it had."""

import asyncio
import sqlite3
import threading

import pytest

from prefixwall.config.editing import set_keys
from prefixwall.http.fleet_routes import purge
from prefixwall.http.refusals import RefusedError
from prefixwall.store.database import Database
from prefixwall.store.presence import STALE_SECONDS
from prefixwall.tenants.authenticators.base import CannotCheckError
from prefixwall.tenants.stored import copy
from testbed.configs import add_key
from testbed.gateways import wait_for
from testbed.stored_tenants import fill, key_of, name_of


def has_cache(site, principal):
    directory = site.live.current.directory
    return directory.requester(principal) == directory.requester(principal)


def test_an_outage_changes_nothing_at_first_and_then_ends_all_reuse(new_site, postgresql):
    site = new_site(postgresql.emptied_database(), gateways=["edge"], tenants={"filed": {}})
    key, filed_key = site.add("acme"), site.add("filed")
    identity = site.holder(key).identity

    def reuse():
        named = (site.principal(name, "edge") for name in ("acme", "unlisted", "filed"))
        return [has_cache(site, each) for each in (site.holder(key), *named)]

    with postgresql.stopped():
        wait_for(lambda: site.stored.follower.fault)
        assert (reuse(), site.holder("unknown")) == ([True] * 4, None)
        assert "cannot be used" in site.run("keys", "revoke", "acme").err
        assert site.run("keys", "add", "other").out == ""
        # A revocation in the file lands all the same.
        assert site.run("keys", "revoke", "filed").code == 2
        assert site.holder(filed_key) is None

        site.stored.follower._read_at -= STALE_SECONDS
        assert reuse() == [False, False, False, True]
        assert site.holder(key).identity != identity
        assert "get no cache reuse" in site.live.problems[0]

    wait_for(lambda: not site.live.problems)
    assert (reuse(), site.holder(key).identity) == ([True] * 4, identity)


def test_a_process_that_has_never_read_it_refuses_no_key_as_invalid(new_site, tmp_path):
    site = new_site(gateways=["edge"])
    filed_key = add_key(site.path, "filed")
    set_keys(site.path, database="sqlite:///absent/prefixwall.db")
    wait_for(lambda: site.live.poll() or site.live.problems)

    assert site.holder(filed_key).name == "filed"
    assert not has_cache(site, site.principal("anyone", "edge"))
    with pytest.raises(CannotCheckError):
        site.holder("pw-unknown")

    (tmp_path / "absent").mkdir()
    wait_for(lambda: site.live.current.directory.stored.is_complete)
    assert site.holder("pw-unknown") is None


@pytest.mark.parametrize("fault", ["restored", "restored and changed", "newer"])
def test_a_revoked_key_does_not_come_back(new_site, tmp_path, fault):
    site, file = new_site(), tmp_path / "prefixwall.db"
    revoked, kept = site.add("acme"), site.add("other")
    with sqlite3.connect(file) as source, sqlite3.connect(tmp_path / "backup") as backup:
        source.backup(backup)
        site.run("keys", "revoke", "acme")
        if fault == "restored and changed":
            for revision in (3, 4):
                backup.execute(
                    f"INSERT INTO changes VALUES ({revision}, 'x', 'x', 'x', 'x', 0, NULL)"
                )
            backup.commit()
        if fault == "newer":
            source.execute("UPDATE prefixwall_version SET version_num = '99'")
        else:
            backup.backup(source)

    wait_for(lambda: site.live.problems)
    assert ("newer" if fault == "newer" else "restored") in site.live.problems[0]
    assert site.holder(revoked) is None
    assert not has_cache(site, site.holder(kept))


def test_a_server_that_no_longer_follows_it_can_still_be_purged(new_site, tmp_path):
    site, purges = new_site(), []
    site.add("acme")
    with sqlite3.connect(tmp_path / "prefixwall.db") as connection:
        connection.execute("UPDATE changes SET token = 'of another database'")
    wait_for(lambda: site.stored.follower.fault)

    async def purge_here():
        purges.append(True)

    with pytest.raises(RefusedError) as refusal:
        asyncio.run(purge(site.live.current.directory, "operator", purge_here))
    assert purges == [True]
    assert refusal.value.message.startswith("This server is purged.")


def test_keys_work_and_changes_land_while_it_is_still_loading(new_site, database_url, monkeypatch):
    database, may_load = Database(database_url), threading.Event()
    fill(database, 25)
    database.close()
    read_page = copy.TenantCopy._read_page

    def first_page_only(self, connection):
        if may_load.is_set() or not self.by_name:
            read_page(self, connection)

    monkeypatch.setattr(copy, "PAGE_ROWS", 10)
    monkeypatch.setattr(copy.TenantCopy, "_read_page", first_page_only)
    site = new_site(database_url, gateways=["edge"])

    assert (site.holder(key_of(20)).name, site.holder("pw-unknown")) == (name_of(20), None)
    reuse = [has_cache(site, site.principal(name_of(n), "edge")) for n in (0, 20, 21)]
    assert reuse == [True, True, False]
    for number in (0, 20, 21):
        assert site.run("keys", "revoke", name_of(number)).code == 0

    may_load.set()
    wait_for(lambda: site.stored.is_complete)
    assert [n for n in range(25) if not site.holder(key_of(n))] == [0, 20, 21]


def test_another_database_has_its_own_tenants(new_site):
    site = new_site()
    key = site.add("acme")
    site.configure(database="sqlite:///other.db")
    wait_for(lambda: site.live.current.directory.stored.is_complete)
    assert site.holder(key) is None

"""The restore procedure of docs/operations.md, and what holds until it has been followed."""

import contextlib
import logging
import sqlite3
import subprocess

import pytest

from prefixwall.config.editing import edit
from prefixwall.store.tables import changes, replicas
from prefixwall.store.tightenings import MARK
from prefixwall.suggestions.review import Review
from prefixwall.tenants.authenticators.base import CannotCheckError
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.stored.registry import TenantRegistry
from testbed.catalogues import FakeReplica, blocks, suggest
from testbed.gateways import wait_for
from testbed.postgresql import programs


class Mishap:
    """A site whose database has been backed up, and has had one tightening of each kind since."""

    def __init__(self, site, url, caplog):
        self.site, self.url, self._caplog = site, url, caplog
        self._backup, self.log = site.path.with_name("backup"), site.path.with_name("server.log")
        self.secret = site.live.current.directory.secret
        names = ("revoked", "removed", "rotated", "tightened", "kept")
        self.keys = {name: site.add(name) for name in names}
        sender = FakeReplica(url, self.secret)
        with Review.open(url, self.secret) as catalogue:
            catalogue.approve(approved := suggest(catalogue, sender, "ab"), "ada")
            self.namespaces = {name: site.namespace(name) for name in ("rotated", "tightened")}
            self._back_up()
            # The backup does not have this entry at all.
            denied = suggest(catalogue, sender, "cd")
        sender.follower.stop()
        commands = [("keys", "revoke", "revoked"), ("rotate", "rotated")]
        commands += [("keys", "add", "tightened", "--sharing", "none")]
        commands += [("prefixes", "withdraw", approved), ("prefixes", "deny", denied)]
        assert [site.run(*command).code for command in commands] == [0] * 5
        with site.changing() as registry:
            registry.remove("removed")

    def _back_up(self):
        if self.url.startswith("sqlite"):
            _copy(self.url.removeprefix("sqlite:///"), self._backup)
        else:
            subprocess.run(
                [programs() / "pg_dump", "-Fc", "-f", self._backup, self.url], check=True
            )

    def put_backup_back(self):
        self.log.write_text("\n".join(each.message for each in self._caplog.get_records("setup")))
        if self.url.startswith("sqlite"):
            _copy(self._backup, self.url.removeprefix("sqlite:///"))
        else:
            server, _, name = self.url.rpartition("/")
            for command in (
                ["dropdb", "--force", f"--maintenance-db={server}/postgres", name],
                ["createdb", f"--maintenance-db={server}/postgres", name],
                ["pg_restore", "--single-transaction", "-d", self.url, self._backup],
            ):
                subprocess.run([programs() / command[0], *command[1:]], check=True)

    def restart(self):
        # A real backup is older than this one, so the process that it lists no longer counts.
        with self.site.database.writing() as connection:
            connection.execute(replicas.delete())
        self.site.live.close()
        self.site.live.__init__(self.site.path)
        self.site.live.follow_database(has_cache=False)
        self.site.stored.follower.has_tried.wait()

    def in_force(self):
        """Which of the tightenings a running process and a new replica go by."""
        site, replica = self.site, FakeReplica(self.url, self.secret)
        wait_for(lambda: site.poll() or (site.stored.is_complete and not site.live.problems))
        assert site.holder(self.keys["kept"])
        found = [site.holder(self.keys[name]) is None for name in ("revoked", "removed")]
        found += [site.namespace(name) != old for name, old in self.namespaces.items()]
        found += [not replica.match(blocks("ab")).approved_tokens]
        found += [replica.match(blocks("cd")).is_denied]
        replica.follower.stop()
        return found


def _copy(source, target):
    with (
        contextlib.closing(sqlite3.connect(source)) as reader,
        contextlib.closing(sqlite3.connect(target)) as writer,
    ):
        reader.backup(writer)


@pytest.fixture
def mishap(request, new_site, database_url, caplog):
    caplog.set_level(logging.INFO, "prefixwall")
    if database_url.startswith("postgresql"):
        # One that can be dropped.
        database_url = request.getfixturevalue("postgresql").new_database()
    return Mishap(new_site(database_url), database_url, caplog)


only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def test_with_everything_stopped_the_logs_bring_each_tightening_back(mishap):
    mishap.site.live.close()
    mishap.put_backup_back()
    mishap.restart()
    assert mishap.in_force() == [False] * 6

    result = mishap.site.run("restore", mishap.log, mishap.log)
    assert (result.code, "6 tightenings, of which the database lacked 6" in result.out) == (0, True)
    assert mishap.in_force() == [True] * 6
    assert "lacked 0" in mishap.site.run("restore", mishap.log).out


def test_a_process_that_starts_after_a_restore_refuses_keys_until_it_is_mended(mishap):
    site = mishap.site
    mishap.put_backup_back()
    wait_for(lambda: "restore seen" in actions(mishap))
    with contextlib.closing(LiveDeployment(site.path)) as late:
        late.follow_database(has_cache=False)
        late.current.directory.stored.follower.has_tried.wait()
        assert late.current.directory.readiness_fault
        running, site.live = site.live, late
        with pytest.raises(CannotCheckError):
            site.holder(mishap.keys["revoked"])

        site.live = running
        assert site.holder(mishap.keys["revoked"]) is None
        assert site.run("restore", mishap.log).code == 0
        # Neither process needs a restart.
        for site.live in (late, running):
            assert mishap.in_force() == [True] * 6


@only_sqlite
def test_logs_that_lack_a_tightening_do_not_end_the_halt(mishap, monkeypatch):
    monkeypatch.setattr("prefixwall.store.presence.CONFIRM_SECONDS", 0.3)
    mishap.put_backup_back()
    lines = mishap.log.read_text().splitlines()
    mishap.log.write_text("\n".join(line for line in lines if "(revoke revoked)" not in line))

    result = mishap.site.run("restore", mishap.log)
    assert (result.code, "in none of these logs" in result.err) == (2, True)
    assert mishap.site.holder(mishap.keys["revoked"]) is None


@only_sqlite
def test_a_line_holds_no_key_and_cannot_be_forged(mishap):
    mishap.put_backup_back()
    text = mishap.log.read_text()
    payloads = [bytes.fromhex(each.rpartition(":")[2]) for each in text.split() if MARK in each]
    assert not any(key.encode() in each for key in mishap.keys.values() for each in payloads)
    mishap.log.write_text(text.replace(b'"removed"'.hex(), b'"kept"'.hex()))

    result = mishap.site.run("restore", mishap.log)
    assert (result.code, "Nothing was changed" in result.err) == (2, True)


@only_sqlite
def test_a_process_logs_the_tightenings_that_were_made_while_none_ran(mishap, caplog):
    mishap.site.live.close()
    assert mishap.site.run("keys", "revoke", "kept").code == 0
    mishap.restart()
    assert "(revoke kept)" in caplog.text


def without_the_revocation(mishap):
    lines = mishap.log.read_text().splitlines()
    partial = mishap.log.with_name("partial.log")
    partial.write_text("\n".join(line for line in lines if "(revoke revoked)" not in line))
    (lacking,) = [line for line in lines if "(revoke revoked)" in line]
    return partial, lacking.split()[3]


@only_sqlite
def test_the_mark_outlives_the_process_and_only_a_skip_passes_it(mishap):
    mishap.put_backup_back()
    wait_for(lambda: "restore seen" in actions(mishap))
    mishap.restart()
    partial, number = without_the_revocation(mishap)

    result = mishap.site.run("restore", partial)
    assert (result.code, f"change {number} (revoke revoked)" in result.err) == (2, True)
    assert mishap.site.live.current.directory.readiness_fault
    assert "prefixwall restore" in mishap.site.run("keys", "revoke", "tightened").err

    assert mishap.site.run("restore", partial, "--skip", number).code == 0
    assert mishap.in_force() == [False] + [True] * 5


def actions(mishap):
    with mishap.site.database.reading() as connection:
        return [row.action for row in connection.execute(changes.select())]


@only_sqlite
def test_an_older_copy_at_another_address_is_a_restore(mishap):
    site = mishap.site
    mishap.log.write_text("\n".join(each.message for each in mishap._caplog.get_records("setup")))
    with edit(site.path) as (values, _):
        values["database"] = mishap.url = f"sqlite:///{mishap._backup}"
    wait_for(lambda: site.poll() or "prefixwall restore" in str(site.live.problems))
    with pytest.raises(CannotCheckError):
        site.holder(mishap.keys["revoked"])

    # The copy lists this process as it was at the old address.
    with contextlib.closing(sqlite3.connect(mishap._backup)) as copy, copy:
        copy.execute("DELETE FROM replicas")
    assert site.run("restore", mishap.log).code == 0
    assert mishap.in_force() == [True] * 6


@only_sqlite
def test_repeated_rules_do_not_replace_newer_ones(mishap):
    site = mishap.site
    site.live.close()
    mishap.put_backup_back()
    with site.database.writing() as connection:
        connection.execute(replicas.delete())
    newer = site.run("keys", "add", "tightened", "--sharing", "none", "--scope", "request")
    assert MARK in newer.err

    assert site.run("restore", mishap.log).code == 0
    registry = TenantRegistry(site.database, site.live.current.config, "test")
    assert registry.find("tightened").table.scope == "request"

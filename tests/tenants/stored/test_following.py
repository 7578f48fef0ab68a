"""A tightening reaches every process, or that process stops honouring what it may have lost."""

import asyncio
import time

import pytest
from sqlalchemy import select

from prefixwall.config.keys import Role
from prefixwall.store import changes, presence, tables
from prefixwall.suggestions.review import Review
from prefixwall.tenants import following
from prefixwall.tenants.authenticators.base import CannotCheckError
from testbed.catalogues import FakeReplica, suggest
from testbed.configs import add_key
from testbed.gateways import wait_for
from tests.commands import prefixwall
from tests.http.guarded_app import GuardedApp


def add_silent_replica(site, seconds):
    with site.database.writing() as connection:
        row = {"name": "server lost:1", "has_cache": True, "last_seen": time.time() - seconds}
        connection.execute(tables.replicas.insert().values(row | presence.Progress()._asdict()))


def test_after_the_longest_outage_keys_are_refused_and_the_process_is_not_ready(new_site, tmp_path):
    site = new_site(max_database_outage="10m")
    key, filed_key, app = site.add("acme"), add_key(site.path, "filed"), GuardedApp()
    site.reload()
    app.directory, file = site.live.current.directory, tmp_path / "prefixwall.db"
    file.rename(tmp_path / "away")
    wait_for(lambda: site.stored.follower.fault)

    site.stored.follower._read_at -= 590
    assert site.holder(key)
    assert app.request("GET /health", None).status_code != 503
    site.stored.follower._read_at -= 10
    with pytest.raises(CannotCheckError):
        site.holder(key)
    assert site.holder(filed_key)
    assert app.request("GET /health", None).status_code == 503
    assert "keys are refused" in site.live.problems[0]

    (tmp_path / "away").rename(file)
    wait_for(lambda: not site.live.problems)
    assert site.holder(key)


def test_a_silent_replica_is_named_for_as_long_as_it_may_accept_a_revoked_key(site):
    site.add("acme")
    add_silent_replica(site, 3000)

    assert "Warning" not in site.run("keys", "add", "other").err
    for _ in range(2):
        result = site.run("keys", "revoke", "acme")
        assert (result.code, "server lost:1" in result.err) == (2, True)
    assert len(site.run("replicas").out.splitlines()) == 2
    assert "Stop it first" in site.run("replicas", "--forget", "gateway").err
    assert site.run("replicas", "--forget", "lost").code == 0
    assert site.run("keys", "revoke", "acme").code == 0


@pytest.fixture
def filed_key(site, monkeypatch):
    """Of a tenant in the file. The replica reads that again only during `site.run`."""
    monkeypatch.setattr(presence, "CONFIRM_SECONDS", 0.3)
    key, _ = (add_key(site.path, name) for name in ("filed", "other"))
    site.reload()
    wanted = site.live.current.version.sha256
    wait_for(
        lambda: [r.config_sha256 for r in presence.running_replicas(site.database)] == [wanted]
    )
    return key


@pytest.mark.parametrize("earlier", [(), ("keys", "revoke", "other"), ("rotate", "other")])
def test_revoking_in_the_file_fails_while_a_replica_has_an_earlier_text(
    site, filed_key, monkeypatch, earlier
):
    if earlier:
        before = site.path.read_text()
        prefixwall(*earlier, "--config", site.path)
        assert site.path.read_text() != before
    for _ in range(2):
        result = prefixwall("keys", "revoke", "filed", "--config", site.path)
        assert (result.code, "Give each the edited file" in result.err) == (2, True)
        assert site.holder(filed_key)

    monkeypatch.setattr(presence, "CONFIRM_SECONDS", 20)
    assert site.run("keys", "revoke", "filed").code == 0
    assert site.holder(filed_key) is None


def test_revoking_in_the_file_names_a_replica_whose_text_no_command_has_seen(site, filed_key):
    site.path.write_text(site.path.read_text() + "# An edit by hand.\n")
    [replica] = presence.running_replicas(site.database)
    assert replica.name in prefixwall("keys", "revoke", "filed", "--config", site.path).err
    assert site.holder(filed_key)


def test_deny_and_withdraw_fail_unless_every_replica_has_them(site, database_url):
    secret = site.live.current.directory.secret
    sender = FakeReplica(database_url, secret)
    with Review.open(database_url, secret) as catalogue:
        ids = [suggest(catalogue, sender, names) for names in ("ab", "cd", "ef")]
        catalogue.approve(ids[2], "ada")
    sender.follower.stop()

    assert "In force on every replica" in site.run("prefixes", "deny", ids[0]).err
    add_silent_replica(site, 60)
    for command in (("deny", ids[1]), ("withdraw", ids[2])):
        result = site.run("prefixes", *command)
        assert (result.code, result.out, "server lost:1" in result.err) == (2, "", True)


def test_a_revocation_in_the_file_fails_until_the_replica_has_read_it(new_site, monkeypatch):
    site = new_site()
    for name in ("first", "second"):
        add_key(site.path, name, Role.OPERATOR)
    assert site.run("keys", "revoke", "first", "--role", "operator").code == 0
    wanted = site.live.current.version.sha256
    wait_for(
        lambda: [r.config_sha256 for r in presence.running_replicas(site.database)] == [wanted]
    )

    monkeypatch.setattr(presence, "CONFIRM_SECONDS", 0.1)
    result = prefixwall("keys", "revoke", "second", "--role", "operator", "--config", site.path)
    assert (result.code, "have not confirmed" in result.err) == (2, True)


def test_a_config_of_a_later_release_still_revokes_keys_and_names_the_database(new_site):
    site = new_site()
    stored_key, kept, revoked = site.add("acme"), *(add_key(site.path, n) for n in "ab")
    site.reload()
    text = site.path.read_text()
    digest = site.live.current.config.tenants["b"].keys[0]

    def write(text):
        site.path.with_suffix(".new").write_text(text)
        site.path.with_suffix(".new").replace(site.path)
        site.poll()

    write("later_setting = 1\n" + text.replace(f'"{digest}"', "").replace("wall.db", "wall2.db"))
    wait_for(lambda: site.stored.is_complete)
    assert [bool(site.holder(key)) for key in (kept, revoked, stored_key)] == [True, False, False]
    assert "later_setting" in site.live.problems[0]

    write(text)
    wait_for(lambda: site.stored.is_complete)
    assert all(site.holder(key) for key in (kept, revoked, stored_key))


def test_revocations_go_on_after_the_task_that_follows_the_config_has_raised(new_site, monkeypatch):
    site = new_site()
    key, polls = add_key(site.path, "filed"), iter([site.live.poll] * 2 + [lambda: 1 / 0] * 2)
    monkeypatch.setattr(following, "POLL_SECONDS", 0.005)
    poll = site.live.poll
    monkeypatch.setattr(site.live, "poll", lambda: next(polls, poll)())
    follower = following.Follower(site.live, lambda _: 1 / 0)

    async def revoke_while_following():
        running = asyncio.create_task(follower.run())
        await asyncio.to_thread(wait_for, lambda: site.holder(key))
        result = await asyncio.to_thread(
            prefixwall, "keys", "revoke", "filed", "--config", site.path
        )
        await asyncio.to_thread(wait_for, lambda: not site.holder(key))
        running.cancel()
        return result.code

    assert asyncio.run(revoke_while_following()) == 0
    follower._polled_at -= 60
    assert "has not been checked" in follower.problems()[0]


def let_all_changes_expire(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(changes, "KEPT_SECONDS", -1)
        changes.forget_old_changes(site.database)


def test_old_changes_and_removed_tenants_are_forgotten_and_rotations_are_not(
    new_site, database_url
):
    site = new_site(database_url, gateways=["edge"])
    key = site.add("kept")
    assert site.run("rotate", "unlisted").code == 0
    with site.changing() as registry:
        registry.create("departed", {})
        registry.remove("departed")
    rotated, first_copy = site.namespace("unlisted", "edge"), site.stored
    changes.forget_old_changes(site.database)
    assert "departed" in site.stored.by_name

    let_all_changes_expire(site)

    wait_for(lambda: "departed" not in site.stored.by_name)
    with site.database.reading() as connection:
        rows = [connection.execute(select(each)).all() for each in tables.metadata.sorted_tables]
    assert "departed" not in str(rows)
    site.reload()
    assert (site.stored, site.namespace("unlisted", "edge")) == (first_copy, rotated)
    assert site.holder(key)


def test_a_process_whose_last_change_has_expired_reads_everything_anew(site):
    revoked, kept = site.add("acme"), site.add("other")
    with site.stored.follower._reading:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(presence, "CONFIRM_SECONDS", 0)
            site.run("keys", "revoke", "acme")
            site.run("rotate", "other")
        let_all_changes_expire(site)

    wait_for(lambda: site.poll() or (not site.live.problems and site.holder(revoked) is None))
    assert site.holder(kept)

"""Each fault gets a clear message, loses no decision and shares nothing extra."""

import contextlib
import logging
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import pytest
from sqlalchemy import event, text

from prefixwall.approvals import health
from prefixwall.approvals.entries import Model
from prefixwall.config.database import check_database_url
from prefixwall.config.secret import Secret
from prefixwall.engines.counting import Counting
from prefixwall.errors import PrefixWallError
from prefixwall.store import database, follower
from prefixwall.suggestions.review import Review
from testbed.catalogues import (
    MODEL,
    SECRET,
    Match,
    add_token_entry,
    blocks,
    by_text,
    suggest,
    token_blocks,
)
from testbed.postgresql import PASSWORD

only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
only_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
OTHER_SECRET = Secret(b"Another secret, which is as long.")
APPROVED, DENIED = blocks("ab"), blocks("cd")


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.2)


@pytest.fixture
def waiting(catalogue, replica):
    """The id of a suggestion. The replica has also read an approval and a denial."""
    catalogue.approve(suggest(catalogue, replica, "ab"), "ada")
    catalogue.deny(suggest(catalogue, replica, "cd"), "ada")
    id = suggest(catalogue, replica, "ef")
    assert has_the_decisions(replica)
    return id


def has_the_decisions(replica):
    approved, denied = replica.match(APPROVED), replica.match(DENIED)
    return approved and approved.approved_tokens == 32 and denied == Match(is_denied=True)


def gauges(replica):
    counting = Counting(live=None, catalogue=None)
    counting._recorder = replica.recorder
    metrics = counting.metrics()
    values = {sample.name: sample.value for metric in metrics for sample in metric.samples}
    return values["prefixwall_catalogue_up"], values["prefixwall_catalogue_halted"]


@only_postgresql
def test_while_it_is_down_decisions_hold_for_five_minutes(
    postgresql, catalogue, replica, new_replica, waiting, monkeypatch, caplog
):
    with postgresql.stopped():
        assert has_the_decisions(replica)
        assert gauges(replica) == (0, 0)
        assert new_replica().match(APPROVED) is None
        with pytest.raises(PrefixWallError, match="Check that it is running") as refusal:
            catalogue.approve(waiting, "ada")
        replica.send("XYZ", blocks("gh"))

        now = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: now() + follower.STALE_SECONDS)
        assert replica.match(APPROVED) is None
        assert gauges(replica) == (0, 1)

    assert has_the_decisions(replica)
    replica.recorder.flush()
    assert gauges(replica) == (1, 0)
    assert by_text(catalogue)["gh"].state == by_text(catalogue)["ef"].state == "suggested"
    assert "Changes are not reaching this process" in caplog.text
    assert PASSWORD not in caplog.text + str(refusal.value)


@only_postgresql
def test_one_that_does_not_answer_is_reported_and_holds_up_no_lookup(
    postgresql, replica, waiting, monkeypatch
):
    monkeypatch.setattr(follower, "_SLOW_SECONDS", 0)
    reader = threading.Thread(target=replica.follower.refresh)
    with postgresql.frozen():
        reader.start()
        while not replica.replica.fault:
            time.sleep(0.01)
        assert "has not answered" in replica.replica.fault
        replica.send("XYZ", blocks("gh"))
        assert replica.replica.view is not None
        assert gauges(replica) == (0, 0)
        assert reader.is_alive()
    reader.join()

    replica.follower.refresh()
    assert gauges(replica) == (1, 0)


def test_a_lock_refuses_a_decision_and_does_not_stop_reading(catalogue, replica, waiting):
    with catalogue.deciding("an operator who has gone to lunch"):
        with pytest.raises(PrefixWallError, match="holds a lock"):
            catalogue.approve(waiting, "ada")
        assert has_the_decisions(replica)
        assert replica.match(blocks("ef")) == Match()
    assert catalogue.approve(waiting, "ada").changed


@only_sqlite
def test_a_full_database_refuses_whole_and_counting_resumes(catalogue, replica, waiting):
    def allow_no_growth(connection, _):
        connection.execute("PRAGMA max_page_count=1")

    engines = [each.database._engine for each in (catalogue, replica.replica.view.catalogue)]
    for engine in engines:
        event.listen(engine, "connect", allow_no_growth)
    with pytest.raises(PrefixWallError, match="Free some space"):
        catalogue.approve(waiting, "a" * 10**5)
    replica.send("XYZ", blocks("g" * 4000))

    assert "Free some space" in replica.recorder.fault
    assert has_the_decisions(replica)
    assert (replica.match(blocks("ef")), catalogue.history(waiting)) == (Match(), [])
    assert gauges(replica) == (0, 0)

    for engine in engines:
        event.remove(engine, "connect", allow_no_growth)
    suggest(catalogue, replica, "gh")
    assert gauges(replica) == (1, 0)


def test_a_newer_database_stops_sharing_at_once_and_is_left_alone(
    catalogue, replica, waiting, database_url
):
    def set_version(version):
        with catalogue.database.writing() as connection:
            connection.execute(text(f"UPDATE prefixwall_version SET version_num = '{version}'"))

    set_version("99")
    assert replica.match(APPROVED) is None
    assert "Upgrade PrefixWall" in replica.replica.fault
    with pytest.raises(PrefixWallError, match="newer than this release"):
        Review.open(database_url, SECRET)
    with pytest.raises(PrefixWallError, match="newer than this release"):
        catalogue.approve(waiting, "ada")

    set_version(database.VERSIONS[-1])
    assert has_the_decisions(replica)


KILLED_OPERATOR = """
import os, signal, sys
from prefixwall.suggestions.review import Review
from prefixwall.approvals.decisions import Decider
from prefixwall.config.secret import Secret

# The entry and its record are both written by then, and not yet committed.
Decider._change = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
url, secret, id = sys.argv[1:]
Review.open(url, Secret(secret.encode())).approve(id, "ada")
"""


def test_an_approval_that_is_killed_leaves_no_part_of_itself(
    catalogue, replica, waiting, database_url
):
    arguments = [database_url, SECRET.material.decode(), waiting]
    killed = subprocess.run([sys.executable, "-c", KILLED_OPERATOR, *arguments], check=False)

    assert killed.returncode == -signal.SIGKILL
    assert (replica.match(blocks("ef")), catalogue.history(waiting)) == (Match(), [])
    assert has_the_decisions(replica)
    assert catalogue.approve(waiting, "ada").changed


def test_a_replica_with_another_secret_is_told_and_neither_shares_nor_counts(
    catalogue, new_replica, waiting, caplog
):
    stranger = new_replica(OTHER_SECRET)
    stranger.send("XYZ", blocks("gh"))
    assert stranger.match(APPROVED) is None
    assert "different secret" in caplog.text
    assert "gh" not in by_text(catalogue)


def test_rotating_the_secret_keeps_decisions_counts_and_running_replicas(
    replica, new_replica, waiting, database_url
):
    replica.send("XY", blocks("gh"))
    early = new_replica(OTHER_SECRET)
    for _ in range(2):
        Review.rekey(database_url, SECRET, OTHER_SECRET)

    assert has_the_decisions(replica)
    assert has_the_decisions(early)
    assert new_replica(SECRET).match(APPROVED) is None
    early.send("Z", blocks("gh"))
    with Review.open(database_url, OTHER_SECRET) as catalogue:
        assert sorted(by_text(catalogue)) == ["ab", "ef", "gh"]


def test_decisions_on_text_outlast_a_change_of_tokenizer(
    catalogue, new_replica, waiting, monkeypatch
):
    monkeypatch.setattr(health, "_STILL_SERVED_SECONDS", 0)
    changed = new_replica(model=MODEL._replace(tokenizer="words"))
    changed.measure()

    assert has_the_decisions(changed)
    assert [(each.is_outdated, each.stopped) for each in catalogue.entries()] == [(False, "")] * 3
    assert catalogue.approve(waiting, "ada").changed


def test_token_entries_of_an_earlier_tokenizer_match_nothing_and_are_pointed_out(
    catalogue, new_replica, monkeypatch
):
    monkeypatch.setattr(health, "_STILL_SERVED_SECONDS", 0)
    approved, denied = token_blocks("ab"), token_blocks("cd")
    ids = [
        add_token_entry(catalogue, *each)
        for each in ((approved, "approved"), (denied, "denied"), (token_blocks("ef"),))
    ]
    changed = new_replica(model=MODEL._replace(tokenizer="words"))
    changed.measure()

    assert changed.match(approved) == changed.match(denied) == Match(is_denied=True)
    assert [catalogue.entry(id).is_outdated for id in ids] == [True] * 3
    assert "no longer served" in catalogue.entry(ids[0]).stopped
    with pytest.raises(PrefixWallError, match="tokenizer"):
        catalogue.approve(ids[2], "ada")

    approval = catalogue.approve(suggest(catalogue, changed, "xy"), "ada").id
    assert changed.match(blocks("xyz")) == Match(32, approval, is_denied=True)
    assert new_replica(model=Model("other", "", "words")).match(denied) == Match()
    catalogue.withdraw(ids[1], "ada")
    assert changed.match(denied) == Match()


def copy(source, target):
    with (
        contextlib.closing(sqlite3.connect(source)) as reader,
        contextlib.closing(sqlite3.connect(target)) as writer,
    ):
        reader.backup(writer)


@only_sqlite
def test_a_lost_file_is_not_taken_for_a_catalogue_without_denials(
    replica, waiting, database_url, tmp_path
):
    file, kept = tmp_path / "prefixwall.db", tmp_path / "kept.db"
    shutil.move(file, kept)
    assert has_the_decisions(replica)
    assert not file.exists()

    Review.open(database_url, SECRET).database.close()
    assert replica.match(DENIED) is None
    assert "has been replaced" in replica.replica.fault

    copy(kept, file)
    assert has_the_decisions(replica)


@only_sqlite
def test_an_old_backup_stops_sharing_even_after_more_decisions(
    catalogue, replica, waiting, tmp_path
):
    copy(tmp_path / "prefixwall.db", tmp_path / "backup.db")
    catalogue.deny(by_text(catalogue)["ab"].id, "ada")
    assert replica.match(APPROVED) == Match(is_denied=True)

    copy(tmp_path / "backup.db", tmp_path / "prefixwall.db")
    for decide in (catalogue.approve, catalogue.withdraw, catalogue.approve):
        assert replica.match(APPROVED) is None
        decide(waiting, "ada")
    assert replica.match(APPROVED) is None


@only_sqlite
def test_a_copy_with_as_many_other_decisions_is_noticed(catalogue, replica, waiting, tmp_path):
    copy(tmp_path / "prefixwall.db", tmp_path / "other.db")
    with Review.open(f"sqlite:///{tmp_path}/other.db", SECRET) as other:
        other.deny(waiting, "ada")
    catalogue.approve(waiting, "ada")
    assert replica.match(blocks("ef")).approved_tokens

    copy(tmp_path / "other.db", tmp_path / "prefixwall.db")
    assert replica.match(blocks("ef")) is None


def test_a_server_says_so_when_it_makes_a_new_catalogue(database_url, caplog):
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            server = follower.DatabaseFollower(database_url, SECRET.derive, has_cache=True)
            server.refresh()
            server.stop()
    assert caplog.text.count("is new") == 1


@pytest.mark.parametrize("password", ["a@hunter2", "a/hunter2", "a?hunter2", "a\nhunter2"])
def test_a_password_that_would_be_misread_is_refused_and_not_shown(password):
    with pytest.raises(ValueError, match="the URL") as refusal:
        check_database_url(f"postgresql://app:{password}@127.0.0.1/db")
    assert "hunter2" not in str(refusal.value)

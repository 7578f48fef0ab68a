"""Frozen connections, frozen processes and queues hold nobody up for long."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from prefixwall.store import database as limits
from prefixwall.store.database import DatabaseError
from prefixwall.store.tables import tenant_keys
from testbed.databases import add, names, running
from testbed.freezing_proxy import FreezingProxy

WAITERS = text("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")


@pytest.fixture
def url(postgresql, opened):
    opened(url := postgresql.emptied_database()).migrate()
    return url


@pytest.fixture
def proxy(postgresql):
    with FreezingProxy(postgresql.port) as proxy:
        proxy.url = postgresql.url("postgres", proxy.port)
        yield proxy


def test_a_follower_gives_up_all_its_frozen_connections_at_once(url, proxy, opened, monkeypatch):
    follower = opened(proxy.url, is_follower=True)
    assert names(follower) == names(follower) == set()
    assert proxy.accepted == 1
    with follower.reading():
        add(follower, "heartbeat")

    proxy.freeze()
    add(opened(url), "revocation")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "SILENT_SECONDS", 0.3)
        with pytest.raises(DatabaseError, match=r"no answer for 0\.3 s"):
            names(follower)
    with follower.reading():
        assert names(follower) == {"heartbeat", "revocation"}


def test_others_keep_no_connection_that_could_go_stale(url, proxy, opened):
    database = opened(proxy.url)
    add(database, "before")
    proxy.freeze()
    add(database, "after")
    assert names(database) == {"before", "after"}


@pytest.mark.parametrize("is_follower", [False, True])
def test_a_commit_into_silence_fails_and_the_server_frees_its_turn(
    url, proxy, opened, monkeypatch, is_follower
):
    for name, seconds in {"SILENT": 0.5, "STATEMENT": 0.5, "IDLE": 0.5}.items():
        monkeypatch.setattr(limits, f"{name}_SECONDS", seconds)
    database = opened(proxy.url, is_follower)

    def write():
        with database.writing() as connection:
            database.take_turn(connection)
            connection.execute(tenant_keys.insert().values(digest="lost", tenant="lost"))
            proxy.freeze()

    with pytest.raises(DatabaseError, match="no answer"):
        write()
    monkeypatch.undo()
    add(database, "kept")
    assert names(database) == {"kept"}


def test_a_connection_that_is_never_answered_fails(proxy, opened):
    proxy.freeze(new_ones_too=True)
    with pytest.raises(DatabaseError, match="timeout"):
        opened(f"{proxy.url}?connect_timeout=2").is_empty()


SIGN_UPS = """
import sys, threading
from prefixwall.store import database as limits
from prefixwall.store.tables import tenant_keys
from testbed.databases import add

limits.IDLE_SECONDS = 1
url, rows = sys.argv[1], int(sys.argv[2])
database = limits.Database(url)
with database.writing() as connection:
    database.take_turn(connection)
    for number in range(8):
        threading.Thread(target=add, args=(limits.Database(url), str(number))).start()
    many = [{"digest": f"d{number}", "tenant": "frozen"} for number in range(rows)]

    print("holding", flush=True)
    connection.execute(tenant_keys.insert(), many)
    threading.Event().wait()
"""


@pytest.mark.parametrize("rows", [1, 30_000], ids=["idle", "amid many rows"])
def test_a_revocation_outlasts_a_frozen_process_with_writers_queued(url, opened, rows):
    database = opened(url)
    is_inserting = text(
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE query LIKE 'INSERT INTO tenant_keys%' AND backend_xid IS NOT NULL"
    )
    with running(SIGN_UPS, url, rows) as process:
        assert process.stdout.readline() == "holding\n"
        while process.poll() is None:
            with database.reading() as connection:
                if connection.scalar(is_inserting):
                    process.send_signal(signal.SIGSTOP)
                    assert connection.scalar(WAITERS) == 0
                    break
        add(database, "revocation")
        assert names(database) == {"revocation"}


def test_sqlites_lock_cannot_be_broken_so_the_message_helps_find_it(tmp_path, opened, monkeypatch):
    (database := opened(url := f"sqlite:///{tmp_path}/a.db")).migrate()
    monkeypatch.setattr(limits, "LOCK_SECONDS", 0.1)
    with running(SIGN_UPS, url, 1) as process:
        assert process.stdout.readline() == "holding\n"
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(DatabaseError, match=r"holds a lock.*`lslocks`"):
            add(database, "revocation")
        assert names(database) == set()
    add(database, "revocation")


def test_only_a_bulk_transaction_may_pause(url, opened, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.1)

    def pause(is_bulk):
        with opened(url).writing(is_bulk) as connection:
            threading.Event().wait(0.5)
            return connection.scalar(text("SELECT 1"))

    assert pause(is_bulk=True) == 1
    with pytest.raises(DatabaseError):
        pause(is_bulk=False)


def test_a_heartbeat_passes_the_queue_and_other_writers_give_up(url, opened, monkeypatch):
    monkeypatch.setattr(limits, "LOCK_SECONDS", 0.05)
    with ThreadPoolExecutor() as pool, opened(url).writing(is_bulk=True):
        pool.submit(add, opened(url, is_follower=True), "heartbeat").result()
        with pytest.raises(DatabaseError, match="earlier writes are still waiting"):
            pool.submit(add, opened(url), "sign-up").result()
    assert names(opened(url)) == {"heartbeat"}


def test_eighty_writers_queue_without_meeting_at_the_lock(database_url, opened, monkeypatch):
    (database := opened(database_url)).migrate()
    monkeypatch.setattr(limits, "LOCK_SECONDS", 0.002)
    monkeypatch.setattr(limits, "_QUEUE_PATIENCE", 30_000)
    everyone = {str(number) for number in range(80)}
    with ThreadPoolExecutor(80) as pool:
        list(pool.map(lambda name: add(opened(database_url), name), everyone))
    assert names(database) == everyone

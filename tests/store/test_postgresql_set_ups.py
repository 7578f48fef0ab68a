"""PostgreSQL as people run it: with a pooler, other defaults, standbys and other applications."""

import os
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import func, select, text

from prefixwall.config.database import check_database_url
from prefixwall.store import database as limits
from prefixwall.store.database import Database, DatabaseError
from prefixwall.store.tables import tenant_keys
from testbed.databases import add, names
from testbed.freezing_proxy import FreezingProxy
from testbed.postgresql import PASSWORD, pgbouncer_program, running_pgbouncer, running_postgresql

FOREIGN = """
    CREATE TABLE alembic_version (version_num text); INSERT INTO alembic_version VALUES ('{}');
    CREATE TABLE tenants (x int); CREATE TABLE models (x int); CREATE TABLE changes (x int);
    CREATE TABLE catalogue (x int)
"""


def run(url, statements):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statements)
        return cursor.fetchall() if cursor.description else None


def count_up_at_once(url, opened):
    """As changes do, each reads the last number and writes the next. Followers skip the queue."""

    def count_up(database):
        database.migrate()
        for _ in range(8):
            with database.writing() as connection:
                database.take_turn(connection)
                number = str(connection.scalar(select(func.count()).select_from(tenant_keys)))
                connection.execute(tenant_keys.insert().values(digest=number, tenant=number))

    opened(url).migrate()
    with ThreadPoolExecutor() as pool:
        list(pool.map(count_up, [opened(url, is_follower=True) for _ in range(4)]))
    assert names(opened(url)) == set(map(str, range(32)))


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_pgbouncer_with_its_defaults(postgresql, opened, mode, monkeypatch):
    if not pgbouncer_program():
        (pytest.fail if os.environ.get("TEST_NEEDS_POSTGRESQL") else pytest.skip)(
            "PgBouncer is not installed. On Debian: apt-get install pgbouncer"
        )
    name = postgresql.new_database().rpartition("/")[2]
    with running_pgbouncer(postgresql, mode) as port:
        run(url := postgresql.url(name, port), FOREIGN.format("ae1027a6acf"))
        count_up_at_once(url, opened)
        # The other application gets the same sessions, and must find them as it left them.
        settings = "SELECT current_schema(), current_setting('lock_timeout')"
        assert run(url, settings) == [("public", "0")]

        monkeypatch.setattr(limits, "IDLE_SECONDS", 0.2)
        stalled = opened(url, is_follower=True)

        def stall():
            with stalled.writing() as connection:
                stalled.take_turn(connection)
                monkeypatch.undo()
                add(opened(url), "revocation")

        with pytest.raises(DatabaseError):
            stall()
        assert "revocation" in names(stalled)


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_another_default_isolation(postgresql, opened, level):
    url = postgresql.new_database()
    run(url, f"ALTER DATABASE {url.split('/')[-1]} SET default_transaction_isolation = '{level}'")
    count_up_at_once(url, opened)


def test_options_in_the_url_apply_beside_our_limits(postgresql, opened):
    url = postgresql.url("postgres") + "?options=-c%20work_mem%3D7MB%20-c%20lock_timeout%3D0"
    with opened(url).writing() as connection:
        shown = [connection.scalar(text(f"SHOW {name}")) for name in ("work_mem", "lock_timeout")]
    assert shown == ["7MB", "5s"]


def test_a_standby_is_refused_and_the_primary_is_found_among_hosts(postgresql, opened):
    opened(postgresql.emptied_database()).migrate()
    with running_postgresql(standby_of=postgresql) as standby, FreezingProxy(standby.port) as proxy:
        for is_follower in (False, True):
            with pytest.raises(DatabaseError, match=r"read-only standby\. Give the URL of the pri"):
                names(opened(standby.url("postgres"), is_follower))

        start, ports = f"postgresql://test:{PASSWORD}@", (proxy.port, postgresql.port)
        urls = [
            "{}127.0.0.1:{},127.0.0.1:{}/postgres",
            "{}/postgres?host=127.0.0.1,127.0.0.1&port={},{}",
            "{}/postgres?host=127.0.0.1:{}&host=127.0.0.1:{}",
        ]
        for count, url in enumerate(urls, start=1):
            database = opened(check_database_url(url.format(start, *ports)))
            add(database, url)
            assert url in names(database)
            assert "127.0.0.1" in database.name
            assert PASSWORD not in database.name
            # The second connection went straight to the primary.
            assert proxy.accepted == count

        # An address that leads to a standby for a while must not stay stuck on it.
        follower = opened(postgresql.url("postgres", proxy.port), is_follower=True)
        proxy.target_port = standby.port
        with pytest.raises(DatabaseError, match="standby"):
            names(follower)
        proxy.target_port = postgresql.port
        assert names(follower) == set(urls)


@pytest.mark.parametrize("their_version", ["ae1027a6acf", "2"])
def test_another_applications_tables_are_left_alone(postgresql, opened, their_version):
    run(url := postgresql.new_database(), FOREIGN.format(their_version))
    theirs = "SELECT table_name, column_name FROM information_schema.columns "
    theirs += "WHERE table_schema = 'public' ORDER BY 1"
    before, database = run(url, theirs), opened(url)
    assert database.is_empty()

    database.migrate()
    add(database, "acme")
    assert (names(opened(url)), database.is_empty()) == ({"acme"}, False)
    assert run(url, theirs) == before
    assert run(url, "SELECT * FROM alembic_version") == [(their_version,)]


def test_a_process_that_waited_finds_the_schema_that_another_made(postgresql, opened, monkeypatch):
    run(url := postgresql.new_database(), FOREIGN.format("x"))
    late = opened(url)

    def lose_the_race(connection):
        (first := opened(url)).migrate()
        add(first, "acme")
        Database.take_turn(late, connection)

    monkeypatch.setattr(late, "take_turn", lose_the_race)
    late.migrate()
    assert names(late) == {"acme"}


def test_an_application_that_comes_later_moves_nothing(postgresql, opened):
    (database := opened(url := postgresql.emptied_database())).migrate()
    add(database, "acme")
    run(url, "CREATE TABLE alembic_version AS SELECT 'ae1027a6acf' AS version_num")
    (later := opened(url)).migrate()
    assert names(later) == {"acme"}


def test_deployments_that_search_path_keeps_apart_stay_apart(postgresql, opened):
    url, long = postgresql.new_database(), "x" * 60
    shared = ["blue", "green", f"{long}1", f"{long}2", '"Odd%Name"']
    for schema in ("prefixwall", "empty", *shared):
        run(url, f"CREATE SCHEMA {schema}")
    for schema in shared:
        run(url, f"CREATE TABLE {schema}.tenants (x int)")
    paths = ["public", "prefixwall", "empty,public", *shared]
    databases = {
        path: opened(f"{url}?options=-csearch_path%3D{path.replace('%', '%25')}") for path in paths
    }
    for path, database in databases.items():
        database.migrate()
        add(database, path)
    assert [names(each) for each in databases.values()] == [{path} for path in paths]


def test_a_user_who_may_not_create_a_schema(postgresql, opened):
    url = postgresql.new_database()
    run(url, "CREATE ROLE modest; GRANT ALL ON SCHEMA public TO modest; CREATE TABLE models ()")
    database = opened(f"{url}?options=-crole%3Dmodest")
    with pytest.raises(DatabaseError, match=r"table 'models'.*right to create a schema"):
        database.migrate()
    run(url, "ALTER TABLE models RENAME TO theirs")
    database.migrate()
    assert names(database) == set()

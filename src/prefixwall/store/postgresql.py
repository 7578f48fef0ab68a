"""Connections to PostgreSQL that never wait for ever, and never keep others waiting for long.

Nothing is set or prepared for a session, since a pooler such as PgBouncer shares or refuses that.
"""

import time
from typing import Any, NamedTuple

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import make_conninfo
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, text

# For each host, unless the URL has its own `connect_timeout`.
CONNECT_SECONDS = 3

# A name that would be cut short could be another deployment's too.
_OWN_SCHEMA = """'prefixwall_' || CASE WHEN octet_length(current_schema()) > 52
    THEN md5(current_schema()) ELSE current_schema() END"""
# Only one schema is left on the path, so another application's or deployment's tables are never
# taken for ours. The second choice is for release 0.1, which used its tables anywhere on the path.
_CHOOSE_SCHEMA = f"""set_config('search_path', coalesce(
    to_regnamespace(quote_ident({_OWN_SCHEMA}))::text,
    (SELECT ours.relnamespace::regnamespace::text
        FROM pg_class ours JOIN pg_class versions USING (relnamespace)
        WHERE ours.oid = to_regclass('sightings_by_sort_key')
        AND versions.oid = to_regclass('alembic_version')),
    quote_ident(current_schema())), true)"""
_BEGIN = text(
    f"""SELECT pg_is_in_recovery(), {_CHOOSE_SCHEMA},
    set_config('lock_timeout', :lock, true),
    set_config('statement_timeout', :statement, true),
    set_config('idle_in_transaction_session_timeout', :idle, true)"""
)
# Any number will do, as long as every replica uses the same.
TAKE_TURN = text(f"SELECT pg_advisory_xact_lock({0x70_77_61_6C_6C})")


class Limits(NamedTuple):
    """In seconds. The server enforces the first three, and the client the last."""

    lock: float
    statement: float
    idle: float
    silence: float


class _ImpatientConnection(psycopg.Connection[Any]):
    """TCP's own timeouts miss a proxy that accepts bytes and passes none on."""

    silence_seconds: float

    def wait(self, gen: PQGen[Any], *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._until_silent(gen), *args, **kwargs)

    def _until_silent(self, steps: PQGen[Any]) -> PQGen[Any]:
        """psycopg resumes this ten times a second, and says whether the socket is ready."""
        last_heard = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    last_heard = time.monotonic()
                elif time.monotonic() - last_heard > self.silence_seconds:
                    # SQLAlchemy then drops the pool's other connections too.
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no answer for {self.silence_seconds:g} s")
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


def new_engine(url: URL, keeps_connection: bool, silence_seconds: float) -> Engine:
    """Raises ValueError, with no secret in it, if the URL has an option that does not exist."""
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    if not known.issuperset(url.query):
        raise ValueError("It has an option that PostgreSQL does not know. Correct or remove that.")
    # Only one is kept, since PgBouncer's session mode has 20 for all processes together.
    pool = {"pool_size": 1, "max_overflow": -1} if keeps_connection else {"poolclass": NullPool}
    engine = create_engine(
        url.set(drivername="postgresql+psycopg"),
        isolation_level="READ COMMITTED",
        use_native_hstore=False,
        hide_parameters=True,
        **pool,
    )
    answered: list[tuple[str, str]] = []

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: Any, _record: Any, _args: Any, given: dict[str, Any]) -> Any:
        options: dict[str, Any] = {"connect_timeout": CONNECT_SECONDS} | {
            name: value for name, value in given.items() if name in known
        }
        if "," in options.get("host", ""):
            options = {"target_session_attrs": "read-write"} | _trying_first(answered, options)
        connection = _ImpatientConnection.connect(
            make_conninfo(**options), context=given.get("context"), prepare_threshold=None
        )
        connection.silence_seconds = silence_seconds
        # The URL may have left out its port.
        answered[:] = [(connection.info.host, port) for port in (str(connection.info.port), "")]
        return connection

    @event.listens_for(engine, "do_executemany")
    def one_by_one(cursor: Any, statement: str, rows: Any, _context: Any) -> bool:
        # psycopg would use a pipeline, and the server never counts a client in one as idle.
        for row in rows:
            cursor.execute(statement, row)
        return True

    return engine


def _trying_first(answered: list[tuple[str, str]], options: dict[str, Any]) -> dict[str, Any]:
    """Otherwise every connection would wait for a dead host that comes earlier in the list."""
    hosts, ports = options["host"].split(","), str(options.get("port", "")).split(",")
    ports *= len(hosts) if len(ports) == 1 else 1
    if len(hosts) != len(ports) or "hostaddr" in options:
        return options
    listed = zip(hosts, ports, strict=True)
    ordered = sorted(listed, key=lambda each: each not in answered)
    return options | {
        "host": ",".join(host for host, _ in ordered),
        "port": ",".join(port for _, port in ordered),
    }


def begin(connection: Connection, limits: Limits) -> bool:
    """Starts a transaction in our schema. Returns whether the server is the primary."""
    driver: Any = connection.connection.driver_connection
    driver.silence_seconds = limits.silence
    in_milliseconds = {name: str(round(1000 * each)) for name, each in limits._asdict().items()}
    return not connection.scalar(_BEGIN, in_milliseconds)


def choose_schema_again(connection: Connection) -> None:
    """After a wait, in which another process may have made our schema."""
    # Opening a view for the first time makes the server drop what it had cached about names.
    connection.execute(text(f"SELECT {_CHOOSE_SCHEMA} FROM (SELECT count(*) FROM pg_tables) AS t"))


def move_to_own_schema(connection: Connection) -> None:
    """Does nothing if the user may not create one."""
    allowed = "has_database_privilege(current_database(), 'CREATE')"
    if name := connection.scalar(text(f"SELECT quote_ident({_OWN_SCHEMA}) WHERE {allowed}")):
        connection.exec_driver_sql(f"CREATE SCHEMA {name.replace('%', '%%')}")
        choose_schema_again(connection)

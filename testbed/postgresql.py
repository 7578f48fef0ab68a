"""Real PostgreSQL and PgBouncer servers on loopback, from PATH or from Debian's packages."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

PASSWORD = "test-password"
_START_SECONDS = 60


def programs():
    """The folder that has `initdb` and `postgres`, or None."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((initdb.parent for initdb in installed), default=None)


def pgbouncer_program():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def _unprivileged_owner(folder):
    """Popen's arguments for it. Both servers refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_up(process, url, log):
    deadline = time.monotonic() + _START_SECONDS
    while True:
        with contextlib.suppress(psycopg.OperationalError):
            return psycopg.connect(url).close()
        is_starting = process.poll() is None and time.monotonic() < deadline
        assert is_starting, log.read_text()
        time.sleep(0.02)


class PostgreSQL:
    def __init__(self, folder, standby_of=None):
        self._data, self._log = folder / "data", folder / "log"
        self._names = (f"test_{number}" for number in itertools.count())
        self._user, self.port = _unprivileged_owner(folder), _free_port()
        if standby_of:
            copy = [programs() / "pg_basebackup", "-D", self._data, "-d", standby_of.url("")]
            copy += ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            subprocess.run(copy, check=True, cwd=folder, **self._user)
            return
        (folder / "password").write_text(PASSWORD)
        initdb = [programs() / "initdb", self._data, "--username=test", "--encoding=UTF8"]
        initdb += ["--no-locale", "--no-sync", "--auth=password", f"--pwfile={folder}/password"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, cwd=folder, **self._user)

    def url(self, name, port=None):
        return f"postgresql://test:{PASSWORD}@127.0.0.1:{port or self.port}/{name}"

    def new_database(self):
        """The URL of an empty one."""
        name = next(self._names)
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def emptied_database(self):
        """Always the same one. That is quicker than a new one, with its hundreds of files."""
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return self.url("postgres")

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "fsync": "off"}
        command = [programs() / "postgres", "-D", self._data, f"--port={self.port}"]
        command += [f"--{name}={value}" for name, value in settings.items()]
        with self._log.open("a") as log:
            self._process = subprocess.Popen(command, stderr=log, cwd=self._data, **self._user)
        _wait_until_up(self._process, self.url("postgres"), self._log)

    def stop(self):
        # This signal ends its clients' connections too.
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        processes = [server, *server.children()]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def running_postgresql(standby_of=None):
    with tempfile.TemporaryDirectory(prefix="prefixwall-postgresql-") as folder:
        server = PostgreSQL(Path(folder), standby_of)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextlib.contextmanager
def running_pgbouncer(server, pool_mode):
    """Yields its port. All that does not concern addresses and logins is left at its default."""
    with tempfile.TemporaryDirectory(prefix="prefixwall-pgbouncer-") as name:
        folder, port = Path(name), _free_port()
        (folder / "users").write_text(f'"test" "{PASSWORD}"\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_file = users\npool_mode = {pool_mode}\n"
        )
        command, user = [pgbouncer_program(), "pgbouncer.ini"], _unprivileged_owner(folder)
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, stderr=log, cwd=folder, **user)
        try:
            _wait_until_up(process, server.url("postgres", port), folder / "log")
            yield port
        finally:
            process.kill()
            process.wait()

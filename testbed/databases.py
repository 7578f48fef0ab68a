"""Small writes and reads, for tests of the connections to a database."""

import contextlib
import subprocess
import sys

from sqlalchemy import select

from prefixwall.store.tables import tenant_keys


def add(database, name):
    with database.writing() as connection:
        database.take_turn(connection)
        connection.execute(tenant_keys.insert().values(digest=name, tenant=name))


def names(database):
    with database.reading() as connection:
        return set(connection.scalars(select(tenant_keys.c.tenant)))


@contextlib.contextmanager
def running(script, *arguments, launcher=()):
    command = [*launcher, sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()

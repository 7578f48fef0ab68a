"""Each fault is met with advice that fits it, and changes nothing."""

import contextlib
import shutil
import sqlite3
import subprocess

import pytest
from sqlalchemy import text

from prefixwall.approvals.catalogue import Catalogue
from prefixwall.errors import PrefixWallError
from prefixwall.store.database import DatabaseError
from testbed.catalogues import SECRET
from testbed.databases import add, running
from testbed.postgresql import PASSWORD


@pytest.mark.parametrize("folder", ["workspace", "full", "locks", "malformed"])
def test_a_missing_folder_whatever_its_name(tmp_path, opened, folder):
    with pytest.raises(DatabaseError, match="that its folder exists"):
        opened(f"sqlite:///{tmp_path}/{folder}/a.db").migrate()


def test_a_file_that_is_no_database(tmp_path, opened):
    (tmp_path / "a.db").write_text("Notes. " * 100)
    with pytest.raises(DatabaseError, match="Check `database`"):
        opened(f"sqlite:///{tmp_path}/a.db").migrate()


@pytest.mark.parametrize(
    ("end", "advice"),
    [
        ("/a?sslmod=require", "option that PostgreSQL does not know"),
        ("/a?autocommit=true", "option that PostgreSQL does not know"),
        (",127.0.0.1:x/a", "Check its port"),
        ("/workspace_lock", "that its URL is right"),
        ("/postgres?options=-cdefault_transaction_read_only%3Don", "URL of the primary"),
        ("/postgres?options=-csearch_path%3Dabsent", "Create the schema"),
    ],
)
def test_a_url_that_is_wrong(postgresql, opened, end, advice):
    url = postgresql.emptied_database().removesuffix("/postgres") + end
    with pytest.raises(DatabaseError, match=advice) as refusal:
        opened(url).migrate()
    assert PASSWORD not in str(refusal.value)


def test_postgresqls_code_for_a_full_disk(postgresql, opened):
    fail = text("DO $$ BEGIN RAISE disk_full USING MESSAGE = 'could not extend block'; END $$")
    database = opened(postgresql.url("postgres"))
    with pytest.raises(DatabaseError, match="Free some space"), database.writing() as connection:
        connection.execute(fail)


FULL_DISK = """
import contextlib, os, resource, subprocess, sys
from concurrent.futures import ThreadPoolExecutor
from prefixwall.store.database import Database, DatabaseError
from testbed.databases import add, names

folder, is_real = sys.argv[1], sys.argv[2] == "tmpfs"
if is_real:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], check=True)
database = Database(f"sqlite:///{folder}/a.db")
database.migrate()
add(database, "before")
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
with open(f"{folder}/filler", "wb", buffering=0) as filler, contextlib.suppress(OSError):
    while is_real:
        filler.write(bytes(4096))
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))

with ThreadPoolExecutor(4) as pool:
    print(list(pool.map(names, [database] * 40)) == [{"before"}] * 40)
try:
    add(database, "refused")
except DatabaseError as error:
    print("Free some space" in str(error))
os.remove(f"{folder}/filler")
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
add(database, "after")
print(names(database) == {"before", "after"})
"""


@pytest.mark.parametrize("kind", ["tmpfs", "limit on file size"])
def test_a_full_disk_stops_sqlites_writes_and_not_its_reads(tmp_path, kind):
    launcher = ["unshare", "--map-root-user", "--mount"] if kind == "tmpfs" else []
    trial = [*launcher, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if launcher and (not shutil.which("unshare") or subprocess.call(trial)):
        pytest.skip("A private tmpfs cannot be mounted here. It needs user namespaces.")
    with running(FULL_DISK, tmp_path, kind, launcher=launcher) as process:
        assert process.stdout.read().split() == ["True"] * 3


def test_rekey_creates_nothing(database_url, opened, tmp_path):
    with pytest.raises(PrefixWallError, match="Check `database`"):
        Catalogue.rekey(database_url, SECRET, SECRET)
    assert opened(database_url).is_empty()
    assert not list(tmp_path.glob("*.db*"))


def test_a_file_that_another_application_uses(tmp_path, opened):
    database = opened(f"sqlite:///{tmp_path}/a.db")
    with contextlib.closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as theirs:
        theirs.execute("CREATE TABLE alembic_version AS SELECT '2' AS version_num")
        theirs.execute("CREATE TABLE tenants (x)")
        assert database.is_empty()
        with pytest.raises(DatabaseError, match=r"table 'tenants'\. Give PrefixWall a file of its"):
            database.migrate()
        theirs.execute("DROP TABLE tenants")
        database.migrate()
        add(database, "acme")
        assert theirs.execute("SELECT * FROM alembic_version").fetchall() == [("2",)]

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

from prefixwall.store import migrations
from prefixwall.store.database import (
    OLD_VERSION_TABLE,
    VERSION_TABLE,
    VERSIONS,
    Database,
    DatabaseError,
)
from prefixwall.store.tables import metadata
from testbed.databases import add, names


def test_the_migrations_make_the_tables_that_the_code_expects(database_url):
    database = Database(database_url)
    database.migrate()
    database.migrate()
    with database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
        assert database.is_current(connection)
    database.close()


def test_every_migration_is_a_known_version():
    scripts = ScriptDirectory(migrations.__path__[0]).walk_revisions()
    assert tuple(script.revision for script in scripts) == VERSIONS[::-1]


def test_a_new_file_is_its_owners_alone(tmp_path):
    Database(f"sqlite:///{tmp_path}/new.db").migrate()
    assert (tmp_path / "new.db").stat().st_mode & 0o777 == 0o600


def make_old(database, version):
    with database.writing(is_bulk=True) as connection:
        config = Config(attributes={"connection": connection, "table": OLD_VERSION_TABLE})
        config.set_main_option("script_location", "prefixwall.store:migrations")
        command.upgrade(config, version)


@pytest.mark.parametrize("version", ["1", "2"])
def test_an_old_version_is_adopted_and_left_in_place(database_url, tmp_path, opened, version):
    (tmp_path / "prefixwall.db").touch()
    make_old(database := opened(database_url), version)
    assert not database.is_empty()
    with database.reading() as connection:
        assert not database.is_current(connection)

    database.migrate()
    with database.reading() as connection:
        assert database.is_current(connection)
        assert connection.scalar(text("SELECT * FROM alembic_version")) == version


def test_old_tables_are_found_later_on_the_search_path(postgresql, opened):
    make_old(old := opened(url := postgresql.new_database()), "2")
    add(old, "acme")
    with old.writing() as connection:
        connection.execute(text("CREATE SCHEMA test"))  # The user's name, so it comes first.
    (database := opened(url)).migrate()
    assert names(database) == {"acme"}


def test_tables_that_have_lost_their_version_are_not_replaced(database_url, opened):
    (database := opened(database_url)).migrate()
    with database.writing() as connection:
        connection.execute(text(f"DROP TABLE {VERSION_TABLE}"))
    with pytest.raises(DatabaseError, match="lost its format version"):
        database.migrate()

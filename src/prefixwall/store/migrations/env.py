"""Alembic runs this file. The caller has opened the connection and its transaction."""

from alembic import context

given = context.config.attributes
context.configure(
    connection=given["connection"], version_table=given["table"], transactional_ddl=True
)
context.run_migrations()

"""Format version 3: entries of text, no `shared` ones, and what one follower needs.

The tables that carry revocations only gain columns, so a process of format 2 still follows them.
"""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, String

revision = "3"
down_revision = "2"


def upgrade() -> None:
    # These rows had no text and no decision, and lapsed seconds after their server stopped.
    op.execute("DELETE FROM entries WHERE decision IS NULL AND NOT suggested")
    # As a batch, since SQLite before 3.35 cannot drop a column.
    with op.batch_alter_table("entries") as entries:
        entries.drop_column("shared_until")
        entries.alter_column("has_voters", new_column_name="has_trusted_sender")
    for kind, names in (
        (String, ("fingerprint", "marks", "fault", "name", "only_for", "tenant", "owner")),
        (LargeBinary, ("source", "outline")),
        (Double, ("listed_until", "last_matched", "last_missed")),
        (Boolean, ("tools_first",)),
        (Integer, ("tokens",)),
    ):
        for name in names:
            op.add_column("entries", Column(name, kind))
    op.add_column("entries", Column("is_pinned", Boolean))
    op.add_column("entries", Column("pin_fault", String))
    op.create_index("entries_by_fingerprint", "entries", ["fingerprint"])
    op.create_index("entries_by_tenant", "entries", ["tenant"])
    op.execute("UPDATE entries SET tokens = 16 * blocks")
    op.execute("UPDATE entries SET owner = 'review' WHERE decision = 'approved'")
    op.add_column("catalogue", Column("tools_first", Boolean))
    op.add_column("catalogue", Column("measures_asked", Double))
    op.create_table(
        "savings",
        Column("entry", String, primary_key=True),
        Column("tokens", BigInteger, nullable=False),
    )
    # A row lasted only while a command waited for it.
    op.drop_table("renderings")
    op.alter_column("sightings", "votes", new_column_name="is_trusted")
    op.add_column("sightings", Column("anchors", LargeBinary))
    op.add_column("changes", Column("steps", String))
    op.create_index("changes_by_token", "changes", ["token"])
    op.add_column("replicas", Column("outage_seconds", Double))
    op.add_column("replicas", Column("config_sha256", String))
    op.add_column("replicas", Column("receipts", String))

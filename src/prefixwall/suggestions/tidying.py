"""Keeps the database within its bounds. Nothing that an operator has decided on is touched."""

import time
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, delete, func, select, true, update

from prefixwall.approvals.entries import State
from prefixwall.store.tables import entries, sightings

EXPIRY_SECONDS = 14 * 86400
MAX_SIGHTINGS, MAX_SIGHTING_BLOCKS = 200_000, 2**25
MAX_SUGGESTIONS, MAX_SUGGESTION_BLOCKS = 2_000, 2**20
# Among this many of the oldest sightings, trusted senders' go last. They cannot go last
# of all, or they could crowd readers out.
_OLDEST_SIGHTINGS = 10_000
_DELETED_AT_ONCE = 500


def tidy(connection: Connection) -> None:
    """What was seen longest ago goes first. A prompt that is still in use is counted again."""
    now = time.time()
    connection.execute(delete(sightings).where(sightings.c.last_seen < now - EXPIRY_SECONDS))
    # A withdrawal stays, since a config that lists its text may come back at any time.
    is_standing = entries.c.decision.is_distinct_from(State.WITHDRAWN)
    unlisted = is_standing & (entries.c.listed_until < now - EXPIRY_SECONDS)
    connection.execute(update(entries).where(unlisted).values(listed_until=None))
    suggestions = entries.c.decision.is_(None) & entries.c.listed_until.is_(None)
    expired = suggestions & (entries.c.last_seen < now - EXPIRY_SECONDS)
    connection.execute(delete(entries).where(expired))
    # Accounts that anyone can create are not trusted, so what they have sent goes first.
    seen = select(*sightings.c["id", "blocks", "is_trusted", "last_seen"]).order_by("last_seen")
    oldest = seen.limit(_OLDEST_SIGHTINGS).subquery()
    in_turn = select(oldest.c.id, oldest.c.blocks).order_by(oldest.c.is_trusted, oldest.c.last_seen)
    _trim(connection, sightings, true(), in_turn, MAX_SIGHTINGS, MAX_SIGHTING_BLOCKS)
    in_turn = select(entries.c.id, entries.c.blocks).where(suggestions)
    in_turn = in_turn.order_by(entries.c.has_trusted_sender, entries.c.last_seen)
    _trim(connection, entries, suggestions, in_turn, MAX_SUGGESTIONS, MAX_SUGGESTION_BLOCKS)


def _trim(
    connection: Connection,
    table: Table,
    which: ColumnElement[bool],
    in_turn: Select[Any],
    max_rows: int,
    max_blocks: int,
) -> None:
    totals = select(func.count(), func.coalesce(func.sum(table.c.blocks), 0)).where(which)
    rows, blocks = connection.execute(totals).one()
    while rows > max_rows or blocks > max_blocks:
        doomed = []
        for row in connection.execute(in_turn.limit(_DELETED_AT_ONCE)).all():
            if rows > max_rows or blocks > max_blocks:
                doomed.append(row.id)
                rows, blocks = rows - 1, blocks - row.blocks
        if not doomed:
            return
        # `which` again: an operator may have decided on one of them since it was chosen.
        connection.execute(delete(table).where(which, table.c.id.in_(doomed)))

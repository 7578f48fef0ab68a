"""What is public of an entry after a decision, perhaps through other entries."""

import bisect
from typing import Any

from sqlalchemy import Connection, Row, func, select, true

from prefixwall.approvals import rows
from prefixwall.approvals.digests import DIGEST_BYTES
from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.approvals.key import CatalogueKey
from prefixwall.approvals.text import BLOCK_BYTES, TOOL
from prefixwall.store.tables import entries

_LEAST_START = 32


def public_tokens(connection: Connection, row: Row[Any]) -> int:
    """How many of its leading tokens a public entry has too."""

    def is_private(block: int) -> bool:
        covering = rows.begins_with(row.digests[: (block + 1) * DIGEST_BYTES])
        query = select(entries.c.id).where(rows.is_public(), covering)
        return connection.scalar(query.limit(1)) is None

    blocks = bisect.bisect_left(range(row.blocks), True, key=is_private)
    if 0 < blocks < row.blocks:
        # An entry that ends at that block has the true figure.
        ending = entries.c.digests == row.digests[: blocks * DIGEST_BYTES]
        longest = select(func.max(entries.c.tokens)).where(rows.is_public(), ending)
        if tokens := connection.scalar(longest):
            return int(tokens)
    return int(rows.tokens_of(row) * blocks // max(row.blocks, 1) // BLOCK_TOKENS * BLOCK_TOKENS)


def overlaps(connection: Connection, key: CatalogueKey, row: Row[Any]) -> tuple[str, ...]:
    """Public entries that hold its words or its first tool, where `public_tokens` cannot see that.

    They are raw prompts or token entries, or a template may print their parts in another order.
    """

    def read(each: Row[Any]) -> tuple[str, list[str]]:
        if (text := rows.source_of(key, each)) is None:
            return "".join(rows.decoded_text_of(key, each)), []
        described = [part.text.partition("\n")[2] for part in text.tools if part.kind == TOOL]
        starts = (piece.strip()[:BLOCK_BYTES] for piece in (text.words, *described[:1]))
        return "".join((text.words, *described)), [s for s in starts if len(s) >= _LEAST_START]

    def overlap(other: Row[Any]) -> bool:
        theirs, their_starts = read(other)
        return any(s in theirs for s in starts) or any(s in mine for s in their_starts)

    mine, starts = read(row)
    apart = ~rows.begins_with(row.digests[:DIGEST_BYTES]) if row.digests else true()
    query = select(entries).where(rows.is_public(), apart, entries.c.id != row.id)
    query = query.where(entries.c.tenant.is_not_distinct_from(row.tenant))
    # A few at a time, since PostgreSQL ends a transaction that is silent for long.
    with connection.execute(query.execution_options(yield_per=100)) as others:
        return tuple(other.id for other in others if overlap(other))


def unlimited_beside(connection: Connection, row: Row[Any]) -> tuple[str, ...]:
    """Public entries that begin as it does, and hold for every model and adapter."""
    alike = rows.begins_with(row.digests[:DIGEST_BYTES])
    query = select(entries.c.id).where(rows.is_public(), alike, entries.c.only_for.is_(None))
    return tuple(connection.scalars(query))

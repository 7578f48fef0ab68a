"""Counts who sends which preamble, and suggests what enough tenants have in common.

Until then the database holds only digests. The text comes from the request that reaches the
threshold, since that is the one whose text is at hand.
"""

import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, delete, func, select, union_all, update

from prefixwall.approvals.denials import is_too_short
from prefixwall.approvals.digests import (
    CHECKPOINTS,
    DIGEST_BYTES,
    SHORT_BYTES,
    common_count,
    shorten,
    sort_key,
)
from prefixwall.approvals.key import CatalogueKey
from prefixwall.approvals.rows import begins_with, denial_of, is_public, text_row
from prefixwall.approvals.text import BLOCK_BYTES, Text
from prefixwall.store.database import Database
from prefixwall.store.tables import entries, sightings
from prefixwall.suggestions.anchors import stream_anchors

MAX_PREAMBLE_BYTES = CHECKPOINTS[-1] * BLOCK_BYTES
# So that no one tenant can fill the table. Its oldest sighting makes way.
SIGHTINGS_PER_SENDER = 32
_MOST_BRANCHES = 100
_FORGOTTEN_AT_ONCE = 500


class Sighting:
    """One tenant's requests with one preamble, since it was last written down."""

    def __init__(self, sender: str, is_trusted: bool, text: Text, tools_first: bool) -> None:
        self.sender, self.is_trusted = sender, is_trusted
        self.text, self.tools_first = text, tools_first
        stream = text.stream(tools_first)
        self.stream, self.size = stream[:MAX_PREAMBLE_BYTES], len(stream)
        # The requests that had to compute some of it, and the blocks of tokens that they found.
        self.misses, self.hit_blocks = 1, 0


class _Sent(NamedTuple):
    sender: bytes
    is_trusted: bool
    short: bytes


class _Common(NamedTuple):
    """A prefix that enough tenants have sent."""

    sighting: Sighting
    sent: list[_Sent]
    suggest_after: int


_columns = (sightings.c.id, sightings.c.sender, sightings.c.sort_key)
_after = (
    select(*_columns).where(sightings.c.sort_key >= bindparam("key")).order_by(sightings.c.sort_key)
)
_before = (
    select(*_columns)
    .where(sightings.c.sort_key < bindparam("key"))
    .order_by(sightings.c.sort_key.desc())
)
# Sightings that begin alike sort together, so the nearest have the most in common.
_NEIGHBOURS = union_all(
    *(select(side.limit(bindparam("count")).subquery()) for side in (_after, _before))
)
_SENT = select(sightings.c.sender, sightings.c.is_trusted, sightings.c.digests).where(
    sightings.c.id.in_(bindparam("ids", expanding=True))
)
_OLDEST_OF_SENDER = (
    select(sightings.c.id)
    .where(sightings.c.sender == bindparam("sender"))
    .order_by(sightings.c.last_seen.desc())
    .offset(SIGHTINGS_PER_SENDER)
)


class Counter:
    def __init__(self, database: Database, key: CatalogueKey) -> None:
        self._database, self._key = database, key
        row = database.insert(sightings)
        self._upsert = row.on_conflict_do_update(
            index_elements=["id"],
            set_={
                "is_trusted": row.excluded.is_trusted,
                "last_seen": row.excluded.last_seen,
                "misses": sightings.c.misses + row.excluded.misses,
                "hit_blocks": sightings.c.hit_blocks + row.excluded.hit_blocks,
            },
        )

    def record(self, batch: Iterable[Sighting], suggest_after: int) -> None:
        seen = [(each, self._key.digests(each.stream)) for each in batch]
        # In one order on every replica, so that two transactions cannot wait for each other.
        rows = sorted((self._row(*each) for each in seen), key=lambda row: row["id"])
        if not rows:
            return
        # Committed first: of two replicas that count at once, the later then sees the other's rows.
        with self._database.writing() as connection:
            connection.execute(self._upsert, rows)
            for sender in {row["sender"] for row in rows}:
                if old := connection.scalars(_OLDEST_OF_SENDER, {"sender": sender}).all():
                    connection.execute(delete(sightings).where(sightings.c.id.in_(old)))
        common: dict[bytes, _Common] = {}
        with self._database.reading() as connection:
            for sighting, digests in seen:
                blocks, senders = self._common_start(connection, shorten(digests), suggest_after)
                if blocks:
                    found = _Common(sighting, senders, suggest_after)
                    common[digests[: blocks * DIGEST_BYTES]] = found
        # The longest first, since it may make one that it begins with unnecessary.
        for digests in sorted(common, key=len, reverse=True):
            self._suggest(digests, common[digests])

    def forget(self, names: Iterable[str]) -> None:
        with self._database.writing() as connection:
            self.delete_sightings(connection, names)

    def delete_sightings(self, connection: Connection, names: Iterable[str]) -> int:
        senders, count = [self._key.sender(name) for name in names], 0
        for start in range(0, len(senders), _FORGOTTEN_AT_ONCE):
            these = sightings.c.sender.in_(senders[start : start + _FORGOTTEN_AT_ONCE])
            count += connection.execute(delete(sightings).where(these)).rowcount
        return count

    def delete_uncommon(self, connection: Connection, suggest_after: int) -> int:
        """Deletes the suggestions that have too few senders now, and returns how many."""
        count, suggested = 0, select(entries.c.id, entries.c.digests).where(entries.c.suggested)
        for id, digests in connection.execute(suggested).all():
            blocks = self._common_start(connection, shorten(digests), suggest_after)[0]
            if blocks * DIGEST_BYTES >= len(digests):
                continue
            this = entries.c.id == id
            undecided = entries.c.decision.is_(None) & entries.c.listed_until.is_(None)
            count += connection.execute(delete(entries).where(this, undecided)).rowcount
            # An approved one stays, but its withdrawal must then delete it.
            connection.execute(update(entries).where(this).values(suggested=False))
        return count

    def _row(self, sighting: Sighting, digests: bytes) -> dict[str, bytes | float]:
        sender, short = self._key.sender(sighting.sender), shorten(digests)
        return {
            "id": sender + digests[-DIGEST_BYTES:],
            "sender": sender,
            "is_trusted": sighting.is_trusted,
            "blocks": len(digests) // DIGEST_BYTES,
            "last_seen": time.time(),
            "misses": sighting.misses,
            "hit_blocks": sighting.hit_blocks,
            "sort_key": sort_key(short),
            "digests": short,
            "anchors": stream_anchors(self._key, sighting.stream),
        }

    def _common_start(
        self, connection: Connection, short: bytes, senders: int
    ) -> tuple[int, list[_Sent]]:
        """How many leading blocks this many senders have in common, and what they sent."""
        key = sort_key(short)
        near = _neighbours(connection, key, senders)
        depths = [(row, common_count(key, row.sort_key)) for row in near]
        checkpoints = _reached_by(senders, ((row.sender, depth) for row, depth in depths))
        if not checkpoints:
            return 0, []
        # The sort keys give the length only to the nearest checkpoint. The digests give the rest.
        closest = [row.id for row, depth in depths if depth >= checkpoints]
        sent = [_Sent(*row) for row in connection.execute(_SENT, {"ids": closest})]
        lengths = [(each, common_count(short, each.short)) for each in sent]
        blocks = _reached_by(senders, ((each.sender, length) for each, length in lengths))
        return blocks, [each for each, length in lengths if length >= blocks]

    def _suggest(self, digests: bytes, common: _Common) -> None:
        tools_first = common.sighting.tools_first
        text = common.sighting.text.first_blocks(len(digests) // DIGEST_BYTES, tools_first)
        if is_too_short(text):
            return
        fresh = {
            "suggested": True,
            "last_seen": time.time(),
            "has_trusted_sender": any(each.is_trusted for each in common.sent),
        }
        this = entries.c.fingerprint == self._key.fingerprint(text)
        with self._database.reading() as connection:
            known = connection.execute(select(entries.c.decision).where(this)).first()
            if known and known.decision:
                return
            if not known and self._is_needless(connection, text, digests, common):
                return
        with self._database.writing() as connection:
            if known:
                # Also the row of a file, which a config may no longer list.
                refreshed = update(entries).where(this, entries.c.decision.is_(None))
                connection.execute(refreshed.values(fresh))
                return
            values = text_row(self._key, text, tools_first) | fresh
            # It may have just been decided on.
            row = self._database.insert(entries).values(values)
            connection.execute(row.on_conflict_do_nothing())

    def _is_needless(
        self, connection: Connection, text: Text, digests: bytes, common: _Common
    ) -> bool:
        own = self._key.digests(text.stream(common.sighting.tools_first))
        public = select(entries.c.id).where(is_public(), entries.c.only_for.is_(None))
        return bool(
            connection.scalar(public.where(begins_with(own)).limit(1))
            or denial_of(connection, self._key, text)
            or self._longer_will_do(connection, digests, common)
        )

    def _longer_will_do(self, connection: Connection, digests: bytes, common: _Common) -> bool:
        """True if a longer entry begins with it, and too few senders leave that one here.

        Without the second condition, three accounts could hide a common prompt from the operator
        by sending it first, with something appended.
        """
        blocks = len(digests) // DIGEST_BYTES
        if len(common.sent) >= common.suggest_after + SIGHTINGS_PER_SENDER:
            # There may be more senders than were read.
            return False
        next_digest = func.substr(entries.c.digests, len(digests) + 1, SHORT_BYTES)
        longer = select(next_digest).where(
            begins_with(digests), entries.c.source.is_not(None), entries.c.blocks > blocks
        )
        onward = set(connection.scalars(longer.limit(_MOST_BRANCHES)))
        start = blocks * SHORT_BYTES
        leavers = {
            each.sender
            for each in common.sent
            if each.short[start : start + SHORT_BYTES] not in onward
        }
        return bool(onward) and len(leavers) < common.suggest_after


def _neighbours(connection: Connection, key: bytes, senders: int) -> Sequence[Row[Any]]:
    """On each side, the sightings of at least this many senders, if so many begin as `key` does."""
    # Few rows will usually do. The larger count is enough however many each sender has.
    for count in (senders + SIGHTINGS_PER_SENDER, senders * SIGHTINGS_PER_SENDER):
        found = connection.execute(_NEIGHBOURS, {"key": key, "count": count})
        near = [row for row in found if row.sort_key[:SHORT_BYTES] == key[:SHORT_BYTES]]
        after = [row.sender for row in near if row.sort_key >= key]
        before = [row.sender for row in near if row.sort_key < key]
        if all(len(side) < count or len(set(side)) >= senders for side in (before, after)):
            break
    return near


def _reached_by(senders: int, depths: Iterable[tuple[bytes, int]]) -> int:
    """The greatest depth that this many different senders reach."""
    deepest: dict[bytes, int] = {}
    for sender, depth in depths:
        deepest[sender] = max(depth, deepest.get(sender, 0))
    ranked = sorted(deepest.values(), reverse=True)
    return ranked[senders - 1] if len(ranked) >= senders else 0

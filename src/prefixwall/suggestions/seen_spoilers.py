"""The spoilers among the servers' sightings. Only an operator's command compares their digests."""

import time
from typing import NamedTuple

from sqlalchemy import func, select

from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.digests import common_count
from prefixwall.approvals.rows import source_of
from prefixwall.approvals.text import BLOCK_BYTES
from prefixwall.store.tables import entries, sightings, tenants
from prefixwall.suggestions.anchors import pieces, stream_anchors
from prefixwall.suggestions.spoilers import find_spoilers
from prefixwall.suggestions.tidying import EXPIRY_SECONDS

_LATEST_SIGHTINGS = 20_000
_MOST_NAMES = 3


class SeenSpoiler(NamedTuple):
    """Its fields are the keys of `prefixes spoilers --json`. Tokens are estimates."""

    place: int
    common_tokens: int
    saved_tokens: int
    variants: int
    tenants: int
    # A few of them, if they are listed in the config or the database.
    senders: list[str]
    # The newest entry that has some of the common text.
    entry: str | None


def seen_spoilers(catalogue: Catalogue, suggest_after: int, listed: list[str]) -> list[SeenSpoiler]:
    key, row = catalogue.key, sightings.c
    latest = (
        select(row.sender, row.digests, row.anchors)
        .where(row.anchors.is_not(None), row.last_seen >= time.time() - EXPIRY_SECONDS)
        .order_by(row.last_seen.desc())
        .limit(_LATEST_SIGHTINGS)
    )
    with catalogue.database.reading() as connection:
        seen = connection.execute(latest).all()
        group = func.coalesce("group:" + tenants.c.group_name, tenants.c.name)
        stored = connection.scalars(select(group)).all()
        for_everyone = select(entries).where(entries.c.tenant.is_(None))
        sources = connection.execute(for_everyone.order_by(entries.c.last_seen)).all()
    numbers: dict[bytes, int] = {}
    found = find_spoilers(
        [numbers.setdefault(each.digests, number) for number, each in enumerate(seen)],
        [each.sender for each in seen],
        lambda text: seen[text].anchors,
        lambda one, other: common_count(seen[one].digests, seen[other].digests) * BLOCK_BYTES,
        suggest_after,
    )
    if not found:
        return []
    names = {key.sender(name): name for name in (*listed, *stored)}
    holders = {
        digest: source.id
        for source in sources
        if (text := source_of(key, source))
        for digest, _ in pieces(stream_anchors(key, text.stream(tools_first=False)))
    }
    return [
        SeenSpoiler(
            each.place,
            each.common_tokens,
            each.saved_tokens,
            each.variants,
            len(each.senders),
            sorted(names[sender] for sender in each.senders if sender in names)[:_MOST_NAMES],
            holders.get(each.piece),
        )
        for each in found
    ]

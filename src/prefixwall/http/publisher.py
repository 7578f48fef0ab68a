"""Carries out a publisher's request in the catalogue, on a server or a gateway."""

import logging
from collections.abc import Sequence

from sqlalchemy import select

from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.decisions import CatalogueFullError, DeniedPrefixError
from prefixwall.approvals.entries import UNPUBLISH, Change, Owner
from prefixwall.approvals.text import Text
from prefixwall.http.publishing import PublishOutcome
from prefixwall.store.presence import confirm_latest
from prefixwall.store.tables import entries

logger = logging.getLogger("prefixwall")


def publish(
    catalogue: Catalogue, texts: Sequence[Text], by: str, pin: bool | None = None
) -> tuple[PublishOutcome, list[Change]]:
    """All of them, or none."""
    try:
        with catalogue.deciding(by) as (decider, _):
            changes = [decider.approve(text, Owner.PUBLISHER, pin=pin) for text in texts]
            return PublishOutcome.PUBLISHED, changes
    except DeniedPrefixError:
        return PublishOutcome.DENIED, []
    except CatalogueFullError:
        return PublishOutcome.OVER_LIMIT, []


def unpublish(
    catalogue: Catalogue, texts: Sequence[Text], by: str, ids: Sequence[str] = ()
) -> tuple[PublishOutcome, list[Change]]:
    """`ids` are those that the texts would have as token entries."""
    with catalogue.deciding(by) as (decider, connection):
        rows = {row.id: row for text in texts for row in decider.rows_of(text)}
        rows |= {r.id: r for r in connection.execute(select(entries).where(entries.c.id.in_(ids)))}
        changes = [decider.withdraw(row, UNPUBLISH) for row in rows.values()]
    # Also if nothing has changed, since this may be the retry of an unconfirmed one.
    if (others := confirm_latest(catalogue.database)).missing:
        logger.error("A prompt has been withdrawn, but %s", others)
        return PublishOutcome.UNCONFIRMED, changes
    if not any(change.changed for change in changes):
        return PublishOutcome.NOT_PUBLISHED, changes
    if any(row.listed_until for row in rows.values()):
        return PublishOutcome.WITHDRAWN_BUT_LISTED, changes
    return PublishOutcome.WITHDRAWN, changes

"""Finds, makes and reads rows of the `entries` table."""

import json
import time
from typing import Any

from sqlalchemy import ColumnElement, Connection, LargeBinary, Row, and_, func, literal, select

from prefixwall.approvals.denials import Outline
from prefixwall.approvals.digests import (
    CHECKPOINTS,
    DIGEST_BYTES,
    ID_DIGITS,
    SHORT_BYTES,
    entry_id,
    shorten,
    sort_key,
    split,
)
from prefixwall.approvals.entries import BLOCK_TOKENS, DENY_BODY, State
from prefixwall.approvals.key import CatalogueKey
from prefixwall.approvals.text import BLOCK_BYTES, Text
from prefixwall.store.tables import catalogue, decisions, entries

# The `fault` of a text whose tokens a token entry denies.
DENIED_AS_TOKENS = "its tokens are denied"
_LONGEST_SORT_KEY = len(CHECKPOINTS) * SHORT_BYTES


def placed(digests: bytes) -> dict[str, Any]:
    """The columns that say where an entry stands among the others."""
    blocks = len(digests) // DIGEST_BYTES
    return {"digests": digests, "blocks": blocks, "sort_key": sort_key(shorten(digests))}


def new_row(id: str, digests: bytes, **values: object) -> dict[str, Any]:
    blank = {"model": "", "suggested": False, "has_trusted_sender": False}
    return blank | placed(digests) | {"id": id, "last_seen": time.time()} | values


def text_row(key: CatalogueKey, text: Text, tools_first: bool, id: str = "") -> dict[str, Any]:
    fingerprint = key.fingerprint(text)
    id, digests = id or fingerprint[:ID_DIGITS], key.digests(text.stream(tools_first), text.tenant)
    row = new_row(id, digests, fingerprint=fingerprint, source=key.seal(text, id))
    return row | {"tools_first": tools_first, "tenant": text.tenant or None}


def source_of(key: CatalogueKey, row: Row[Any]) -> Text | None:
    return None if row.source is None else Text.from_stored(key.unseal(row.source, row.id))


def decoded_text_of(key: CatalogueKey, row: Row[Any]) -> tuple[str, ...]:
    """A token entry's text, one piece for each block."""
    return () if row.text is None else tuple(key.unseal(row.text, row.id))


def tokens_of(row: Row[Any]) -> int:
    """An estimate, until a server has rendered it."""
    return int(row.blocks * BLOCK_TOKENS if row.tokens is None else row.tokens)


def marks_of(row: Row[Any]) -> list[int]:
    estimate = range(BLOCK_BYTES, (row.blocks + 1) * BLOCK_BYTES, BLOCK_BYTES)
    return list(estimate if row.marks is None else json.loads(row.marks))


def are_tools_first(connection: Connection) -> bool:
    return bool(connection.scalar(select(catalogue.c.tools_first)))


def is_public() -> ColumnElement[bool]:
    """To everyone, or to the users of the row's tenant."""
    is_listed = entries.c.decision.is_(None) & (entries.c.listed_until > time.time())
    return (entries.c.decision == State.APPROVED) | is_listed


def state_of(row: Row[Any]) -> State:
    is_listed = (row.listed_until or 0) > time.time()
    return State(row.decision or (State.APPROVED if is_listed else State.SUGGESTED))


def begins_with(digests: bytes) -> ColumnElement[bool]:
    """True of the entries that are this prefix or extend it."""
    key, start = sort_key(shorten(digests)), len(digests) - DIGEST_BYTES
    return and_(
        # Redundant, but it lets the database use its index.
        entries.c.sort_key.between(key, key.ljust(_LONGEST_SORT_KEY, b"\xff")),
        func.substr(entries.c.digests, start + 1, DIGEST_BYTES)
        == literal(digests[start:], LargeBinary),
    )


def outlines(connection: Connection, key: CatalogueKey) -> dict[str, Outline]:
    """Of the denied texts, by id."""
    query = select(entries.c.id, entries.c.outline).where(entries.c.outline.is_not(None))
    rows = connection.execute(query.where(entries.c.decision == State.DENIED))
    return {row.id: Outline(*key.unseal(row.outline, row.id)) for row in rows}


def denial_of(connection: Connection, key: CatalogueKey, text: Text) -> str | None:
    return next((id for id, each in outlines(connection, key).items() if each.covers(text)), None)


def is_covered(key: CatalogueKey, row: Row[Any], denial: Outline) -> bool:
    text = source_of(key, row)
    return denial.covers(text) if text else denial.is_in("".join(decoded_text_of(key, row)))


def token_denial_over(connection: Connection, digests: bytes) -> str | None:
    """The id of a denied token entry that this prefix is or extends."""
    denied = set(connection.scalars(select(entries.c.id).where(entries.c.decision == State.DENIED)))
    return next(iter(denied.intersection(map(entry_id, split(digests)))), None) if denied else None


def denied_body(connection: Connection, digests: bytes) -> str | None:
    """The id of a denial that extends this prefix, and was made from a whole request body.

    Such a denial does not say where in the body the secret is.
    """
    from_bodies = select(decisions.c.entry).where(decisions.c.action == DENY_BODY)
    query = select(entries.c.id).where(
        entries.c.decision == State.DENIED, begins_with(digests), entries.c.id.in_(from_bodies)
    )
    denial: str | None = connection.scalar(query.limit(1))
    return denial

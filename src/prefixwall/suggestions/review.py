"""The catalogue as an operator reviews it: entries with their figures, and decisions by id."""

import dataclasses
import functools
import json
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, select

from prefixwall.approvals import rows as columns
from prefixwall.approvals.bodies import texts_of
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.decisions import DeniedPrefixError
from prefixwall.approvals.digests import shorten
from prefixwall.approvals.entries import (
    BLOCK_TOKENS,
    DENY_BODY,
    Change,
    Decision,
    Entry,
    Model,
    Owner,
    State,
)
from prefixwall.approvals.health import outdated_models, stopped_entries
from prefixwall.approvals.index import PrefixSet, StoredDigests
from prefixwall.approvals.pins import pin_of
from prefixwall.approvals.rows import denied_body, state_of, tokens_of
from prefixwall.config.publications import Publication
from prefixwall.errors import PrefixWallError
from prefixwall.store import tables
from prefixwall.store.tables import entries, models, sightings
from prefixwall.suggestions.savings import EntryTree, saved_by_entry, total_saved
from prefixwall.suggestions.tidying import EXPIRY_SECONDS

_ROWS_AT_ONCE = 2000
_MEASURING_SECONDS = 10
# A shorter denial would take unrelated entries with it.
_SHORTEST_DENIAL = 32
_SEALED = ("source", "outline", "text", "marks")


class Review(Catalogue):
    def entries(self, with_text: bool = False) -> list[Entry]:
        """Those that save most come first. A suggestion that would save nothing is left out."""
        self.wait_for_measures(_is_listed(), _MEASURING_SECONDS)
        return [e for e in self._entries(with_text) if e.state != State.SUGGESTED or e.saved_tokens]

    def entry(self, id: str) -> Entry:
        self.wait_for_measures(entries.c.id.startswith(_checked(id)), _MEASURING_SECONDS)
        with self.database.reading() as connection:
            row = _find(connection, id)
        for entry in self._entries(with_text=False):
            if entry.id == row.id:
                return self._with_text(entry, row)
        raise _unknown(row.id)

    def total_saving(self) -> int:
        """Prompt tokens that all servers have not had to compute, against a salt for each tenant.

        Beside the listed entries' figures, it has those of former entries, and the hits that other
        prompts got from the room that sharing left in the cache.
        """
        with self.database.reading() as connection:
            return total_saved(connection)

    def _entries(self, with_text: bool) -> list[Entry]:
        tree, counts = EntryTree(), ("sender", "is_trusted", "digests", "misses", "hit_blocks")
        wanted = [column for column in entries.c if with_text or column.name not in _SEALED]
        recent = select(*sightings.c[counts]).where(
            sightings.c.last_seen >= time.time() - EXPIRY_SECONDS
        )
        with self.database.reading() as connection:
            rows = connection.execute(select(*wanted).where(_is_listed())).all()
            served, stopped = connection.execute(select(models)).all(), stopped_entries(connection)
            states, saved = {row.id: state_of(row) for row in rows}, saved_by_entry(connection)
            for row in rows:
                is_public = states[row.id] is State.APPROVED
                tree.add_entry(row.id, shorten(row.digests), tokens_of(row), is_public)
            for sighting in connection.execute(recent.execution_options(yield_per=_ROWS_AT_ONCE)):
                tree.add_sighting(*sighting)
        by_id = {row.id: Model(row.name, row.adapter, row.tokenizer) for row in served}
        outdated, overlaps, listed = outdated_models(served), _Overlaps(rows), []
        public = {row.id: tokens_of(row) for row in rows if states[row.id] is State.APPROVED}
        for row in rows:
            state, tokens = states[row.id], tokens_of(row)
            figures = tree.figures(shorten(row.digests), tokens)
            is_outdated = row.fingerprint is None and row.model in outdated
            adds_nothing = tokens <= public.get(figures.parent or "", 0)
            if state is State.APPROVED:
                figures = figures._replace(saved_tokens=saved.get(row.id, 0))
            elif state is State.DENIED or is_outdated or row.fault or adds_nothing:
                figures = figures._replace(saved_tokens=0)
            is_config = state is State.APPROVED and not row.decision
            pin, pin_fault = pin_of(row)
            entry = Entry(
                row.id,
                state,
                by_id.get(row.model, Model("", "", "")),
                tokens,
                *figures,
                is_outdated,
                denial=overlaps.denial_of(row) if state is State.SUGGESTED else None,
                is_token_entry=row.fingerprint is None,
                is_measured=row.tokens is not None,
                name=row.name or "",
                owner=Owner.CONFIG if is_config else row.owner and Owner(row.owner),
                only=tuple((row.only_for or "").split()),
                tenant=row.tenant or "",
                stopped=stopped.get(row.id, ""),
                last_matched=row.last_matched and datetime.fromtimestamp(row.last_matched, UTC),
                pin=pin,
                pin_fault=pin_fault,
            )
            listed.append(self._with_text(entry, row) if with_text else entry)
        return sorted(listed, key=lambda entry: (-entry.saved_tokens, -entry.tenants, entry.id))

    def history(self, id: str) -> list[Decision]:
        log = tables.decisions
        query = select(log).where(log.c.entry.startswith(_checked(id))).order_by(log.c.id)
        with self.database.reading() as connection:
            return [
                Decision(
                    row.entry, row.action, row.decided_by, datetime.fromtimestamp(row.time, UTC)
                )
                for row in connection.execute(query)
            ]

    def approve(
        self,
        id: str,
        by: str,
        tokens: int | None = None,
        name: str | None = None,
        only: Sequence[str] | None = None,
        pin: bool | None = None,
    ) -> Change:
        """`only` limits it to the models and adapters that match one of these patterns."""
        with self.deciding(by) as (decider, connection):
            row = _find(connection, id)
            longest = tokens_of(row)
            blocks = (longest if tokens is None else tokens) // BLOCK_TOKENS
            if tokens is not None and not 0 < blocks * BLOCK_TOKENS <= longest:
                raise PrefixWallError(
                    f"--tokens must be from {BLOCK_TOKENS} to {longest} for {row.id}."
                )
            is_whole_suggestion = tokens is None and state_of(row) is State.SUGGESTED
            if is_whole_suggestion and (body := denied_body(connection, row.digests)):
                raise PrefixWallError(
                    f"All of {row.id} is the beginning of a request body that was denied, as entry "
                    f"{body}. If you know some or all of it to be public, say how many tokens."
                )
            if row.fingerprint is None:
                _check_token_entry(connection, row, only, pin)
                return decider.approve_tokens(row, blocks, name)
            if (text := columns.source_of(self.key, row)) is None:
                raise DeniedPrefixError(row.id)
            if blocks * BLOCK_TOKENS == longest:
                return decider.approve(text, Owner.REVIEW, name, only, pin)
            marks = columns.marks_of(row)[:blocks]
            if (cut := text.up_to(marks[-1], bool(row.tools_first))).is_empty:
                raise PrefixWallError(
                    f"The first {tokens} tokens hold none of its text. Take more."
                )
            known: dict[str, Any] = {"tools_first": row.tools_first}
            if row.marks is not None:
                known |= {"model": row.model, "tokens": len(marks) * BLOCK_TOKENS}
                known["marks"] = json.dumps(marks)
            return decider.approve(cut, Owner.REVIEW, name, only, pin, **known)

    def state(self, id: str) -> State:
        with self.database.reading() as connection:
            return state_of(_find(connection, id))

    def withdraw(self, id: str, by: str, seen_as: State | None = None) -> Change:
        """`seen_as` keeps one who means to end an approval from lifting a colleague's denial."""
        with self.deciding(by) as (decider, connection):
            row = _find(connection, id)
            if row.decision == State.DENIED and seen_as not in (None, State.DENIED):
                raise PrefixWallError(
                    f"{row.id} has just been denied by someone else, so nothing was withdrawn. "
                    f"See `prefixwall prefixes show {row.id}`."
                )
            return decider.withdraw(row)

    def deny(self, id: str, by: str) -> Change:
        with self.deciding(by) as (decider, connection):
            return decider.deny(_find(connection, id))

    def deny_body(self, publication: Publication, by: str) -> Change:
        texts = texts_of(publication.route, publication.body)
        if len(texts) > 1:
            raise PrefixWallError(
                f"{publication.file}: it has several prompts. Deny one at a time."
            )
        if not texts or not (texts[0].tools or len(texts[0].words.strip()) >= _SHORTEST_DENIAL):
            raise PrefixWallError(
                f"{publication.file}: not denied: it begins with less than {_SHORTEST_DENIAL} "
                "characters of text."
            )
        with self.deciding(by) as (decider, _):
            return decider.deny_text(texts[0], DENY_BODY)

    def _with_text(self, entry: Entry, row: Row[Any]) -> Entry:
        if (source := columns.source_of(self.key, row)) is None:
            return dataclasses.replace(entry, text=columns.decoded_text_of(self.key, row))
        shown = source.shown(bool(row.tools_first))
        # The last piece also has the text past the last whole block.
        ends = pairwise([0, *columns.marks_of(row)[:-1], len(shown)])
        pieces = tuple(shown[start:end] for start, end in ends)
        return dataclasses.replace(entry, text=pieces, source=source)


class _Overlaps:
    def __init__(self, rows: Sequence[Row[Any]]) -> None:
        self._rows, self._denied = rows, _set_of(rows, State.DENIED)

    @functools.cached_property
    def _approved(self) -> PrefixSet:
        return _set_of(self._rows, State.APPROVED)

    def denial_of(self, row: Row[Any]) -> tuple[str, int] | None:
        blocks, denial = self._denied.longest_match(StoredDigests(row.digests))
        if blocks and blocks > self._approved.longest_match(StoredDigests(row.digests))[0]:
            return denial, tokens_of(row) * blocks // row.blocks // BLOCK_TOKENS * BLOCK_TOKENS
        return None


def _set_of(rows: Sequence[Row[Any]], state: State) -> PrefixSet:
    return PrefixSet((row.digests, row.id) for row in rows if state_of(row) is state)


def _is_listed() -> ColumnElement[bool]:
    unexpired = entries.c.suggested & (entries.c.last_seen >= time.time() - EXPIRY_SECONDS)
    is_decided = entries.c.decision.is_not(None) & (entries.c.blocks > 0)
    return is_decided | columns.is_public() | unexpired


def _check_token_entry(
    connection: Connection, row: Row[Any], only: Sequence[str] | None, pin: bool | None
) -> None:
    if only or pin:
        option = "--only" if only else "--pin"
        raise PrefixWallError(f"{row.id} is of one model's tokens, so {option} cannot apply to it.")
    if row.model in outdated_models(connection.execute(select(models)).all()):
        raise PrefixWallError(
            f"{row.id} was counted with a tokenizer that its model no longer has, so no request "
            "would match it. Approve the same text once it is suggested again."
        )


def _checked(id: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{1,12}", id := id.strip().lower()):
        raise PrefixWallError(
            "That is not an entry's id. Take one from `prefixwall prefixes list`."
        )
    return id


def _find(connection: Connection, id: str) -> Row[Any]:
    id = _checked(id)
    query = select(entries).where(entries.c.id.startswith(id), _is_listed())
    rows = connection.execute(query.limit(2)).all()
    if len(rows) > 1:
        raise PrefixWallError(f"Several entries' ids begin with {id}. Type more of it.")
    if not rows:
        raise _unknown(id)
    return rows[0]


def _unknown(id: str) -> PrefixWallError:
    return PrefixWallError(
        f"No entry has the id {id}. It may have expired; see `prefixwall prefixes list`."
    )

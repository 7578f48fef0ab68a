"""Keeps entries' tokens in step with the template, and tells the database what this server found.

No request waits for it. Nothing that it writes makes a token public, but for a recovered source.
"""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Executable, Row, func, select, update

from prefixwall.approvals import rows
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.digests import TOKEN_BYTES, entry_id, unpack
from prefixwall.approvals.entries import State
from prefixwall.approvals.health import stopped_entries
from prefixwall.approvals.shelf import Shelf
from prefixwall.approvals.text import TOKENS, Text
from prefixwall.engines.catalogue_link import CatalogueLink
from prefixwall.engines.measuring import marks_for
from prefixwall.engines.template import Template
from prefixwall.errors import PrefixWallError
from prefixwall.logs import log_error
from prefixwall.store import tables
from prefixwall.store.changes import storable
from prefixwall.store.tables import entries

REPORT_SECONDS = 10
# How long `list` shows a file after the last config that listed it has gone.
_LEASE_SECONDS = 3 * REPORT_SECONDS
# The event loop may end a sleep a millisecond early.
_TIMER_SLACK_SECONDS = 0.002
# Raw prompts can match the first entries while the others are still being derived.
_DERIVED_AT_ONCE = 100
# A published body with no user turn ended in the header of a reply, which no request has there.
_LOST_CHARACTERS = 24
_TOO_SHORT = "it comes to less than one block of tokens"
_REFUSED = "the server's template or length limit refuses it"
_OTHER_DAY = "it is of tokens that hold an earlier date"


class Measure(NamedTuple):
    packed: bytes
    # In whole blocks.
    tokens: int
    fault: str | None


class Upkeep:
    def __init__(self, link: CatalogueLink) -> None:
        self._link, self._served = link, link.served
        self._template = Template(link.renderings.render, link.served.decode)
        # Why each entry that has stopped matching has.
        self.stopped: dict[str, str] = {}
        # By fingerprint.
        self.measures: dict[str, Measure] = {}
        self._deriving, self._writing = asyncio.Lock(), asyncio.Lock()
        self._derived: Shelf | None = None
        self._next_report = -math.inf
        self._catalogue: Catalogue | None = None
        self._model_id = ""
        self._asked: float | None = None
        # So that two models on one database do not keep overwriting each other's figures.
        self._written: dict[str, tuple[int, str | None]] = {}
        self._tried_to_recover: set[str] = set()
        # The token entry that has denied a text, by fingerprint. It holds after the date changes.
        self._denied_by: dict[str, str] = {}
        self._recalled: Catalogue | None = None

    async def start(self) -> None:
        await self._has_template_changed()
        self._link.tools_first = self._template.has_tools_first
        self._link.prints_date = self._template.prints_date

    async def watch_template(self) -> None:
        """A date changes as a second begins."""
        await asyncio.sleep(1 - time.time() % 1 + _TIMER_SLACK_SECONDS)
        await self.follow_template()

    async def follow_template(self) -> None:
        """It needs no database, so a stalled one cannot keep yesterday's date in force."""
        link = self._link
        if await self._has_template_changed():
            link.renderings.forget()
            # Requests derive what they need meanwhile. No template changes a raw prompt.
            derived = self._derived.entries if self._derived else ()
            raw = {each.fingerprint for each in derived if each.text.is_raw}
            link.usual_tokens = {key: each for key, each in link.usual_tokens.items() if key in raw}
            self.measures, self._derived = {}, None
            self._tried_to_recover = set()

    async def derive(self) -> None:
        link = self._link
        async with self._deriving:
            if (shelf := link.shelf) is None or shelf is self._derived:
                return
            if shelf.view.denied_tokens and not await self._recall_denials(shelf.view.catalogue):
                return
            before, measures = self.measures, dict[str, Measure]()
            for entry in shelf.entries:
                known = before.get(entry.fingerprint)
                measures[entry.fingerprint] = await self.measure(shelf, entry.text, known)
                if not known and len(measures) % _DERIVED_AT_ONCE == 0:
                    link.usual_tokens = {**link.usual_tokens, **_tokens(measures)}
            link.usual_tokens = _tokens(measures)
            if self.measures is before:
                self.measures, self._derived, self._next_report = measures, shelf, -math.inf

    async def measure(self, shelf: Shelf, text: Text, known: Measure | None = None) -> Measure:
        try:
            packed = known.packed if known else await self._link.renderings.usual(text)
            denial = self._token_denial_of(shelf, text, packed)
            if packed and text.is_raw and text.conversation[0].kind == TOKENS:
                decoded = self._served.decode(unpack(packed))
                denials = shelf.view.denials.items()
                denial = next((id for id, outline in denials if outline.is_in(decoded)), denial)
        except Exception as error:
            log_error(error)
            packed, denial = b"", None
        if denial and not text.tenant:
            return Measure(packed, 0, f"{rows.DENIED_AS_TOKENS} by entry {denial}")
        tokens = self._served.whole_blocks(packed)
        return Measure(packed, tokens, None if tokens else _TOO_SHORT if packed else _REFUSED)

    async def write_down(self, at_once: bool = False) -> None:
        """A failure is the follower's to report. All of this is tried again."""
        async with self._writing:
            replica, shelf = self._link.replica, self._link.shelf
            if not (replica and shelf) or replica.fault:
                return
            with contextlib.suppress(PrefixWallError):
                if at_once or time.monotonic() >= self._next_report:
                    self._next_report = time.monotonic() + REPORT_SECONDS
                    await self._report(shelf)
                if (asked := replica.measures_asked) != self._asked:
                    # One from before this process began was for the servers of that time.
                    if asked and time.time() - asked < _LEASE_SECONDS:
                        await self._measure_waiting(shelf)
                    self._asked = asked

    def _token_denial_of(self, shelf: Shelf, text: Text, packed: bytes) -> str | None:
        if not (denied := shelf.view.denied_tokens):
            return None
        fingerprint = shelf.view.catalogue.key.fingerprint(text)
        if denial := shelf.token_denial_of(packed):
            self._denied_by[fingerprint] = denial
        denial = self._denied_by.get(fingerprint)
        return denial if denial and denial in map(entry_id, denied) else None

    async def _recall_denials(self, catalogue: Catalogue) -> bool:
        """What servers found before this one started. It is read once."""
        if catalogue is not self._recalled:
            is_denied = entries.c.fault.startswith(rows.DENIED_AS_TOKENS)
            query = select(entries.c.fingerprint, entries.c.fault).where(is_denied)
            with contextlib.suppress(PrefixWallError):
                for row in await asyncio.to_thread(_read, catalogue, query):
                    self._denied_by[row.fingerprint] = row.fault.rpartition(" ")[2]
                self._recalled = catalogue
        return catalogue is self._recalled

    async def _has_template_changed(self) -> bool:
        try:
            return await self._template.has_changed()
        except Exception as error:
            log_error(error)
            return False

    async def _report(self, shelf: Shelf) -> None:
        catalogue, link = shelf.view.catalogue, self._link
        matched, missed = link.matched, link.missed
        link.matched, link.missed = set(), set()
        await asyncio.to_thread(self._renew, shelf, matched, missed)
        light = entries.c["id", "fingerprint", "tokens", "fault", "tools_first"]
        query = select(*light, entries.c.marks.is_(None).label("is_new")).where(rows.is_public())
        texts = {entry.fingerprint: entry.text for entry in shelf.entries}
        for row in await asyncio.to_thread(_read, catalogue, query):
            if row.fingerprint is None:
                await self._recover(shelf, row.id)
            elif row.fingerprint in texts and (measure := self.measures.get(row.fingerprint)):
                differs = (row.tokens, row.fault, row.tools_first) != (
                    *measure[1:],
                    link.tools_first,
                )
                if row.is_new or (differs and self._written.get(row.id) != measure[1:]):
                    text = texts[row.fingerprint]
                    await asyncio.to_thread(self._write_measure, catalogue, row.id, text, measure)
                self._written[row.id] = measure.tokens, measure.fault
        self.stopped = await asyncio.to_thread(_stopped, catalogue)

    def _renew(self, shelf: Shelf, matched: set[str], missed: set[str]) -> None:
        catalogue, now = shelf.view.catalogue, time.time()
        self._model_id, database = catalogue.note_model(self._served.base), catalogue.database
        with database.writing() as connection:
            if catalogue is not self._catalogue:
                connection.execute(update(tables.catalogue).values(tools_first=shelf.tools_first))
            # In one order on every replica, so that two transactions cannot wait for each other.
            for id in sorted(matched | missed):
                column = "last_matched" if id in matched else "last_missed"
                connection.execute(update(entries).where(entries.c.id == id).values({column: now}))
        self._catalogue, lease = catalogue, {"listed_until": now + _LEASE_SECONDS}
        for entry, file in {**shelf.listed, **shelf.withdrawn}.items():
            named = lease | {"name": func.coalesce(entries.c.name, storable(file.stem))}
            this = entries.c.fingerprint == entry.fingerprint
            undenied = entries.c.decision.is_distinct_from(State.DENIED)
            with database.writing() as connection:
                if connection.execute(update(entries).where(this, undenied).values(named)).rowcount:
                    continue
                if not rows.denial_of(connection, catalogue.key, entry.text):
                    values = rows.text_row(catalogue.key, entry.text, shelf.tools_first) | lease
                    row = database.insert(entries).values(**values, name=storable(file.stem))
                    connection.execute(row.on_conflict_do_nothing())

    async def _measure_waiting(self, shelf: Shelf) -> None:
        catalogue = shelf.view.catalogue
        waiting = entries.c.source.is_not(None) & entries.c.marks.is_(None)
        ids = await asyncio.to_thread(_read, catalogue, select(entries.c.id).where(waiting))
        # Each process takes them in an order of its own, and passes over what another has done.
        for (id,) in sorted(ids, key=hash):
            for row in await self._whole_rows(catalogue, waiting & (entries.c.id == id)):
                if text := rows.source_of(catalogue.key, row):
                    measure = await self.measure(shelf, text)
                    await asyncio.to_thread(self._write_measure, catalogue, id, text, measure)

    def _write_measure(self, catalogue: Catalogue, id: str, text: Text, measure: Measure) -> None:
        tools_first, tokens = self._link.tools_first, measure.tokens
        whole = unpack(measure.packed[: tokens * TOKEN_BYTES])
        values = rows.placed(catalogue.key.digests(text.stream(tools_first), text.tenant)) | {
            "model": self._model_id,
            "tools_first": tools_first,
            "tokens": tokens,
            "fault": measure.fault,
            "marks": json.dumps(marks_for(text, tools_first, whole, self._served.decode)),
        }
        # A suggestion's marks never move, since an operator may be choosing a cut by them.
        may_change = entries.c.marks.is_(None) | rows.is_public()
        this = update(entries).where(entries.c.id == id, entries.c.source.is_not(None), may_change)
        _write(catalogue, this.values(values))

    async def _recover(self, shelf: Shelf, id: str) -> None:
        """Gives a token entry the text that renders to it, if that is plain system text."""
        catalogue, this = shelf.view.catalogue, entries.c.id == id
        if id in self._tried_to_recover:
            return
        same = select(tables.models.c.id).where(
            tables.models.c.tokenizer == self._served.base.tokenizer
        )
        for row in await self._whole_rows(catalogue, this & entries.c.model.in_(same)):
            stored = "".join(rows.decoded_text_of(catalogue.key, row))
            today = self._template.as_of_today(stored)
            if (text := self._template.source_of(today)) and await self._gives(shelf, text, today):
                await asyncio.to_thread(_recover, catalogue, id, text)
            else:
                fault = None if today == stored else _OTHER_DAY
                marking = update(entries).where(this, entries.c.fingerprint.is_(None))
                await asyncio.to_thread(_write, catalogue, marking.values(fault=fault))
        self._tried_to_recover.add(id)

    async def _gives(self, shelf: Shelf, text: Text, rendered: str) -> bool:
        measure = await self.measure(shelf, text)
        needed = rendered if text.cut else rendered[:-_LOST_CHARACTERS]
        return not measure.fault and self._served.decode(unpack(measure.packed)).startswith(needed)

    async def _whole_rows(
        self, catalogue: Catalogue, which: ColumnElement[bool]
    ) -> Sequence[Row[Any]]:
        return await asyncio.to_thread(_read, catalogue, select(entries).where(which))


def _tokens(measures: dict[str, Measure]) -> dict[str, bytes]:
    return {fingerprint: each.packed for fingerprint, each in measures.items() if not each.fault}


def _read(catalogue: Catalogue, query: Executable) -> Sequence[Row[Any]]:
    with catalogue.database.reading() as connection:
        return connection.execute(query).all()


def _write(catalogue: Catalogue, statement: Executable) -> None:
    with catalogue.database.writing() as connection:
        connection.execute(statement)


def _stopped(catalogue: Catalogue) -> dict[str, str]:
    with catalogue.database.reading() as connection:
        return stopped_entries(connection)


def _recover(catalogue: Catalogue, id: str, text: Text) -> None:
    with catalogue.deciding("(upgrade)") as (decider, _):
        decider.recover(id, text)

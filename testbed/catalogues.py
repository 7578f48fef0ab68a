"""Fills a catalogue as replicas would, with a tokenizer that has a token for every four bytes.

The token entries of database format 2 were made with one token for each character.
"""

import json
import time
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select, update

from prefixwall.approvals import rows
from prefixwall.approvals.bodies import texts_of
from prefixwall.approvals.digests import TOKEN_BYTES, PrefixDigests, entry_id, pack
from prefixwall.approvals.entries import BLOCK_TOKENS, Model
from prefixwall.approvals.replica import Replica
from prefixwall.approvals.shelf import Shelf
from prefixwall.approvals.text import BLOCK_BYTES, SYSTEM, Part, Text
from prefixwall.config.publications import Publication
from prefixwall.config.secret import Secret
from prefixwall.store.follower import DatabaseFollower
from prefixwall.store.tables import entries, metadata
from prefixwall.suggestions.counting import Sighting
from prefixwall.suggestions.recorder import Recorder

MODEL = Model("small-model", "", "letters")
SECRET = Secret(b"This secret guards nothing at all.")
_LABEL_BYTES = len(Part(SYSTEM, "").labelled().encode()) - 1


def blocks(names):
    """System text with one block for each character of `names`. The first holds the label too."""
    return "".join(name * BLOCK_BYTES for name in names)[_LABEL_BYTES:]


def text_of(preamble):
    """System text that ends with its last whole block. A `Text` is left as it is."""
    if isinstance(preamble, Text):
        return preamble
    return Text((Part(SYSTEM, preamble),), cut="system")


def body(*turns, **fields):
    """A file with a chat request. A turn is a role and its content, or just system text."""
    pairs = (("system", turn) if isinstance(turn, str) else turn for turn in turns)
    messages = [{"role": role, "content": content} for role, content in pairs]
    return Publication(Path("prompt.json"), ({"messages": messages} if turns else {}) | fields)


def text_in(publication):
    [text] = texts_of(publication.route, publication.body)
    return text


def token_blocks(names):
    """As `blocks`, for a token entry."""
    return "".join(name * BLOCK_TOKENS for name in names)


def packed(text):
    return pack([*map(ord, text[: len(text) // BLOCK_TOKENS * BLOCK_TOKENS])])


def by_text(catalogue):
    """The entries that have text, each under the `names` that it was made from."""
    return {_names(entry): entry for entry in catalogue.entries(with_text=True) if entry.text}


def _names(entry):
    if entry.source is None:
        return "".join(block[0] for block in entry.text)
    words = entry.source.words
    return words[:1] + words[BLOCK_BYTES - _LABEL_BYTES :: BLOCK_BYTES]


def suggest(catalogue, replica, names):
    """Three tenants send it. Returns its id."""
    replica.send([f"{names} sender {number}" for number in range(3)], blocks(names))
    return by_text(catalogue)[names].id


def add_token_entry(catalogue, text, decision=None, model=MODEL):
    """A row as format 2 left it, for a rendered `text`. Returns its id."""
    key, model_id = catalogue.key, catalogue.note_model(model)
    digests = PrefixDigests(key.seed(model), packed(text)).joined()
    id, tokens = entry_id(digests), len(packed(text)) // TOKEN_BYTES
    pieces = [text[start : start + BLOCK_TOKENS] for start in range(0, tokens, BLOCK_TOKENS)]
    values = {"model": model_id, "tokens": tokens, "decision": decision, "suggested": not decision}
    values["text"] = None if decision == "denied" else key.seal(pieces, id)
    with catalogue.deciding("format 2") as (_, connection):
        connection.execute(entries.insert().values(rows.new_row(id, digests, **values)))
    return id


def lease(catalogue, publication, seconds=600):
    """Gives a file the row that a server which lists it would. Returns its id."""
    listed = {"listed_until": time.time() + seconds}
    values = rows.text_row(catalogue.key, text_in(publication), tools_first=False) | listed
    row = catalogue.database.insert(entries).values(values)
    with catalogue.database.writing() as connection:
        connection.execute(row.on_conflict_do_update(index_elements=["id"], set_=listed))
    return values["id"]


def stored_bytes(catalogue):
    """Every value in the database, joined."""
    with catalogue.database.reading() as connection:
        found = [
            row for table in metadata.sorted_tables for row in connection.execute(table.select())
        ]
    return b"".join(
        value if isinstance(value, bytes) else str(value).encode() for row in found for value in row
    )


class Match(NamedTuple):
    """What a replica knows of a prompt."""

    approved_tokens: int = 0
    entry: str = ""
    is_denied: bool = False


class FakeReplica:
    """The real `Replica`, `Shelf` and `Recorder`, driven by hand and with no engine."""

    def __init__(self, url, secret, model=MODEL, suggest_after=3, publications=(), measures=True):
        """If it `measures`, it does so for each new suggestion, as a server does when asked."""
        self.model, self.publications, self._measures = model, publications, measures
        self.follower = DatabaseFollower(url, secret.derive)
        self.replica = Replica(self.follower, secret)
        self.follower.refresh()
        self.recorder = Recorder(self.replica, lambda: suggest_after)

    def send(self, tenants, preamble, is_trusted=True, hit_blocks=0, flush=True):
        """Each tenant sends it once. With `hit_blocks` of None, all of it was cached."""
        for tenant in tenants:
            sighting = Sighting(tenant, is_trusted, text_of(preamble), tools_first=False)
            sighting.hit_blocks = hit_blocks or 0
            self.recorder.add(sighting, is_cold=hit_blocks is not None)
        if flush:
            self.recorder.flush()
            if self._measures and not (self.replica.fault or self.recorder.fault):
                self.measure()

    def measure(self):
        catalogue = self.replica.view.catalogue
        waiting = select(entries).where(entries.c.source.is_not(None), entries.c.marks.is_(None))
        model = catalogue.note_model(self.model)
        with catalogue.database.writing() as connection:
            for row in connection.execute(waiting).all():
                stream = rows.source_of(catalogue.key, row).stream(tools_first=False)
                ends = range(BLOCK_BYTES, len(stream) + 1, BLOCK_BYTES)
                marks = [len(stream[:end].decode(errors="ignore")) for end in ends]
                this = update(entries).where(entries.c.id == row.id)
                tokens = len(marks) * BLOCK_TOKENS
                connection.execute(this.values(model=model, tokens=tokens, marks=json.dumps(marks)))

    def shelf(self):
        """After one more read. None if it shares nothing."""
        self.follower.refresh()
        view = self.replica.view
        return view and Shelf(view, self.publications, self.model, tools_first=False)

    def match(self, prompt):
        """Token entries take a string for the whole rendering, and others for the system text."""
        if (shelf := self.shelf()) is None:
            return None
        view, model, text = shelf.view, self.model, text_of(prompt)
        index = shelf.by_text((model.adapter or model.name,))
        tokens = packed(prompt if isinstance(prompt, str) else text.words)
        digests = PrefixDigests(view.catalogue.key.seed(model), tokens)
        approved, entry = view.approved_tokens.longest_match(digests)
        if found := index.longest_match(text.stream(tools_first=False)):
            approved, entry = found[0] // BLOCK_BYTES, found[1].id
        denial = view.denial_of(text) or shelf.token_denial_of(tokens)
        is_denied = bool(denial) or shelf.has_unreadable_denial
        return Match(approved * BLOCK_TOKENS, entry, is_denied)

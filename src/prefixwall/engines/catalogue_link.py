"""An API process's link to the catalogue that its config names: what of a prompt is approved?"""

import asyncio
import contextlib
import hashlib
import json
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prefixwall.approvals.bodies import Sent, usual_form
from prefixwall.approvals.catalogue import prepare
from prefixwall.approvals.digests import TOKEN_BYTES, PrefixDigests, pack
from prefixwall.approvals.drafts import shape_for
from prefixwall.approvals.entries import BLOCK_TOKENS, Model
from prefixwall.approvals.replica import Approved, Replica, View
from prefixwall.approvals.shelf import Names, Shelf
from prefixwall.approvals.text import BLOCK_BYTES
from prefixwall.config.secret import Secret
from prefixwall.core.rule import Requester, Sharing
from prefixwall.engines.renderings import Render, Renderings, common_tokens
from prefixwall.store.database import Database, DatabaseError
from prefixwall.store.follower import DatabaseFollower
from prefixwall.tenants.deployment import Deployment, LiveDeployment

# How long start-up waits for the first read. After that it serves, and shares nothing until then.
_FIRST_READ_SECONDS = 10

logger = logging.getLogger("prefixwall")


class Prompt(NamedTuple):
    # Up to the first image or other input that is not a token.
    tokens: Sequence[int]
    # The name of a LoRA adapter, or "".
    adapter: str = ""


class Match(NamedTuple):
    """How many of a prompt's leading tokens are approved, and through which entry."""

    tokens: int = 0
    entry: str = ""


class ServedModel:
    """A model in the catalogue's terms, which are the same whatever engine serves it."""

    def __init__(self, names: Names, tokenizer: Any, block_tokens: int) -> None:
        """`tokenizer` may be None. It is used from other threads."""
        vocabulary = sorted(tokenizer.get_vocab().items()) if tokenizer else []
        fingerprint = hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]
        self.names, self.base = names, Model(names[0], "", fingerprint)
        self.block_tokens, self._tokenizer = block_tokens, tokenizer

    def model_of(self, prompt: Prompt) -> Model:
        return self.base._replace(adapter=prompt.adapter) if prompt.adapter else self.base

    def names_for(self, prompt: Prompt) -> Names:
        return (prompt.adapter,) if prompt.adapter else self.names

    def whole_blocks(self, packed: bytes) -> int:
        """Its tokens, in blocks of the engine's that the catalogue can name too."""
        size = math.lcm(self.block_tokens, BLOCK_TOKENS)
        return len(packed) // TOKEN_BYTES // size * size

    def decode(self, tokens: Sequence[int]) -> str:
        if not self._tokenizer:
            return "".join(f"{token} " for token in tokens)
        decoded = self._tokenizer.decode(list(tokens), skip_special_tokens=False)
        # Mistral's own tokenizers leave SentencePiece's sign for a space.
        return str(decoded).replace("\u2581", " ")


class CatalogueLink:
    """With no `database` in the config it uses a temporary one, which `publish` writes to."""

    def __init__(
        self, live: LiveDeployment, served: ServedModel, render: Render, server_id: str
    ) -> None:
        """`server_id` is random, and the same for all API processes of one server."""
        self._live, self.served = live, served
        name = live.current.directory.secret.derive("temporary database", server_id)[:16].hex()
        self._temporary = Path(tempfile.gettempdir(), f"prefixwall-{name}")
        self._file = self._temporary / "prefixwall.db"
        self.renderings = Renderings(render, served.decode)
        # Upkeep sets these three. The last has each public text's usual tokens, by fingerprint.
        self.tools_first = self.prints_date = False
        self.usual_tokens: Mapping[str, bytes] = {}
        # The entries that requests have matched, and missed, since Upkeep last took them.
        self.matched, self.missed = set[str](), set[str]()
        self._shelf: Shelf | None = None
        self.replica: Replica | None = None
        self._of_temporary: DatabaseFollower | None = None

    @property
    def is_temporary(self) -> bool:
        return self._live.current.directory.stored is None

    @property
    def view(self) -> View | None:
        """None if nothing may be shared, as when the config names a database not yet read."""
        replica = self.replica
        return replica.view if replica and replica.follower is self._follower() else None

    @property
    def shelf(self) -> Shelf | None:
        view, files, shelf = self.view, self._live.current.publications, self._shelf
        if view is None:
            return None
        if shelf is None or shelf.view is not view or shelf.publications is not files:
            model, facts = self.served.base, (self.tools_first, self.prints_date)
            shelf = self._shelf = Shelf(view, files, model, *facts)
        return shelf

    async def look_up(
        self, requester: Requester, sent: Sent | None, prompt: Prompt, tenant: str = ""
    ) -> Match:
        """What the prompt has in common with a rendering of approved text. It is so on return.

        The text is that for `tenant` alone or, without one, for everyone. A request's text only
        chooses the entry. Its tokens are compared, and never trusted.
        """
        names = self.served.names_for(prompt)
        while (shelf := self.shelf) and shelf.has_entries(tenant):
            packed, match = pack(prompt.tokens), Match()
            stream = sent.text.stream(shelf.tools_first) if sent else b""
            if sent and (found := shelf.by_text(names, tenant).longest_match(stream)):
                length, entry = found
                rendered = await self._rendered(entry, length, sent, requester)
                if self.shelf is not shelf:
                    continue
                if tenant or not self._may_be_denied(shelf, entry.fingerprint, rendered):
                    match = Match(common_tokens(rendered, packed), entry.id)
                if length == len(entry.stream(shelf.tools_first)):
                    if 2 * match.tokens * TOKEN_BYTES > len(rendered):
                        self.matched.add(entry.id)
                    elif requester.sharing is Sharing.FULL and prompt.tokens:
                        self.missed.add(entry.id)
            return max(match, self.look_up_tokens(shelf, prompt, packed, tenant), key=_blocks)
        return Match()

    def look_up_tokens(self, shelf: Shelf, prompt: Prompt, packed: bytes, tenant: str) -> Match:
        """Finds raw prompts, text that a client has rendered itself, and token entries."""
        match, view = Match(), shelf.view
        index = shelf.by_tokens(self.served.names_for(prompt), self.usual_tokens, tenant)
        if found := index.longest_match(packed):
            match = Match(found[0] // TOKEN_BYTES, found[1].id)
        if view.approved_tokens and not tenant:
            seed = view.catalogue.key.seed(self.served.model_of(prompt))
            blocks, id = view.approved_tokens.longest_match(PrefixDigests(seed, packed))
            match = max(match, Match(blocks * BLOCK_TOKENS, id), key=_blocks)
        return match

    async def reconcile(self, deployment: Deployment) -> list[str]:
        replica = self.replica
        # A cleaner of old files may have taken the temporary database. Another process may then
        # have made a new one, which this replica refuses.
        is_lost = (
            self.is_temporary and replica and (replica.view is None or not self._file.exists())
        )
        if replica is None or replica.follower is not self._follower() or is_lost:
            if replica and self.is_temporary and not self._of_temporary:
                logger.warning("The config has no database, so no approval or denial applies.")
            self.close(keeps_files=self.is_temporary)
            secret = deployment.directory.secret
            follower = self._follower() or await asyncio.to_thread(self._follow_temporary, secret)
            replica = self.replica = Replica(follower, secret)
            deadline = time.monotonic() + _FIRST_READ_SECONDS
            while time.monotonic() < deadline and not (replica.view or replica.has_failed):
                await asyncio.sleep(0.01)
        return [] if replica.view else ["Nothing is shared, as the catalogue cannot be read."]

    def close(self, keeps_files: bool = False) -> None:
        if self.replica:
            self.replica.close()
        if self._of_temporary:
            self._of_temporary.stop()
            if not keeps_files:
                shutil.rmtree(self._temporary, ignore_errors=True)
        self.replica = self._of_temporary = None

    async def _rendered(
        self, entry: Approved, common_bytes: int, sent: Sent, requester: Requester
    ) -> bytes:
        """The entry's tokens in the request's form, as far as the request follows it."""
        text, usual = entry.text, self.usual_tokens.get(entry.fingerprint)
        is_usual = shape_for(text, sent.text) == shape_for(text, text)
        if usual and is_usual and sent.form == usual_form(text):
            return usual
        # No further, or a short request could have a long entry rendered again and again.
        blocks = common_bytes // BLOCK_BYTES + 1
        if blocks * BLOCK_BYTES < len(entry.stream(self.tools_first)):
            text = text.first_blocks(blocks, self.tools_first)
        is_opening = not (entry.text.conversation or entry.text.options)
        owner = requester.preamble_owner if is_opening else requester.namespace
        return await self.renderings.of_entry((entry.fingerprint, blocks), text, sent, owner)

    def _may_be_denied(self, shelf: Shelf, fingerprint: str, rendered: bytes) -> bool:
        """A denied token entry is of one rendering, and a switch must not get round it."""
        if not shelf.view.denied_tokens:
            return False
        usual = self.usual_tokens.get(fingerprint)
        return not usual or any(map(shelf.token_denial_of, (usual, rendered)))

    def _follower(self) -> DatabaseFollower | None:
        stored = self._live.current.directory.stored
        return stored.follower if stored else self._of_temporary

    def _follow_temporary(self, secret: Secret) -> DatabaseFollower:
        # The folder's name follows from the secret, so no other user can have made it first.
        self._temporary.mkdir(0o700, exist_ok=True)
        # Another API process may be at it too. The replica tries again, and reports any fault.
        database = Database(url := f"sqlite:///{self._file}")
        with contextlib.closing(database), contextlib.suppress(DatabaseError):
            prepare(database, secret)
        self._of_temporary = DatabaseFollower(url, secret.derive)
        self._of_temporary.start()
        return self._of_temporary


def _blocks(match: Match) -> int:
    return match.tokens // BLOCK_TOKENS

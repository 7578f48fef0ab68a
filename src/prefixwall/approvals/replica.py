"""An API process's copy of the catalogue. The database's follower keeps it fresh."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, func, select

from prefixwall.approvals import rows
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.denials import Outline
from prefixwall.approvals.digests import DIGEST_BYTES, PrefixDigests, entry_id, split
from prefixwall.approvals.entries import PIN, Model, State
from prefixwall.approvals.index import PrefixSet
from prefixwall.approvals.text import Text
from prefixwall.config.secret import Secret
from prefixwall.store import tables
from prefixwall.store.database import DatabaseError, UnusableDatabaseError
from prefixwall.store.follower import DatabaseFollower
from prefixwall.store.tables import decisions, entries, models

_IDS_AT_ONCE = 500
_DENIED_TOKENS = (entries.c.decision == State.DENIED) & entries.c.fingerprint.is_(None)
_MODELS_DENIED = select(models.c.name, models.c.adapter, models.c.tokenizer).where(
    models.c.id.in_(select(entries.c.model).where(_DENIED_TOKENS))
)
_DECIDED = select(*entries.c["id", "decision", "fingerprint", "only_for"]).where(
    entries.c.decision.is_not(None)
)
_PINNED_AT = select(func.max(decisions.c.id)).where(
    decisions.c.entry == entries.c.id, decisions.c.action == PIN
)
_PINNED = (
    select(entries.c.id)
    .where(entries.c.decision == State.APPROVED, entries.c.is_pinned.is_(True))
    .order_by(_PINNED_AT.scalar_subquery(), entries.c.id)
)

logger = logging.getLogger("prefixwall")


class _Decided(NamedTuple):
    id: str
    decision: str
    fingerprint: str
    only_for: str | None


class Approved:
    def __init__(self, id: str, fingerprint: str, text: Text, only: str | None = None) -> None:
        self.id, self.fingerprint, self.text = id, fingerprint, text
        self.only = tuple((only or "").split())
        self.stream = functools.cache(text.stream)


class View(NamedTuple):
    catalogue: Catalogue
    approved: tuple[Approved, ...]
    denials: Mapping[str, Outline]
    # The fingerprints of texts that have been taken back while a config lists them.
    withdrawn: frozenset[str]
    # The rest is of token entries. A denied one is known by its last digest.
    approved_tokens: PrefixSet
    denied_tokens: frozenset[bytes]
    models_with_denials: frozenset[Model]
    # The ids of the pinned entries, the earliest pin first.
    pinned: tuple[str, ...] = ()

    @property
    def has_denials(self) -> bool:
        return bool(self.denials or self.denied_tokens)

    def denial_of(self, text: Text) -> str | None:
        return next((id for id, outline in self.denials.items() if outline.covers(text)), None)

    def token_denial_of(self, model: Model, packed: bytes) -> str | None:
        """The token entry that denies a prompt, under any model name or adapter."""
        for other in self.models_with_denials:
            if other.tokenizer == model.tokenizer:
                theirs = PrefixDigests(self.catalogue.key.seed(other), packed)
                if found := self.denied_tokens.intersection(split(theirs.joined())):
                    return entry_id(min(found))
        return None


class Replica:
    def __init__(self, follower: DatabaseFollower, secret: Secret) -> None:
        self.follower, self._secret = follower, secret
        self._fault = ""
        self._view: View | None = None
        self._catalogue: Catalogue | None = None
        # The catalogue's own revision that the view was built from.
        self._revision: int | None = None
        # What each decided row holds. A token entry has only its digests.
        self._known: dict[_Decided, Approved | Outline | bytes | None] = {}
        self.measures_asked: float | None = None
        follower.copies += (self,)
        follower.wake()

    @property
    def fault(self) -> str:
        return self.follower.fault or self._fault

    @property
    def has_failed(self) -> bool:
        return self.follower.has_tried.is_set() and bool(self.fault)

    @property
    def view(self) -> View | None:
        """None if nothing may be shared."""
        return self._view if self.follower.is_fresh else None

    def close(self) -> None:
        self.follower.copies = tuple(each for each in self.follower.copies if each is not self)

    def read(self, connection: Connection, revision: int) -> bool:
        """A catalogue that cannot be opened must hold up no revocation."""
        fault = ""
        try:
            self._read(connection, self._catalogue or self._open())
        except UnusableDatabaseError as error:
            fault, self._view, self._revision = str(error), None, None
        if fault and fault != self._fault:
            logger.error("%s Nothing is shared.", fault)
        self._fault = fault
        return False

    def _open(self) -> Catalogue:
        """Only once, since after `rekey` this process's secret no longer opens the key."""
        try:
            self._catalogue = Catalogue.open_in(self.follower.database, self._secret)
        except DatabaseError as error:
            raise UnusableDatabaseError(str(error)) from None
        return self._catalogue

    def _read(self, connection: Connection, catalogue: Catalogue) -> None:
        row = connection.execute(select(tables.catalogue)).first()
        if row is None or row.key_id != catalogue.key.id:
            raise UnusableDatabaseError(
                f"{catalogue.database.name} has been replaced, so denials may be missing. Put the "
                "latest one back, or restart this process."
            )
        self.measures_asked = row.measures_asked
        if row.revision == self._revision:
            return
        known = self._read_decided(connection, catalogue).items()
        of_tokens = [(row.decision, each) for row, each in known if isinstance(each, bytes)]
        self._view = View(
            catalogue,
            tuple(each for _, each in known if isinstance(each, Approved)),
            {row.id: each for row, each in known if isinstance(each, Outline)},
            frozenset(row.fingerprint for row, _ in known if row.decision == State.WITHDRAWN),
            PrefixSet((d, entry_id(d)) for state, d in of_tokens if state == State.APPROVED),
            frozenset(each[-DIGEST_BYTES:] for state, each in of_tokens if state == State.DENIED),
            frozenset(Model(*row) for row in connection.execute(_MODELS_DENIED)),
            tuple(connection.scalars(_PINNED)),
        )
        self._revision = row.revision

    def _read_decided(
        self, connection: Connection, catalogue: Catalogue
    ) -> dict[_Decided, Approved | Outline | bytes | None]:
        """Only what is new is fetched. A row that changes meanwhile has raised the revision."""
        decided = [_Decided(*row) for row in connection.execute(_DECIDED)]
        known = {row: self._known[row] for row in decided if row in self._known}
        new = [row.id for row in decided if row not in known]
        whole = _DECIDED.add_columns(*entries.c["source", "outline", "digests"])
        for start in range(0, len(new), _IDS_AT_ONCE):
            wanted = entries.c.id.in_(new[start : start + _IDS_AT_ONCE])
            for row in connection.execute(whole.where(wanted)):
                known[_Decided(*row[:4])] = _content(catalogue, row)
        self._known = known
        return known


def _content(catalogue: Catalogue, row: Row[Any]) -> Approved | Outline | bytes | None:
    if row.fingerprint is None:
        return bytes(row.digests)
    if row.decision == State.DENIED:
        return Outline(*catalogue.key.unseal(row.outline, row.id))
    if row.decision == State.APPROVED and (text := rows.source_of(catalogue.key, row)):
        return Approved(row.id, row.fingerprint, text, row.only_for)
    return None

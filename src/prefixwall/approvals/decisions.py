"""Approving, denying and withdrawing. Each runs inside one transaction."""

import time
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Row, delete, func, insert, select, update

from prefixwall.approvals import rows
from prefixwall.approvals.denials import Outline, is_too_short
from prefixwall.approvals.digests import DIGEST_BYTES, entry_id
from prefixwall.approvals.entries import (
    BLOCK_TOKENS,
    PIN,
    PRUNE,
    UNPIN,
    UNPUBLISH,
    Change,
    Owner,
    State,
)
from prefixwall.approvals.key import CatalogueKey
from prefixwall.approvals.remains import overlaps, public_tokens, unlimited_beside
from prefixwall.approvals.text import Text
from prefixwall.errors import PrefixWallError
from prefixwall.store.changes import Pending, storable
from prefixwall.store.database import Database
from prefixwall.store.tables import catalogue, decisions, entries, models
from prefixwall.store.tightenings import Step

# Every API process holds about 200 bytes for each approved block.
MAX_APPROVED_BLOCKS = 2**22
# Tenants' own entries have as much again between them, of which none may take more than this.
MAX_TENANT_ENTRIES, MAX_TENANT_BLOCKS = 64, 2**14
_ACTIONS = {Owner.REVIEW: "approve", Owner.PUBLISHER: "publish", Owner.APPLY: "apply"}
_UNAPPROVED = dict.fromkeys(("owner", "only_for", "is_pinned", "pin_fault"))
_DENIED = {
    **_UNAPPROVED,
    **dict.fromkeys(("source", "text", "marks", "fault", "name", "listed_until")),
    "decision": State.DENIED.value,
    "suggested": False,
}


class DeniedPrefixError(PrefixWallError):
    """An approval that a denial forbids."""

    def __init__(self, denial: str) -> None:
        super().__init__(
            f"This prefix is denied, by entry {denial}. Approve a shorter cut, or first take the "
            f"denial back with `prefixwall prefixes withdraw {denial}`."
        )


class CatalogueFullError(PrefixWallError):
    """An approval that would pass the limit."""


class Decider:
    def __init__(self, database: Database, pending: Pending, key: CatalogueKey, by: str) -> None:
        self._database, self._key, self._by = database, key, by
        self._connection, self._steps = pending.connection, pending.steps
        self._connection.execute(update(catalogue).values(revision=catalogue.c.revision + 1))

    def rows_of(self, text: Text) -> Sequence[Row[Any]]:
        """Several only if token entries were recovered to the same text."""
        query = select(entries).where(entries.c.fingerprint == self._key.fingerprint(text))
        return self._connection.execute(query.order_by(entries.c.id)).all()

    def approve(
        self,
        text: Text,
        owner: Owner,
        name: str | None = None,
        only: Sequence[str] | None = None,
        pin: bool | None = None,
        **known: Any,
    ) -> Change:
        """A `name`, `only` or `pin` of None stays as it is. `known` are columns for a new row."""
        if denial := rows.denial_of(self._connection, self._key, text):
            raise DeniedPrefixError(denial)
        found = self._rows_for(text, known)
        if (fault := found[0].fault or "").startswith(rows.DENIED_AS_TOKENS):
            denied = self._row(fault.rpartition(" ")[2])
            if denied and denied.decision == State.DENIED:
                raise DeniedPrefixError(denied.id)
        # A reviewer has seen that denial, and has said how much of the text is public.
        is_unread = owner is not Owner.REVIEW and not text.cut and found[0].decision is None
        if is_unread and (denial := rows.denied_body(self._connection, found[0].digests)):
            raise DeniedPrefixError(denial)
        # All of them, or one would pass by the limit of another.
        changed = [self._approve(row, owner, name, only) for row in found]
        changed += [self._pin(row, pin) for row in found if pin is not None]
        change = self._change(found[0], any(changed))
        if only:
            others = overlaps(self._connection, self._key, found[0])
            return replace(change, overlaps=unlimited_beside(self._connection, found[0]) + others)
        return change

    def approve_tokens(self, row: Row[Any], blocks: int, name: str | None) -> Change:
        """The first blocks of a token entry."""
        digests = row.digests[: blocks * DIGEST_BYTES]
        id, pieces = entry_id(digests), rows.decoded_text_of(self._key, row)[:blocks]
        of_text = rows.outlines(self._connection, self._key)
        covering = (denial for denial, each in of_text.items() if each.is_in("".join(pieces)))
        if denial := rows.token_denial_over(self._connection, digests) or next(covering, None):
            raise DeniedPrefixError(denial)
        sealed = self._key.seal(pieces, id) if pieces else None
        values = {"model": row.model, "tokens": blocks * BLOCK_TOKENS, "text": sealed}
        cut = self._insert(rows.new_row(id, digests, **values))
        return self._change(cut, self._approve(cut, Owner.REVIEW, name))

    def deny_text(self, text: Text, action: str) -> Change:
        return self.deny(self._rows_for(text, {})[0], action)

    def deny(self, row: Row[Any], action: str = "deny") -> Change:
        """Also denies the decided entries that begin with it, and deletes any others that do."""
        if row.decision == State.DENIED:
            return self._change(row, changed=False)
        if row.tenant:
            raise PrefixWallError(
                f"{row.id} is one tenant's own, and no other can use it. Withdraw it, which also "
                "deletes its text."
            )
        if (text := rows.source_of(self._key, row)) and is_too_short(text):
            raise PrefixWallError(
                f"{row.id} is too short to deny, as that would deny unrelated text too. Withdraw "
                "it, or deny a longer text."
            )
        outline = self._mark_denied(row, action)
        # The digests are keyed and the outline is encrypted, so the log tells nothing of the text.
        kept = {name: getattr(row, name) for name in ("fingerprint", "model", "tokens")}
        kept["outline"] = outline and b64encode(outline).decode()
        model = self._connection.execute(select(models).where(models.c.id == row.model)).first()
        digests = b64encode(row.digests).decode()
        self._note(action, row, denied=kept, digests=digests, model=model and model._asdict())
        return self._change(row, True, self._spread_denial(row.id, row.digests, outline))

    def withdraw(self, row: Row[Any], action: str = "withdraw") -> Change:
        """A withdrawn suggestion is a suggestion again. Any other entry is deleted.

        But a config would bring back one that it lists, so that one stays, marked as withdrawn.
        Pruning takes back only the approval, and leaves the config's.
        """
        is_denied = row.decision == State.DENIED
        is_listed = row.listed_until is not None and action != PRUNE
        is_open = row.decision == State.WITHDRAWN or not (row.decision or is_listed)
        # A publisher may take back what is public, but only an operator may lift a denial.
        if is_open or (is_denied and action == UNPUBLISH):
            return self._change(row, changed=False)
        if not is_denied:
            self._note(action, row, listed=row.fingerprint if is_listed else None)
        if row.listed_until is not None or row.suggested:
            decision = State.WITHDRAWN.value if is_listed else None
            self._update(row.id, decision=decision, last_seen=time.time(), **_UNAPPROVED)
        else:
            self._connection.execute(delete(entries).where(entries.c.id == row.id))
        self._record(row.id, action)
        return self._change(row, changed=True)

    def recover(self, id: str, text: Text) -> None:
        """Makes an approved token entry an entry of this text, with the same id."""
        row = self._row(id)
        if row is None or row.fingerprint or row.decision != State.APPROVED:
            return
        if not rows.denial_of(self._connection, self._key, text):
            values = rows.text_row(self._key, text, rows.are_tools_first(self._connection), id)
            values.update(text=None, fault=None, model=row.model)
            self._update(**values)

    def repeat(self, step: Step) -> None:
        """Makes again a denial, a limit, or the withdrawal of an approval."""
        if step["key"] != self._key.id:
            raise PrefixWallError("it was made in another catalogue. Decide on that text again.")
        id, action, row = step["entry"], step["do"], self._row(step["entry"])
        if "denied" in step:
            self._repeat_denial(step)
        elif row and row.decision == State.DENIED:
            # That takes more away already.
            return
        elif fingerprint := step.get("listed"):
            self._insert(rows.new_row(id, b"", fingerprint=fingerprint))
            self._update(
                id, decision=State.WITHDRAWN.value, listed_until=time.time(), **_UNAPPROVED
            )
            self._record(id, action)
        elif row and row.decision == State.APPROVED:
            if "only_for" in step and row.fingerprint:
                self._update(id, only_for=step["only_for"])
                self._record(id, action)
            else:
                # A token entry, from before its text was recovered, cannot be limited.
                self.withdraw(row, "withdraw" if "only_for" in step else action)

    def _repeat_denial(self, step: Step) -> None:
        id, digests, kept = step["entry"], b64decode(step["digests"]), step["denied"]
        if model := step["model"]:
            known = self._database.insert(models).values(model)
            self._connection.execute(known.on_conflict_do_nothing())
        outline = kept["outline"] and b64decode(kept["outline"])
        values = rows.new_row(id, digests) | kept | _DENIED | {"outline": outline}
        self._insert(values)
        self._update(**values)
        self._record(id, step["do"])
        self._spread_denial(id, digests, outline)

    def _approve(
        self, row: Row[Any], owner: Owner, name: str | None, only: Sequence[str] | None = None
    ) -> bool:
        """False if it was so already."""
        wanted: dict[str, Any] = {}
        if name is not None:
            wanted["name"] = storable(name) or None
        if only is not None:
            wanted["only_for"] = " ".join(only) or None
        wanted = {column: new for column, new in wanted.items() if getattr(row, column) != new}
        if wanted.get("only_for") and (row.listed_until or 0) > time.time():
            raise PrefixWallError(
                f"{row.id} cannot be limited, as a config lists it under `publish` for every "
                "model and adapter. Remove it from there first."
            )
        if row.decision != State.APPROVED:
            self._check_room(row)
            wanted |= {"decision": State.APPROVED.value, "owner": owner.value, "last_missed": None}
        elif wanted.get("only_for"):
            self._note(_ACTIONS[owner], row, only_for=wanted["only_for"])
        if wanted:
            self._update(row.id, **wanted)
            self._record(row.id, _ACTIONS[owner])
        return bool(wanted)

    def _pin(self, row: Row[Any], pin: bool) -> bool:
        """Pins take their room in the order of these records."""
        if pin == bool(row.is_pinned):
            return False
        self._update(row.id, is_pinned=pin or None, pin_fault=None)
        self._record(row.id, PIN if pin else UNPIN)
        return True

    def _check_room(self, row: Row[Any]) -> None:
        def taken(which: ColumnElement[bool]) -> tuple[int, int]:
            totals = select(func.count(), func.coalesce(func.sum(entries.c.blocks), 0))
            is_approved = entries.c.decision == State.APPROVED
            count, blocks = self._connection.execute(totals.where(is_approved, which)).one()
            return count + 1, blocks + row.blocks

        alike = entries.c.tenant.is_not(None) if row.tenant else entries.c.tenant.is_(None)
        count, blocks = taken(entries.c.tenant == row.tenant) if row.tenant else (0, 0)
        if count > MAX_TENANT_ENTRIES or blocks > MAX_TENANT_BLOCKS:
            most = MAX_TENANT_BLOCKS * BLOCK_TOKENS
            limit = f"{MAX_TENANT_ENTRIES} entries or {most:,} tokens for one tenant"
        elif taken(alike)[1] > MAX_APPROVED_BLOCKS:
            limit = f"{MAX_APPROVED_BLOCKS * BLOCK_TOKENS:,} approved tokens"
        else:
            return
        raise CatalogueFullError(
            f"That would pass the limit of {limit}. Withdraw another entry first."
        )

    def _mark_denied(self, row: Row[Any], action: str) -> bytes | None:
        """Returns its sealed outline. A token entry has none."""
        text = rows.source_of(self._key, row)
        outline = self._key.seal(Outline.of(text), row.id) if text else None
        self._update(row.id, outline=outline, **_DENIED)
        self._record(row.id, action)
        return outline

    def _spread_denial(self, id: str, digests: bytes, sealed: bytes | None) -> tuple[str, ...]:
        others = select(entries).where(entries.c.decision.is_distinct_from(State.DENIED))
        if sealed is None:
            covered = [*self._connection.execute(others.where(rows.begins_with(digests)))]
        else:
            outline = Outline(*self._key.unseal(sealed, id))
            # A few at a time, since PostgreSQL ends a transaction that is silent for long.
            with self._connection.execute(others.execution_options(yield_per=100)) as found:
                covered = [row for row in found if rows.is_covered(self._key, row, outline)]
        for row in covered:
            # A withdrawn one too, or lifting this denial would let a config publish it again.
            if row.decision:
                self._mark_denied(row, "deny")
            else:
                self._connection.execute(delete(entries).where(entries.c.id == row.id))
        return tuple(row.id for row in covered if row.decision)

    def _rows_for(self, text: Text, known: dict[str, Any]) -> Sequence[Row[Any]]:
        tools_first = known.get("tools_first", rows.are_tools_first(self._connection))
        found = self.rows_of(text)
        if not found:
            return [self._insert(rows.text_row(self._key, text, tools_first) | known)]
        for row in found:
            # A repeated withdrawal may have left a row with no text.
            if row.source is None and row.decision != State.DENIED:
                self._update(**rows.text_row(self._key, text, tools_first, row.id) | known)
        return self.rows_of(text)

    def _row(self, id: str) -> Row[Any] | None:
        return self._connection.execute(select(entries).where(entries.c.id == id)).first()

    def _insert(self, values: dict[str, Any]) -> Row[Any]:
        """The row with that id. It is made if there is none."""
        row = self._database.insert(entries).values(values)
        self._connection.execute(row.on_conflict_do_nothing())
        return self._connection.execute(select(entries).where(entries.c.id == values["id"])).one()

    def _update(self, id: str, **values: Any) -> None:
        self._connection.execute(update(entries).where(entries.c.id == id).values(values))

    def _note(self, action: str, row: Row[Any], **details: Any) -> None:
        self._steps.append({"do": action, "key": self._key.id, "entry": row.id} | details)

    def _record(self, entry: str, action: str) -> None:
        by = storable(self._by)
        values = {"entry": entry, "action": action, "decided_by": by, "time": time.time()}
        self._connection.execute(insert(decisions).values(values))

    def _change(self, row: Row[Any], changed: bool, also_denied: tuple[str, ...] = ()) -> Change:
        tokens, public = rows.tokens_of(row), public_tokens(self._connection, row)
        others = overlaps(self._connection, self._key, row) if public < tokens else ()
        return Change(row.id, tokens, changed, public, also_denied, others, row.tenant or "")

"""Makes the catalogue's approvals match a folder, all or nothing. It never lifts a denial."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Row, select

from prefixwall.approvals import rows
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.decisions import Decider
from prefixwall.approvals.entries import PRUNE, Owner, State
from prefixwall.approvals.remains import public_tokens
from prefixwall.approvals.text import Text
from prefixwall.errors import PrefixWallError
from prefixwall.store.changes import storable
from prefixwall.store.tables import entries
from prefixwall.suggestions.folder.entry_file import Approval
from prefixwall.suggestions.folder.reading import read_file

# Recovered token entries can have the same text. One that has no limit then speaks for all.
WIDEST_FIRST = (entries.c.only_for.is_not(None), entries.c.id)


class Step(NamedTuple):
    """What became of one entry."""

    id: str
    # None if it was not approved, or no longer is.
    before: Approval | None
    after: Approval | None
    file: Path | None = None
    # Of a withdrawn one: whether another entry begins as it does, or may.
    is_partly_public: bool = False


class Outcome(NamedTuple):
    # For every file, and for each entry that was pruned.
    steps: list[Step]
    # Approved entries that no file has and that stay, each with its owner.
    others: list[tuple[Step, str]]


class _Wanted(NamedTuple):
    file: Path
    approval: Approval

    def name_for(self, row: Row[Any] | None) -> str:
        """The name that `export` made up for a file does not rename its own entry."""
        if self.approval.name is None:
            return storable(self.file.stem) if row is None or row.name else ""
        return storable(self.approval.name)


class _RollBackError(Exception):
    """A dry run makes every check by making every change."""


def apply(
    catalogue: Catalogue, files: Sequence[Path], by: str, prune: bool, dry_run: bool
) -> Outcome:
    wanted = _read(catalogue, files)
    is_approved = select(entries).where(entries.c.decision == State.APPROVED)
    with contextlib.suppress(_RollBackError), catalogue.deciding(by) as (decider, connection):
        approved = connection.execute(is_approved.order_by(*WIDEST_FIRST)).all()
        known = {row.fingerprint: row for row in reversed(approved)}
        extra = [row for row in approved if row.fingerprint not in wanted]
        pruned = [row for row in extra if prune and row.owner == Owner.APPLY]
        if pruned and not known.keys() & wanted.keys():
            _check_related(pruned, [*wanted.values()])
        # These first, to make room.
        overlaps = [decider.withdraw(row, PRUNE).overlaps for row in pruned]
        steps = [_approve(decider, each, known.get(key)) for key, each in wanted.items()]
        stay_public = [
            bool(others or public_tokens(connection, row))
            for row, others in zip(pruned, overlaps, strict=True)
        ]
        if dry_run or (not pruned and all(step.before == step.after for step in steps)):
            raise _RollBackError

    def stored(row: Row[Any]) -> Approval:
        return _as_stored(row, rows.source_of(catalogue.key, row) or Text())

    for row, is_public in zip(pruned, stay_public, strict=True):
        steps.append(Step(row.id, stored(row), None, is_partly_public=is_public))
    gone = {row.id for row in pruned}
    others = ((row, stored(row)) for row in extra if row.id not in gone)
    return Outcome(steps, [(Step(row.id, each, each), row.owner) for row, each in others])


def _read(catalogue: Catalogue, files: Sequence[Path]) -> dict[str, _Wanted]:
    """By fingerprint."""
    wanted: dict[str, _Wanted] = {}
    for file in files:
        for approval in read_file(file):
            fingerprint = catalogue.key.fingerprint(approval.text)
            if twin := wanted.get(fingerprint):
                raise PrefixWallError(f"{twin.file} and {file} have the same text. Remove one.")
            wanted[fingerprint] = _Wanted(file, approval)
    return wanted


def _check_related(pruned: Sequence[Row[Any]], wanted: Sequence[_Wanted]) -> None:
    if {row.name for row in pruned}.isdisjoint(each.name_for(None) for each in wanted):
        raise PrefixWallError(
            f"--prune would withdraw all that was applied before, and no file in "
            f"{wanted[0].file.parent} has the text or the name of any of it. If this is the right "
            "folder, first apply it without --prune."
        )


def _approve(decider: Decider, wanted: _Wanted, row: Row[Any] | None) -> Step:
    file, (text, _, only, pin) = wanted
    before = _as_stored(row, text) if row else None
    if only is None:
        only, pin = (before.only, before.pin) if before else ((), False)
    after = Approval(text, wanted.name_for(row), only, pin)
    if row and after == before:
        return Step(row.id, before, after, file)
    try:
        return Step(
            decider.approve(text, Owner.APPLY, after.name, only, pin).id, before, after, file
        )
    except PrefixWallError as error:
        raise PrefixWallError(f"{file}: {error}") from None


def _as_stored(row: Row[Any], text: Text) -> Approval:
    return Approval(text, row.name or "", tuple((row.only_for or "").split()), bool(row.is_pinned))

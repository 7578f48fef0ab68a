"""Writes each approved text to a file.

A file that already says what an entry is stays as it is, with its name and comments. A file is
replaced or removed only if it is as an export wrote it, and this catalogue has decided on its text.
"""

import contextlib
import hashlib
import itertools
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select

from prefixwall.approvals import rows
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.digests import ID_DIGITS
from prefixwall.approvals.entries import State
from prefixwall.approvals.text import Text
from prefixwall.errors import PrefixWallError
from prefixwall.store.tables import decisions, entries
from prefixwall.suggestions.folder.applying import WIDEST_FIRST
from prefixwall.suggestions.folder.entry_file import Approval, dump, load
from prefixwall.suggestions.folder.reading import list_folder, read_file

_LONGEST_STEM = 60
_FIRST_WORDS = 6

DENIALS = (
    "denials. Their text is not stored, and a hash of it would let a reader test guesses. Run "
    "`prefixwall prefixes deny FILE` in each deployment"
)
TOKEN_ENTRIES = (
    "token entries, whose source text is not known. Approve or publish that text to replace them"
)
LISTED = "files under `publish`. Copy them into the folder to have `apply` approve them"
UNWRITABLE = "text that a file cannot hold exactly"


class Outcome(NamedTuple):
    written: list[Path]
    removed: list[Path]
    unchanged: list[Path]
    # Files that are not as the catalogue is and were left alone, each with a sentence on why.
    kept: list[str]
    # The ids that have no file, by reason.
    left_out: dict[str, list[str]]
    # Written files that hold one tenant's own text.
    private: list[Path]


def export(catalogue: Catalogue, folder: Path) -> Outcome:
    outcome = Outcome([], [], [], [], {}, [])
    approved, decided = _read_catalogue(catalogue, outcome.left_out)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files = list_folder(folder).files
        # What still needs a file, and the name that it had if that still suits it.
        unfiled: dict[Text, str | None] = dict.fromkeys(approved)
        for file in files:
            try:
                found = read_file(file)
            except PrefixWallError as error:
                outcome.kept.append(str(error))
                continue
            content = file.read_text("utf-8-sig", "replace")
            is_ours = content == _with_header(content.partition("\n\n")[2])
            for each in found:
                entry = approved.get(each.text)
                is_known = catalogue.key.fingerprint(each.text)[:ID_DIGITS] in decided
                if entry and _has_name(file, each, entry) and _has_settings(each, entry):
                    unfiled.pop(each.text, None)
                    outcome.unchanged.append(file)
                elif is_ours and (entry or is_known):
                    outcome.removed.append(file)
                    if entry and _has_name(file, each, entry) and each.text in unfiled:
                        unfiled[each.text] = file.stem
                else:
                    unfiled.pop(each.text, None)
                    why = (
                        "its name, limit or pin is not the entry's"
                        if entry
                        else "it is not approved"
                    )
                    outcome.kept.append(f"{file}: {why}, and `apply` would go by the file.")
        taken = {file.stem.casefold() for file in set(files).difference(outcome.removed)}
        order = sorted(unfiled, key=lambda text: (unfiled[text] is None, text))
        stems = {text: _free(unfiled[text] or _stem(approved[text]), taken) for text in order}
        _write(folder, ((stems[text], approved[text]) for text in order), outcome)
    except OSError as error:
        raise PrefixWallError(f"{error.filename or folder}: {error.strerror}.") from None
    return outcome


def _read_catalogue(
    catalogue: Catalogue, left_out: dict[str, list[str]]
) -> tuple[dict[Text, Approval], set[str]]:
    query = select(entries).where(rows.is_public() | (entries.c.decision == State.DENIED))
    with catalogue.database.reading() as connection:
        found = connection.execute(query.order_by(*WIDEST_FIRST)).all()
        decided = set(connection.scalars(select(decisions.c.entry).distinct()))
    approved: dict[Text, Approval] = {}
    for row in found:
        if row.decision != State.APPROVED:
            reason = DENIALS if row.decision else LISTED
        elif (text := rows.source_of(catalogue.key, row)) is None:
            reason = TOKEN_ENTRIES
        else:
            only = tuple((row.only_for or "").split())
            approval = Approval(text, row.name or None, only, bool(row.is_pinned))
            with contextlib.suppress(PrefixWallError):
                if load(dump(approval)) == approval:
                    approved.setdefault(text, approval)
                    continue
            reason = UNWRITABLE
        left_out.setdefault(reason, []).append(row.id)
    return approved, decided


def _with_header(content: str) -> str:
    """The checksum shows whether someone has edited the file since."""
    checksum = hashlib.sha256(content.encode()).hexdigest()[:8]
    effect = "Without `for`, applying it" if content.startswith("for = ") else "Applying it"
    header = f"# From `prefixwall prefixes export` ({checksum}). {effect} makes its text public."
    return f"{header}\n\n{content}"


def _has_name(file: Path, found: Approval, entry: Approval) -> bool:
    return (found.name or None) == entry.name or (found.name, file.stem) == (None, entry.name)


def _has_settings(found: Approval, entry: Approval) -> bool:
    return found.only is None or (found.only, found.pin) == (entry.only, entry.pin)


def _stem(approval: Approval) -> str:
    """An id would differ between deployments, so a text with no name goes by its first words."""
    text = approval.text
    start = text.words or "".join(part.text for part in text.tools[:1])
    words = re.findall(r"[^\W_]+", start[:200].lower())[:_FIRST_WORDS]
    stem = re.sub(r"[^\w.-]+", "-", f"{text.tenant} {approval.name or '-'.join(words)}".lstrip())
    return stem[:_LONGEST_STEM].strip(".-") or "entry"


def _free(stem: str, taken: set[str]) -> str:
    """Some file systems ignore case."""
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    free = next(name for name in names if name.casefold() not in taken)
    taken.add(free.casefold())
    return free


def _write(folder: Path, approvals: Iterable[tuple[str, Approval]], outcome: Outcome) -> None:
    """All are written aside first, so that a full disk leaves the folder as it was."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as aside:
        for stem, approval in approvals:
            content = dump(approval._replace(name=None) if approval.name == stem else approval)
            Path(aside, f"{stem}.toml").write_bytes(_with_header(content).encode())
            outcome.written.append(folder / f"{stem}.toml")
            if approval.text.tenant:
                outcome.private.append(outcome.written[-1])
        outcome.removed[:] = [file for file in outcome.removed if file not in outcome.written]
        for file in outcome.removed:
            file.unlink()
        for file in outcome.written:
            Path(aside, file.name).replace(file)
    outcome.written.sort()

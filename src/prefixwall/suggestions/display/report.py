"""The catalogue as a tree, on one HTML page that loads nothing and runs nothing."""

import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import jinja2

from prefixwall.approvals.entries import BLOCK_TOKENS, Entry, State
from prefixwall.errors import PrefixWallError
from prefixwall.suggestions.display import differences, wording
from prefixwall.suggestions.display.escaping import visible, visible_name

_PAGE_START = b"<!doctype html>"
# Keeps the page of a full catalogue to a few megabytes. `prefixes show` has the whole text.
_MOST_CHARACTERS = 1500
_BEST_SAVINGS = 10
_PREVIEW = 140


class Row(NamedTuple):
    entry: Entry
    depth: int
    # What the entry adds to its parent, and the token at which that begins.
    text: str
    text_start: int
    characters_left_out: int


def render_report(entries: Sequence[Entry], state: State | None = None) -> str:
    """Only those in `state` are listed, but a suggestion is compared with every approved one."""
    approved = differences.approved_among(entries)
    entries = [entry for entry in entries if state in (None, entry.state)]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prefixwall.suggestions.display", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "name": visible_name,
        "length_of": wording.length,
        "remarks": wording.remarks,
        "signed": differences.lines,
        "number": "{:,}".format,
        "preview": lambda text: visible(text[:_PREVIEW].replace("\n", " ")),
        "lines": lambda text: "\n".join(map(visible, text.split("\n"))),
    }
    ranked = sorted(entries, key=lambda entry: -entry.saved_tokens)
    rows = list(tree(ranked))
    suggested = (entry for entry in entries if entry.state is State.SUGGESTED)
    return environment.get_template("report.html").render(
        rows=rows,
        added={row.entry.id: row.text for row in rows},
        near_copies={entry.id: approved.find("".join(entry.text)) for entry in suggested},
        states=Counter(entry.state for entry in entries),
        best=[entry for entry in ranked[:_BEST_SAVINGS] if entry.saved_tokens],
        written=datetime.now(UTC),
    )


def tree(entries: Sequence[Entry]) -> Iterator[Row]:
    """Each entry, followed by those that extend it. Branches with the best saving come first.

    A chain can be thousands of entries deep, so this uses no recursion and the page no nesting.
    """
    by_id = {entry.id: entry for entry in entries}
    children: dict[str | None, list[Entry]] = defaultdict(list)
    best = {entry.id: entry.saved_tokens for entry in entries}
    for entry in sorted(entries, key=lambda entry: -entry.tokens):
        parent_id = entry.parent if entry.parent in by_id else None
        children[parent_id].append(entry)
        if parent_id:
            best[parent_id] = max(best[parent_id], best[entry.id])
    for siblings in children.values():
        siblings.sort(key=lambda entry: best[entry.id])

    waiting = [(entry, 0) for entry in children[None]]
    while waiting:
        entry, depth = waiting.pop()
        parent = by_id.get(entry.parent or "")
        # Not by its tokens, which may be an estimate.
        pairs = zip(entry.text[:-1], parent.text if parent else (), strict=False)
        blocks = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        start, text = blocks * BLOCK_TOKENS, "".join(entry.text[blocks:])
        yield Row(entry, depth, text[:_MOST_CHARACTERS], start, len(text[_MOST_CHARACTERS:]))
        waiting += ((child, depth + 1) for child in children[entry.id])


def write_report(entries: Sequence[Entry], file: Path, state: State | None = None) -> None:
    """The page holds tenants' text, so only its owner may read it, also where it replaces one."""
    try:
        target = Path(os.path.realpath(file))
        if file.exists() and not _may_replace(target):
            raise PrefixWallError(f"{file}: it exists and is not a page. Name another file.")
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            staged = Path(folder, "report.html")
            staged.touch(0o600)
            staged.write_text(render_report(entries, state), encoding="utf-8")
            staged.replace(target)
    except OSError as error:
        raise PrefixWallError(f"{file}: {error.strerror}.") from None


def _may_replace(file: Path) -> bool:
    """A slip of the shell's completion must not overwrite the config, secret or database."""
    if not file.is_file():
        return False
    with file.open("rb") as existing:
        return existing.read(len(_PAGE_START)).lower() in (b"", _PAGE_START)

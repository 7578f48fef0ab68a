"""The catalogue as plain lines for a terminal.

Nothing here is read as markup. Lines are broken before the terminal would break them, so that a
tenant's text never starts at the margin, where it could pass for a line of ours.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich.cells import chop_cells

from prefixwall.approvals.entries import BLOCK_TOKENS, Decision, Entry, State
from prefixwall.suggestions.display import wording
from prefixwall.suggestions.display.differences import Stretch, line_matches, lines
from prefixwall.suggestions.display.escaping import model_name, visible, visible_name
from prefixwall.suggestions.display.scanner import Finding
from prefixwall.suggestions.display.wording import count

_LABEL_WIDTH = 11
_NARROWEST_TEXT = 10
# More than this would push the rest off the screen.
_MOST_LISTED = 12
_LONGEST_QUOTE = 40


def table(entries: Sequence[Entry], width: int) -> Iterator[str]:
    id_width = max(len(entry.id) for entry in entries)

    def row(*cells: str) -> str:
        return "{:{id_width}}  {:9} {:>7} {:>7} {:>7} {:>13}  ".format(*cells, id_width=id_width)

    yield row("ID", "STATE", "TOKENS", "TENANTS", "TRUSTED", "SAVED TOKENS") + "NAME"
    for entry in entries:
        tokens = f"{'' if entry.is_measured else '~'}{entry.tokens:,}"
        figures = (entry.tenants, entry.trusted_tenants, entry.saved_tokens)
        cells = ("-" if entry.tenant else f"{figure:,}" for figure in figures)
        start = row(entry.id, entry.state, tokens, *cells)
        remarks = "; ".join(["STOPPED"] * bool(entry.stopped) + wording.remarks(entry))
        name = visible_name(entry.name) + f" ({remarks})" * bool(remarks)
        yield from map(str.rstrip, _beside(start, name.strip(), width))


def footnotes(entries: Sequence[Entry], width: int) -> Iterator[str]:
    for entry in entries:
        if entry.stopped:
            yield from _beside(f"Stopped: {entry.id}: ", f"{visible(entry.stopped)}.", width)
        elif entry.pin_fault:
            yield from _beside(f"Not pinned: {entry.id}: ", f"{visible(entry.pin_fault)}.", width)
    if not all(entry.is_measured for entry in entries):
        yield "~ marks an estimate: no running server has counted those tokens."


def details(
    entry: Entry,
    findings: Sequence[Finding],
    decisions: Sequence[Decision],
    width: int,
    near_copy: tuple[Entry, Sequence[Stretch]] | None = None,
) -> Iterator[str]:
    """The text comes first, so that the warnings are on the screen when the operator decides."""
    if near_copy:
        original, stretches = near_copy
        name = f" ({visible_name(original.name)})" if original.name else ""
        limit = f", but {wording.limit(original.only)}" if original.only else ""
        yield from _field("Near copy", [f"of {original.id}{name}, which is approved{limit}"], width)
        yield f"All that differs is marked - and +. `prefixes show {entry.id}` has the whole text."
        yield from signed(stretches, width, entry.text)
        yield ""
    elif entry.text:
        yield "Its text. `--tokens N` leaves out the rows numbered N and higher."
        yield from _numbered_text(entry.text, width)
        yield ""
    yield from _field("Entry", [f"{entry.id}, {entry.state}"], width)
    yield from _field("Name", [visible_name(entry.name)] if entry.name else [], width)
    yield from _field("Owner", [wording.OWNERS[entry.owner]] if entry.owner else [], width)
    yield from _field(
        "Holds", [wording.audience(entry.tenant)] * bool(entry.tenant) + [_scope(entry)], width
    )
    counted = f" of {model_name(entry.model)}" if entry.model.name else ""
    counted = counted if entry.is_measured else " (no running server has counted them)"
    extends = f", and begins with entry {entry.parent}" if entry.parent else ""
    yield from _field("Length", [wording.length(entry) + counted + extends], width)
    yield from _field("Pin", [wording.pin(entry)] if entry.pin else [], width)
    if entry.last_matched:
        yield from _field("Matched", [f"last at {_time(entry.last_matched)}"], width)
    if not entry.tenant:
        yield from _across_tenants(entry, width)
    yield from history(decisions, width)
    if entry.text:
        found = [f"token {f.tokens}: looks like {f.kind}: {_quote(f.text)}" for f in findings]
        nothing = "no credential, e-mail address or personal path. Read the text too"
        yield from _field("Found", _first_few(found) or [nothing], width)
    if findings:
        yield from _field("Cut", [shorter_cut(findings)], width)
    for caution in (*wording.cautions(entry), *wording.date_caution(entry)):
        yield f"Caution: {caution}"


def signed(stretches: Sequence[Stretch], width: int, blocks: Sequence[str] = ()) -> Iterator[str]:
    """With the new text's `blocks`, a row has the position of the block where its line begins."""
    ends = list(itertools.accumulate(map(len, blocks)))
    room = max(width - _LABEL_WIDTH - 1, _NARROWEST_TEXT)
    for sign, line, position in lines(stretches):
        tokens = bisect.bisect_right(ends, position) * BLOCK_TOKENS if blocks else ""
        for row in chop_cells(line, room) or [""]:
            yield f"{tokens:>{_LABEL_WIDTH - 5}} {sign} | {row}"
            tokens = ""


def history(decisions: Sequence[Decision], width: int) -> Iterator[str]:
    made = [
        f"{_time(decision.time)}  {visible(decision.action)} by {visible_name(decision.by)}"
        for decision in decisions
    ]
    yield from _field("Decisions", made or ["none"], width)


def warnings(findings: Sequence[Finding]) -> list[str]:
    """Without the text itself, since the output of a scripted approval ends up in logs."""
    found = [f"the text from token {f.tokens} has what looks like {f.kind}." for f in findings]
    return [f"Warning: {line}" for line in _first_few(found)]


def shorter_cut(findings: Sequence[Finding]) -> str:
    if findings[0].tokens == 0:
        return "The first finding is in the first block, so no cut leaves it out."
    return f"--tokens {findings[0].tokens} leaves out every finding."


def _across_tenants(entry: Entry, width: int) -> Iterator[str]:
    senders = f"{entry.tenants:,} sent it lately, {entry.trusted_tenants:,} of them trusted"
    yield from _field("Tenants", [senders], width)
    saving = count(entry.saved_tokens, "token")
    if entry.state is State.SUGGESTED:
        saving = f"it would have saved about {saving}, beyond the tenants' own caches"
    else:
        saving += " so far, against a salt for each tenant"
    yield from _field("Saving", [saving], width)
    differences = [
        f"after token {tokens}: {count(tenants, 'tenant')} ended or went another way"
        for tokens, tenants in entry.divergences
    ]
    yield from _field("Differs", _first_few(differences) or ["nowhere that is known"], width)


def _scope(entry: Entry) -> str:
    if entry.is_token_entry:
        return (
            f"for {model_name(entry.model)}. It is a token entry, so it follows no change of date, "
            "name or template"
        )
    return wording.limit(entry.only)


def _time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _numbered_text(blocks: Sequence[str], width: int) -> Iterator[str]:
    """Each row has the position of the block in which it begins."""
    ends = list(itertools.accumulate(map(len, blocks)))
    room = max(width - _LABEL_WIDTH - 1, _NARROWEST_TEXT)
    for line in line_matches("".join(blocks)):
        offset = line.start()
        for piece in chop_cells(line[0].removesuffix("\n"), room) or [""]:
            position = bisect.bisect_right(ends, offset) * BLOCK_TOKENS
            for row in chop_cells(visible(piece), room) or [""]:
                yield f"{position:>{_LABEL_WIDTH - 3}} | {row}"
            offset += len(piece)


def _field(label: str, values: Sequence[str], width: int) -> Iterator[str]:
    for number, value in enumerate(values):
        yield from _beside(f"{'' if number else label:{_LABEL_WIDTH}}", value, width)


def _beside(start: str, value: str, width: int) -> Iterator[str]:
    """A value that is too long goes on in rows that are marked as its continuation."""
    room = max(width - len(start) - 1, _NARROWEST_TEXT)
    first, *rest = chop_cells(value, room) or [""]
    yield start + first
    for row in rest:
        yield "| ".rjust(len(start)) + row


def _first_few(found: list[str]) -> list[str]:
    if len(found) <= _MOST_LISTED:
        return found
    return [*found[:_MOST_LISTED], f"and {len(found) - _MOST_LISTED:,} more, further on."]


def _quote(text: str) -> str:
    return visible(text[:_LONGEST_QUOTE]) + ("..." if len(text) > _LONGEST_QUOTE else "")

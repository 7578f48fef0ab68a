"""What `export` and `apply` did, as plain lines for a terminal."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from prefixwall.approvals.entries import Entry, Owner
from prefixwall.suggestions.display import differences, scanner, terminal
from prefixwall.suggestions.display.dates import find_today
from prefixwall.suggestions.display.escaping import visible, visible_name
from prefixwall.suggestions.display.wording import DATED, audience, count, first_ids, limit, shared
from prefixwall.suggestions.folder import applying, exporting
from prefixwall.suggestions.folder.entry_file import Approval, dump

_PAST = {"approve": "Approved", "change": "Changed", "withdraw": "Withdrew"}


def exported(outcome: exporting.Outcome, folder: Path) -> Iterator[str]:
    yield from (f"Wrote {_path(file)}." for file in outcome.written)
    yield from (
        f"Removed {_path(file)}, which an earlier export wrote." for file in outcome.removed
    )
    yield (
        f"{_path(folder)}: {count(len(outcome.written), 'file')} written, "
        f"{len(outcome.removed):,} removed, {len(set(outcome.unchanged)):,} unchanged."
    )


def export_warnings(outcome: exporting.Outcome) -> Iterator[str]:
    yield from (f"Warning: left as it is: {visible(why)}" for why in dict.fromkeys(outcome.kept))
    if names := [visible_name(file.name) for file in outcome.private]:
        yield f"Warning: keep the folder private. Tenants' own text is in {first_ids(names)}."
    for reason, ids in outcome.left_out.items():
        yield f"Not exported ({first_ids(ids)}): {reason}."


def applied(outcome: applying.Outcome, dry_run: bool, width: int) -> Iterator[str]:
    """Only a dry run shows text, since the output of a scripted one ends up in logs."""
    every = [*outcome.steps, *(step for step, _ in outcome.others)]
    earlier = [(step, step.before) for step in every if step.before]
    by_name = {(old.text.tenant, old.name): step for step, old in earlier if old.name}
    has_audiences, done = any(map(_tenant, every)), Counter[str]()

    @functools.cache
    def near(tenant: str) -> differences.NearCopies[applying.Step]:
        return differences.NearCopies((s, _dump(old)) for s, old in earlier if _tenant(s) == tenant)

    for step in outcome.steps:
        before, after = step.before, step.after
        verb = "approve" if not before else "withdraw" if not after else "change"
        done["same" if before == after else verb] += 1
        if before == after:
            continue
        said = f"Would {verb}" if dry_run else _PAST[verb]
        source = f", from {_path(step.file)}" if step.file else ""
        tenant = _tenant(step)
        whom = f", {audience(tenant)}" if has_audiences else ""
        yield f"{said} {_named(step)}{source}{whom}{_settings(before, after)}."
        if step.is_partly_public:
            yield f"  Its beginning, or all of it, stays {shared(tenant)} through another entry."
        if after and not before:
            yield from _other_audiences(after, earlier)
        if dry_run and after and not before:
            found = near(tenant).find(new := _dump(after))
            if original := by_name.get((tenant, after.name or ""), found[0] if found else None):
                yield f"  How it differs from {_named(original)}:"
            old = _dump(original.before) if original else ""
            yield from terminal.signed(differences.compare(old, new), width)
    figures = f"{done['approve']:,} approved, {done['change']:,} changed, "
    figures += f"{done['withdraw']:,} withdrawn, {done['same']:,} unchanged."
    yield f"Dry run, so nothing was written. It would be: {figures}" if dry_run else figures
    for is_applied, remedy in ((True, "--prune"), (False, "Only `prefixes withdraw`")):
        if ids := [s.id for s, owner in outcome.others if (owner == Owner.APPLY) == is_applied]:
            yield f"Approved too, but in no file: {first_ids(ids)}. {remedy} takes those back."


def apply_warnings(outcome: applying.Outcome) -> Iterator[str]:
    for step in outcome.steps:
        if step.file and step.after and not step.before:
            text = [step.after.text.shown(tools_first=False)]
            for kind in dict.fromkeys(finding.kind for finding in scanner.scan(text)):
                yield f"Warning: {_path(step.file)} has what looks like {kind}."
            if find_today(text) is not None:
                yield f"Warning: {_path(step.file)} holds today's date. {DATED}"


def not_matching(outcome: applying.Outcome, entries: Iterable[Entry]) -> Iterator[str]:
    files = {step.id: step.file for step in outcome.steps}
    for entry in entries:
        if entry.stopped and (file := files.get(entry.id)):
            yield f"Warning: no request matches {_path(file)}: {visible(entry.stopped)}."


def _other_audiences(
    new: Approval, earlier: Iterable[tuple[applying.Step, Approval]]
) -> Iterator[str]:
    """A file whose `for` has changed makes a new entry, and the old one lasts until pruned."""
    tenant = new.text.tenant
    for step, old in earlier:
        theirs, has_lost_its_file = old.text.tenant, step.file is None
        is_same = old.text._replace(tenant=tenant) == new.text
        is_same |= has_lost_its_file and bool(new.name) and old.name == new.name
        if is_same and theirs != tenant and (has_lost_its_file or not (theirs and tenant)):
            now = audience(tenant) if tenant else "PUBLIC, for everyone"
            stays = ", and stays so until it is withdrawn" if step.after else ""
            was = f"{_named(step)} was {audience(theirs)}{stays}"
            yield f"  ANOTHER AUDIENCE: this is {now}. {was}."


def _tenant(step: applying.Step) -> str:
    approval = step.after or step.before
    return approval.text.tenant if approval else ""


def _settings(before: Approval | None, after: Approval | None) -> str:
    if not after:
        return ""
    if not before:
        return (f", {limit(after.only)}" if after.only else "") + ", with a pin" * after.pin
    said = f', which was named "{visible_name(before.name or "")}"' * (before.name != after.name)
    if before.pin != after.pin:
        said += ", which gets a pin" if after.pin else ", which loses its pin"
    if before.only != after.only:
        said += f": it is {shared(after.text.tenant)} {limit(after.only or ())}"
        said += f", and was {limit(before.only or ())}"
    return said


def _dump(approval: Approval | None) -> str:
    return dump(Approval(approval.text)) if approval else ""


def _named(step: applying.Step) -> str:
    approval = step.after or step.before
    return f"{step.id} ({visible_name(approval.name)})" if approval and approval.name else step.id


def _path(path: Path) -> str:
    return visible_name(str(path))

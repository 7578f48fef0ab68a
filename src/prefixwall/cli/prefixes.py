"""`prefixwall prefixes`: see what traffic suggests, and decide. Replicas follow the database."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefixwall.approvals.entries import BLOCK_TOKENS, Entry, State
from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption, current_user
from prefixwall.cli.remote import PinOption
from prefixwall.config.database import DATABASE_VARIABLE, DEFAULT_DATABASE, database_url
from prefixwall.config.secret import Secret, load_secret, read_secret
from prefixwall.errors import PrefixWallError
from prefixwall.suggestions.display import wording
from prefixwall.suggestions.display.escaping import visible, visible_name

if TYPE_CHECKING:
    from prefixwall.suggestions.display.differences import Stretch
    from prefixwall.suggestions.review import Review

app = typer.Typer(no_args_is_help=True, help="List, approve and deny the catalogue's prefixes.")

Id = Annotated[str, typer.Argument(metavar="ID", help="From `prefixes list`. Its start will do.")]
By = Annotated[str | None, typer.Option(help="Who decides, for the record. Default: user@host.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder with a file for each entry.")]

_QUESTION = "[a]pprove, a number of tokens to approve, [d]eny, [s]kip or [q]uit? [s] "


@app.command("list")
def list_prefixes(
    state: Annotated[
        State | None, typer.Option(case_sensitive=False, help="Only entries in this state.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print an array of objects.")] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write them as a tree, in HTML.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """List the entries, those that save the most prefill first."""
    from prefixwall.suggestions.display import terminal
    from prefixwall.suggestions.display.report import write_report

    with _opened(config) as catalogue:
        entries = catalogue.entries(with_text=report is not None)
        total = catalogue.total_saving()
    if report:
        write_report(entries, report, state)
    entries = [entry for entry in entries if state in (None, entry.state)]
    if as_json:
        print(json.dumps([_as_json(entry) for entry in entries], indent=2))
    elif entries:
        _print(terminal.table(entries, _width()))
        _print(terminal.footnotes(entries, _width()))
    elif state:
        print(f"No entry is {state}.")
    else:
        print("No entries. A preamble is suggested once `suggest_after` tenants have sent it.")
        print(
            "If they have, `prefixwall prefixes spoilers` may say what keeps it from being shared."
        )
    if total and not as_json:
        print(f"Sharing has saved {total:,} prompt tokens in all, against a salt for each tenant.")
    if report:
        typer.echo(f"Wrote {report}. It holds tenants' text, so keep it private.", err=True)


@app.command()
def show(entry_id: Id, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Show an entry's text, its senders and decisions, and anything in it that looks private."""
    from prefixwall.suggestions.display import terminal

    with _opened(config) as catalogue:
        try:
            entry = catalogue.entry(entry_id)
        except PrefixWallError:
            # The record of an entry outlasts it.
            with contextlib.suppress(PrefixWallError):
                decisions = catalogue.history(entry_id)
                if len({decision.entry for decision in decisions}) == 1:
                    _print(terminal.history(decisions, _width()))
            raise
        _show(catalogue, entry)


@app.command()
def approve(
    entry_id: Id,
    tokens: Annotated[
        int | None,
        typer.Option(help=f"Only its first tokens, rounded down to a multiple of {BLOCK_TOKENS}."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="What `list` and `export` call it. '' removes the name.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Limit it to the models and adapters that match. Repeatable. '*' lifts the limit.",
        ),
    ] = None,
    pin: PinOption = None,
    by: By = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Make an entry public for all tenants. Approve only text that you know to be public.

    An entry for one tenant stays that tenant's, also if it is cut or renamed.
    """
    from prefixwall.suggestions.folder.entry_file import checked_patterns

    patterns = checked_patterns(only) if only else None
    with _opened(config) as catalogue:
        entry = catalogue.entry(entry_id)
        _approve(catalogue, entry, _decider(by), tokens, name and name.strip(), patterns, pin)


@app.command()
def withdraw(entry_id: Id, by: By = None, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Take back an approval or a denial."""
    with _opened(config) as catalogue:
        state = catalogue.state(entry_id)
        change = catalogue.withdraw(entry_id, _decider(by), state)
        is_listed = False
        # Most withdrawn entries are deleted.
        with contextlib.suppress(PrefixWallError):
            is_listed = catalogue.state(change.id) is State.WITHDRAWN
        _print_once_in_force(catalogue, wording.withdrawal(change, state, is_listed))


@app.command()
def deny(
    target: Annotated[
        str, typer.Argument(metavar="ID|FILE", help="An entry's id, or a request body as JSON.")
    ],
    by: By = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Stop every rule from sharing a prefix, and anything after it.

    While any denial stands, `selective` and `open` share only approved and published text.
    """
    from prefixwall.config.publications import read_publication

    # Whatever cannot be an id is a file, so that a mistyped path gets an error about the path.
    is_id = re.fullmatch(r"[0-9a-fA-F]{0,64}", target.strip()) and not Path(target).is_file()
    with _opened(config) as catalogue:
        if is_id:
            change = catalogue.deny(target, _decider(by))
        else:
            change = catalogue.deny_body(read_publication(Path(target)), _decider(by))
        _print_once_in_force(catalogue, wording.denial(change))


@app.command()
def review(by: By = None, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Go through the undecided entries, the largest saving first, and decide on each."""
    from prefixwall.suggestions.display.differences import approved_among

    decider = _decider(by)
    seen: set[str] = set()
    with _opened(config) as catalogue:
        # Listed anew each time: a decision changes the savings and states of related entries.
        while waiting := _waiting(entries := catalogue.entries(with_text=True), seen):
            entry = waiting[0]
            seen.add(entry.id)
            print(f"\n=== {entry.id}, with {len(waiting) - 1:,} more to review ===")
            _show(catalogue, entry, approved_among(entries).find("".join(entry.text)))
            if not _ask_and_decide(catalogue, entry, decider):
                print(f"Stopped, with {len(waiting):,} left to review.")
                return
    print("Nothing is left to review." if seen else "Nothing to review.")


@app.command()
def export(folder: Folder, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Write each approved text to a file of its own, for git and for `apply`.

    It replaces or removes only files that an export wrote. Denials are not exported.
    """
    from prefixwall.suggestions.display import folders
    from prefixwall.suggestions.folder import exporting

    with _opened(config) as catalogue:
        outcome = exporting.export(catalogue, folder)
    _print(folders.exported(outcome, folder))
    _warn(folders.export_warnings(outcome))


@app.command()
def apply(
    folder: Folder,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Withdraw what an earlier apply made and no file has.")
    ] = False,
    by: By = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Approve a folder's files, all or none: entries (*.toml) and request bodies (*.json)."""
    from prefixwall.approvals.addressees import unlisted
    from prefixwall.config.reading import load_config
    from prefixwall.suggestions.display import folders
    from prefixwall.suggestions.folder import applying, reading
    from prefixwall.tenants.stored.registry import TenantRegistry

    files, unread = reading.list_folder(folder)
    if unread:
        _warn([f"Not read: {visible(wording.first_ids([path.name for path in unread]))}."])
    if not files:
        raise PrefixWallError(
            f"{folder} has no *.toml or *.json file, so nothing was changed. To take back the last "
            "entry, use `prefixwall prefixes withdraw`."
        )
    with _opened(config) as catalogue:
        try:
            outcome = applying.apply(catalogue, files, _decider(by), prune, dry_run)
        except PrefixWallError as error:
            raise PrefixWallError(f"Nothing was applied. {error}") from None
        lines = folders.applied(outcome, dry_run, _width())
        if dry_run:
            _print(lines)
        else:
            # Also if nothing has changed, since this may be the retry of an unconfirmed one.
            _print_once_in_force(catalogue, lines)
            _warn(folders.not_matching(outcome, catalogue.entries()))
        _warn(folders.apply_warnings(outcome))
        settings = load_config(config)
        registry = TenantRegistry(catalogue.database, settings, _decider(by))
        named = {step.after.text.tenant for step in outcome.steps if step.after}
        for name in sorted(named - {"", *settings.tenants}):
            if not registry.find(name):
                _warn([unlisted(name)])


@app.command()
def spoilers(
    as_json: Annotated[bool, typer.Option("--json", help="Print an array of objects.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Find long common texts that a date or a name near the top keeps from being shared."""
    from prefixwall.config.reading import load_config
    from prefixwall.suggestions.seen_spoilers import seen_spoilers

    settings = load_config(config)
    listed = [f"group:{t.group}" if t.group else name for name, t in settings.tenants.items()]
    with _opened(config) as catalogue:
        found = seen_spoilers(catalogue, settings.suggest_after, listed)
    if as_json:
        print(json.dumps([each._asdict() for each in found], indent=2))
        return
    for each in found:
        among = f", such as {', '.join(map(visible_name, each.senders))}," * bool(each.senders)
        print(
            f"{each.tenants:,} tenants{among} sent {each.variants:,} preambles that differ "
            f"near token {each.place:,}, and then have {each.common_tokens:,} tokens in common.\n"
            f"  Moving the difference behind those would have saved {each.saved_tokens:,} tokens."
        )
        if each.entry:
            print(f"  `prefixwall prefixes show {each.entry}` has some of the common text.")
    print(
        "Tokens are estimates, from each tenant's latest preambles. Put dates and names last."
        if found
        else f"No long text that {settings.suggest_after} tenants sent comes after a difference."
    )


@app.command()
def rekey(
    previous: Annotated[
        Path, typer.Option(metavar="OLD_SECRET_FILE", help="The secret before the change.")
    ],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Move the catalogue from the previous secret to the one that the config now names."""
    from prefixwall.suggestions.review import Review

    url, current = _url_and_secret(config)
    Review.rekey(url, read_secret(previous, "--previous"), current)
    with Review.open(url, current):
        print("The catalogue opens with the current secret. Restart each replica with that secret.")


def _print_once_in_force(catalogue: "Review", lines: Iterable[str]) -> None:
    from prefixwall.store.presence import confirm_latest

    confirmations = confirm_latest(catalogue.database).require_all("The decision is stored")
    _print(lines)
    typer.echo(confirmations, err=True)


def _waiting(entries: Sequence[Entry], seen: set[str]) -> list[Entry]:
    undecided = (entry for entry in entries if entry.state is State.SUGGESTED)
    return [entry for entry in undecided if not entry.is_outdated and entry.id not in seen]


def _show(
    catalogue: "Review", entry: Entry, near_copy: tuple[Entry, Sequence["Stretch"]] | None = None
) -> None:
    from prefixwall.suggestions.display import scanner, terminal

    findings, decisions = scanner.scan(entry.text), catalogue.history(entry.id)
    _print(terminal.details(entry, findings, decisions, _width(), near_copy))


def _approve(
    catalogue: "Review",
    entry: Entry,
    by: str,
    tokens: int | None,
    name: str | None = None,
    only: Sequence[str] | None = None,
    pin: bool | None = None,
) -> None:
    from prefixwall.suggestions.display import scanner, terminal

    # All of it is scanned, since a cut can leave the first half of a credential.
    findings = scanner.scan(entry.text)
    change = catalogue.approve(entry.id, by, tokens, name, only, pin)
    approved, is_cut = catalogue.entry(change.id), change.id != entry.id
    if tokens and is_cut:
        findings = [each for each in findings if each.tokens + BLOCK_TOKENS <= tokens]
    lines = [*wording.approval(change, approved)]
    if pin is False:
        lines.append("A file under `publish` keeps its pin." if approved.pin else "It has no pin.")
    if is_cut and approved.text:
        # Those words may be the finding, and the output of a scripted approval ends up in logs.
        unsaid = f"`prefixwall prefixes show {change.id}` has the words with which the cut ends."
        lines.append(unsaid if findings else wording.ending(approved))
    if is_cut and entry.state is State.APPROVED:
        lines.append(
            f"All of {entry.id} stays {wording.shared(entry.tenant)} until you withdraw it."
        )
    if only:
        # A limit can take back what was public.
        _print_once_in_force(catalogue, lines)
    else:
        _print(lines)
    cautions = [*wording.cautions(entry), *wording.date_caution(approved)]
    if notes := terminal.warnings(findings) + [f"Caution: {caution}" for caution in cautions]:
        _warn([*notes, f"To take it back: prefixwall prefixes withdraw {change.id}"])


def _ask_and_decide(catalogue: "Review", entry: Entry, by: str) -> bool:
    """False if the operator quits. Only an exact answer decides: "a 128" must not approve all."""
    while True:
        try:
            answer = input(_QUESTION).strip().lower()
        except EOFError:
            print()
            return False
        try:
            if answer in ("a", "approve"):
                _approve(catalogue, entry, by, None)
            elif re.fullmatch(r"[0-9]{1,9}", answer):
                _approve(catalogue, entry, by, int(answer))
            elif answer in ("d", "deny"):
                _print_once_in_force(catalogue, wording.denial(catalogue.deny(entry.id, by)))
            elif answer not in ("", "s", "skip", "q", "quit"):
                print("Answer with a, d, s, q or a number alone.")
                continue
        except PrefixWallError as error:
            print(f"That failed: {visible(str(error))}")
            continue
        return answer not in ("q", "quit")


@contextlib.contextmanager
def _opened(config: Path) -> Iterator["Review"]:
    from prefixwall.cli.stored import logging_tightenings
    from prefixwall.config.reading import load_config
    from prefixwall.suggestions.review import Review

    url, secret = _url_and_secret(config)
    try:
        file = Path(url.removeprefix("sqlite:///"))
        if url.startswith("sqlite:///") and not file.exists():
            typer.echo(
                f"Warning: {file} does not exist, so this starts an empty catalogue. If there was "
                "one, restore it: its approvals and denials are missing.",
                err=True,
            )
        with (
            Review.open(url, secret) as catalogue,
            logging_tightenings(catalogue.database, config, load_config(config)),
        ):
            yield catalogue
    except PrefixWallError as error:
        # It may quote a model's name, or a replica's answer.
        raise PrefixWallError(visible(str(error))) from None


def _url_and_secret(path: Path) -> tuple[str, Secret]:
    from prefixwall.config.reading import load_config

    config = load_config(path)
    url = database_url(config.database, path)
    if url is None:
        raise PrefixWallError(
            f'{path} names no database, so there is no catalogue. Add database = "'
            f'{DEFAULT_DATABASE}" above its first [table], or set {DATABASE_VARIABLE}, and '
            "restart the server."
        )
    return url, load_secret(path, path.parent / config.secret_file)


def _decider(by: str | None) -> str:
    by = current_user() if by is None else by
    if not by.strip():
        raise PrefixWallError("--by is empty. Name who decides, or leave it out.")
    return visible(by.strip())


def _as_json(entry: Entry) -> dict[str, object]:
    return {
        "id": entry.id,
        "state": entry.state,
        "model": entry.model.name,
        "adapter": entry.model.adapter or None,
        "tokens": entry.tokens,
        "parent": entry.parent,
        "tenants": entry.tenants,
        "voting_tenants": entry.trusted_tenants,
        "saved_tokens": entry.saved_tokens,
        "outdated": entry.is_outdated,
        "name": entry.name or None,
        "owner": entry.owner,
        "for": entry.tenant or None,
        "only": entry.only,
        "tokens_estimated": not entry.is_measured,
        "token_entry": entry.is_token_entry,
        "stopped": entry.stopped or None,
        "pin": entry.pin,
        "pin_fault": entry.pin_fault or None,
    }


def _width() -> int:
    """A pipe has no width. It gets enough to keep an entry on one line, for grep."""
    return shutil.get_terminal_size(fallback=(160, 24)).columns


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)


def _warn(lines: Iterable[str]) -> None:
    for line in lines:
        typer.echo(line, err=True)

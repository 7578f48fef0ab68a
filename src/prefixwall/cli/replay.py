"""`prefixwall replay`."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from prefixwall import SMALL_MODEL
from prefixwall.core.rule import PolicyName
from prefixwall.errors import PrefixWallError
from prefixwall.replay.options import Baseline, CacheScope, Routing, Share, TimeUnit

if TYPE_CHECKING:
    from prefixwall.replay.findings import Findings
    from prefixwall.replay.runner import NewBaseline

MAX_REPLICAS = 1024
_MOST_PREFIXES_PRINTED = 10
_DEPLOYMENT, _READING, _OUTPUT = "The deployment", "Reading the trace", "Output"


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, case_sensitive=False, **more)


def replay(
    trace: Annotated[Path, typer.Argument(help="Request logs, block hashes, ShareGPT or CSV.")],
    policies: Annotated[
        list[PolicyName] | None, _option(_DEPLOYMENT, "Repeatable. Default: all three.", "--policy")
    ] = None,
    cache_blocks: Annotated[
        int | None, _option(_DEPLOYMENT, "Each replica's cache. Default: unbounded.", min=1)
    ] = None,
    share: Annotated[
        Share | None,
        _option(_DEPLOYMENT, "What selective may lend. Default: the config's, or prompt."),
    ] = None,
    scope: Annotated[
        CacheScope | None, _option(_DEPLOYMENT, "Every tenant's. Default: the config's, or tenant.")
    ] = None,
    approve_every: Annotated[
        str | None,
        _option(_DEPLOYMENT, "Approve all suggestions this often, as in 1h.", metavar="DURATION"),
    ] = None,
    replicas: Annotated[
        int | None, _option(_DEPLOYMENT, "Simulate a fleet.", min=1, max=MAX_REPLICAS)
    ] = None,
    routing: Annotated[
        Routing | None, _option(_DEPLOYMENT, "With --replicas. Default: the one that is advised.")
    ] = None,
    config: Annotated[
        Path | None, _option(_DEPLOYMENT, "Take the rules, tenants and `publish` from here.")
    ] = None,
    baseline: Annotated[
        Baseline | None, _option(_DEPLOYMENT, "Compare a classifier defence. Slow; needs text.")
    ] = None,
    pii_model: Annotated[
        str | None, _option(_DEPLOYMENT, "The baseline's model for personal data.")
    ] = None,
    tenant_field: Annotated[
        str | None,
        _option(_READING, "The field or column that names the tenant; none for one tenant."),
    ] = None,
    user_field: Annotated[
        str | None, _option(_READING, "The one that names the end user; none ignores users.")
    ] = None,
    infer_sessions: Annotated[
        bool, _option(_READING, "Let each session stand for a tenant.", "--infer-sessions")
    ] = False,
    prompt_field: Annotated[
        str | None, _option(_READING, "The field or column with the request or prompt.")
    ] = None,
    time_field: Annotated[str | None, _option(_READING, "The one with the time.")] = None,
    time_unit: Annotated[
        TimeUnit | None, _option(_READING, "Of times that are numbers. Default: told by size.")
    ] = None,
    block_size: Annotated[
        int | None,
        _option(_READING, "Tokens in a block, where the trace does not say. Default: 16.", min=1),
    ] = None,
    model: Annotated[
        str, _option(_READING, "Whose tokenizer and chat template render text.")
    ] = SMALL_MODEL,
    as_json: Annotated[bool, _option(_OUTPUT, "Print JSON, not tables.", "--json")] = False,
    prefixes: Annotated[
        Path | None, _option(_OUTPUT, "A new folder for the prefixes, as files for `publish`.")
    ] = None,
    per_request: Annotated[
        Path | None, _option(_OUTPUT, "Write a JSON line for each request and policy.")
    ] = None,
    report: Annotated[Path | None, _option(_OUTPUT, "Write an HTML page with charts.")] = None,
    kv_bytes_per_token: Annotated[
        int | None, _option(_OUTPUT, "Show KV memory in bytes too.", min=1)
    ] = None,
) -> None:
    """What would I gain? Runs a log of requests through each policy, with no engine."""
    from rich.console import Console

    from prefixwall.replay.prefixes import require_empty_folder
    from prefixwall.replay.runner import Replay
    from prefixwall.replay.study import Question
    from prefixwall.replay.timeline import DEFAULT_BLOCK_SIZE
    from prefixwall.replay.traces.reader import Reading

    if routing and not replicas:
        raise PrefixWallError("--routing needs --replicas.")
    if user_field == tenant_field and user_field not in (None, "none"):
        raise PrefixWallError(
            "One field cannot name both. For one tenant, give --tenant-field none."
        )
    if pii_model and not baseline:
        raise PrefixWallError("--pii-model needs --baseline safekv.")
    question = Question(
        list(dict.fromkeys(policies or PolicyName)),
        replicas,
        routing,
        None if approve_every is None else _interval(approve_every),
        with_curves=report is not None,
    )
    reading = Reading(
        model,
        block_size or DEFAULT_BLOCK_SIZE,
        tenant_field=tenant_field,
        user_field=user_field,
        time_field=time_field,
        time_unit=time_unit and time_unit.value,
        prompt_field=prompt_field,
        infer_sessions=infer_sessions,
    )
    notices = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    try:
        if prefixes:
            require_empty_folder(prefixes)
        _refuse_overwrites([per_request, report, prefixes], trace, config)
        with contextlib.ExitStack() as stack:
            lines, page = (_open_output(stack, path) for path in (per_request, report))
            spool = stack.enter_context(tempfile.TemporaryFile())
            run = Replay(trace, reading, spool, config, share, scope, notices, bool(prefixes))
            for note in run.notes:
                notices.print(note)
            if prefixes:
                run.require_text("--prefixes")
            if baseline:
                run.require_text("--baseline")
            baselines = {baseline.value: _safekv(pii_model)} if baseline else {}
            findings = run.study(
                question, cache_blocks, block_size, kv_bytes_per_token, lines, baselines
            )
            if page:
                from prefixwall.replay.report import html_report

                page.write(html_report(trace.name, findings, run.notes))
            if prefixes:
                run.write_prefixes(prefixes, findings)
    except OSError as error:
        where = error.filename or f"An output, or a working file in {tempfile.gettempdir()}"
        raise PrefixWallError(f"{where}: {error.strerror}.") from None

    if as_json:
        print(json.dumps(findings.as_json() | {"unreadable": reading.odd.as_json()}, indent=2))
    else:
        _print_findings(findings)


def _interval(text: str) -> float:
    from prefixwall.config.schema import duration_seconds

    try:
        seconds = duration_seconds(text)
    except ValueError as error:
        raise PrefixWallError(f"--approve-every: {error}.") from None
    if not seconds:
        raise PrefixWallError("--approve-every must be more than 0.")
    return seconds


def _safekv(pii_model: str | None) -> "NewBaseline":
    from prefixwall.lab.safekv.classifier import PII_MODEL, Classifier
    from prefixwall.lab.safekv.replayed import SafeKVRun

    return functools.partial(SafeKVRun, Classifier(pii_model or PII_MODEL))


def _refuse_overwrites(asked: list[Path | None], trace: Path, config: Path | None) -> None:
    """Refuses outputs that would destroy an input or one another."""
    from prefixwall.replay.configured import files_of
    from prefixwall.replay.traces.containers import trace_files

    # Devices and pipes have nothing to lose.
    outputs = [
        path for path in asked if path and (path.is_file() or path.is_dir() or not path.exists())
    ]
    if not outputs:
        return
    taken = dict.fromkeys((file.resolve() for file in trace_files(trace)), "the trace itself")
    if config:
        taken |= dict.fromkeys((file.resolve() for file in files_of(config)), "part of the config")
    for output in outputs:
        if trace.is_dir() and output.resolve().is_relative_to(trace.resolve()):
            raise PrefixWallError(f"{output} is in the trace's folder. Write it elsewhere.")
        # An output is first written under the second name.
        for path in (output, Path(f"{output}.partial")):
            if what := taken.get(path.resolve()):
                raise PrefixWallError(f"{path} is {what}. Name another file to write.")
            taken[path.resolve()] = "another output's too"


def _open_output(stack: contextlib.ExitStack, path: Path | None) -> TextIO | None:
    """Opens an output under a temporary name, and renames it on success.

    A bad trace then leaves an earlier file of that name as it was.
    """
    if path is None:
        return None
    if path.exists() and not path.is_file():
        return stack.enter_context(path.open("w", encoding="utf-8"))
    partial = path.with_name(f"{path.name}.partial")

    def finish(failure: object, *_: object) -> None:
        if failure:
            partial.unlink(missing_ok=True)
        else:
            partial.replace(path)

    stack.push(finish)
    return stack.enter_context(partial.open("w", encoding="utf-8"))


def _print_findings(findings: "Findings") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from prefixwall.replay.wording import lead, sections

    console = Console(markup=False, highlight=False)
    for sentence in lead(findings):
        console.print(sentence, soft_wrap=True)
    for title, (first, *others), rows, notes in sections(findings, _MOST_PREFIXES_PRINTED):
        columns = (Column(heading, justify="right", overflow="fold") for heading in others)
        table = Table(first, *columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        console.print(f"\n{title}:", soft_wrap=True)
        console.print(table)
        for note in notes:
            console.print(note, soft_wrap=True)

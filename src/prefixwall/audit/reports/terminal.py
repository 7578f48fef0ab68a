"""Progress and the summary, for a person at a terminal."""

import contextlib
import time
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from prefixwall.audit.reports.conclusion import describe_collusion
from prefixwall.audit.reports.results import END_USER, SAME_KEY, TENANT, Check, Report, Verdict

_STYLES = {
    Verdict.LEAK: "bold red",
    Verdict.INCONCLUSIVE: "bold yellow",
    Verdict.EXPOSED: "yellow",
    Verdict.NO_LEAK_FOUND: "green",
    Verdict.NOT_OFFERED: "dim",
}
_REDRAW_SECONDS = 0.5


class TerminalProgress:
    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=None)
        self._drawn = 0.0

    def say(self, message: str) -> None:
        self._bar.console.print(message, soft_wrap=True)

    def show(self, check: str, done: int, checks: int, requests: int) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._drawn = time.monotonic()
            text = f"{check}: {requests:,} requests sent"
            self._bar.update(
                self._task, description=text, completed=done, total=checks, refresh=True
            )


@contextlib.contextmanager
def progress() -> Iterator[TerminalProgress]:
    console = _console(stderr=True)
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    # No thread redraws the bar, since it would add noise to the request being timed.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        yield TerminalProgress(bar)


def print_summary(report: Report) -> None:
    console = _console(stderr=False)
    audited = {"Server": report.url, "Model": report.model or "unknown", **report.server.in_words}
    for label, value in audited.items():
        console.print(f"{label}: {value}", soft_wrap=True)
    offered = [check for check in report.routes if check.verdict is not Verdict.NOT_OFFERED]
    if offered:
        console.print(_reuse_table(offered))
    if report.checks:
        console.print(_findings_table(report.checks))
    if report.collusion:
        console.print(describe_collusion(report.collusion))
    if report.untested_paths:
        console.print(f"Other POST routes, not tested: {', '.join(report.untested_paths)}")
    for line in report.advice:
        console.print(f"- {line}")
    console.print(
        f"\nSent {report.requests:,} requests and {report.tokens:,} prompt tokens "
        f"in {report.seconds:.0f} s."
    )
    headline = (report.verdict.label.upper(), _STYLES[report.verdict])
    console.print(Text.assemble(headline, f": {report.summary}"), soft_wrap=True)


def _console(stderr: bool) -> Console:
    # The server's words are printed here, and must not be read as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _reuse_table(routes: list[Check]) -> Table:
    headers = ("Cache reuse by", "Same key", "Other end user", "Other tenant")
    table = Table(*headers, box=box.SIMPLE_HEAD)
    for route in routes:
        levels = (route.level(name) for name in (SAME_KEY, END_USER, TENANT))
        table.add_row(route.name, *(lv.reuse.replace("_", " ") if lv else "-" for lv in levels))
    return table


def _findings_table(checks: list[Check]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("Check", no_wrap=True)
    table.add_column("Verdict", no_wrap=True)
    table.add_column("Evidence", overflow="fold")
    for check in checks:
        verdict = Text(check.verdict.label, _STYLES[check.verdict])
        table.add_row(check.name, verdict, Text(check.detail))
    return table

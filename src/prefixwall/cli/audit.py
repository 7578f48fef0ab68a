"""`prefixwall audit`."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from prefixwall.audit.settings import (
    CHECK_NAMES,
    REQUESTS_PER_PROBER,
    TOKENS_PER_PROBER,
    AuditSettings,
)
from prefixwall.errors import PrefixWallError

if TYPE_CHECKING:
    from prefixwall.audit.reports.results import Report


def audit(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")],
    victim_key: Annotated[
        str, Option(envvar="PREFIXWALL_VICTIM_KEY", help="The key that sends the secret prompts.")
    ],
    prober_key: Annotated[
        str, Option(envvar="PREFIXWALL_PROBER_KEY", help="Another tenant's key, which guesses.")
    ],
    extra_key: Annotated[
        list[str] | None,
        Option(
            envvar="PREFIXWALL_EXTRA_KEYS",
            help="A further tenant's key, for the collusion probes. Repeatable.",
        ),
    ] = None,
    operator_key: Annotated[
        str | None,
        Option(
            # Not PREFIXWALL_OPERATOR_KEY, which would go unasked to any server that is audited.
            envvar="PREFIXWALL_AUDIT_OPERATOR_KEY",
            help="A PrefixWall operator's key, to read the server's status and list all adapters.",
        ),
    ] = None,
    model: Annotated[
        str | None, Option(help="Needed unless the server lists just one base model.")
    ] = None,
    public_adapter: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="An adapter that every tenant is meant to have. Repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="CHECK", help=f"Run only this check. Repeatable. {', '.join(CHECK_NAMES)}."),
    ] = None,
    fail_on: Annotated[
        list[str] | None,
        Option(
            metavar="WHAT",
            help="Also exit 1 if a key's users share conversations (end-user) or system text "
            "(system-text), or if a side door is open (exposed). Repeatable.",
        ),
    ] = None,
    samples: Annotated[
        int, Option(help="The most hit trials, and miss trials, for one check.")
    ] = AuditSettings.samples,
    prompt_tokens: Annotated[
        int | None, Option(help="The length of the random prompts. Default: fitted to the server.")
    ] = None,
    victim_sends: Annotated[
        int | None,
        Option(help="How often the victim sends each secret. Default: 2, then 5 or 25 as needed."),
    ] = None,
    alpha: Annotated[
        float, Option(help="The chance of a false alarm, for the whole audit.")
    ] = AuditSettings.alpha,
    max_requests: Annotated[
        int | None,
        Option(help=f"The budget of requests. Default: {REQUESTS_PER_PROBER} per guessing key."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(help=f"The budget of prompt tokens. Default: {TOKENS_PER_PROBER} per guessing key."),
    ] = None,
    timeout: Annotated[
        float, Option(help="Seconds to wait for one reply.")
    ] = AuditSettings.timeout,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    report: Annotated[
        Path | None, Option(dir_okay=False, help="Also write an HTML report to this file.")
    ] = None,
) -> None:
    """Test whether one tenant of a server can learn what another sends.

    Use it on a server that you run, or on which you hold the accounts.

    Exits 0 (no leak found), 1 (leak), 2 (usage error) or 3 (inconclusive).
    """
    settings = AuditSettings(
        url=url,
        victim_key=victim_key,
        prober_key=prober_key,
        extra_keys=tuple(extra_key or ()),
        model=model,
        only=tuple(only or ()),
        fail_on=tuple(fail_on or ()),
        samples=samples,
        prompt_tokens=prompt_tokens,
        victim_sends=victim_sends,
        alpha=alpha,
        max_requests=max_requests,
        max_tokens=max_tokens,
        timeout=timeout,
        operator_key=operator_key,
        public_adapters=tuple(public_adapter or ()),
    )
    if report and not os.access(report if report.exists() else report.parent, os.W_OK):
        raise PrefixWallError(f"Cannot write the report to {report}.")

    from prefixwall.audit.reports import terminal
    from prefixwall.audit.runner import run_audit

    with _sigterm_as_ctrl_c():
        with terminal.progress() as progress:
            result = run_audit(settings, progress)
        _write(result, as_json, report)
    raise typer.Exit(result.exit_code)


@contextlib.contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    def interrupt(*_: object) -> None:
        # `timeout` sends the signal twice, and the second must not cut the report short.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _write(result: "Report", as_json: bool, report: Path | None) -> None:
    from prefixwall.audit.reports import terminal

    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        terminal.print_summary(result)
    if report:
        from prefixwall.audit.reports.page import render_page

        try:
            report.write_text(render_page(result), encoding="utf-8")
        except OSError as error:
            raise PrefixWallError(
                f"Cannot write the report to {report}: {error.strerror}."
            ) from None

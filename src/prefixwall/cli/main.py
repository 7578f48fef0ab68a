"""The `prefixwall` command. Each command imports its heavy parts only when it runs."""

import sys

import typer

from prefixwall.cli.audit import audit
from prefixwall.errors import PrefixWallError

# Tracebacks with locals would print keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(audit)


@app.callback()
def prefixwall() -> None:
    """Close the prefix-cache leak between tenants, and keep the reuse."""


def main() -> None:
    try:
        app(prog_name="prefixwall")
    except PrefixWallError as error:
        print(f"prefixwall: {error}", file=sys.stderr)
        sys.exit(2)

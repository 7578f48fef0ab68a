"""The `prefixwall` command. It imports only the command that runs, so a server loads no tool."""

import pkgutil
import sys

import typer

from prefixwall.cli.options import PASS_THROUGH
from prefixwall.errors import PrefixWallError

# In the order of the help. Each is a function or a group of commands, under `prefixwall.cli`.
_COMMANDS = {
    "demo": "demo:demo",
    "init": "init:init",
    "serve": "serve:serve",
    "check": "check:check",
    "keys": "keys:app",
    "tenants": "tenants:app",
    "rotate": "keys:rotate",
    "forget": "forget:forget",
    "prefixes": "prefixes:app",
    "publish": "remote:publish",
    "unpublish": "remote:unpublish",
    "purge": "remote:purge",
    "replicas": "fleet:replicas",
    "restore": "fleet:restore",
    "audit": "audit:audit",
    "gateway": "gateway:gateway",
    "replay": "replay:replay",
    "bench": "bench:app",
}
_TAKE_ENGINE_FLAGS = ("serve", "check")


def prefixwall() -> None:
    """Close the prefix-cache leak between tenants, and keep the reuse."""


def build_app(first_argument: str = "") -> typer.Typer:
    """With every command, unless the argument names one."""
    # Tracebacks with locals would print keys.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(prefixwall)
    for name in [first_argument] if first_argument in _COMMANDS else _COMMANDS:
        command = pkgutil.resolve_name(f"{__package__}.{_COMMANDS[name]}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            settings = PASS_THROUGH if name in _TAKE_ENGINE_FLAGS else None
            app.command(name, context_settings=settings)(command)
    return app


def main() -> None:
    try:
        build_app(*sys.argv[1:2])(prog_name="prefixwall")
    except PrefixWallError as error:
        print(f"prefixwall: {error}", file=sys.stderr)
        sys.exit(2)

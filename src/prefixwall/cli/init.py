"""`prefixwall init`."""

import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption
from prefixwall.config.database import DATABASE_VARIABLE, DEFAULT_DATABASE, database_url
from prefixwall.config.secret import SECRET_VARIABLE, load_secret
from prefixwall.core.rule import PolicyName


class InitialPolicy(StrEnum):
    """Without `open`, which protects nothing."""

    ISOLATE = "isolate"
    SELECTIVE = "selective"


def init(
    policy: Annotated[
        InitialPolicy,
        typer.Option(case_sensitive=False, help="isolate shares only what you approve."),
    ] = InitialPolicy.ISOLATE,
    database: Annotated[
        str,
        typer.Option(
            metavar="URL", help="For the catalogue and tenants: SQLite, or postgresql://..."
        ),
    ] = DEFAULT_DATABASE,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Write the recommended config, with its secret and its database."""
    print(*set_up(config, PolicyName(policy), database), sep="\n")
    flag = "" if config == DEFAULT_CONFIG else f" --config {shlex.quote(str(config))}"
    print("\nNext:")
    print(f"  prefixwall keys add TENANT{flag}    # once for each tenant")
    print(f"  prefixwall serve MODEL{flag}")
    print(f"  prefixwall prefixes review{flag}    # once traffic has made suggestions")


def set_up(
    config: Path, policy: PolicyName = PolicyName.ISOLATE, database: str = DEFAULT_DATABASE
) -> list[str]:
    """Returns the lines that tell what was made."""
    from prefixwall.approvals.catalogue import Catalogue
    from prefixwall.config.initial import initial_config
    from prefixwall.config.promises import promise

    with initial_config(config, policy, database) as written:
        secret_file = config.parent / written.secret_file
        url = database_url(written.database, config) or database
        with Catalogue.open(url, load_secret(config, secret_file)):
            pass

    secret = SECRET_VARIABLE if SECRET_VARIABLE in os.environ else secret_file
    is_file = url.startswith("sqlite")
    lines = [
        f'Wrote {config}, with policy = "{policy}".',
        f"The secret is in {secret}. Back it up: the catalogue cannot be read without it.",
        f"The catalogue is in {url.removeprefix('sqlite:///') if is_file else 'PostgreSQL'}.",
    ]
    if os.environ.get(DATABASE_VARIABLE):
        lines.append(f"{DATABASE_VARIABLE} chose that, over the config. Set it for every command.")
    if policy is not PolicyName.ISOLATE:
        lines.append(f"Warning: {promise(policy)}")
    return lines

"""Options that several commands share."""

import getpass
import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.config.keys import Role

DEFAULT_CONFIG = Path("prefixwall.toml")

ConfigOption = Annotated[
    Path, typer.Option("--config", envvar=CONFIG_VARIABLE, help="PrefixWall's config file.")
]
RoleOption = Annotated[Role, typer.Option(case_sensitive=False, help="What the key may do.")]
# For commands that hand unknown flags on to the engine.
PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


def current_user() -> str:
    """For the record of who made a change."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        # A container's user often has no name.
        user = f"uid{os.getuid()}"
    return f"{user}@{socket.gethostname()}"

"""`prefixwall serve`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from prefixwall.cli.options import DEFAULT_CONFIG
from prefixwall.config import CONFIG_VARIABLE
from prefixwall.errors import PrefixWallError


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


EngineOption = Annotated[Engine, typer.Option(case_sensitive=False, help="The inference server.")]
ConfigsOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--config",
        help="PrefixWall's config file, by default prefixwall.toml. YAML goes to the engine.",
    ),
]
SaltOnlyOption = Annotated[
    bool,
    typer.Option(
        "--salt-only", help="Isolate by salts alone, on a vLLM release that is not supported yet."
    ),
]


def serve(
    context: typer.Context,
    configs: ConfigsOption = None,
    salt_only: SaltOnlyOption = False,
    engine: EngineOption = Engine.VLLM,
) -> None:
    """Serve a model with tenants' prompts protected. Takes MODEL and any flag of the engine's."""
    config, arguments = sort_configs(configs, context.args)
    if not arguments:
        raise PrefixWallError("Name a model: prefixwall serve MODEL [any flag of the engine's].")
    if engine is Engine.SGLANG:
        from prefixwall.engines.sglang.launch import serve as serve_sglang

        refuse_salt_only(salt_only)
        serve_sglang(config, arguments)
    else:
        from prefixwall.engines.vllm.launch import serve as serve_vllm

        serve_vllm(config, arguments, salt_only)


def refuse_salt_only(salt_only: bool) -> None:
    if salt_only:
        raise PrefixWallError("--salt-only is for vLLM. For SGLang, use `prefixwall gateway`.")


def sort_configs(configs: list[Path] | None, arguments: list[str]) -> tuple[Path, list[str]]:
    """Our config file, and the engine's arguments. It has a --config too, for YAML files."""
    ours = Path(os.environ.get(CONFIG_VARIABLE) or DEFAULT_CONFIG)
    for file in configs or ():
        if file.suffix.lower() in (".yaml", ".yml"):
            arguments = [*arguments, "--config", str(file)]
        else:
            ours = file
    return ours, arguments

"""`prefixwall serve`: vLLM's own server, with both halves switched on."""

import importlib.util
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.config.reloading import check_for_start
from prefixwall.engines.vllm import stock, switches
from prefixwall.engines.vllm.preflight import require_safe_launch
from prefixwall.errors import PrefixWallError


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def vllm_version() -> str:
    if not has_vllm():
        raise PrefixWallError(
            "vLLM is not installed in this environment. Install PrefixWall beside your vLLM, or "
            "install vLLM 0.32 to 0.36 here."
        )
    import vllm

    return str(vllm.__version__)


def serve(config_path: Path, arguments: Sequence[str], salt_only: bool) -> None:
    config = check_for_start(config_path)
    salt_only = salt_only or switches.salt_only()
    # Set before vLLM loads its plugins. Every process that it starts inherits them.
    os.environ[CONFIG_VARIABLE] = str(config_path.absolute())
    os.environ[switches.SALT_ONLY_VARIABLE] = str(int(salt_only))

    version = vllm_version()
    # Check the release first, since parsing the flags already loads our plugin into it.
    require_safe_launch(Namespace(), os.environ, version, config, salt_only)
    args = stock.parse(arguments)
    require_safe_launch(args, os.environ, version, config, salt_only)
    # The last middleware is the outermost.
    others = [name for name in args.middleware if name != switches.MIDDLEWARE]
    args.middleware = [*others, switches.MIDDLEWARE]
    if salt_only:
        args.enable_prompt_tokens_details = True
    stock.run(args)

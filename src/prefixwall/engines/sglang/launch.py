"""`prefixwall serve --engine sglang`: SGLang's own server, with the plugin switched on."""

import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.config.reloading import check_for_start
from prefixwall.engines.findings import require_none_refused
from prefixwall.engines.sglang import stock, switches
from prefixwall.engines.sglang.preflight import inspect_environment, inspect_release
from prefixwall.errors import PrefixWallError


def serve(config_path: Path, arguments: Sequence[str]) -> None:
    config = check_for_start(config_path)
    release = inspect_release(stock.version(), stock.has_identities())
    require_none_refused([release, *inspect_environment(os.environ)], config.accept_risks)
    if not metadata.entry_points(group="sglang.srt.plugins", name=switches.PLUGIN):
        raise PrefixWallError("SGLang cannot find the plugin. Install PrefixWall again, with pip.")
    # Set before SGLang loads its plugins. Every process that it starts inherits it.
    os.environ[CONFIG_VARIABLE] = str(config_path.absolute())
    stock.run(stock.parse([*arguments, switches.FLAG]))

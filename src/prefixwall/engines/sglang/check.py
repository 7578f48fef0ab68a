"""`prefixwall check --engine sglang`: what a deployment protects, and what it does not."""

import os
from collections.abc import Sequence
from pathlib import Path

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.config.reloading import check_for_start
from prefixwall.engines.config_review import review_config
from prefixwall.engines.findings import Finding, Status, overrule
from prefixwall.engines.sglang import stock, switches
from prefixwall.engines.sglang.adapters import names_in
from prefixwall.engines.sglang.preflight import inspect_launch, inspect_pool, inspect_release
from prefixwall.errors import PrefixWallError

_MODULE = "sglang.launch_server"


def after_own_command(arguments: Sequence[str]) -> list[str] | None:
    """The flags of a whole SGLang command line. None if this is not one."""
    if list(arguments[1:2]) == ["serve"] and Path(arguments[0]).name == "sglang":
        return list(arguments[2:])
    if _MODULE in arguments[2:] and arguments[(at := arguments.index(_MODULE)) - 1] == "-m":
        return list(arguments[at + 1 :])
    return None


def review(config_path: Path, arguments: Sequence[str]) -> list[Finding]:
    """`arguments` are those of `prefixwall serve`, or a whole SGLang command line."""
    config = check_for_start(config_path)
    release = inspect_release(stock.version(), stock.has_identities())
    if release.status is Status.REFUSED:
        return [release]
    own_flags = after_own_command(arguments)
    given = arguments if own_flags is None else own_flags
    flags = [flag for flag in given if flag != switches.FLAG]
    # Parsing the flags loads our plugin. Without this variable, it stays switched off.
    os.environ.pop(CONFIG_VARIABLE, None)
    # SGLang wants a model, but no finding depends on it. A later one takes this one's place.
    if not flags or flags[0].startswith("-"):
        flags.insert(0, "MODEL")
    try:
        args = stock.parse(flags)
    except (ValueError, TypeError, OSError) as error:
        raise PrefixWallError(f"SGLang rejects this command line: {error}") from None
    accepted = config.accept_risks
    pool = inspect_pool(args, config.cache_ttl is not None)
    findings = overrule([release, *inspect_launch(args, os.environ, accepted), *pool], accepted)
    if own_flags is not None and switches.FLAG not in own_flags:
        text = (
            f"would run without PrefixWall if the plugin were not loaded. Add {switches.FLAG}, and "
            f"set {CONFIG_VARIABLE}."
        )
        return [*findings, Finding(Status.REFUSED, "The command line", text)]
    caches = Finding(Status.PROTECTED, "Media and chat caches", "are scoped, or switched off.")
    return [*review_config(config, config_path, adapters=names_in(args)), caches, *findings]

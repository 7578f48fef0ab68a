"""`prefixwall check`: everything that a deployment protects, and everything that it does not."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.config.reloading import check_for_start
from prefixwall.core.rule import PolicyName
from prefixwall.engines.config_review import review_config
from prefixwall.engines.findings import Finding, Status, overrule
from prefixwall.engines.vllm import stock, switches
from prefixwall.engines.vllm.launch import vllm_version
from prefixwall.engines.vllm.preflight import inspect_launch
from prefixwall.errors import PrefixWallError


def review(config_path: Path, arguments: Sequence[str], salt_only: bool) -> list[Finding]:
    """`arguments` are those of `prefixwall serve`, or a whole `vllm serve` command line."""
    config = check_for_start(config_path)
    salt_only = salt_only or switches.salt_only()
    own_command = list(arguments[:2]) == ["vllm", "serve"]
    version, env = vllm_version(), dict(os.environ)
    # Parsing the flags loads our plugin. Without this variable, it stays switched off.
    os.environ.pop(CONFIG_VARIABLE, None)
    stock.assume_a_platform()
    try:
        args = stock.parse(arguments[2:] if own_command else arguments)
    except (ValueError, TypeError) as error:
        raise PrefixWallError(f"vLLM rejects this command line: {error}") from None
    findings = overrule(inspect_launch(args, env, version, config, salt_only), config.accept_risks)
    if own_command and switches.MIDDLEWARE not in args.middleware:
        text = f"runs without PrefixWall. Add --middleware {switches.MIDDLEWARE}."
        return [*findings, Finding(Status.REFUSED, "The command line", text)]
    if own_command and args.middleware[-1] != switches.MIDDLEWARE:
        text = "that is named after PrefixWall's sees requests before any key is checked."
        findings.append(Finding(Status.EXPOSED, "Middleware", text))
    if (ranks := args.data_parallel_size) > 1 and config.policy is PolicyName.SELECTIVE:
        text = f"gives each of {ranks} engines a ledger, and colluders {ranks} times the guesses."
        findings.append(Finding(Status.EXPOSED, "Data parallelism", text))
    adapters = [module.name for module in args.lora_modules or ()]
    return [*review_config(config, config_path, salt_only, adapters), *_media(salt_only), *findings]


def _media(salt_only: bool) -> Iterator[Finding]:
    yield Finding(Status.PROTECTED, "Media uuids", "are scoped to the tenant.")
    subject = "Processor and encoder caches"
    if salt_only:
        yield Finding(Status.EXPOSED, subject, "are shared by content.")
    else:
        yield Finding(Status.PROTECTED, subject, "are scoped to the tenant.")

"""The `vllm.general_plugins` entry point. It does nothing unless PREFIXWALL_CONFIG is set."""

import os
import sys

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.engines.vllm.switches import salt_only


def register() -> None:
    if not os.environ.get(CONFIG_VARIABLE):
        return
    if "--grpc" in sys.argv:
        # This server would ignore --middleware, so no later check would run.
        raise SystemExit("prefixwall: --grpc bypasses the HTTP server, and so every tenant check.")
    if not salt_only():
        from prefixwall.engines.vllm import batch_scales, engine_hooks

        engine_hooks.install()
        batch_scales.install()

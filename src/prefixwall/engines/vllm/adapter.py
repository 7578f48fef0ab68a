"""Puts the API half together inside a vLLM server."""

import functools
import os
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.engines.api_half import ApiHalf, EngineAdapter, Launch
from prefixwall.engines.catalogue_link import ServedModel
from prefixwall.engines.counting import Counting
from prefixwall.engines.hooked import HookedAdapter
from prefixwall.engines.salt_only import SaltOnlyAdapter
from prefixwall.engines.stamping import Stamping
from prefixwall.engines.vllm import switches
from prefixwall.engines.vllm.adapters import protect_adapters
from prefixwall.engines.vllm.link import EngineLink
from prefixwall.engines.vllm.media_urls import refuse_playlists, restrict_fetches
from prefixwall.engines.vllm.preflight import require_safe_launch
from prefixwall.engines.vllm.proofs import prove_engine, prove_salts
from prefixwall.engines.vllm.rendering import render
from prefixwall.engines.vllm.routes import VLLM_ROUTES, with_cors
from prefixwall.engines.word_cache import switch_off_word_cache
from prefixwall.errors import PrefixWallError
from prefixwall.http.guard import GuardRules
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.unused_adapters import warn_of_unused

GUARD_RULES = GuardRules(VLLM_ROUTES, with_cors)


class VllmAdapter(HookedAdapter):
    """`state` is that of vLLM's application. Its `AsyncLLM` reaches the engines."""

    guard_rules = GUARD_RULES
    _link: EngineLink

    def __init__(self, app: ASGIApp, state: Any, live: LiveDeployment) -> None:
        self._client, self._vllm_config = state.engine_client, state.engine_client.vllm_config
        self._names = tuple(state.args.served_model_name or ())
        link = EngineLink(self._client, lambda: live.current.config.allow_fields)
        super().__init__(app, link, live, functools.partial(render, state))

    def _attach(self, stamping: Stamping, counting: Counting) -> None:
        if "PrefixLM" in str(self._vllm_config.scheduler_config.scheduler_cls):
            raise PrefixWallError(
                "PrefixLM models put a digest of their own in the salt, and are not supported."
            )
        self._link.attach(stamping, counting)

    async def _prove(self, rank: int) -> None:
        await prove_engine(self._link, rank, self._vllm_config, self._live.current.config.policy)

    def _describe(self, block_tokens: int) -> ServedModel:
        names = self._names or (self._vllm_config.model_config.served_model_name,)
        # The renderer's tokenizer may be used from any thread.
        return ServedModel(names, self._client.renderer.tokenizer, block_tokens)


def assemble(app: ASGIApp, root: Any) -> ApiHalf:
    """`app` is the part of vLLM's application inside the middleware, `root` the whole of it."""
    import vllm
    from vllm.connections import global_http_connection

    if not (path := os.environ.get(CONFIG_VARIABLE)):
        raise PrefixWallError(f"Set {CONFIG_VARIABLE} to the path of the config.")
    live, salt_only = LiveDeployment(Path(path)), switches.salt_only()
    # `prefixwall serve` has checked already, but an operator's own command line has not.
    args, version = root.state.args, vllm.__version__
    accepted = require_safe_launch(args, os.environ, version, live.current.config, salt_only)
    restrict_fetches(global_http_connection, args.allowed_media_domains or ())
    refuse_playlists()
    switch_off_word_cache()
    warn_of_unused(live.current.config, live.current.path, protect_adapters(root.state))
    adapter: EngineAdapter
    if salt_only:
        adapter = SaltOnlyAdapter(app, GUARD_RULES, lambda: prove_salts(app, root))
    else:
        adapter = VllmAdapter(app, root.state, live)
    return ApiHalf(live, adapter, root, Launch("vllm", version, accepted))

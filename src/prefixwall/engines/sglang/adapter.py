"""Puts the API half together inside an SGLang server."""

import asyncio
import functools
import os
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prometheus_client import values
from starlette.types import ASGIApp, Receive, Scope, Send

from prefixwall.config import CONFIG_VARIABLE
from prefixwall.config.reloading import check_for_start
from prefixwall.config.schema import Config
from prefixwall.engines.api_half import ApiHalf, Launch, PublisherClient, StartThenGuard
from prefixwall.engines.catalogue_link import ServedModel
from prefixwall.engines.counting import Counting
from prefixwall.engines.findings import Finding, require_none_refused
from prefixwall.engines.hooked import HookedAdapter
from prefixwall.engines.sglang import own_calls, stock, switches
from prefixwall.engines.sglang.link import EngineLink
from prefixwall.engines.sglang.preflight import inspect_launch, inspect_pool
from prefixwall.engines.sglang.proofs import prove_engine
from prefixwall.engines.sglang.rendering import render
from prefixwall.engines.sglang.routes import (
    SGLANG_ROUTES,
    current_route,
    refuse_closed,
    with_admin_key,
    with_cors,
)
from prefixwall.engines.stamping import Stamping
from prefixwall.errors import PrefixWallError
from prefixwall.http.guard import GuardRules
from prefixwall.http.routes import RouteKind, route_of
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.following import POLL_SECONDS, repeat
from prefixwall.tenants.unused_adapters import warn_of_unused


class SglangAdapter(HookedAdapter):
    """`state` is SGLang's global state, and `flags` are its resolved flags."""

    guard_rules = GuardRules(SGLANG_ROUTES, with_cors)
    _link: EngineLink

    def __init__(
        self, app: ASGIApp, root: Any, state: Any, flags: Any, live: LiveDeployment
    ) -> None:
        self._stock_app, self._manager, self._flags = app, state.tokenizer_manager, flags
        cache_tokens = state.scheduler_info["max_total_num_tokens"] * flags.dp_size
        link = EngineLink(
            self._manager, flags, cache_tokens, lambda: live.current.config.allow_fields
        )
        super().__init__(
            self._serve, link, live, functools.partial(render, root.state, self._manager)
        )

    async def start(self, publisher_client: PublisherClient) -> None:
        """On SIGTERM, SGLang ends its schedulers. The proof would then wait for them for ever."""
        starting = asyncio.create_task(super().start(publisher_client))
        try:
            while not starting.done():
                await asyncio.wait([starting], timeout=POLL_SECONDS)
                if self._manager.gracefully_exit:
                    raise PrefixWallError("Told to stop before the start-up had finished.")
            starting.result()
        finally:
            starting.cancel()

    async def run(self) -> None:
        await asyncio.gather(super().run(), repeat(self._link.pools.refresh))

    def close(self) -> None:
        super().close()
        self._link.close()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = route_of(scope)
        refuse_closed(route)
        if key := self._flags.admin_api_key:
            kind = SGLANG_ROUTES.kind_of(route, self._live.current.config.tenant_routes)
            scope = with_admin_key(scope, key) if kind is RouteKind.ADMINISTRATION else scope
        current_route.set(route)
        await self._stock_app(scope, receive, send)

    def _attach(self, stamping: Stamping, counting: Counting) -> None:
        self._link.attach(stamping, counting)

    async def _prove(self, rank: int) -> None:
        await prove_engine(self._manager, self._flags, self._live.current.config.policy)

    def _describe(self, block_tokens: int) -> ServedModel:
        return ServedModel(
            (self._manager.served_model_name,), self._manager.tokenizer, block_tokens
        )


def add_flag(add_flags: Callable[[ArgumentParser], None], parser: ArgumentParser) -> None:
    add_flags(parser)
    parser.add_argument(
        switches.FLAG, action="store_true", help="Refuse to start without PrefixWall's plugin."
    )


def check_flags(from_flags: Callable[..., Any], *arguments: Any) -> Any:
    """Before the model loads, and before SGLang can choose a server that has none of our hooks."""
    given = arguments[-1]
    # By default, SGLang opens any file that a request names. Now that takes a list of paths.
    given.allow_local_media_files &= given.allowed_local_media_paths is not None
    args = from_flags(*arguments)
    try:
        _require_safe_launch(args, check_for_start(_config_path()))
    except PrefixWallError as error:
        raise SystemExit(f"prefixwall: {error}") from None
    return args


def run_guarded(run_server: Callable[..., None], args: Any, *more: Any, **options: Any) -> None:
    from sglang.srt.entrypoints import http_server

    def assemble(app: ASGIApp, root: Any) -> ApiHalf:
        flags, state = stock.resolved(args), http_server.get_global_state()
        live = LiveDeployment(_config_path())
        # Again, since a model's own defaults may have changed them.
        launch = Launch("sglang", stock.version(), _require_safe_launch(flags, live.current.config))
        adapters = state.tokenizer_manager.lora_ref_cache
        warn_of_unused(live.current.config, live.current.path, adapters)
        return ApiHalf(live, SglangAdapter(app, root, state, flags, live), root, launch)

    def outer_layer(app: ASGIApp) -> ASGIApp:
        guarded = StartThenGuard(app, assemble, with_cors, own_calls.has_started.set_result)
        return own_calls.LetOwnCallsIn(guarded, app)

    http_server.app.add_middleware(outer_layer)
    run_server(args, *more, **options)
    if own_calls.has_started.done() and not own_calls.has_started.result():
        raise SystemExit(1)


def keep_metrics(set_folder: Callable[[], None]) -> None:
    """SGLang serves only the metrics that its processes write to a folder.

    prometheus_client decides on import whether to write there, and the plugin has imported it
    before SGLang names the folder. So it has to decide again.
    """
    set_folder()
    values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]


def _require_safe_launch(flags: Any, config: Config) -> list[Finding]:
    if flags.allow_local_media_files and flags.allowed_local_media_paths is None:
        # A program has built the flags itself, with no command line.
        raise PrefixWallError("Set allow_local_media_files=False, or allowed_local_media_paths.")
    pool = inspect_pool(flags, config.cache_ttl is not None)
    findings = [*inspect_launch(flags, os.environ, config.accept_risks), *pool]
    return require_none_refused(findings, config.accept_risks)


def _config_path() -> Path:
    return Path(os.environ[CONFIG_VARIABLE])

"""The API half inside one vLLM server: its start-up checks, and following the config."""

import logging
import os
from pathlib import Path
from typing import Any

import httpx
from starlette.types import ASGIApp, Receive, Scope, Send

from prefixwall.asgi.guard import Caller, Guard
from prefixwall.engines.core import PROOF_LABEL
from prefixwall.engines.journal import open_for_append
from prefixwall.engines.orders import Orders
from prefixwall.engines.proof import NoCachingError, prove_isolation, prove_stamps_are_read
from prefixwall.engines.salt_probe import salt_probe
from prefixwall.engines.vllm import switches
from prefixwall.engines.vllm.admin import Admin
from prefixwall.engines.vllm.link import EngineLink
from prefixwall.engines.vllm.preflight import require_safe_launch
from prefixwall.errors import PrefixWallError
from prefixwall.identity.keys import Role
from prefixwall.identity.live import Deployment, LiveConfig
from prefixwall.identity.stamps import one_off
from prefixwall.policy.model import PolicyName, Requester
from prefixwall.policy.promise import promise

logger = logging.getLogger("prefixwall")

SALT_ONLY_PROMISE = "salt-only mode: each cache scope has its own salt, and tenants share nothing."


class Front:
    """`app` is the part of vLLM's application inside the middleware, `root` the whole of it."""

    def __init__(self, app: ASGIApp, root: Any) -> None:
        if not (path := os.environ.get(switches.CONFIG_VARIABLE)):
            raise PrefixWallError(f"Set {switches.CONFIG_VARIABLE} to the path of the config.")
        self._app, self._root = app, root
        live = self._live = LiveConfig(Path(path))
        self._link = None
        if not switches.salt_only():
            client = root.state.engine_client
            self._link = EngineLink(client, lambda: live.current.config.allow_fields)
        self._admin = Admin(app, live, self._link)
        self.guard = Guard(self._admin, lambda: live.current.directory, self._link is None)

    async def start(self) -> None:
        import vllm

        deployment = self._live.current
        config, args = deployment.config, self._root.state.args
        require_safe_launch(args, os.environ, vllm.__version__, config, self._link is None)
        if self._link is None:
            await self._prove_salts(args)
        else:
            _require_writable(deployment)
            self._link.attach()
            await self._prove_engine_half(self._link, deployment)
            await self._publish(None, deployment)
        self._announce(deployment)

    async def follow_config(self) -> None:
        await self._live.follow(self._apply)

    async def _apply(self, old: Deployment, new: Deployment) -> None:
        if self._link:
            await self._link.configure(Orders.of(new))
            await self._publish(old, new)
        self._admin.applied_version = new.version
        self._announce(new, "New config in force; ")

    def _announce(self, deployment: Deployment, prefix: str = "") -> None:
        config = deployment.config
        if self._link is None:
            logger.info("%s%s", prefix, SALT_ONLY_PROMISE)
        else:
            level = logging.WARNING if config.policy is PolicyName.OPEN else logging.INFO
            logger.log(
                level, "%s%s", prefix, promise(config.policy, config.settings(), config.theta)
            )

    async def _prove_engine_half(self, link: EngineLink, deployment: Deployment) -> None:
        vllm_config = self._root.state.engine_client.vllm_config
        if "PrefixLM" in str(vllm_config.scheduler_config.scheduler_cls):
            raise PrefixWallError(
                "PrefixLM models put a digest of their own in the salt, and are not supported."
            )
        await link.configure(Orders.of(deployment))
        stamper, limit = deployment.directory.stamper, vllm_config.model_config.max_model_len - 2
        for rank in range(link.ranks):

            async def send(stamp: str, tokens: list[int], rank: int = rank) -> int:
                return await link.cached_tokens(Caller(PROOF_LABEL, one_off(), stamp), tokens, rank)

            async def probe(requester: Requester, tokens: list[int]) -> int:
                return await send(stamper.sign(requester), tokens)

            if vllm_config.cache_config.enable_prefix_caching:
                await prove_stamps_are_read(send, limit)
                if deployment.config.policy is not PolicyName.OPEN:
                    await prove_isolation(probe, limit)

    async def _prove_salts(self, args: Any) -> None:
        async with self._client(self._app) as client:
            try:
                probe, limit = await salt_probe(client, self._live.current.directory.stamper)
                await prove_isolation(probe, limit)
            except NoCachingError:
                if args.enable_prefix_caching is not False:
                    raise

    async def _publish(self, old: Deployment | None, new: Deployment) -> None:
        publisher = new.directory.staff(Role.PUBLISHER, "(config)")

        async def as_publisher(scope: Scope, receive: Receive, send: Send) -> None:
            await self.guard.serve_as(publisher, scope, receive, send)

        before = old.publications if old else ()
        async with self._client(as_publisher) as client:
            for publication in before:
                if publication not in new.publications:
                    await publication.send(client, withdraw=True)
            for publication in new.publications:
                # After a withdrawal all are sent again: two files may render to one prompt.
                if publication not in before or any(p not in new.publications for p in before):
                    tokens = await publication.send(client)
                    logger.info("Published %s (%d tokens).", publication.file, tokens)

    def _client(self, app: ASGIApp) -> httpx.AsyncClient:
        async def inside_root(scope: Scope, receive: Receive, send: Send) -> None:
            await app({**scope, "app": self._root}, receive, send)

        return httpx.AsyncClient(transport=httpx.ASGITransport(inside_root), base_url="http://self")


def _require_writable(deployment: Deployment) -> None:
    config = Orders.of(deployment).config
    for key, file in (("usage_log", config.usage_log), ("shadow_trace", config.shadow_trace)):
        try:
            if file:
                os.close(open_for_append(file))
        except OSError as error:
            raise PrefixWallError(
                f"{deployment.path}: {key}: {file}: {error.strerror}. Name a file in a folder "
                "that the server can write to."
            ) from None

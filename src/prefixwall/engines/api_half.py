"""The API half, for any engine: it starts before the port opens, and then guards every request."""

import asyncio
import atexit
import functools
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import httpx
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prefixwall.config.keys import Role
from prefixwall.core.rule import PolicyName
from prefixwall.engines import grammars
from prefixwall.engines.counting import Counting
from prefixwall.engines.findings import Finding, unknown_risks
from prefixwall.engines.response_store import ResponseStore
from prefixwall.errors import PrefixWallError
from prefixwall.http.admin import AdminRoutes, EngineControls
from prefixwall.http.forgetting import Forgetter
from prefixwall.http.guard import Guard, GuardRules
from prefixwall.http.refusals import RefusedError
from prefixwall.logs import show_logs
from prefixwall.pool.tending import Report
from prefixwall.reporting.user_churn import ChurnWatch
from prefixwall.store.forgets import Confirmation, Order
from prefixwall.tenants.deployment import Deployment, LiveDeployment
from prefixwall.tenants.following import Follower, Reconcile, repeat

# Makes a client that calls the server's own routes, as the publisher of the config's prompts.
PublisherClient = Callable[[], httpx.AsyncClient]
# No key holder can have this name.
CONFIG_PUBLISHER = "(config)"

logger = logging.getLogger("prefixwall")


class EngineAdapter(EngineControls, Protocol):
    """Joins one kind of engine to `ApiHalf`, which does all that engines have in common."""

    guard_rules: GuardRules
    # The engine's own routes. The guard has set `current_caller` by the time they run.
    app: ASGIApp
    # What keeps the engine in line with a changing config.
    reconcilers: Sequence[Reconcile]

    @property
    def counting(self) -> Counting | None:
        """None where no preamble is counted."""

    async def start(self, publisher_client: PublisherClient) -> None:
        """Proves that the engine isolates, or raises. The port opens only after it returns."""

    async def run(self) -> None:
        """Does any background work of its own, until cancelled."""

    async def forget(self, holders: tuple[bytes, ...]) -> list[Report]:
        """Drops their idle blocks. There is a report for each pool."""

    def promise(self, deployment: Deployment) -> str:
        """One line for the log: what tenants can rely on."""

    def close(self) -> None: ...


class Launch(NamedTuple):
    """What has been started. It cannot change until a restart."""

    engine: str = ""
    version: str = ""
    # The refusals that `accept_risks` overruled.
    accepted: Sequence[Finding] = ()


class ApiHalf:
    """`root` is the engine's whole ASGI application, of which PrefixWall is the outer layer."""

    def __init__(
        self, live: LiveDeployment, adapter: EngineAdapter, root: Any, launch: Launch | None = None
    ) -> None:
        self._live, self._adapter, self._root = live, adapter, root
        engine, version, self._accepted = launch or Launch()
        self._risks = sorted({str(finding.risk) for finding in self._accepted})
        live.follow_database(has_cache=True)
        self._follower = Follower(live, self._log_promise, self._check_risks, *adapter.reconcilers)
        launched = {"engine": engine, "engine_version": version, "accepted_risks": self._risks}
        churn = ChurnWatch()
        routes = AdminRoutes(adapter.app, live, self._follower, adapter, launched, churn)
        self.forgetter, self._responses = Forgetter(live, self._remove), ResponseStore(root)
        rules, traffic = adapter.guard_rules, self.forgetter.traffic
        self.guard = Guard(routes, lambda: live.current.directory, rules, churn, traffic)
        self._purged: tuple[object, int] | None = None

    async def start(self) -> None:
        try:
            await self._adapter.start(self._publisher_client)
        except BaseException:
            self.close()
            raise
        for finding in self._accepted:
            logger.warning("Not protected: %s %s", finding.subject, finding.text)
        self._log_promise("")

    async def run(self) -> None:
        chores = map(repeat, (self._purge_if_wanted, self.forgetter.work))
        await asyncio.gather(self._follower.run(), self._adapter.run(), *chores)

    def close(self) -> None:
        self._live.close()
        self._adapter.close()

    async def _check_risks(self, deployment: Deployment) -> list[str]:
        """An edit cannot take back a risk, since the engine runs with the setting behind it."""
        names = deployment.config.accept_risks
        return unknown_risks(names) + [
            f'accept_risks: "{risk}" stays in effect until a restart.'
            for risk in self._risks
            if risk not in names
        ]

    async def _purge_if_wanted(self) -> None:
        """Tries each purge only once, since every try interrupts all running requests."""
        stored = self._live.current.directory.stored
        if stored and (wanted := stored.follower.purge_wanted) and (stored, wanted) != self._purged:
            self._purged, fault = (stored, wanted), ""
            try:
                await self._adapter.purge()
                logger.info("Purged the caches, as an operator asked.")
            except Exception as error:
                fault = error.message if isinstance(error, RefusedError) else type(error).__name__
                logger.error("A purge has failed: %s", fault)
            stored.follower.report(purged=wanted, purge_fault=fault)

    async def _remove(
        self, order: Order, holders: tuple[bytes, ...], is_first: bool
    ) -> Confirmation:
        """The pools come last, so that a stalled engine holds up nothing else."""
        deleted, running = self._responses.forget({order.tenant, *order.names})
        for holder in holders:
            grammars.forget(holder)
        if counting := self._adapter.counting:
            await counting.forget(order.names, is_first)
        pools = await self._adapter.forget(holders)
        faults = [f"its blocks were not removed: {each.fault}" for each in pools if each.fault]
        return Confirmation(
            fault="; ".join(filter(None, (*faults[:1], self._responses.fault))),
            blocks=sum(each.forgotten for each in pools),
            stored_responses=deleted,
            is_overwritten=all(each.is_overwritten for each in pools),
            blocks_left=sum(each.blocks_left for each in pools),
            requests_left=max(running, sum(each.requests_left for each in pools)),
        )

    def _log_promise(self, prefix: str) -> None:
        deployment = self._live.current
        is_open = self._adapter.policy_name(deployment.config) == PolicyName.OPEN
        level = logging.WARNING if is_open else logging.INFO
        logger.log(level, "%s%s", prefix, self._adapter.promise(deployment))

    def _publisher_client(self) -> httpx.AsyncClient:
        publisher = self._live.current.directory.staff(Role.PUBLISHER, CONFIG_PUBLISHER)
        return in_process_client(functools.partial(self.guard.serve_as, publisher), self._root)


def in_process_client(app: ASGIApp, root: Any) -> httpx.AsyncClient:
    """Calls an inner layer of `root` with no socket, so it works before the port opens."""

    async def inside_root(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "app": root}, receive, send)

    return httpx.AsyncClient(transport=httpx.ASGITransport(inside_root), base_url="http://self")


class StartThenGuard:
    """Starts with the application, and lets no request through unless that start succeeded.

    Nothing may fail in `__init__`, or escape from the lifespan: uvicorn would take that for an
    application without a lifespan, and serve.
    """

    def __init__(
        self,
        app: ASGIApp,
        assemble: Callable[[ASGIApp, Any], ApiHalf],
        with_cors: Callable[[ASGIApp, Scope], ASGIApp],
        on_outcome: Callable[[bool], None] = lambda has_started: None,
    ) -> None:
        self._app, self._assemble, self._with_cors = app, assemble, with_cors
        self._on_outcome = on_outcome
        self._half: ApiHalf | None = None
        self._running: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif self._half:
            await self._half.guard(scope, receive, send)
        else:
            refusal = RefusedError(503, "not_started", "PrefixWall has not started.")
            await self._with_cors(refusal.send, scope)(scope, receive, send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def start_before_serving(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                message = await self._start(scope) or message
                self._on_outcome(self._half is not None)
            await send(message)

        try:
            await self._app(scope, receive, start_before_serving)
        finally:
            if self._running:
                self._running.cancel()
            if self._half:
                self._half.close()

    async def _start(self, scope: Scope) -> Message | None:
        show_logs()
        try:
            half = self._assemble(self._app, scope["app"])
            await half.start()
        except Exception as error:
            if not isinstance(error, PrefixWallError):
                logger.exception("An error ended the start-up checks.")
            reason = f"prefixwall: {error}"
            # The engine's shutdown prints tracebacks of its own, so say it again as the last line.
            atexit.register(print, reason, file=sys.stderr)
            return {"type": "lifespan.startup.failed", "message": reason}
        self._half = half
        self._running = asyncio.create_task(half.run())
        return None

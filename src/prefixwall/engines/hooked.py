"""The API half's adapter for any engine that runs our hooks. It keeps the engines in line."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from starlette.types import ASGIApp, Receive, Scope, Send

from prefixwall.approvals.replica import Replica
from prefixwall.config.promises import promise_of
from prefixwall.config.schema import Config
from prefixwall.core.rule import Action
from prefixwall.core.settings import EngineSettings
from prefixwall.engines.api_half import PublisherClient
from prefixwall.engines.catalogue_link import CatalogueLink, ServedModel
from prefixwall.engines.counting import Counting
from prefixwall.engines.pinning import Pinning
from prefixwall.engines.publishing import Publishing
from prefixwall.engines.renderings import Render
from prefixwall.engines.saved_tokens import SavedTokens
from prefixwall.engines.stamping import Stamping
from prefixwall.engines.tending import Tending
from prefixwall.engines.upkeep import Upkeep
from prefixwall.errors import PrefixWallError
from prefixwall.http.caller import Caller, current_caller
from prefixwall.http.guard import GuardRules
from prefixwall.http.refusals import RefusedError
from prefixwall.pool.tending import Chores, Report
from prefixwall.reporting.accounts import Stats
from prefixwall.reporting.line_writer import open_for_append
from prefixwall.tenants.deployment import Deployment, LiveDeployment
from prefixwall.tenants.following import Reconcile, repeat

# How long the port stays shut for pins, and how long a purge's answer waits for them.
_PINS_AT_START_SECONDS, _PINS_AFTER_PURGE_SECONDS = 120, 5

logger = logging.getLogger("prefixwall")


class Link(Protocol):
    """How an API process reaches its engine halves, wherever they run."""

    async def configure(self, settings: EngineSettings) -> None: ...

    async def stats(self) -> list[Stats]:
        """One for each rank. It is empty for an engine that has had no settings."""

    async def purge(self) -> bool:
        """Whether every tier of the cache was emptied."""

    async def tend(self, chores: Chores) -> list[Report]:
        """One for each pool. It also drops the blocks that have outlived `cache_ttl`."""

    async def compute(self, caller: Caller, tokens: list[int]) -> None:
        """Runs a prompt for the base model, in every pool."""


class HookedAdapter(ABC):
    guard_rules: GuardRules

    def __init__(self, app: ASGIApp, link: Link, live: LiveDeployment, render: Render) -> None:
        self._engine_app, self._link, self._live, self._render = app, link, live, render
        self.app: ASGIApp = self._serve_or_publish
        self.reconcilers: Sequence[Reconcile] = (
            self._reconcile_engines,
            self._reconcile_catalogue,
            self._reconcile_publications,
            self._pool_problems,
        )
        self.tending = Tending(link.tend)
        self._ranks = 0
        self._unproved_ranks: set[int] = set()
        self._sending = asyncio.Lock()
        self._sent: Deployment | None = None
        self._must_stop_lending = False
        self._closing = contextlib.ExitStack()

    @abstractmethod
    def _describe(self, block_tokens: int) -> ServedModel:
        """It is called off the event loop."""

    @abstractmethod
    def _attach(self, stamping: Stamping, counting: Counting) -> None:
        """From now on, each prompt must be stamped on its way to an engine half."""

    @abstractmethod
    async def _prove(self, rank: int) -> None:
        """Runs the start-up proof on the caches behind one engine half."""

    async def start(self, publisher_client: PublisherClient) -> None:
        """Raises for any problem but a declined publication, which is reported as it runs."""
        live, deployment = self._live, self._live.current
        if problems := _unwritable_files(deployment):
            raise PrefixWallError("\n".join(problems))
        await self._link.configure(engine_settings(deployment))
        self._sent, engines = deployment, await self._link.stats()
        self._ranks, self._unproved_ranks = len(engines), set(range(len(engines)))
        served = await asyncio.to_thread(self._describe, min(e["block_tokens"] for e in engines))

        self._catalogue = CatalogueLink(live, served, self._render, engines[0]["instance"])
        self._stamping = Stamping(live, self._catalogue)
        self.counting = Counting(live, self._catalogue)
        self._upkeep = Upkeep(self._catalogue)
        self._publishing = Publishing(
            live, self._catalogue, self._upkeep, publisher_client, lambda: self._ranks
        )
        self._pinning = Pinning(live, self._catalogue, self.tending, self._link.compute)
        self._saved = SavedTokens(self._catalogue)
        for stats in engines:
            self._saved.add(stats.get("newly_saved", {}))
        self._closing.callback(self._catalogue.close)
        self._closing.callback(self.counting.close)
        self._attach(self._stamping, self.counting)

        await self._upkeep.start()
        await self._reconcile_catalogue(deployment)
        await self._prove_new_engines()
        await self._publishing.warm_files(deployment, is_starting=True)
        await self._pinning.settle(_PINS_AT_START_SECONDS)

    async def run(self) -> None:
        await asyncio.gather(
            # A change in the database makes no new version of the config, but can tighten rules.
            repeat(self._send_settings),
            repeat(self.counting.collect),
            repeat(self._upkeep.watch_template),
            repeat(self._upkeep.derive, at_once=True),
            repeat(self._upkeep.write_down, at_once=True),
            repeat(self._saved.write_down, at_once=True),
            repeat(self._pinning.tick, at_once=True),
            repeat(self._pinning.compute_absent),
            repeat(self._pinning.write_down),
        )

    def close(self) -> None:
        self._closing.close()

    @property
    def replica(self) -> Replica | None:
        return self._catalogue.replica

    def policy_name(self, config: Config) -> str:
        return config.policy

    def promise(self, deployment: Deployment) -> str:
        return promise_of(deployment.config, deployment.directory.stored is not None)

    async def stats(self) -> list[Stats]:
        catalogue, published = self._catalogue, 0
        if shelf := catalogue.shelf:
            counted = shelf.entries if catalogue.is_temporary else shelf.listed
            published = sum(not entry.text.tenant for entry in counted)
        # A scrape that times out must not lose the savings in the answer.
        engines = await asyncio.shield(self._engine_stats())
        for stats in filter(None, engines):
            stats["published_prompts"] = published
        if engines[0]:
            engines[0]["errors"] = engines[0].get("errors", 0) + self._stamping.errors
        return engines

    def status(self) -> dict[str, object]:
        pins = {entry.id: fault or "held" for entry, fault in self._pinning.findings().items()}
        return self.counting.status() | {"stopped_entries": self._upkeep.stopped, "pins": pins}

    def metrics(self) -> list[Metric]:
        help = "Public entries that have stopped matching. The status route says why."
        stopped = GaugeMetricFamily("prefixwall_stopped_entries", help, len(self._upkeep.stopped))
        return [stopped, *self._saved.metrics(), *self.counting.metrics()]

    async def purge(self) -> None:
        if not await self._link.purge():
            raise RefusedError(503, "purge_failed", "A cache tier was not emptied. Try again.")
        await self._pinning.settle(_PINS_AFTER_PURGE_SECONDS)

    async def forget(self, holders: tuple[bytes, ...]) -> list[Report]:
        """Renderings are kept by namespace and not by holder, so all of them go."""
        self._catalogue.renderings.forget()
        self._pinning.forget(holders)
        return await self.tending.tend(holders)

    async def _engine_stats(self) -> list[Stats]:
        engines = await self._link.stats()
        for stats in engines:
            self._saved.add(stats.pop("newly_saved", {}))
        return engines

    async def _serve_or_publish(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller, app = current_caller.get(), self._engine_app
        if caller and caller.requester.action is not Action.SERVE:
            app = await self._publishing.answer(caller, app, scope, receive)
        elif caller:
            self._pinning.note(caller)
        await app(scope, receive, send)

    async def _reconcile_engines(self, deployment: Deployment) -> list[str]:
        await self._send_settings()
        # Elastic scale-up adds engines, which cache nothing until they have the settings.
        engines = await self._engine_stats()
        self._ranks = len(engines)
        if new_ranks := {rank for rank, stats in enumerate(engines) if not stats}:
            logger.info("Sending the config to %d new engines.", len(new_ranks))
            self._unproved_ranks |= new_ranks
            self._sent = None
            await self._send_settings()
        return await asyncio.to_thread(_unwritable_files, deployment)

    async def _reconcile_catalogue(self, deployment: Deployment) -> list[str]:
        problems = await self._catalogue.reconcile(deployment)
        await self.counting.reconcile(deployment)
        return problems

    async def _reconcile_publications(self, deployment: Deployment) -> list[str]:
        await self._send_settings()
        await self._prove_new_engines()
        return await self._publishing.warm_files(deployment)

    async def _pool_problems(self, _: Deployment) -> list[str]:
        return self._pinning.problems()

    async def _send_settings(self) -> None:
        # Always the newest, and one at a time, so that an older config never overtakes it.
        async with self._sending:
            deployment, owners = self._live.current, self._stamping.owners
            if owners and (tightened := owners.take_tightened(deployment.directory)):
                self._must_stop_lending = True
                logger.warning(
                    "The rules of %s have been tightened, so `selective` lends no blocks until its "
                    "window ends.",
                    tightened[0],
                )
            if deployment is not self._sent or self._must_stop_lending:
                settings = engine_settings(deployment)
                await self._link.configure(
                    dataclasses.replace(settings, stops_lending=self._must_stop_lending)
                )
                self._sent, self._must_stop_lending = deployment, False

    async def _prove_new_engines(self) -> None:
        for rank in sorted(self._unproved_ranks):
            if rank < self._ranks:
                await self._prove(rank)
            self._unproved_ranks.discard(rank)


def engine_settings(deployment: Deployment) -> EngineSettings:
    config, secret = deployment.config, deployment.directory.secret
    return EngineSettings(
        secret.derive("stamp key"),
        secret.derive("block key"),
        config.policy,
        config.selective_settings(),
        config.pool_settings(),
        usage_log=_located(deployment, config.usage_log),
        trace=_located(deployment, config.shadow_trace),
        shows_own_hits=config.cached_tokens == "own" or config.theta is not None,
    )


def _located(deployment: Deployment, file: Path | None) -> str:
    return str(deployment.path.absolute().parent / file) if file else ""


def _unwritable_files(deployment: Deployment) -> list[str]:
    problems = []
    for key in ("usage_log", "shadow_trace"):
        if file := _located(deployment, getattr(deployment.config, key)):
            try:
                os.close(open_for_append(Path(file)))
            except OSError as error:
                problems.append(
                    f"{deployment.path}: {key}: {file}: {error.strerror}. Name a file in a folder "
                    "that the server can write to."
                )
    return problems

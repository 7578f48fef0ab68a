"""Keeps a running process in line with its config, and knows where it is not."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from prefixwall.errors import PrefixWallError
from prefixwall.logs import log_error
from prefixwall.tenants.deployment import Deployment, LiveDeployment

POLL_SECONDS = 0.2
_RECHECK_SECONDS = 2
_LONGEST_RETRY_SECONDS = 30
_OVERDUE_SECONDS = 30

logger = logging.getLogger("prefixwall")

# Brings one part of the process in line with a version of the config, and returns what it had to
# leave out. It raises if it could apply nothing. It is called again every few seconds, so it must
# do little when nothing has changed.
Reconcile = Callable[[Deployment], Awaitable[Sequence[str]]]


@dataclass
class _Part:
    reconcile: Reconcile
    applied: Deployment
    problems: Sequence[str] = ()
    busy_since: float | None = None
    has_new_config: asyncio.Event = field(default_factory=asyncio.Event)


class Follower:
    """Keys and scopes follow `live` at once. Each other part has a task of its own, so that no
    slow or failing one holds up a revocation or a stricter policy."""

    def __init__(
        self, live: LiveDeployment, announce: Callable[[str], None], *parts: Reconcile
    ) -> None:
        """`announce(prefix)` logs what is promised now."""
        self._live = live
        self._announce = announce
        self._parts = [_Part(reconcile, live.current) for reconcile in parts]
        self.in_force = live.current
        self._polled_at: float | None = None

    def problems(self) -> list[str]:
        problems = [*self._live.problems]
        if self._polled_at and time.monotonic() - self._polled_at > _OVERDUE_SECONDS:
            problems.append(f"The config has not been checked for {_OVERDUE_SECONDS} seconds.")
        for part in self._parts:
            problems += part.problems
            if part.busy_since and time.monotonic() - part.busy_since > _OVERDUE_SECONDS:
                problems.append(f"Applying the config has taken over {_OVERDUE_SECONDS} seconds.")
        return list(dict.fromkeys(problems))

    def status(self) -> dict[str, object]:
        problems = self.problems()
        return {
            "config_sha256": self.in_force.version.sha256,
            "config_broken": bool(problems),
            "problems": problems,
        }

    async def run(self) -> None:
        """Runs until cancelled. A task that raises is started again."""
        _log_warnings(self.in_force)
        self._polled_at = time.monotonic()
        parts = (repeat(functools.partial(self._keep_in_line, p), True) for p in self._parts)
        await asyncio.gather(repeat(self._watch, at_once=True), *parts)

    async def _watch(self) -> None:
        latest = self.in_force
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self._live.poll)
            self._polled_at = time.monotonic()
            if self._live.current is not latest:
                latest = self._live.current
                for part in self._parts:
                    part.has_new_config.set()
            self._note_progress()

    async def _keep_in_line(self, part: _Part) -> None:
        pause = _RECHECK_SECONDS
        while True:
            part.has_new_config.clear()
            deployment = self._live.current
            await self._reconcile(part, deployment)
            self._note_progress()
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS) if part.problems else _RECHECK_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await part.has_new_config.wait()
            if self._live.current is not deployment:
                pause = _RECHECK_SECONDS

    async def _reconcile(self, part: _Part, deployment: Deployment) -> None:
        part.busy_since = time.monotonic()
        try:
            problems = await part.reconcile(deployment)
            part.applied = deployment
        except Exception as error:
            # Other errors can quote a prompt or a key.
            cause = error if isinstance(error, PrefixWallError) else type(error).__name__
            problems = [f"Could not apply the config, and will try again: {cause}"]
        for problem in problems:
            if problem not in part.problems:
                logger.error("%s", problem)
        part.problems, part.busy_since = problems, None

    def _note_progress(self) -> None:
        latest = self._live.current
        if latest is not self.in_force and all(part.applied is latest for part in self._parts):
            self.in_force = latest
            partly = ", except as logged above" if self.problems() else ""
            self._announce(f"New config in force{partly}; ")
            _log_warnings(latest)


async def repeat(task: Callable[[], Awaitable[None]], at_once: bool = False) -> None:
    """Runs it a few times a second, until cancelled, whatever it raises."""
    await asyncio.sleep(0 if at_once else 2 * POLL_SECONDS)
    while True:
        try:
            await task()
        except Exception as error:
            log_error(error)
        await asyncio.sleep(2 * POLL_SECONDS)


def _log_warnings(deployment: Deployment) -> None:
    for warning in deployment.config.warnings():
        logger.warning("%s: %s", deployment.path, warning)

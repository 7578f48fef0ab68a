"""The adapter for an engine that runs none of our code: each cache scope gets a salt."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from prometheus_client import Metric
from starlette.types import ASGIApp

from prefixwall.config.keys import Role
from prefixwall.config.promises import SALT_COST, has_common_preambles
from prefixwall.config.schema import Config
from prefixwall.engines.api_half import PublisherClient
from prefixwall.http.guard import GuardRules
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import RouteKind
from prefixwall.http.salting import salt_body
from prefixwall.pool.tending import Report
from prefixwall.reporting.accounts import Stats
from prefixwall.tenants.deployment import Deployment
from prefixwall.tenants.following import Reconcile


class SaltOnlyAdapter:
    """`prove` shows that the engine keeps two salts apart, or raises."""

    reconcilers: Sequence[Reconcile] = ()

    counting = None

    def __init__(
        self, app: ASGIApp, rules: GuardRules, prove: Callable[[], Awaitable[None]]
    ) -> None:
        self.app = app
        self.guard_rules = replace(rules, check_supported=_check_supported, salt_body=salt_body)
        self._prove = prove

    async def start(self, publisher_client: PublisherClient) -> None:
        await self._prove()

    async def run(self) -> None:
        pass

    def close(self) -> None:
        pass

    def status(self) -> dict[str, object]:
        return {}

    def metrics(self) -> list[Metric]:
        return []

    def policy_name(self, config: Config) -> str:
        return "salt-only"

    def promise(self, deployment: Deployment) -> str:
        line = "salt-only mode: each cache scope has its own salt, and tenants share nothing."
        return f"{line} {salt_cost(deployment)}".strip()

    async def stats(self) -> list[Stats]:
        return []

    async def purge(self) -> None:
        raise RefusedError(501, "salt_only", "In salt-only mode, restart to purge.")

    async def forget(self, holders: tuple[bytes, ...]) -> list[Report]:
        return [Report(fault="salt-only mode cannot tell whose a block is; restart to purge")]


def salt_cost(deployment: Deployment) -> str:
    """What one salt for each end user costs. Empty if no tenant pays it."""
    stored = deployment.directory.stored
    # Copied in one step, since another thread follows the database.
    rows = list(stored.by_name.values()) if stored else []
    tables = (row.table for row in rows if row.is_listed)
    is_unread = stored is not None and not stored.is_complete
    return SALT_COST if is_unread or has_common_preambles(deployment.config, tables) else ""


def _check_supported(role: Role, kind: RouteKind) -> None:
    if kind is RouteKind.OTHER_INFERENCE:
        message = "This route takes no salt, so salt-only mode closes it."
        raise RefusedError(403, "route_unprotected", message)
    if role is Role.PUBLISHER:
        raise RefusedError(403, "route_forbidden", "Salt-only mode publishes nothing.")

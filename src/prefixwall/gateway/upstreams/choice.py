"""Chooses the isolation for a kind of upstream, anew for each version of the config."""

import asyncio

from prefixwall.errors import PrefixWallError
from prefixwall.gateway.address import Address
from prefixwall.gateway.calls import Isolation
from prefixwall.gateway.hosted.isolation import Hosted
from prefixwall.gateway.kinds import UpstreamKind
from prefixwall.gateway.upstreams.anthropic import ANTHROPIC
from prefixwall.gateway.upstreams.examination import examine
from prefixwall.gateway.upstreams.keys import read_key
from prefixwall.gateway.upstreams.openai import OPENAI
from prefixwall.tenants.deployment import Deployment
from prefixwall.tenants.unused_adapters import warn_of_unused

_PROVIDERS = {UpstreamKind.OPENAI: OPENAI, UpstreamKind.ANTHROPIC: ANTHROPIC}
_HOSTED_KEYS = {"accounts", "relay", "accept_shared_cache"}
_ROUTING_KEYS = {"routing", "routing_header"}
_KEYS_OF_KIND = {
    UpstreamKind.VLLM: {"tenant_header", *_ROUTING_KEYS},
    UpstreamKind.SGLANG: {"tenant_header", *_ROUTING_KEYS},
    UpstreamKind.OPENAI: {"organization", *_HOSTED_KEYS},
    UpstreamKind.ANTHROPIC: {"workspace", *_HOSTED_KEYS},
}


class IsolationChooser:
    """`isolation` follows the config. A fault in one setting does not hold up the others."""

    def __init__(self, kind: UpstreamKind, address: Address) -> None:
        self.kind, self.address = kind, address
        self.isolation: Isolation
        self._hosted: Hosted | None = None
        # The settings and the key with which a self-hosted upstream was last proved.
        self._proved: tuple[object, str | None] | None = None
        # The last deployment that was applied in full, so that `reconcile` can skip it.
        self._without_problems: Deployment | None = None

    async def start(self, deployment: Deployment) -> None:
        problems = self._inapplicable_settings(deployment) or await self.reconcile(deployment)
        if problems:
            raise PrefixWallError("\n".join(problems))

    async def reconcile(self, deployment: Deployment) -> list[str]:
        if deployment is self._without_problems:
            return []
        problems = self._inapplicable_settings(deployment)
        if provider := _PROVIDERS.get(self.kind):
            self.isolation = self._hosted = await asyncio.to_thread(
                Hosted, provider, self.address, deployment, self._hosted
            )
            problems += self._hosted.problems
        else:
            settings = deployment.config.upstream
            key = read_key(settings, deployment.path, "upstream")
            if self._proved != (settings, key):
                engine = await examine(self.kind, self.address, key, deployment.directory)
                self.isolation, self._proved = engine, (settings, key)
                adapters = engine.models.adapters if engine.models else ()
                await asyncio.to_thread(
                    warn_of_unused, deployment.config, deployment.path, adapters
                )
        self._without_problems = None if problems else deployment
        return problems

    def _inapplicable_settings(self, deployment: Deployment) -> list[str]:
        settings = deployment.config.upstream
        inapplicable = set().union(*_KEYS_OF_KIND.values()) - _KEYS_OF_KIND[self.kind]
        tables = (settings, *settings.accounts.values())
        return [
            f"{deployment.path}: upstream: {key} has no effect with --kind {self.kind}. "
            "Remove it, or check --kind."
            for key in sorted(
                {key for table in tables for key in table.model_fields_set & inapplicable}
            )
        ]

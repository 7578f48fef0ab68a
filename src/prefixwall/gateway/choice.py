"""Chooses the isolation for a kind of upstream and one version of the config."""

from prefixwall.errors import PrefixWallError
from prefixwall.gateway.address import Address
from prefixwall.gateway.anthropic_api import ANTHROPIC
from prefixwall.gateway.calls import Isolation
from prefixwall.gateway.hosted import Hosted
from prefixwall.gateway.kinds import UpstreamKind
from prefixwall.gateway.openai_api import OPENAI
from prefixwall.gateway.self_hosted import Vllm
from prefixwall.gateway.startup import examine
from prefixwall.gateway.upstream_keys import read_key
from prefixwall.identity.live import Deployment

_PROVIDERS = {UpstreamKind.OPENAI: OPENAI, UpstreamKind.ANTHROPIC: ANTHROPIC}
_HOSTED_KEYS = {"accounts", "relay", "accept_shared_cache"}
_KEYS_OF_KIND = {
    UpstreamKind.VLLM: {"tenant_header"},
    UpstreamKind.SGLANG: set(),
    UpstreamKind.OPENAI: {"organization", *_HOSTED_KEYS},
    UpstreamKind.ANTHROPIC: {"workspace", *_HOSTED_KEYS},
}


async def choose_isolation(
    kind: UpstreamKind, address: Address, deployment: Deployment, proved: Isolation | None = None
) -> Isolation:
    """`proved` spares a self-hosted upstream another proof, unless its key has changed."""
    upstream = deployment.config.upstream
    foreign = set().union(*_KEYS_OF_KIND.values()) - _KEYS_OF_KIND[kind]
    for table in (upstream, *upstream.accounts.values()):
        if unused := sorted(table.model_fields_set & foreign):
            raise PrefixWallError(
                f"{deployment.path}: upstream: {unused[0]} has no effect with --kind {kind}. "
                "Remove it, or check --kind."
            )
    if kind in _PROVIDERS:
        return Hosted(_PROVIDERS[kind], address, deployment)
    key = read_key(upstream, deployment.path, "upstream")
    if isinstance(proved, Vllm) and proved.key == key:
        return proved
    return await examine(kind, address, key, deployment.directory)

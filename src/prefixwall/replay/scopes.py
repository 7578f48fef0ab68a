"""From a trace's senders to cache scopes, through the server's own `Directory`."""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from prefixwall.config.keys import Role
from prefixwall.config.schema import Config, Tenant
from prefixwall.config.secret import SECRET_BYTES, Secret
from prefixwall.core.rule import Requester, Sharing
from prefixwall.replay.options import CacheScope
from prefixwall.replay.requests import Sender
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal

# The LiteLLM hook's names for tenants. A trace has the id alone, or the start of a key's digest.
_HOOK_NAME = re.compile(r"(?:team|user):(.+)|(key:)sha256:([0-9a-f]{16})[0-9a-f]*")
_TENANTS_KEPT = 4096
_SECRET = Secret(bytes(SECRET_BYTES))


class Scope(NamedTuple):
    requester: Requester
    # Each request gets a namespace of its own.
    is_one_off: bool
    is_guest: bool


class Scopes:
    """`listed` are the deployment's tenants, and `names` those of the trace."""

    def __init__(
        self, config: Config, listed: Mapping[str, Tenant], names: Collection[str]
    ) -> None:
        # In reverse, so that a team wins over a user with the same id, as it does in the hook.
        hooks = filter(None, map(_HOOK_NAME.fullmatch, sorted(listed, reverse=True)))
        aliases = {"".join(hook.groups("")): hook[0] for hook in hooks} | {n: n for n in listed}
        # The name in the deployment of each of the trace's tenants that has one.
        self.listed = {name: aliases[name] for name in names if name in aliases}
        tenants = {name: listed[name] for name in self.listed.values()}
        # Token issuers are left out, since their keys play no part and their files may be absent.
        config = config.model_copy(update={"tenants": tenants, "issuers": {}})
        self._directory = Directory(config, _SECRET)
        gateway = self._directory.staff(Role.GATEWAY, "replay")
        self._unlisted = functools.lru_cache(_TENANTS_KEPT)(
            functools.partial(self._directory.behind_gateway, gateway)
        )

    def __call__(self, sender: Sender, scope: CacheScope | None) -> Scope:
        """`scope` replaces the tenant's own."""
        name = sender.tenant or ""
        listed = self._directory.listed(self.listed[name]) if name in self.listed else None
        tenant = listed or self._unlisted(name)
        if not listed and (sender.sharing or sender.namespace or sender.common or sender.is_guest):
            tenant = _as_traced(tenant, sender, scope)
        elif scope and scope != tenant.rules.scope:
            tenant = replace(tenant, rules=tenant.rules.model_copy(update={"scope": scope.value}))
        requester = self._directory.requester(tenant, sender.user, sender.salt)
        own = requester._replace(sender=tenant.sender, action=sender.action)
        return Scope(own, requester.sender != tenant.sender, tenant.is_guest)


def has_salt_per_tenant(senders: Collection[Sender]) -> bool:
    """Whether the log is of the deployment that PrefixWall would replace."""
    pairs = {(sender.tenant, sender.salt) for sender in senders}
    return all(salt for _, salt in pairs) and len(pairs) == len({tenant for tenant, _ in pairs})


def _as_traced(tenant: Principal, sender: Sender, scope: CacheScope | None) -> Principal:
    """For a `shadow_trace`, whose server has applied its config and hidden the names."""
    namespace, sharing = sender.namespace, sender.sharing or Sharing.FULL
    if scope is CacheScope.POOLED:
        # A server's trace does not tell a client's salt from a tenant that shares nothing.
        namespace = (sender.common or namespace) if sharing is Sharing.NONE else ""
    if scope is None or (scope is CacheScope.USER and namespace and not sender.user):
        scope = CacheScope.TENANT
    return replace(
        tenant,
        namespace_seed=_SECRET.derive("traced", tenant.identity, namespace),
        common_seed=_SECRET.derive("traced", tenant.identity, sender.common),
        rules=tenant.rules.model_copy(update={"scope": scope.value, "sharing": sharing.value}),
        is_guest=sender.is_guest,
    )

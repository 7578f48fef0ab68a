"""From a trace's senders to cache scopes, by the default rules or by a config's."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from prefixwall.core.rule import Namespace, Requester, Sharing
from prefixwall.replay.options import CacheScope
from prefixwall.replay.requests import Sender
from prefixwall.replay.traces.model import name_to_id, requester_of


class Scope(NamedTuple):
    requester: Requester
    # Each request gets a namespace of its own.
    is_one_off: bool = False
    is_guest: bool = False


# The second argument replaces the tenant's own `scope`.
ScopeOf = Callable[[Sender, CacheScope | None], Scope]


def has_salt_per_tenant(senders: Collection[Sender]) -> bool:
    """Whether the log is of the deployment that PrefixWall would replace."""
    pairs = {(sender.tenant, sender.salt) for sender in senders}
    return all(salt for _, salt in pairs) and len(pairs) == len({tenant for tenant, _ in pairs})


def default_scope(
    sender: Sender, scope: CacheScope | None, preamble_only: bool = False, drop_salt: bool = False
) -> Scope:
    """`Directory.requester` with no config, which takes longer to import than a small replay."""
    tenant, user, salt = sender.tenant or "", sender.user, "" if drop_salt else sender.salt
    namespace, common = sender.namespace, sender.common
    sharing = Sharing.NONE if salt else sender.sharing or Sharing.FULL
    if scope is CacheScope.REQUEST:
        return Scope(requester_of(tenant, sharing=Sharing.NONE), True, sender.is_guest)
    if scope is CacheScope.POOLED:
        # A server's trace does not tell a client's salt from a tenant that shares nothing.
        namespace, common, user = (common or namespace) * (sharing is Sharing.NONE), "", ""
    is_one_off = scope is CacheScope.USER and not (user or namespace)
    if is_one_off and sharing is Sharing.FULL:
        sharing = Sharing.READ
    requester = requester_of(tenant, namespace + salt + (user and f"\0{user}"), sharing)._replace(
        action=sender.action,
        preamble_only=preamble_only,
        common=Namespace(name_to_id(common or repr((tenant, salt))) if user or common else b""),
        shares_preamble=bool(user) and scope is not CacheScope.USER,
    )
    return Scope(requester, is_one_off, sender.is_guest)

"""Which account at a hosted API each tenant uses."""

from dataclasses import dataclass, field

from prefixwall.errors import PrefixWallError
from prefixwall.gateway.providers import Provider
from prefixwall.gateway.upstream_keys import bearer, read_key
from prefixwall.identity.config import Tenant
from prefixwall.identity.directory import Principal
from prefixwall.identity.live import Deployment


@dataclass(frozen=True)
class Account:
    key: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    is_own: bool


class Accounts:
    """A key proves nothing, as keys of one organization or workspace share its cache.

    So each account names its boundary, the names must differ, and each request carries the name,
    which the provider checks against the key.
    """

    def __init__(self, provider: Provider, deployment: Deployment) -> None:
        self._provider, self._path = provider, deployment.path
        config, name = deployment.config, provider.boundary
        upstream = config.upstream
        shared_key = read_key(upstream, self._path, "upstream")
        shared_boundary = getattr(upstream, name)
        if not shared_key and not upstream.accounts:
            raise self._error("upstream", "no key is named. Set key_env or key_file")
        if shared_key and upstream.accounts and not shared_boundary:
            raise self._error("upstream", f"set {name}, to show that it is none of the tenants'")
        self.shared = self._account(shared_key, shared_boundary, False) if shared_key else None
        self.own: dict[str, Account] = {}
        users = {shared_boundary: "the shared account"}
        for tenant, entry in upstream.accounts.items():
            table, boundary = f"upstream.accounts.{tenant}", getattr(entry, name)
            if tenant not in config.tenants:
                raise self._error(table, "no tenant has that name. See `prefixwall keys list`")
            if not boundary:
                raise self._error(table, f"set {name}, since a key alone is no cache boundary")
            group = config.tenants[tenant].group
            user = f"group {group}" if group else f"tenant {tenant}"
            if (other := users.setdefault(boundary, user)) != user:
                raise self._error(table, f"{other} has the same {name}. Give each its own")
            if not (key := read_key(entry, self._path, table) or shared_key):
                raise self._error(table, "no key is named. Set key_env or key_file")
            self.own[tenant] = self._account(key, boundary, True)

    def of(self, tenant: Principal) -> Account | None:
        listed = isinstance(tenant.rules, Tenant)
        return self.own.get(tenant.name, self.shared) if listed else self.shared

    def _account(self, key: str, boundary: str | None, is_own: bool) -> Account:
        headers = bearer(key)
        if boundary:
            headers[self._provider.boundary_header] = boundary
        return Account(key, headers, is_own)

    def _error(self, table: str, problem: str) -> PrefixWallError:
        return PrefixWallError(f"{self._path}: {table}: {problem}.")

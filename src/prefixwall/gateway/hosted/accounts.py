"""Which account at a hosted API each tenant uses."""

from dataclasses import dataclass, field

from prefixwall.config.schema import Tenant
from prefixwall.config.upstream import UpstreamAccount
from prefixwall.errors import PrefixWallError
from prefixwall.gateway.hosted.providers import Provider
from prefixwall.gateway.upstreams.keys import bearer, read_key
from prefixwall.tenants.deployment import Deployment
from prefixwall.tenants.principals import Principal


@dataclass(frozen=True)
class Account:
    key: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    is_own: bool


class Accounts:
    """The shared account and the tenants' own, checked so that no two have the same cache.

    A separate key is not enough, because all keys of one organization or workspace share its cache.
    So each account must name its organization or workspace, its boundary, and the names must
    differ. Each request carries the name, which the provider checks against the key.

    An entry that breaks these rules closes its tenant's account and is listed in `problems`. The
    other entries still apply.
    """

    def __init__(
        self, provider: Provider, deployment: Deployment, previous: "Accounts | None" = None
    ) -> None:
        self._provider, self._path = provider, deployment.path
        self.problems: list[str] = []
        self._keys: dict[str, str] = previous._keys.copy() if previous else {}
        config, name = deployment.config, provider.boundary
        upstream = config.upstream
        shared_key = self._key(upstream, "upstream")
        shared_boundary = getattr(upstream, name)
        if not shared_key and not upstream.accounts and not self.problems:
            self._add_problem("upstream", "no key is named. Set key_env or key_file")
        unnamed = bool(shared_key and upstream.accounts and not shared_boundary)
        if unnamed:
            self._add_problem("upstream", f"set {name}, to show that it is none of the tenants'")
        self.shared = None
        if shared_key and not unnamed:
            self.shared = self._account(shared_key, shared_boundary, False)

        self.own: dict[str, Account | None] = {}
        holders = {shared_boundary: "the shared account"}
        for tenant, entry in upstream.accounts.items():
            table, boundary = f"upstream.accounts.{tenant}", getattr(entry, name)
            # Also for a tenant from outside the file, which must not fall to the shared account.
            self.own[tenant] = None
            if tenant not in config.tenants:
                problem = "no tenant has that name in this file, and no other can have an account"
                self._add_problem(table, problem)
                continue
            group = config.tenants[tenant].group
            holder = f"group {group}" if group else f"tenant {tenant}"
            has_own_key = entry.key_env or entry.key_file
            if not boundary:
                self._add_problem(table, f"set {name}, since a key alone is no cache boundary")
            elif (other := holders.setdefault(boundary, holder)) != holder:
                self._add_problem(table, f"{other} has the same {name}. Give each its own")
                self._close(boundary)
            elif key := self._key(entry, table) if has_own_key else shared_key:
                self.own[tenant] = self._account(key, boundary, True)
            elif not has_own_key:
                self._add_problem(table, "no key is named. Set key_env or key_file")

    def of(self, tenant: Principal) -> Account | None:
        if tenant.name not in self.own:
            return self.shared
        # A tenant that only has the owner's name, sent by a gateway that may not act as the owner,
        # gets neither account. It may be the owner, whose prompts must not reach the shared
        # account, or a stranger, who must not reach the owner's.
        return self.own[tenant.name] if isinstance(tenant.rules, Tenant) else None

    def _key(self, account: UpstreamAccount, table: str) -> str | None:
        """The account's key, or the last good one if it cannot be read now.

        That is safe because the boundary, not the key, keeps tenants apart.
        """
        try:
            if key := read_key(account, self._path, table):
                self._keys[table] = key
            return key
        except PrefixWallError as error:
            self.problems.append(str(error))
            return self._keys.get(table)

    def _close(self, boundary: str) -> None:
        """Closes an account that two holders claim, as its cache may hold the prompts of either."""
        header = self._provider.boundary_header
        for tenant, account in self.own.items():
            if account and account.headers[header] == boundary:
                self.own[tenant] = None

    def _account(self, key: str, boundary: str | None, is_own: bool) -> Account:
        headers = bearer(key)
        if boundary:
            headers[self._provider.boundary_header] = boundary
        return Account(key, headers, is_own)

    def _add_problem(self, table: str, problem: str) -> None:
        self.problems.append(f"{self._path}: {table}: {problem}.")

"""API keys, whose digests are in the config or in the database."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from prefixwall.config.keys import digest
from prefixwall.tenants.authenticators.base import CannotCheckError
from prefixwall.tenants.principals import Principal
from prefixwall.tenants.stored.rows import StoredTenant

if TYPE_CHECKING:
    from prefixwall.tenants.stored.copy import TenantCopy


class ApiKeys:
    """`stored_holder` makes a principal of a tenant in the database."""

    def __init__(
        self,
        holders_by_digest: Mapping[str, Principal],
        stored: "TenantCopy | None" = None,
        stored_holder: Callable[[StoredTenant], Principal | None] = lambda row: None,
    ) -> None:
        self._holders_by_digest = holders_by_digest
        self._stored, self._stored_holder = stored, stored_holder

    async def authenticate(self, credential: str) -> Principal | None:
        key, stored = digest(credential), self._stored
        # In this order, since the copy may become complete at any moment.
        if stored and not stored.is_complete and self._holder(key) is None:
            await stored.look_up(key)
        if stored and not stored.follower.honours_keys and key not in self._holders_by_digest:
            raise CannotCheckError("The key cannot be checked just now. Try again.")
        return self._holder(key)

    def holder_of(self, key: str) -> Principal | None:
        """Never waits for the database."""
        return self._holder(digest(key))

    def _holder(self, key_digest: str) -> Principal | None:
        holder = self._holders_by_digest.get(key_digest)
        if holder is None and self._stored and (row := self._stored.by_key.get(key_digest)):
            return self._stored_holder(row)
        return holder

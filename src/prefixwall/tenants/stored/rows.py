"""One tenant as the database holds it. store/tables.py explains the fields."""

import functools
import json
from typing import NamedTuple

from prefixwall.config.schema import Tenant


class StoredTenant(NamedTuple):
    name: str
    rules: str | None = None
    id: str | None = None
    key_digests: str = ""
    group_name: str | None = None
    group_id: str | None = None
    rotation: str | None = None
    revision: int = 0

    @property
    def keys(self) -> list[str]:
        return self.key_digests.split()

    @property
    def identity(self) -> object:
        """What its namespace comes from."""
        return self.id or self.keys[:1]

    @property
    def is_listed(self) -> bool:
        return self.rules is not None

    @property
    def table(self) -> Tenant:
        """Its rules, without `id` and `keys`."""
        return _parsed(self.rules or "{}")

    @property
    def adapters(self) -> tuple[str, ...] | None:
        """Few tenants have any, and the rest need no parsing."""
        return self.table.adapters if '"adapters"' in (self.rules or "") else None

    def with_table(self, table: Tenant) -> "StoredTenant":
        rules = table.model_dump(exclude={"id", "keys"}, exclude_none=True)
        return self._replace(rules=json.dumps(rules, sort_keys=True), group_name=table.group)


# Most tenants have one of a few sets of rules.
@functools.lru_cache(1024)
def _parsed(rules: str) -> Tenant:
    return Tenant.model_validate_json(rules)

"""A model of vLLM's prefix cache, for asking what a policy would have reused."""

from collections import OrderedDict
from typing import NamedTuple

from prefixwall.core.rule import ID_BYTES, ContentKeys, Placement


class Hits(NamedTuple):
    """Leading blocks found, and how many of them another tenant's request computed."""

    blocks: int
    between_tenants: int


def stored_names(keys: ContentKeys, placement: Placement) -> list[bytes]:
    return [
        namespace + key[:ID_BYTES]
        for start, stop, namespace in placement.spans(len(keys))
        for key in keys[start:stop]
    ]


class CacheModel:
    """Serves one request at a time. Evicts the least recently used block, a prompt's last first."""

    def __init__(self, capacity: int | None) -> None:
        self._capacity = capacity
        self._computed_by: OrderedDict[bytes, bytes] = OrderedDict()

    def __len__(self) -> int:
        return len(self._computed_by)

    def serve(
        self, tenant: bytes, keys: ContentKeys, placement: Placement, reusable: int | None = None
    ) -> Hits:
        """`reusable` caps the hit: an engine always computes a prompt's last token."""
        return self.serve_stored(tenant, stored_names(keys, placement), reusable)

    def serve_stored(self, tenant: bytes, stored: list[bytes], reusable: int | None) -> Hits:
        cache = self._computed_by
        hits = foreign = 0
        for name in stored[:reusable]:
            if (computed_by := cache.get(name)) is None:
                break
            hits += 1
            foreign += computed_by != tenant
        for name in reversed(stored):
            cache.setdefault(name, tenant)
            cache.move_to_end(name)
        if self._capacity is not None:
            for _ in range(len(cache) - self._capacity):
                cache.popitem(last=False)
        return Hits(hits, foreign)

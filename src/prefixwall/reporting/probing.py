"""Notices a tenant that fills one template with guess after guess. It alerts and never blocks."""

import math
from collections import OrderedDict
from typing import Any

import msgspec

from prefixwall.core.rule import ContentKeys

STREAK = 16
_LENGTH_SLACK_TOKENS = 8
_QUIET_SECONDS = 600
_MAX_REMEMBERED = 4096


class _Last(msgspec.Struct, gc=False):
    first_key: bytes
    last_key: bytes
    tokens: int
    streak: int


class ProbeWatch:
    def __init__(self) -> None:
        # By cache scope. Comparing one end user's prompt with another's would let the alert
        # tell them whether the two are equal.
        self._last: OrderedDict[bytes, _Last] = OrderedDict()
        self._reported: OrderedDict[str, float] = OrderedDict()

    def suspects(
        self, tenant: str, scope: bytes, keys: ContentKeys, tokens: int, now: float
    ) -> bool:
        """True, at most once in ten minutes for a tenant, after a streak of near-equal prompts."""
        if not keys:
            return False
        if (last := self._last.get(scope)) is None:
            _remember(self._last, scope, _Last(keys[0], keys[-1], tokens, 1))
            return False
        self._last.move_to_end(scope)
        if keys[0] != last.first_key or abs(tokens - last.tokens) > _LENGTH_SLACK_TOKENS:
            last.streak = 1
        elif keys[-1] != last.last_key:
            last.streak += 1
        last.first_key, last.last_key, last.tokens = keys[0], keys[-1], tokens
        if last.streak < STREAK or now - self._reported.get(tenant, -math.inf) < _QUIET_SECONDS:
            return False
        _remember(self._reported, tenant, now)
        return True


def _remember(table: OrderedDict[Any, Any], key: object, value: object) -> None:
    table[key] = value
    if len(table) > _MAX_REMEMBERED:
        table.popitem(last=False)

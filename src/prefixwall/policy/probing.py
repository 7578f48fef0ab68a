"""Notices a tenant that fills one template with guess after guess. It alerts and never blocks."""

from collections import OrderedDict
from typing import NamedTuple

from prefixwall.policy.model import ContentKeys

STREAK = 16
_LENGTH_SLACK_TOKENS = 8
_QUIET_SECONDS = 600
_MAX_TENANTS = 4096


class _Last(NamedTuple):
    first_key: bytes
    last_key: bytes
    tokens: int
    streak: int
    reported: float


class ProbeWatch:
    def __init__(self) -> None:
        self._last: OrderedDict[str, _Last] = OrderedDict()

    def suspects(self, tenant: str, keys: ContentKeys, tokens: int, now: float) -> bool:
        """True, at most once in ten minutes, after a streak of near-identical prompts."""
        if not keys:
            return False
        streak, reported = 1, now - _QUIET_SECONDS
        if last := self._last.pop(tenant, None):
            reported = last.reported
            if keys[0] == last.first_key and abs(tokens - last.tokens) <= _LENGTH_SLACK_TOKENS:
                streak = last.streak + (keys[-1] != last.last_key)
        report = streak >= STREAK and now - reported >= _QUIET_SECONDS
        self._last[tenant] = _Last(keys[0], keys[-1], tokens, streak, now if report else reported)
        if len(self._last) > _MAX_TENANTS:
            self._last.popitem(last=False)
        return report

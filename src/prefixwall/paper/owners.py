"""Notices, in an API process, that an edit has tightened the rules of an owner under `selective`.

Its blocks were recorded under the looser rules. The ledger cannot take them back one by one, so the
engines then lend nothing until their window ends.
"""

import time
from typing import NamedTuple

from prefixwall.config.schema import SCOPES, TenantRules
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal


class _Owner(NamedTuple):
    """A tenant, as the rules stood when it sent a prompt."""

    name: str
    tier: str
    gateway: str
    rules: TenantRules
    preamble_only: bool


class Owners:
    def __init__(self) -> None:
        self._last_seen: dict[_Owner, float] = {}
        # A request may have been let in before an edit, and get here after it.
        self._unchecked: set[_Owner] = set()
        self._checked_against: object = None

    def note(self, tenant: Principal, preamble_only: bool) -> None:
        owner = _Owner(tenant.name, tenant.tier, tenant.gateway, tenant.rules, preamble_only)
        if owner not in self._last_seen:
            self._unchecked.add(owner)
        self._last_seen[owner] = time.monotonic()

    def take_tightened(self, directory: Directory) -> list[str]:
        """The names of the owners whose rules have been tightened since the last call."""
        # The minute is in it so that the owners of past windows are forgotten.
        revision = directory.stored and directory.stored.revision
        version = directory, revision, time.monotonic() // 60
        due = self._unchecked if version == self._checked_against else set(self._last_seen)
        self._unchecked, self._checked_against = set(), version
        window_began, tightened = time.monotonic() - directory.config.window, []
        for owner in due:
            if self._last_seen[owner] < window_began:
                del self._last_seen[owner]
            elif not owner.tier and directory.is_in_doubt(owner.name):
                # Its requests share nothing meanwhile, and its rules may not have changed.
                self._unchecked.add(owner)
            elif _is_tightened(owner, directory):
                del self._last_seen[owner]
                tightened.append(owner.name)
        return tightened


def _is_tightened(owner: _Owner, directory: Directory) -> bool:
    rules = directory.rules_now(owner.name, owner.tier, owner.gateway)
    return (
        rules is None
        or rules.sharing != "full"
        or SCOPES.index(rules.scope) < SCOPES.index(owner.rules.scope)
        or (directory.is_preamble_only(rules) and not owner.preamble_only)
    )

"""The memory of `selective` for one window, and what each tenant may put in it.

Each sender has an equal share of the memory. A request is charged the most memory that it could
take, not what it does take. An exact charge would be smaller for a prompt that the ledger already
knows, so a tenant could tell from its balance whether a guess was right.

A full share refuses new entries. Nothing is forgotten before the window ends, whatever the config
does, because each forgotten flag would allow another guess.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from prefixwall.core.rule import Namespace
from prefixwall.core.runs import Runs
from prefixwall.core.settings import SelectiveSettings

# Upper bounds on CPython's sizes, which a test holds.
ACCOUNT_BYTES = 768
ENTRY_BYTES = 2048
BLOCK_BYTES = 17


@dataclass
class Counts:
    """Totals since start-up. Metrics show them, so none may tell a right guess from a wrong one
    where the hits themselves do not."""

    withheld_blocks: int = 0
    flags: int = 0
    refused_entries: int = 0


class Claim(NamedTuple):
    owner: Namespace
    # One byte for each block of the run: 1 if it is flagged.
    flags: bytearray


class Ledger:
    def __init__(self, settings: SelectiveSettings, counts: Counts) -> None:
        self._settings, self._counts = settings, counts
        self._shares = settings.max_tenants
        self.claims: Runs[Claim] = Runs()
        # The blocks that each namespace has been charged for, with the namespace as tag.
        self.paid: Runs[None] = Runs()
        # The bytes that each sender has left of its share.
        self.balances: dict[bytes, int] = {}
        self.charged_bytes = 0
        self.tracked_blocks = 0
        # False from a tightening of an owner's rules until the window ends.
        self.lends = True

    def resize(self, settings: SelectiveSettings) -> None:
        """Resizes every share, and keeps all that is recorded and spent."""
        before, self._settings = self._settings, settings
        for sender in self.balances:
            self.balances[sender] += settings.tenant_bytes - before.tenant_bytes
        # What tenants already hold beyond their new share leaves that much less for newcomers.
        overdrawn = -sum(balance for balance in self.balances.values() if balance < 0)
        self._shares = settings.max_tenants - math.ceil(overdrawn / settings.tenant_bytes)

    def enrol(self, sender: bytes) -> bool:
        """Whether this sender may record anything.

        Shares go to the first senders of a window. Call this before looking at the prompt, or
        whether a share is left would depend on what others had sent.
        """
        if sender not in self.balances:
            if len(self.balances) >= self._shares:
                self._counts.refused_entries += 1
                return False
            self.balances[sender] = self._settings.tenant_bytes - ACCOUNT_BYTES
            self.charged_bytes += ACCOUNT_BYTES
        return True

    def charge(self, sender: bytes, start: int, stop: int) -> bool:
        """Pays for one request's entries, for these of its blocks. False if the share is full."""
        cost = ENTRY_BYTES + (stop - start) * BLOCK_BYTES
        if cost > self.balances[sender]:
            self._counts.refused_entries += 1
            return False
        self.balances[sender] -= cost
        self.charged_bytes += cost
        self.tracked_blocks += stop - start
        return True

"""A policy's memory for one window, and what each tenant may put in it.

Every tenant has an equal, fixed share. Its charge for a request is the most that the request
could take, whatever others have sent: an exact charge would tell a tenant that watches its own
balance whether a guess was known. A full share refuses new entries, and nothing is forgotten
before the window ends.
"""

from typing import Any, TypeVar

from prefixwall.policy.model import ContentKeys, Counts, Requester, Settings, Voter
from prefixwall.policy.runs import Runs, Trail, length

# Upper bounds on CPython's sizes, held by tests/policy/test_ledger.py.
ACCOUNT_BYTES = 768
ENTRY_BYTES = 2048
VOTE_BYTES = 16
BLOCK_BYTES = 17

_FREED_PER_REQUEST = 256

Table = TypeVar("Table", bound=dict[Any, Any])


class Ledger:
    def __init__(self, settings: Settings, counts: Counts) -> None:
        self.settings = settings
        self.counts = counts
        self.tables: list[dict[Any, Any]] = []
        self.charged_bytes = 0
        self.tracked_blocks = 0
        self.shared_prefixes = 0
        self.balances: dict[Voter, int] = self.table({})
        self._sent: Runs[None] = self.runs()
        self._entry_bytes = ENTRY_BYTES + settings.quorum * VOTE_BYTES

    def table(self, table: Table) -> Table:
        """Register a dict that ends with the window."""
        self.tables.append(table)
        return table

    def runs(self) -> Runs[Any]:
        runs: Runs[Any] = Runs()
        self.table(runs.by_first_block)
        return runs

    def enrol(self, voter: Voter) -> bool:
        """Call before looking at the prompt, so that who holds a share says nothing of content."""
        if voter not in self.balances:
            if len(self.balances) >= self.settings.max_tenants:
                self.counts.refused_entries += 1
                return False
            self.balances[voter] = self.settings.tenant_bytes - ACCOUNT_BYTES
            self.charged_bytes += ACCOUNT_BYTES
        return True

    def paid_for(self, requester: Requester, keys: ContentKeys) -> int:
        """How many leading blocks this namespace has already been charged for."""
        return length(self._sent.path(keys, requester.namespace))

    def charge(self, voter: Voter, blocks: int) -> bool:
        """Pay for one request's entries, of up to this many blocks. False if the share is full."""
        cost = self._entry_bytes + blocks * BLOCK_BYTES
        if cost > self.balances[voter]:
            self.counts.refused_entries += 1
            return False
        self.balances[voter] -= cost
        self.charged_bytes += cost
        return True

    def mark_paid(self, requester: Requester, trail: Trail, start: int, stop: int) -> None:
        self.tracked_blocks += stop - start
        self._sent.add(trail, start, stop, None, requester.namespace)


class Shredder:
    """Frees ended windows a little at a time; all at once would stall the engine."""

    def __init__(self) -> None:
        self.tables: list[dict[Any, Any]] = []

    def free_some(self, blocks: int) -> None:
        """Free more than a request of this many blocks can add."""
        quota = _FREED_PER_REQUEST + blocks // 4
        while self.tables and quota:
            table = self.tables[-1]
            for _ in range(freed := min(quota, len(table))):
                table.popitem()
            quota -= freed
            if not table:
                self.tables.pop()

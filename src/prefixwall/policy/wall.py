"""The one entry to the rules: which namespace does each block of this request use?"""

from collections.abc import Callable

from prefixwall.policy.ledger import Ledger, Shredder
from prefixwall.policy.model import (
    PUBLIC,
    ContentKeys,
    Counts,
    Placement,
    PolicyName,
    Requester,
    Settings,
    Sharing,
)
from prefixwall.policy.published import Published
from prefixwall.policy.quorum import Quorum
from prefixwall.policy.selective import Selective


class Wall:
    """One policy with its ledger. Not thread-safe. `now` is in seconds, on any steady clock."""

    def __init__(
        self,
        policy: PolicyName,
        settings: Settings,
        now: float,
        suspended: Callable[[int], bool] = lambda blocks: False,
        published: Published | None = None,
        counts: Counts | None = None,
    ) -> None:
        self.policy = policy
        self.settings = settings
        self.counts = counts or Counts()
        self.published = Published() if published is None else published
        self._suspended = suspended
        self._shredder = Shredder()
        self._window_end = now + settings.window_seconds
        self._open_ledger()

    def place(self, requester: Requester, keys: ContentKeys, now: float) -> Placement:
        try:
            return self._place(requester, keys, now)
        except Exception:
            # The rules charge and flag before they record, so half an update opens nothing.
            self.counts.errors += 1
            return Placement((), requester.namespace)

    def _place(self, requester: Requester, keys: ContentKeys, now: float) -> Placement:
        if now >= self._window_end:
            window = self.settings.window_seconds
            self._window_end += window * ((now - self._window_end) // window + 1)
            self._shredder.tables += self.ledger.tables
            self._open_ledger()
        if self._shredder.tables:
            self._shredder.free_some(len(keys))

        if requester.sharing is Sharing.NONE:
            return Placement((), requester.namespace)
        placement = Placement((), requester.namespace)
        if requester.sharing is Sharing.PUBLISH:
            self.counts.refused_entries += not self.published.add(keys)
        elif requester.sharing is Sharing.UNPUBLISH:
            self.published.remove(keys)
        elif self._rule:
            placement = self._rule.place(requester, keys)
        if self.policy is PolicyName.OPEN:
            return Placement((), PUBLIC)
        return self.published.override(keys, placement)

    def _open_ledger(self) -> None:
        self.ledger = Ledger(self.settings, self.counts)
        self._rule: Quorum | Selective | None = None
        if self.policy is PolicyName.QUORUM:
            self._rule = Quorum(self.ledger)
        elif self.policy is PolicyName.SELECTIVE:
            self._rule = Selective(self.ledger, self._suspended)

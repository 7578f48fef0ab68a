"""`selective`: the PrefixWall paper's Detector.

Each known block has an owner, its first sender, and a flag.

1. Walk the prompt. Stop at the first unknown block, or at a block whose parent is flagged and
   whose owner is not the requester. Blocks before the stop use their owner's namespace.
2. If the last block before the stop belongs to someone else, flag it.
3. If the stop was at an unknown block, record it and the rest as the requester's.

The memory for a block's flag is charged when the block is recorded, so a flag can be set even
when the ledger is full.
"""

from collections.abc import Callable
from typing import Any

from prefixwall.core.rule import ContentKeys, Namespace, Placement, Requester, Sharing, Stamp, place
from prefixwall.core.runs import Fingerprints, Path, length
from prefixwall.core.settings import SelectiveSettings
from prefixwall.paper.ledger import Claim, Counts, Ledger

_FREED_PER_REQUEST = 256


class Selective:
    """Not thread-safe. `now` is in seconds, on any steady clock.

    `suspended(blocks)` is the Activator's answer for a prompt of that length.
    """

    def __init__(
        self,
        settings: SelectiveSettings,
        now: float,
        suspended: Callable[[int], bool] = lambda blocks: False,
        new_ledger: Callable[[SelectiveSettings, Counts], Ledger] = Ledger,
    ) -> None:
        self.settings, self.counts = settings, Counts()
        self.ledger = new_ledger(settings, self.counts)
        self._suspended, self._new_ledger = suspended, new_ledger
        self._window_start = now
        # The tables of windows that have ended. Freeing one at once would stall the engine.
        self._ended: list[dict[bytes, Any]] = []

    def change(self, settings: SelectiveSettings, now: float) -> None:
        """Applies new limits to the running window, which ends when its new length is up."""
        self.keep_time(now)
        self.settings = settings
        self.ledger.resize(settings)

    def keep_time(self, now: float, blocks: int = 0) -> None:
        """Ends the window if it is due. Frees more old entries than this many blocks can add."""
        elapsed, window = now - self._window_start, self.settings.window_seconds
        if elapsed >= window:
            self._window_start += window * (elapsed // window)
            old, self.ledger = self.ledger, self._new_ledger(self.settings, self.counts)
            self._ended += [old.balances, old.claims.by_first_block, old.paid.by_first_block]
        quota = _FREED_PER_REQUEST + blocks // 4
        while self._ended and quota:
            table = self._ended[-1]
            for _ in range(freed := min(quota, len(table))):
                table.popitem()
            quota -= freed
            if not table:
                self._ended.pop()

    def place(self, stamp: Stamp, keys: ContentKeys, block_tokens: int, now: float) -> Placement:
        """The one rule's placement, with what the Detector lends after the public blocks.

        Flags and charges come before any record, so an error half-way shares nothing extra.
        """
        self.keep_time(now, len(keys))
        if not self.ledger.lends:
            return place(stamp, block_tokens)
        requester = stamp.requester
        if requester.shares_preamble:
            # The tenant owns the preamble, and its user's conversation is not the tenant's to lend.
            requester = requester._replace(namespace=requester.common, preamble_only=True)
        # The Activator files timings by the whole prompt's length, so it is asked about that.
        is_suspended = self._suspended(len(keys))
        if requester.preamble_only:
            # The Detector never sees the conversation, so it cannot record or lend any of it.
            keys = keys[: stamp.preamble_tokens // block_tokens]
        may_own = requester.sharing is Sharing.FULL and self.ledger.enrol(requester.sender)
        public = stamp.public_tokens // block_tokens

        known = self.ledger.claims.path(keys)
        allowed = _until_stop(requester.namespace, known)
        past_flag = _blocks_past_first_flag(allowed, len(keys))
        self._flag_last(requester.namespace, allowed)
        if is_suspended:
            # Flag every change of owner, so that the rule holds again as soon as it resumes.
            for passed in range(len(allowed), len(known) + 1):
                self._flag_last(requester.namespace, known[passed - 1 : passed])
            allowed = known
        else:
            # Count every block past the flag. Counting only those that the ledger knows would tell
            # whoever reads the metric that a guess was right.
            self.counts.withheld_blocks += min(past_flag, max(0, len(keys) - public))
        if may_own:
            stopped_at_unknown = length(allowed) == length(known)
            self._record(requester, keys, length(known) if stopped_at_unknown else len(keys))
        lent = [(stop, run.state.owner) for run, stop in allowed if stop > public]
        return place(stamp, block_tokens, lent)

    def _flag_last(self, requester: Namespace, path: Path[Claim]) -> None:
        if path:
            run, stop = path[-1]
            owner, flags = run.state
            if owner != requester and not flags[stop - 1 - run.start]:
                flags[stop - 1 - run.start] = 1
                self.counts.flags += 1

    def _record(self, requester: Requester, keys: ContentKeys, unknown: int) -> None:
        # A wrong guess records new blocks and a right one does not. Charge both alike, or the
        # balance would show which it was.
        ledger, namespace = self.ledger, requester.namespace
        paid = length(ledger.paid.path(keys, namespace))
        start, stop = min(paid, unknown), len(keys)
        if start < stop and ledger.charge(requester.sender, start, stop):
            fingerprints = Fingerprints(keys, start, stop)
            ledger.paid.add(fingerprints, paid, stop, None, namespace)
            claim = Claim(namespace, bytearray(stop - unknown))
            ledger.claims.add(fingerprints, unknown, stop, claim)


def _until_stop(requester: Namespace, known: Path[Claim]) -> Path[Claim]:
    allowed: Path[Claim] = []
    parent_flagged = False
    for run, stop in known:
        owner, flags = run.state
        last = stop - 1 - run.start
        if owner != requester:
            if parent_flagged:
                break
            if (flagged := flags.find(1, 0, last)) >= 0:
                allowed.append((run, run.start + flagged + 1))
                break
        allowed.append((run, stop))
        parent_flagged = bool(flags[last])
    return allowed


def _blocks_past_first_flag(path: Path[Claim], blocks: int) -> int:
    for run, stop in path:
        if (flagged := run.state.flags.find(1, 0, stop - run.start)) >= 0:
            return blocks - (run.start + flagged + 1)
    return 0

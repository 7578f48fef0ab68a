"""The prefill that public entries save, against a salt for each tenant.

Every prompt goes through two models of the engine's cache: one that shares the public blocks, and
one that shares nothing between tenants. The saving is the difference between their hits.

Neither model compares one scope's private blocks with another's, and neither reads the real cache,
where under `selective` and `open` even an eviction can show that a guess was right. So the figure
answers no guess under any policy, and leaves out what those two share beyond the entries.
The first evicts fairly and the second as a stock engine does. They know of no answers, pins or
expiry.
"""

import threading
from collections import Counter

from prefixwall.core.rule import PUBLIC, Action, ContentKeys, Stamp
from prefixwall.core.runs import FINGERPRINT_BYTES, Fingerprints
from prefixwall.reporting.run_cache import RunCache


class Comparison:
    def __init__(self, block_tokens: int, cache_blocks: int) -> None:
        self._block_tokens, self.hold_seconds = block_tokens, 0.0
        self._cache_blocks = cache_blocks
        self._saved: Counter[str] = Counter()
        # Fair eviction costs some prompts their hit. A total cannot fall, so later savings pay.
        self._owed = 0
        # Prompts come on the engine's input thread, and all else on its scheduler's.
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        """After a purge, the old blocks would take room for as long as the hold keeps them."""
        with self._lock:
            self._salted, self._sharing = RunCache(self._cache_blocks), RunCache(self._cache_blocks)

    def serve(self, stamp: Stamp, keys: ContentKeys, tokens: int, now: float) -> int:
        """Returns the tokens that would hit with a salt for each tenant."""
        size = self._block_tokens
        fingerprints, public = Fingerprints(keys, 0, len(keys)).data, stamp.public_tokens // size
        # An engine always computes a prompt's last token.
        common, reusable = stamp.common_tokens // size, max(0, tokens - 1) // size
        with self._lock:
            alone = _use(self._salted, fingerprints, stamp, 0, common)
            self._salted.finish(now, hold_seconds=0)
            hit = _use(self._sharing, fingerprints, stamp, public, common)
            self._sharing.finish(now, self.hold_seconds)
            alone = min(alone, reusable)
            if not stamp.follow_up and stamp.requester.action is Action.SERVE:
                saved = min(hit, reusable) - alone - self._owed
                self._owed = max(0, -saved)
                if saved > 0:
                    self._saved[stamp.entry] += saved * size
        return alone * size

    def take_saved(self) -> dict[str, int]:
        """Tokens saved since the last call, by entry. "" has those of prompts that match none."""
        with self._lock:
            saved, self._saved = self._saved, Counter()
        return dict(saved)


def _use(cache: RunCache, fingerprints: bytes, stamp: Stamp, public: int, common: int) -> int:
    """The hit. The prompt's end goes in first, since that is evicted first."""
    requester, holder = stamp.requester, (stamp.holder, stamp.is_guest)
    own, size = max(public, common), FINGERPRINT_BYTES
    hit = cache.use(
        requester.namespace + own.to_bytes(4), fingerprints[own * size :], (*holder, False)
    )
    for start, stop, namespace in ((public, common, requester.common), (0, public, PUBLIC)):
        if stop > start:
            stretch = fingerprints[start * size : stop * size]
            found = cache.use(
                namespace + start.to_bytes(4), stretch, (*holder, namespace == PUBLIC)
            )
            hit = found + hit if found == stop - start else found
    return hit

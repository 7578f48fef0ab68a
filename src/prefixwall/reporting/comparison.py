"""The prefill that public entries save, against a salt for each tenant.

Every prompt goes through two models of the engine's cache: one that shares the public blocks, and
one that shares nothing between tenants. The saving is the difference between their hits.

Neither model compares one scope's private blocks with another's, and neither reads the real cache,
where under `selective` and `open` even an eviction can show that a guess was right. So the figure
answers no guess under any policy, and leaves out what those two share beyond the entries.
"""

import threading
from collections import Counter
from typing import NamedTuple

from prefixwall.core.rule import PUBLIC, Action, ContentKeys, Requester, Stamp
from prefixwall.core.runs import FINGERPRINT_BYTES, Fingerprints
from prefixwall.reporting.run_cache import Run, RunCache


class Compared(NamedTuple):
    # The prompt's hit with a salt for each tenant.
    salted_tokens: int
    # Where its generated blocks go, in each model.
    salted: Run
    sharing: Run


class Comparison:
    def __init__(self, block_tokens: int, cache_blocks: int) -> None:
        self._block_tokens = block_tokens
        self._salted, self._sharing = RunCache(cache_blocks), RunCache(cache_blocks)
        self._saved: Counter[str] = Counter()
        # Prompts come on the engine's input thread, and all else on its scheduler's.
        self._lock = threading.Lock()

    def serve(self, stamp: Stamp, keys: ContentKeys, tokens: int) -> Compared:
        size, requester = self._block_tokens, stamp.requester
        fingerprints, public = Fingerprints(keys, 0, len(keys)).data, stamp.public_tokens // size
        # An engine always computes a prompt's last token.
        common, reusable = stamp.common_tokens // size, max(0, tokens - 1) // size
        with self._lock:
            alone, salted = _use(self._salted, fingerprints, requester, 0, common)
            hit, sharing = _use(self._sharing, fingerprints, requester, public, common)
            alone = min(alone, reusable)
            # A decision moves blocks to another namespace. The one miss that follows is left out.
            saved = min(hit, reusable) - alone
            if saved > 0 and not stamp.follow_up and stamp.requester.action is Action.SERVE:
                self._saved[stamp.entry] += saved * size
        return Compared(alone * size, salted, sharing)

    def extend(self, compared: Compared, blocks: int) -> None:
        with self._lock:
            self._salted.extend(compared.salted, blocks)
            self._sharing.extend(compared.sharing, blocks)

    def clear(self) -> None:
        with self._lock:
            self._salted.clear()
            self._sharing.clear()

    def take_saved(self) -> dict[str, int]:
        """Tokens saved since the last call, by entry. "" has those of prompts that match none."""
        with self._lock:
            saved, self._saved = self._saved, Counter()
        return dict(saved)


def _use(
    cache: RunCache, fingerprints: bytes, requester: Requester, public: int, common: int
) -> tuple[int, Run]:
    """The hit, and the prompt's last run. Its end goes in first, since that is evicted first."""
    own, size = max(public, common), FINGERPRINT_BYTES
    hit, last = cache.use(requester.namespace + own.to_bytes(4), fingerprints[own * size :])
    for start, stop, namespace in ((public, common, requester.common), (0, public, PUBLIC)):
        if stop > start:
            stretch = fingerprints[start * size : stop * size]
            found, _ = cache.use(namespace + start.to_bytes(4), stretch)
            hit = found + hit if found == stop - start else found
    cache.evict()
    return hit, last

"""Runs `selective` and its Activator inside an engine half: the clock, the lock and the metrics."""

import bisect
import threading
import time
from dataclasses import asdict

from prefixwall.core.rule import ContentKeys, Placement, PolicyName, Requester, Sharing, Stamp
from prefixwall.core.settings import EngineSettings
from prefixwall.paper.activator import Activator, Sample
from prefixwall.paper.selective import Selective
from prefixwall.reporting.accounts import DECISION_BUCKETS, Stats


class PaperPolicy:
    """It outlasts a change of policy, since an empty ledger would hand out fresh guesses."""

    def __init__(self, settings: EngineSettings, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self.selective = Selective(settings.selective, time.monotonic(), self._is_suspended)
        self.activator: Activator | None = None
        self._activator_settings: tuple[float, float, int] | None = None
        self._decisions = [0] * (len(DECISION_BUCKETS) + 1)
        self._decision_seconds = 0.0
        # Requests come on the engine's input thread, and settings on its scheduler's.
        self._lock = threading.Lock()

    def configure(self, settings: EngineSettings) -> None:
        limits, wanted = settings.selective, None
        with self._lock:
            self.selective.change(limits, time.monotonic())
            if settings.stops_lending:
                self.selective.ledger.lends = False
        if settings.policy is PolicyName.SELECTIVE and limits.theta is not None:
            wanted = limits.theta, limits.activator_window, limits.activator_samples
        if wanted != self._activator_settings:
            self.activator = Activator(*wanted) if wanted else None
            if self.activator:
                self.activator.start()
            self._activator_settings = wanted

    def place(self, stamp: Stamp, keys: ContentKeys) -> Placement:
        with self._lock:
            start = time.monotonic()
            placement = self.selective.place(stamp, keys, self._block_tokens, start)
            seconds = time.monotonic() - start
            self._decisions[bisect.bisect_left(DECISION_BUCKETS, seconds)] += 1
            self._decision_seconds += seconds
        return placement

    def note_timing(
        self, requester: Requester, blocks: int, hit_tokens: int, admitted: float
    ) -> None:
        """Readers give no samples, as their accounts may be free for anyone to create."""
        if (activator := self.activator) and requester.sharing is Sharing.FULL:
            now, hit_blocks = time.monotonic(), hit_tokens // self._block_tokens
            activator.observe(Sample(now, requester.sender, blocks, hit_blocks, now - admitted))

    def stats(self) -> Stats:
        with self._lock:
            # Under another policy no request comes here, and the old ledger must still be freed.
            self.selective.keep_time(time.monotonic())
            ledger, limits = self.selective.ledger, self.selective.settings
            stats = asdict(self.selective.counts)
        stats |= {
            "withheld_tokens": stats.pop("withheld_blocks") * self._block_tokens,
            "lending_stopped": int(not ledger.lends),
            "ledger_bytes": ledger.charged_bytes,
            "ledger_limit_bytes": limits.max_tenants * limits.tenant_bytes,
            "ledger_blocks": ledger.tracked_blocks,
            "ledger_tenants": len(ledger.balances),
            "ledger_limit_tenants": limits.max_tenants,
            "decisions": list(self._decisions),
            "decision_seconds": self._decision_seconds,
        }
        if activator := self.activator:
            verdict = activator.verdict
            is_fresh = time.monotonic() < verdict.expires
            stats["activator_overlap"] = verdict.overlap if is_fresh else 0.0
            stats["activator_suspended"] = int(is_fresh and bool(verdict.suspended_bins))
            stats["activator_cpu_share"] = activator.cpu_share
        return stats

    def _is_suspended(self, blocks: int) -> bool:
        activator = self.activator
        return activator is not None and activator.suspends(blocks, time.monotonic())

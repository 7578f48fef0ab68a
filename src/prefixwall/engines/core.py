"""The engine half, free of any engine's types: admit a prompt, then account for its hit."""

import json
import logging
import time
from dataclasses import asdict
from typing import NamedTuple

from prefixwall.engines.journal import Journal
from prefixwall.engines.orders import Orders
from prefixwall.engines.regime import Regime
from prefixwall.engines.shadow import trace_record
from prefixwall.engines.totals import Snapshot, Totals
from prefixwall.identity.stamps import one_off
from prefixwall.policy.activator import Sample
from prefixwall.policy.model import PUBLIC, ContentKeys, Placement, Requester, Sharing
from prefixwall.policy.probing import STREAK, ProbeWatch

PROOF_LABEL = "(start-up proof)"

logger = logging.getLogger("prefixwall")


class Labels(NamedTuple):
    """For logs and bills. No decision depends on them."""

    tenant: str = ""
    request_id: str = ""
    client_salted: bool = False


class Admission(NamedTuple):
    regime: Regime
    requester: Requester
    stamped: bool
    placement: Placement
    labels: Labels
    tokens: int
    blocks: int
    time: float
    # What usage fields show in place of the true hit, where that is hidden.
    shown_tokens: int | None


class Core:
    """`admit` runs on the engine's input thread, everything else on its scheduler's."""

    def __init__(self, orders: Orders, block_size: int, cache_blocks: int) -> None:
        self.block_size = block_size
        self._cache_blocks = cache_blocks
        self.regime = Regime(orders, cache_blocks, None)
        self.journal = Journal()
        self._totals = Totals()
        self._probes = ProbeWatch()

    def configure(self, orders: Orders) -> None:
        self.regime = Regime(orders, self._cache_blocks, self.regime)

    def admit(self, stamp: str | None, keys: ContentKeys, tokens: int, labels: Labels) -> Admission:
        regime, counters = self.regime, self._totals.counters
        stamped = regime.verify(stamp)
        requester = stamped or one_off()
        now = time.monotonic()
        placement = regime.wall.place(requester, keys, now)
        self._totals.time_decision(time.monotonic() - now)

        counters["requests"] += 1
        counters["unstamped_requests"] += stamped is None and labels.tenant != PROOF_LABEL
        counters["client_salted_requests"] += labels.client_salted
        if labels.tenant and self._probes.suspects(labels.tenant, keys, tokens, now):
            counters["probing_alerts"] += 1
            event = {"event": "probing_suspected", "tenant": labels.tenant, "requests": STREAK}
            logger.warning(json.dumps(event | {"prompt_tokens": tokens}))

        reusable, shown = (tokens - 1) // self.block_size, None
        # The start-up proof must see the true hit.
        if regime.own_cache is not None and labels.tenant != PROOF_LABEL:
            private = Placement((), requester.namespace)
            own = regime.own_cache.serve(requester.voter, keys, private, reusable)
            shown = own.blocks * self.block_size
        if regime.shadow:
            regime.shadow.observe(requester, keys, reusable, now)
        if regime.config.shadow_trace:
            record = trace_record(regime.sealer, requester, keys, tokens, self.block_size)
            self.journal.write(regime.config.shadow_trace, record)
        return Admission(
            regime, requester, bool(stamped), placement, labels, tokens, len(keys), now, shown
        )

    def first_output(self, admission: Admission, hit_tokens: int) -> None:
        """Never raises: on the scheduler's thread that would end the engine."""
        try:
            self._account(admission, hit_tokens)
        except Exception as error:
            self._totals.counters["errors"] += 1
            logger.error("Could not account for a request: %s", type(error).__name__)

    def _account(self, admission: Admission, hit_tokens: int) -> None:
        regime, requester, placement = admission.regime, admission.requester, admission.placement
        hit_blocks, now = hit_tokens // self.block_size, time.monotonic()
        reused = {"own": hit_tokens, "shared": 0, "published": 0}
        if hit_blocks:
            for start, stop, namespace in placement.spans(hit_blocks):
                if namespace != requester.namespace:
                    # Under `open` everything is in the public namespace, published or not.
                    published = namespace == PUBLIC and placement.rest != PUBLIC
                    tokens = (stop - start) * self.block_size
                    reused["published" if published else "shared"] += tokens
                    reused["own"] -= tokens
        totals = self._totals
        for source, tokens in reused.items():
            totals.reused[source] += tokens
        totals.counters["prompt_tokens"] += admission.tokens
        granted = placement.grants[-1].stop if placement.grants else 0
        known = min(placement.sent_by_others, (admission.tokens - 1) // self.block_size)
        if (withheld := known - max(granted, hit_blocks)) > 0:
            totals.counters["withheld_tokens"] += withheld * self.block_size

        # Accounts that anyone can create are readers, and must not sway the Activator.
        if requester.sharing is Sharing.FULL and (activator := regime.activator):
            ttft = now - admission.time
            activator.observe(Sample(now, requester.voter, admission.blocks, hit_blocks, ttft))
        if regime.config.usage_log and admission.labels.tenant != PROOF_LABEL:
            record = {
                "time": round(time.time(), 3),
                "id": admission.labels.request_id,
                "tenant": admission.labels.tenant,
                "prompt_tokens": admission.tokens,
                **{f"{source}_tokens": tokens for source, tokens in reused.items()},
            }
            self.journal.write(regime.config.usage_log, record)

    def snapshot(self) -> Snapshot:
        regime = self.regime
        wall, snapshot = regime.wall, self._totals.snapshot()
        for name, count in asdict(wall.counts).items():
            snapshot[name] += count
        snapshot |= {
            "policy": {wall.policy.value: 1},
            "dropped_records": self.journal.dropped,
            "shared_prefixes": wall.ledger.shared_prefixes,
            "published_prompts": len(wall.published),
            "ledger_bytes": wall.ledger.charged_bytes,
            "ledger_limit_bytes": wall.settings.max_tenants * wall.settings.tenant_bytes,
            "ledger_blocks": wall.ledger.tracked_blocks,
            "ledger_tenants": len(wall.ledger.balances),
            "ledger_limit_tenants": wall.settings.max_tenants,
        }
        if activator := regime.activator:
            verdict = activator.verdict
            fresh = time.monotonic() < verdict.expires
            snapshot["activator_overlap"] = verdict.overlap if fresh else 0.0
            snapshot["activator_suspended"] = int(fresh and bool(verdict.suspended_bins))
        if shadow := regime.shadow:
            snapshot["shadow_prompt_tokens"] = shadow.offered_blocks * self.block_size
            snapshot["shadow_reused_tokens"] = {
                policy.value: hits * self.block_size for policy, hits in shadow.hit_blocks.items()
            }
        return snapshot

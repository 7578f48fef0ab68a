"""What an engine half tells the operator: totals, usage lines, the trace and alerts.

Nothing here changes where a block goes.
"""

import json
import logging
import time
from collections import Counter
from pathlib import Path
from typing import Any

from prefixwall.core.block_keys import BlockKeyCipher
from prefixwall.core.rule import ContentKeys, Namespace, Placement, PolicyName, Stamp
from prefixwall.core.settings import EngineSettings
from prefixwall.reporting.line_writer import LineWriter
from prefixwall.reporting.probing import STREAK, ProbeWatch

# Plain values, since they cross vLLM's RPC: a number, or a number for each value of a label.
Stats = dict[str, Any]

DECISION_BUCKETS = (2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 5e-4, 1e-3, 5e-3)
# Shorter than any real namespace, so a trace's hashes never equal the cache's stored keys.
_TRACE = Namespace(b"trace")

logger = logging.getLogger("prefixwall")


class Accounts:
    """`admitted` runs on the engine's input thread, and all else on its scheduler's."""

    def __init__(self, settings: EngineSettings, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self.lines = LineWriter()
        # Rare events. The other totals change with every request, and attributes are quicker.
        self.events: Counter[str] = Counter()
        self._requests = self._prompt_tokens = self._own = self._shared = self._published = 0
        self._probes = ProbeWatch()
        self.configure(settings)

    def configure(self, settings: EngineSettings) -> None:
        self._settings, self._cipher = settings, BlockKeyCipher(settings.block_key)

    def admitted(self, stamp: Stamp, keys: ContentKeys, tokens: int, now: float) -> None:
        requester, tenant = stamp.requester, stamp.tenant
        if not stamp.follow_up:
            self._requests += 1
            if stamp.client_salted:
                self.events["client_salted_requests"] += 1
            if tenant and self._probes.suspects(tenant, requester.namespace, keys, tokens, now):
                self.events["probing_alerts"] += 1
                event = {"event": "probing_suspected", "tenant": tenant, "requests": STREAK}
                logger.warning(json.dumps(event | {"prompt_tokens": tokens}))
            if trace := self._settings.trace:
                self.lines.write(Path(trace), self._trace_record(stamp, keys, tokens))

    def answered(self, stamp: Stamp, placement: Placement, tokens: int, hit_tokens: int) -> None:
        size, own = self._block_tokens, (stamp.requester.namespace, stamp.requester.common)
        whole = hit_tokens - hit_tokens % size
        of_entry = min(whole, stamp.public_tokens - stamp.public_tokens % size)
        published, shared = of_entry, 0
        if stamp.policy is not PolicyName.ISOLATE:
            # Under `open` every block is in the public namespace, approved or not.
            published = published if stamp.policy is PolicyName.SELECTIVE else 0
            spans = placement.spans(whole // size)
            shared = size * sum(b - a for a, b, name in spans if name not in own) - published
        self._prompt_tokens += tokens
        self._own += hit_tokens - shared - published
        self._shared += shared
        self._published += published
        if (usage_log := self._settings.usage_log) and not stamp.self_test:
            record = {
                "time": round(time.time(), 3),
                "id": stamp.request_id,
                "tenant": stamp.tenant,
                "prompt_tokens": tokens,
                "own_tokens": hit_tokens - shared - published,
                "shared_tokens": shared,
                "published_tokens": published,
            }
            if of_entry:
                record |= {"prefix": stamp.entry, "prefix_tokens": of_entry}
            self.lines.write(Path(usage_log), record)

    def stats(self) -> Stats:
        reused = {"own": self._own, "shared": self._shared, "published": self._published}
        return {
            **self.events,
            "requests": self._requests,
            "prompt_tokens": self._prompt_tokens,
            "reused_tokens": reused,
            "dropped_records": self.lines.dropped,
            "policy": {self._settings.policy.value: 1},
        }

    def _trace_record(self, stamp: Stamp, keys: ContentKeys, tokens: int) -> dict[str, object]:
        """A line for `replay`. Hashes are keyed, so a reader cannot test guesses against them."""
        requester = stamp.requester
        record: dict[str, object] = {
            "timestamp": round(time.time() * 1000),
            "tenant": (stamp.holder or requester.sender).hex(),
            "guest": stamp.is_guest,
            "namespace": requester.namespace.hex(),
            "sharing": requester.standing,
            "input_length": tokens,
            "block_size": self._block_tokens,
            "hash_ids": [int.from_bytes(key[:8]) for key in self._cipher.seal(_TRACE, keys)],
        }
        if stamp.common_tokens or requester.shares_preamble:
            record["common"] = requester.common.hex()
            record["common_blocks"] = stamp.common_tokens // self._block_tokens
        if requester.preamble_only or requester.shares_preamble:
            record["preamble_blocks"] = stamp.preamble_tokens // self._block_tokens
        return record

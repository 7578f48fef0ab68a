"""Runs SafeKV's design beside replay's policies. It reads text, so it works on blocks."""

import hashlib
from array import array
from collections.abc import Callable, Sequence

from prefixwall.core.rule import Requester
from prefixwall.lab.cache_model import CacheModel
from prefixwall.lab.safekv.classifier import Classifier
from prefixwall.lab.safekv.rules import SafeKV
from prefixwall.replay.requests import TOKEN_BYTES
from prefixwall.replay.simulation import Outcome
from prefixwall.replay.study import Study
from prefixwall.replay.timeline import Step


class SafeKVRun:
    """Each request goes to the replica that it goes to under a salt."""

    def __init__(
        self, classifier: Classifier, study: Study, decode: Callable[[Sequence[int]], str]
    ) -> None:
        self.outcome = Outcome()
        self._classifier, self._tree, self._salt = classifier, study.timeline.tree, study.salt
        self._replicas = [
            (SafeKV(classifier, decode), CacheModel(study.conditions.cache_blocks))
            for _ in range(study.fleet.replicas)
        ]

    def costs(self) -> dict[str, float]:
        return self._classifier.costs()

    def __call__(self, step: Step, requester: Requester) -> None:
        root, content = self._tree.content(step.last_segment)
        keys, width = [root.model.encode(errors="surrogatepass")], root.block_bytes
        for start in range(0, len(content), width):
            keys.append(hashlib.sha256(keys[-1] + content[start : start + width]).digest())
        rules, cache = self._replicas[self._salt.last_replica]
        placement = rules.place(
            requester, keys[1:], array("I", content).tolist(), width // TOKEN_BYTES
        )
        before = len(cache)
        hits = cache.serve(requester.sender, keys[1:], placement, step.edges[step.reusable])
        self.outcome.last_hit = hits.blocks
        self.outcome.hit_blocks += hits.blocks
        self.outcome.between_tenants += hits.between_tenants
        self.outcome.kv_blocks += len(cache) - before

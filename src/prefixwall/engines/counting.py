"""Passes an API process's preambles to the catalogue's recorder, once their hits are known."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from prefixwall.approvals.entries import AUDIT_LABEL, BLOCK_TOKENS
from prefixwall.approvals.shelf import Names
from prefixwall.approvals.text import BLOCK_BYTES
from prefixwall.config.keys import Role
from prefixwall.core.rule import PolicyName, Sharing, Stamp
from prefixwall.engines.catalogue_link import CatalogueLink, Prompt
from prefixwall.http.caller import Caller
from prefixwall.suggestions.counting import Sighting
from prefixwall.suggestions.recorder import Recorder
from prefixwall.tenants.deployment import Deployment, LiveDeployment

# Requests that wait for their first output. Past these bounds the oldest go uncounted.
_MAX_UNDER_WAY, _MAX_UNDER_WAY_BYTES = 4096, 2**25
_METRIC = "prefixwall_catalogue"

# A request's cached tokens, or None before its first output.
Hit = Callable[[], int | None]


class _UnderWay(NamedTuple):
    # Dead once the HTTP request has ended.
    caller: "weakref.ref[Caller]"
    sighting: Sighting
    names: Names
    stamp: Stamp
    hit: Hit


class Counting:
    """A temporary catalogue counts nothing, since nobody could review it."""

    def __init__(self, live: LiveDeployment, catalogue: CatalogueLink) -> None:
        self._live, self._catalogue = live, catalogue
        self._recorder: Recorder | None = None
        self._under_way: deque[_UnderWay] = deque()
        self._under_way_bytes = 0
        self._counted_in: Deployment | None = None

    def watch(self, caller: Caller, prompt: Prompt, stamp: Stamp, hit: Hit) -> None:
        """Readers count. Those who share nothing, staff and audits do not."""
        principal, sent = caller.principal, caller.sent
        if not (self._recorder and sent and prompt.tokens and principal):
            return
        if caller.requester.sharing is Sharing.NONE:
            return
        text, is_trusted = sent.text.opening, caller.requester.sharing is Sharing.FULL
        is_audit = text.system and text.system[0].text.startswith(AUDIT_LABEL)
        if principal.role is Role.TENANT and not text.is_empty and not is_audit:
            sighting = Sighting(principal.counted_as, is_trusted, text, self._catalogue.tools_first)
            names = self._catalogue.served.names_for(prompt)
            self._put(_UnderWay(weakref.ref(caller), sighting, names, stamp, hit))

    async def collect(self) -> None:
        for _ in range(len(self._under_way)):
            request = self._take()
            if (hit_tokens := request.hit()) is not None:
                self._count(request, hit_tokens)
            elif request.caller():
                self._put(request)

    async def forget(self, names: Collection[str], is_first: bool) -> None:
        for _ in range(len(self._under_way)):
            if (request := self._take()).sighting.sender not in names:
                self._put(request)
        if self._recorder:
            await asyncio.to_thread(self._recorder.erase, names, is_first)

    async def reconcile(self, deployment: Deployment) -> None:
        replica = None if self._catalogue.is_temporary else self._catalogue.replica
        if replica is not (self._recorder and self._recorder.replica):
            self.close()
            if replica:
                self._recorder = Recorder(replica, self._suggest_after)
                self._recorder.start()
        if recorder := self._recorder:
            if deployment is not self._counted_in:
                before = self._counted_in
                recorder.forget(await asyncio.to_thread(_former_senders, before, deployment))
                self._counted_in = deployment
            if stored := deployment.directory.stored:
                changed = {stored.changed.popleft() for _ in range(len(stored.changed))}
                is_counted = deployment.directory.is_counted_as_itself
                recorder.forget([name for name in changed if not is_counted(name)])

    def status(self) -> dict[str, object]:
        if (recorder := self._recorder) is None:
            return {}
        sharing, fault = recorder.replica.view is not None, recorder.replica.fault or recorder.fault
        return {"catalogue": {"sharing": sharing, "fault": fault or None}}

    def metrics(self) -> list[Metric]:
        if (recorder := self._recorder) is None:
            return []
        replica = recorder.replica
        entries = GaugeMetricFamily(f"{_METRIC}_entries", "Entries by state.", labels=["state"])
        for state, count in recorder.entries_by_state.items():
            entries.add_metric([state], count)
        is_up = not (replica.fault or recorder.fault)
        age = replica.follower.seconds_since_read
        gauges = (
            ("up", "1 if the last read and the last write succeeded.", is_up),
            ("age_seconds", "Time since the decisions were last read.", age),
            ("halted", "1 while nothing is shared, as it cannot be read.", replica.view is None),
        )
        uncounted = "Preambles that could not be counted.", recorder.dropped
        return [
            entries,
            *(GaugeMetricFamily(f"{_METRIC}_{name}", text, value) for name, text, value in gauges),
            CounterMetricFamily(f"{_METRIC}_uncounted", *uncounted),
        ]

    def close(self) -> None:
        if self._recorder:
            self._recorder.stop()
        self._recorder = None

    def _suggest_after(self) -> int:
        return self._live.current.config.suggest_after

    def _count(self, request: _UnderWay, hit_tokens: int) -> None:
        sighting, public, is_cold = request.sighting, request.stamp.public_tokens, False
        if hit_tokens <= public and (shelf := self._catalogue.shelf):
            found = shelf.by_text(request.names).longest_match(sighting.stream)
            # A shorter rest may share its block with the conversation, and so never hit.
            blocks = 2 * max(1, self._catalogue.served.block_tokens // BLOCK_TOKENS)
            is_cold = len(sighting.stream) - (found[0] if found else 0) > blocks * BLOCK_BYTES
        if request.stamp.policy is not PolicyName.ISOLATE:
            # The rest of the hit may be of other tenants' blocks.
            hit_tokens = min(hit_tokens, public)
        sighting.hit_blocks = hit_tokens // BLOCK_TOKENS
        if self._recorder:
            self._recorder.add(sighting, is_cold)

    def _put(self, request: _UnderWay) -> None:
        self._under_way.append(request)
        self._under_way_bytes += request.sighting.size
        while len(self._under_way) > _MAX_UNDER_WAY or self._under_way_bytes > _MAX_UNDER_WAY_BYTES:
            self._take()

    def _take(self) -> _UnderWay:
        request = self._under_way.popleft()
        self._under_way_bytes -= request.sighting.size
        return request


def _former_senders(before: Deployment | None, after: Deployment) -> set[str]:
    counted = before.directory.counted_names() if before else set()
    former = counted.union(after.config.tenants) - after.directory.counted_names()
    # A tenant that has moved to the database still counts.
    return {name for name in former if not after.directory.is_counted_as_itself(name)}

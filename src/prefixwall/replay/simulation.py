"""Drives the production policies over models of the caches, all in one pass over a trace."""

import bisect
import functools
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prefixwall.config.schema import Config
from prefixwall.core.rule import (
    ID_BYTES,
    PUBLIC,
    Action,
    Namespace,
    Placement,
    PolicyName,
    Requester,
    Sharing,
)
from prefixwall.core.settings import PoolSettings, SelectiveSettings
from prefixwall.paper.ledger import Counts, Ledger
from prefixwall.replay.catalogue_model import CatalogueModel, Publications, Reviews
from prefixwall.replay.fair_cache import FairCache, Origin
from prefixwall.replay.options import CacheScope, Routing
from prefixwall.replay.requests import Sender
from prefixwall.replay.routing import Router
from prefixwall.replay.scopes import Scope, Scopes
from prefixwall.replay.segment_cache import SegmentCache, forget_segments, segment_names
from prefixwall.replay.size_curve import SizeCurve
from prefixwall.replay.timeline import Step, Timeline, first_live_key
from prefixwall.replay.wall import Wall

# Used without a config, so that a full ledger does not cut `selective`'s result short.
UNLIMITED_LEDGER = SelectiveSettings(max_tenants=sys.maxsize, tenant_bytes=sys.maxsize)
# Memory is freed of the segments that are over, this many requests apart.
FORGET_EVERY = 20_000

_PUBLISHER = bytes(ID_BYTES)


class Fleet(NamedTuple):
    replicas: int = 1
    routing: Routing = Routing.CONVERSATION


class Setup(NamedTuple):
    """One way to serve the trace."""

    policy: PolicyName
    fleet: Fleet = Fleet()
    # None if nothing is ever approved.
    reviews: Reviews | None = None
    publishes: bool = True
    # In place of the conditions' scope. Such a setup has no reviews.
    scope: CacheScope | None = None
    # The pool is PrefixWall's, and not a stock engine's.
    is_fair: bool = False


class Conditions(NamedTuple):
    """What all setups have in common."""

    settings: SelectiveSettings = UNLIMITED_LEDGER
    # For each replica. None is unbounded.
    cache_blocks: int | None = None
    suggest_after: int = 3
    scope_of: Callable[[Sender, CacheScope | None], Scope] = Scopes(Config(), {}, ())
    # The last segment of each prompt that is published at the start.
    published: Sequence[int] = ()
    # For all tenants. None leaves each its own.
    scope: CacheScope | None = None
    pool: PoolSettings = PoolSettings()


@dataclass
class Outcome:
    hit_blocks: int = 0
    between_tenants: int = 0
    kv_blocks: int = 0
    # The most that `selective`'s ledger held on any replica.
    ledger_tenants: int = 0
    ledger_bytes_per_tenant: int = 0
    ledger_refusals: int = 0
    # Of the latest request: the blocks that hit, the segments that were approved, and its replica.
    last_hit: int = 0
    last_approved: int = 0
    last_replica: int = 0
    # One for each replica, if they were asked for.
    curves: list[SizeCurve] = field(default_factory=list)


class _SegmentLedger(Ledger):
    """Charges for blocks, as a server does. `edges` always holds those of the current request."""

    def __init__(self, edges: list[int], settings: SelectiveSettings, counts: Counts) -> None:
        super().__init__(settings, counts)
        self._edges = edges

    def charge(self, sender: bytes, start: int, stop: int) -> bool:
        return super().charge(sender, self._edges[start], self._edges[stop])


class _Servers:
    """The replicas of one setup. Each has a cache and a ledger of its own, as real ones do."""

    def __init__(self, setup: Setup, conditions: Conditions, edges: list[int]) -> None:
        self.setup, self.outcome = setup, Outcome()
        replicas = range(setup.fleet.replicas)
        size = conditions.cache_blocks
        self._caches = [
            FairCache(size, conditions.pool) if setup.is_fair else SegmentCache(size)
            for _ in replicas
        ]
        ledger = functools.partial(_SegmentLedger, edges)
        self._walls = [Wall(setup.policy, conditions.settings, new_ledger=ledger) for _ in replicas]

    def place(
        self, step: Step, requester: Requester, replica: int, public: int, now: float
    ) -> list[bytes]:
        """The names under which the replica's cache would hold the prompt's segments."""
        wall, outcome = self._walls[replica], self.outcome
        preamble, blocks = max(step.preamble, 0), step.sender.tenant_blocks
        for_tenant = blocks and bisect.bisect(step.edges, blocks) - 1
        placement = wall.place(requester, step.keys, now, preamble, public, for_tenant)
        if balances := wall.selective.ledger.balances:
            share = wall.selective.settings.tenant_bytes
            used = share - balances.get(requester.sender, share)
            outcome.ledger_tenants = max(outcome.ledger_tenants, len(balances))
            outcome.ledger_bytes_per_tenant = max(outcome.ledger_bytes_per_tenant, used)
        return segment_names(step.keys, placement)

    def serve(
        self,
        step: Step,
        names: list[bytes],
        sizes: list[int],
        scope: Scope,
        replica: int,
        public: int,
    ) -> None:
        cache, outcome, requester = self._caches[replica], self.outcome, scope.requester
        if isinstance(cache, FairCache):
            shared = 0 if requester.sharing is Sharing.NONE else public
            origin = Origin(requester.sender, scope.is_guest, shared, step.seconds)
            hits, foreign = cache.serve(origin, names, sizes, step.reusable)
        else:
            hits, foreign = cache.serve(requester.sender, names, sizes, step.reusable)
        outcome.hit_blocks += hits
        outcome.between_tenants += foreign
        outcome.last_hit, outcome.last_replica = hits, replica
        if outcome.curves:
            outcome.curves[replica].serve(names, sizes, step.reusable)

    def warm(self, keys: list[bytes], sizes: list[int]) -> None:
        """A server computes each published prompt when it starts."""
        names = segment_names(keys, Placement((), PUBLIC))
        for cache in self._caches:
            if isinstance(cache, FairCache):
                cache.pin(Origin(_PUBLISHER, True, len(names), 0), names, sizes)
            else:
                cache.serve(_PUBLISHER, names, sizes, 0)
        for curve in self.outcome.curves:
            curve.serve(names, sizes, 0)

    def forget(self, first_live: bytes) -> None:
        for cache, wall in zip(self._caches, self._walls, strict=True):
            if isinstance(cache, SegmentCache):
                cache.forget(first_live)
            # The ledger's charges for these segments stand.
            for runs in (wall.selective.ledger.claims, wall.selective.ledger.paid):
                forget_segments(runs.by_first_block, first_live)
        for curve in self.outcome.curves:
            curve.forget(first_live)

    def finish(self) -> None:
        self.outcome.kv_blocks = sum(cache.blocks for cache in self._caches)
        self.outcome.ledger_refusals = sum(
            wall.selective.counts.refused_entries for wall in self._walls
        )


class Simulation:
    def __init__(
        self,
        timeline: Timeline,
        setups: Collection[Setup],
        conditions: Conditions,
        with_curves: Collection[Setup] = (),
    ) -> None:
        self._timeline, self._conditions = timeline, conditions
        self._published = Publications()
        self._scopes: dict[CacheScope | None, dict[Sender, Scope]] = {
            setup.scope: {} for setup in setups
        }
        self._edges: list[int] = []
        self._last_seconds = self._window_clock = 0.0
        self._servers = [
            _Servers(setup, conditions, self._edges) for setup in dict.fromkeys(setups)
        ]
        self.outcomes = {servers.setup: servers.outcome for servers in self._servers}
        for setup in with_curves:
            self.outcomes[setup].curves = [SizeCurve() for _ in range(setup.fleet.replicas)]
        self.routers = {
            (fleet, scope): Router(fleet.routing, fleet.replicas, conditions.cache_blocks)
            for fleet, scope in {(setup.fleet, setup.scope) for setup in setups}
            if fleet.replicas > 1
        }
        self.catalogues = {
            reviews: CatalogueModel(reviews, conditions.suggest_after)
            for reviews in {setup.reviews for setup in setups}
            if reviews
        }

    def run(self, after_each: Sequence[Callable[[Step, Requester], object]] = ()) -> None:
        self._publish()
        for step in self._timeline:
            requester = self._serve(step)
            for observe in after_each:
                observe(step, requester)
            if (step.number + 1) % FORGET_EVERY == 0:
                self._forget(first_live_key(step.number + 1))
        for servers in self._servers:
            servers.finish()

    def _forget(self, first_live: bytes) -> None:
        for servers in self._servers:
            servers.forget(first_live)
        for router in self.routers.values():
            router.forget(first_live)
        for catalogue in self.catalogues.values():
            catalogue.forget(first_live)

    def _publish(self) -> None:
        for last_segment in self._conditions.published:
            keys, edges = self._timeline.keys_of(last_segment)
            self._published.see(Action.PUBLISH, keys)
            for servers in self._servers:
                # Tokens with the fixed day's date would never be asked for.
                if servers.setup.publishes and not self._timeline.prints_date:
                    servers.warm(keys, _sizes(edges))

    def _serve(self, step: Step) -> Requester:
        scopes = {name: self._scope(step, name) for name in self._scopes}
        requester, sizes = scopes[None].requester, _sizes(step.edges)
        self._edges[:] = step.edges
        published = self._published.see(requester.action, step.text_keys)
        replicas = {
            (fleet, scope): router.route(step, sizes, scopes[scope].requester)
            for (fleet, scope), router in self.routers.items()
        }
        approved: dict[Reviews | None, int] = {
            reviews: catalogue.see(step, requester)
            for reviews, catalogue in self.catalogues.items()
        }
        now = self._window_time(step.seconds)
        placed: dict[object, list[bytes]] = {}
        for servers in self._servers:
            policy, fleet, reviews, publishes, name, _ = servers.setup
            scope, replica = scopes[name], replicas.get((fleet, name), 0)
            servers.outcome.last_approved = public = approved.get(reviews, 0)
            if publishes and published > public:
                public = published
            # Only `selective` has a state, so other setups often place a prompt alike.
            alike = servers if policy is PolicyName.SELECTIVE else (policy, name, public)
            if alike not in placed:
                placed[alike] = servers.place(step, scope.requester, replica, public, now)
            servers.serve(step, placed[alike], sizes, scope, replica, public)
        return requester

    def _window_time(self, seconds: float) -> float:
        """After a silent window, `selective`'s next starts afresh, so no stray time shifts it."""
        window = self._conditions.settings.window_seconds
        silence, self._last_seconds = seconds - self._last_seconds, seconds
        self._window_clock += silence
        if silence >= window:
            self._window_clock = (self._window_clock // window + 1) * window
        return self._window_clock

    def _scope(self, step: Step, name: CacheScope | None) -> Scope:
        known, conditions, sender = self._scopes[name], self._conditions, step.sender
        if (scope := known.get(sender)) is None:
            scope = known[sender] = conditions.scope_of(sender, name or conditions.scope)
        if scope.is_one_off:
            namespace = Namespace((step.number + 1).to_bytes(ID_BYTES))
            return scope._replace(requester=scope.requester._replace(namespace=namespace))
        return scope


def _sizes(edges: list[int]) -> list[int]:
    return list(map(operator.sub, edges[1:], edges))

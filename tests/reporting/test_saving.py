"""The saving against a salt for each tenant: its size, that it answers no guess, and its total."""

import contextlib
import math
import random

import pytest

from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.core.rule import Action, PolicyName, Sharing, decide, one_off
from prefixwall.core.settings import EngineSettings, PoolSettings
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.lab.cache_model import CacheModel
from prefixwall.store.database import Database, DatabaseError
from prefixwall.store.tables import savings
from tests.engines.without_engine.deployment import ApiProcess, DeploymentWithoutEngine, Engine
from tests.reporting.test_run_cache import keys_of

PUBLIC = {"PQRS": "first", "TUVWXY": "second"}
TENANTS = {name: one_off()._replace(sharing=Sharing.FULL) for name in "ABCDEF"}


class World:
    """An engine half over a cache that evicts, and the same cache with a salt for each tenant."""

    def __init__(self, capacity, policy=PolicyName.ISOLATE, hold=0):
        settings = EngineSettings(b"key", b"key", policy, pool=PoolSettings(hold))
        self.half = EngineHalf(settings, BLOCK_TOKENS, capacity)
        self.policy, self.real, self.salted = policy, CacheModel(capacity), CacheModel(capacity)
        # By the real hits: all of them, and only those on public blocks.
        self.difference = self.public_hits = 0

    def send(self, tenant, text, action=Action.SERVE, **fields):
        requester, keys = TENANTS[tenant]._replace(action=action), keys_of(text)
        public = next((each for each in PUBLIC if text.startswith(each)), "")
        stamp = decide(requester, self.policy, len(public) * BLOCK_TOKENS, may_be_denied=False)
        stamp.holder = requester.sender
        for name, value in {"entry": PUBLIC.get(public, ""), **fields}.items():
            setattr(stamp, name, value)
        admission = self.half.admit(stamp, keys, len(text) * BLOCK_TOKENS + 1)
        hit = self.real.serve(b"", keys, admission.placement).blocks
        self.half.first_output(admission, hit * BLOCK_TOKENS)
        alone = self.salted.serve_stored(b"", [tenant.encode() + key for key in keys], None).blocks
        self.difference += (hit - alone) * BLOCK_TOKENS
        self.public_hits += min(hit, len(public))

    def saved(self):
        return self.half.stats()["newly_saved"]


@pytest.mark.parametrize("capacity", [12, 40, 100, 10_000])
def test_it_is_the_difference_between_two_caches_that_evict(capacity):
    world, rng = World(capacity), random.Random(capacity)
    for _ in range(400):
        start = rng.choice([*PUBLIC, "own"])
        world.send(rng.choice([*TENANTS]), start + "".join(rng.choices("ab", k=rng.randrange(5))))

    assert sum(world.saved().values()) == world.difference > 0


def test_an_entry_saves_nothing_for_its_first_sender_or_for_a_repeat():
    world = World(100)
    for tenant in "AABBBCC":
        world.send(tenant, "PQRSx")
    world.send("A", "TUVWXYx")

    assert world.saved() == {"first": 2 * 4 * BLOCK_TOKENS}
    assert world.saved() == {}


@pytest.mark.parametrize(
    ("fields", "blocks"),
    [({}, 4), ({"follow_up": True}, 0), ({"self_test": True}, 0), ({"action": Action.PUBLISH}, 0)],
)
def test_only_a_tenants_own_request_saves(fields, blocks):
    world = World(100)
    world.send("A", "PQRSx", action=Action.PUBLISH)
    world.send("B", "PQRSy", **fields)

    assert sum(world.saved().values()) == blocks * BLOCK_TOKENS


def after_a_guess(policy, guess, capacity):
    """The figure after each request. A guess that is lent the secret's blocks evicts less."""
    world, figures = World(capacity, policy, hold=3600), []
    traffic = [("A", "TUVWXY"), ("B", "PQRSsecret"), ("C", f"PQRS{guess}"), ("D", "TUVWXY")]
    for tenant, text in [*traffic, ("B", "PQRSsecret"), ("E", f"PQRS{guess}")]:
        world.send(tenant, text)
        figures.append(world.saved())
    return figures, world


@pytest.mark.parametrize("policy", PolicyName)
@pytest.mark.parametrize("capacity", [8, 12, 16, 18, 24, 1000])
def test_it_answers_no_guess(policy, capacity):
    right, partly, wrong = (
        after_a_guess(policy, guess, capacity)[0] for guess in ("secret", "secxxx", "xxxxxx")
    )
    assert right == partly == wrong
    assert any(right)


@pytest.mark.parametrize("policy", [PolicyName.SELECTIVE, PolicyName.OPEN])
def test_a_figure_from_the_real_hits_would_answer_one_even_if_only_public_hits_counted(policy):
    right, wrong = (after_a_guess(policy, guess, 18)[1] for guess in ("secret", "xxxxxx"))
    assert right.difference > wrong.difference
    assert right.public_hits > wrong.public_hits


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda each: stack.enter_context(contextlib.closing(each))


@pytest.fixture
def server(tmp_path, closing):
    tenants = {name: {} for name in TENANTS}
    database = "sqlite:///prefixwall.db"
    return closing(DeploymentWithoutEngine(tmp_path, tenants, engines=2, database=database))


def report(process):
    """What a process does in the background. Returns its metric."""
    process.finish(process.adapter.stats())
    process.adapter._saved._next_read = -math.inf
    process.finish(process.adapter._saved.write_down())
    (metric,) = (m for m in process.adapter.metrics() if m.name == "prefixwall_saved_tokens")
    return metric.samples[0].value


def listed(process):
    with process.review() as review:
        return {each.id: each.saved_tokens for each in review.entries()}, review.total_saving()


def test_the_list_and_every_api_process_have_one_figure(server, closing):
    other = closing(ApiProcess(server.path, server.engines))
    first, second = server.approve("PQRS"), server.approve("TUVWXY")
    other.read_catalogue()
    for engine, process in enumerate((server, other)):
        for tenant in "ABC":
            process.send(tenant, "PQRSx", engine=engine)
            process.send(tenant, "TUVWXYx", engine=engine)
            report(other if tenant == "B" else server)

    # Each engine has a cache of its own, and so a first sender.
    by_entry = {first: 4 * 4 * BLOCK_TOKENS, second: 4 * 6 * BLOCK_TOKENS}
    total = sum(by_entry.values())
    assert listed(server) == (by_entry, total)
    assert [report(server), report(other)] == [total, total]


def test_the_total_outlasts_a_restart_and_a_withdrawal(server, closing):
    id = server.approve("PQRS")
    for tenant in "AB":
        server.send(tenant, "PQRSx")
    assert report(server) == 4 * BLOCK_TOKENS

    restarted = closing(ApiProcess(server.path, [Engine()]))
    restarted.read_catalogue()
    for tenant in "AB":
        restarted.send(tenant, "PQRSx")
    assert report(restarted) == 8 * BLOCK_TOKENS

    with restarted.review() as review:
        review.withdraw(id, "operator")
    restarted.send("C", "PQRSx")
    assert report(restarted) == 8 * BLOCK_TOKENS
    assert listed(restarted) == ({}, 8 * BLOCK_TOKENS)


def test_a_saving_waits_for_a_database_that_refuses_it(server, monkeypatch):
    server.approve("PQRS")
    assert report(server) == 0
    for tenant in "AB":
        server.send(tenant, "PQRSx")

    def insert(database, table, stock=Database.insert):
        if table is savings:
            raise DatabaseError("It is locked.")
        return stock(database, table)

    with monkeypatch.context() as patch:
        patch.setattr(Database, "insert", insert)
        assert report(server) == 0
    assert [report(server), report(server)] == [4 * BLOCK_TOKENS] * 2


def test_a_hit_that_fair_eviction_costs_comes_off_the_next_saving():
    world = World(13, hold=3600)
    # With a salt, B's and C's blocks make room for D's. Here the largest holder loses three.
    for tenant, text in [("B", "bb"), ("C", "cc"), ("A", "aaaaaaaa"), ("D", "dddd")]:
        world.send(tenant, text)
    world.send("A", "aaaaaaaa")
    for tenant in "EF":
        world.send(tenant, "PQRS")

    assert world.saved() == {"first": (4 - 3) * BLOCK_TOKENS}


def test_after_a_purge_an_entry_has_a_first_sender_again():
    world = World(100)
    world.send("A", "PQRSx")
    world.half.comparison.clear()
    for tenant in "BC":
        world.send(tenant, "PQRSx")

    assert world.saved() == {"first": 4 * BLOCK_TOKENS}

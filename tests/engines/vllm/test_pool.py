"""Fair eviction, pins, expiry and forgetting, on vLLM's own engine core and each kind of layout."""

import itertools
import random

import pytest

from prefixwall.core.settings import PoolSettings
from prefixwall.engines.vllm import pool_keeper
from prefixwall.pool.tending import Chores
from testbed.engine_core import BLOCK, LAYOUTS, Engine, stamp

POOL, LONGEST = 400, 64 * BLOCK
HOLD = PoolSettings().hold_seconds
_seeds = itertools.count()

on_each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def prompt(blocks):
    return random.Random(next(_seeds)).choices(range(100, 20000), k=blocks * BLOCK + 1)


def flood(engine, accounts=1, requests=300):
    """More than any layout's pool holds: a sliding window keeps only four blocks of a prompt."""
    for number in range(requests):
        engine.hit(stamp(f"flood {number % accounts}", is_guest=accounts > 1), prompt(5))


def pin(engine, name, tokens):
    engine.pins += (name,)
    engine.hit(stamp("server", len(tokens) // BLOCK, pin=name), tokens)
    return engine.tend().pinned.get(name)


def cached_blocks(engine):
    return sum(block.block_hash is not None for block in engine.pool.blocks)


@on_each_layout
@pytest.mark.parametrize("accounts", [1, 100])
@pytest.mark.parametrize(("pool", "kept"), [(PoolSettings(), [10, 8]), (None, [0, 0])])
def test_a_flood_empties_the_cache_only_without_fair_eviction(layout, accounts, pool, kept):
    engine, own, public = Engine(POOL, LONGEST, layout, pool=pool), prompt(10), prompt(8)
    engine.hit(stamp("quiet"), own)
    engine.hit(stamp("other", 8), public)
    flood(engine, accounts)
    assert [engine.hit(stamp("quiet"), own), engine.hit(stamp("new", 8), public)] == kept


def test_copies_of_a_public_block_are_no_way_round_it():
    engine, entry, talks = Engine(POOL, LONGEST), prompt(1)[:-1], [prompt(10) for _ in range(30)]
    for number, tokens in enumerate(talks):
        engine.hit(stamp(f"t{number}"), tokens)
    # vLLM computes a prompt's last token again, and so stores that block once more.
    for _ in range(POOL):
        engine.hit(stamp("flood", 1), entry)
    assert [engine.hit(stamp(f"t{n}"), tokens) for n, tokens in enumerate(talks)] == [10] * 30


def test_a_small_guest_is_kept_from_a_large_one():
    engine, own = Engine(POOL, LONGEST), prompt(10)
    engine.hit(stamp("small", is_guest=True), own)
    for _ in range(40):
        engine.hit(stamp("large", is_guest=True), prompt(20))
    assert engine.hit(stamp("small", is_guest=True), own) == 10


def test_a_block_that_has_been_idle_for_the_hold_goes_first_whoever_holds_it():
    engine, old, public, young = Engine(POOL, LONGEST), prompt(10), prompt(8), prompt(10)
    engine.hit(stamp("quiet"), old)
    engine.hit(stamp("quiet", 8), public)
    engine.now += HOLD
    engine.hit(stamp("quiet"), young)
    flood(engine)
    asked = [(stamp("quiet"), young), (stamp("quiet"), old), (stamp("quiet", 8), public)]
    assert [engine.hit(*each) for each in asked] == [10, 0, 0]


def probe_after_a_secret(layout, is_right, sealed):
    """All that a prober sees, in a world where its guess is right or wrong."""
    rng, engine = random.Random(1), Engine(POOL // 2, LONGEST, layout, sealed=sealed)
    guess, other, *own = ([*rng.choices(range(100, 20000), k=8 * BLOCK), 5] for _ in range(42))
    seen = []
    for tokens in own:
        engine.now += 10
        seen.append(engine.hit(stamp("prober"), tokens))
        engine.hit(stamp("victim"), guess if is_right else other)
        if len(seen) == 20:
            engine.hit(stamp("prober"), guess)
    # Of its own prompts only, so what shows here has come through eviction.
    return seen + [engine.hit(stamp("prober"), tokens) for tokens in reversed(own)]


@on_each_layout
def test_what_is_evicted_does_not_depend_on_anothers_prompt(layout):
    right, wrong = (probe_after_a_secret(layout, each, sealed=True) for each in (True, False))
    assert right == wrong
    assert 0 < sum(map(bool, right)) < 40 or layout == "sliding-window"


def test_on_stock_vllm_eviction_alone_shows_a_right_guess():
    right, wrong = (probe_after_a_secret("full", each, sealed=False) for each in (True, False))
    assert right != wrong


@on_each_layout
@pytest.mark.parametrize(("is_pinned", "hit"), [(True, 8), (False, 0)])
def test_a_pinned_entry_outlasts_any_flood_and_age(layout, is_pinned, hit):
    engine, entry = Engine(POOL, LONGEST, layout, pool=PoolSettings(ttl_seconds=5)), prompt(8)
    engine.hit(stamp("server", 8), entry)
    assert not is_pinned or pin(engine, "entry", entry) == 8 * BLOCK
    engine.now += 10 * HOLD
    engine.tend()
    flood(engine)
    assert engine.hit(stamp("new", 8), entry[:-1] + prompt(2)) == hit


def test_pins_stay_within_their_share_and_earlier_ones_win():
    engine, opening = Engine(POOL, LONGEST), prompt(10)[:-1]
    entries = {"a": opening + prompt(15), "b": opening + prompt(10), "c": prompt(6), "d": prompt(5)}
    pinned = [pin(engine, *each) // BLOCK for each in entries.items()]
    assert (pinned, engine.keeper.stats()["pinned_blocks"]) == ([25, 20, 0, 5], 40)

    engine.pins = ("b", "c", "d")
    assert engine.tend().pinned == {"b": 20 * BLOCK, "c": 6 * BLOCK, "d": 5 * BLOCK}
    engine.keeper.configure(PoolSettings(pinned_share=0.05))
    assert engine.tend().pinned == {"b": 20 * BLOCK, "c": 0, "d": 0}
    engine.pins = ()
    assert (engine.tend().pinned, engine.pool.get_num_free_blocks()) == ({}, POOL)


@on_each_layout
def test_pins_leave_room_for_the_longest_request(layout):
    blocks = 150 if layout == "hybrid" else 80
    engine = Engine(blocks, LONGEST, layout, pool=PoolSettings(pinned_share=0.5))
    pinned = [pin(engine, str(number), prompt(2)) for number in range(30)]
    assert pinned[0]
    assert not pinned[-1]
    request = engine.add(stamp("long"), prompt(62), reply_tokens=2 * BLOCK - 1)
    for _ in range(100):
        engine.step()
    assert request.num_tokens == LONGEST


@on_each_layout
def test_a_reset_releases_pins_and_they_are_absent_until_computed_again(layout):
    engine, entry = Engine(POOL, LONGEST, layout), prompt(8)
    pin(engine, "entry", entry)
    engine.add(stamp("running"), prompt(4), reply_tokens=50)
    engine.step()
    assert engine.core.reset_prefix_cache(True, True)
    assert (engine.tend().pinned, cached_blocks(engine)) == ({}, 0)
    engine.pins = ()
    assert pin(engine, "entry", entry) == 8 * BLOCK


@on_each_layout
@pytest.mark.parametrize(("ttl", "old_hit"), [(60, 0), (None, 10)])
def test_idle_private_blocks_expire_with_no_traffic(layout, ttl, old_hit):
    engine = Engine(POOL, LONGEST, layout, pool=PoolSettings(ttl_seconds=ttl))
    old, used_again, public = prompt(10), prompt(10), prompt(8)
    for each in ((stamp("a"), old), (stamp("a"), used_again), (stamp("a", 8), public)):
        engine.hit(*each)
    engine.now += 59
    engine.tend()
    engine.hit(stamp("a"), used_again)
    engine.now += 1
    engine.tend()
    asked = [(stamp("a"), old), (stamp("a"), used_again), (stamp("b", 8), public)]
    assert [engine.hit(*each) for each in asked] == [old_hit, 10, 8]


def test_much_to_expire_is_spread_over_several_calls():
    engine = Engine(3000, LONGEST, pool=PoolSettings(ttl_seconds=1))
    for number in range(45):
        engine.hit(stamp(f"t{number % 3}"), prompt(60))
    engine.now += 1
    engine.tend()
    assert (cached_blocks(engine), engine.keeper.stats()["expired_blocks"]) == (0, 45 * 60)


@on_each_layout
def test_forgetting_takes_one_tenants_blocks_and_waits_for_its_requests(layout):
    engine, text, public = Engine(POOL, LONGEST, layout), prompt(10), prompt(8)
    engine.hit(stamp("stays"), text)
    engine.hit(stamp("leaves", 8), public)
    others = cached_blocks(engine)
    engine.hit(stamp("leaves", is_guest=True), text)
    engine.add(stamp("leaves"), prompt(6), reply_tokens=40)
    engine.step()

    first = engine.tend("leaves")
    assert first.forgotten
    assert first.blocks_left
    assert first.requests_left == 1
    engine.run()
    second = engine.tend("leaves")
    assert (second.blocks_left, second.requests_left, cached_blocks(engine)) == (0, 0, others)
    # These workers have no memory, so the report must not claim it.
    assert not second.is_overwritten
    asked = [(stamp("leaves"), text), (stamp("stays"), text), (stamp("new", 8), public)]
    assert [engine.hit(*each) for each in asked] == [0, 10, 8]


def test_a_forget_that_interrupts_another_is_overwritten_too(monkeypatch):
    engine, zeroed, used = Engine(POOL, LONGEST), set(), set()
    monkeypatch.setattr(pool_keeper, "overwrite", lambda _, ids: zeroed.update(ids) or True)
    for tenant in ("a", "a", "b"):
        engine.hit(stamp(tenant), prompt(50))
        used |= {each.block_id for each in engine.pool.blocks if each.block_hash}

    assert engine.keeper.tend(Chores(forget=(stamp("a").holder,))).has_more
    assert engine.tend("b").is_overwritten
    assert used <= zeroed


def test_a_pin_whose_block_vllm_has_invalidated_is_absent_again():
    engine, entry = Engine(POOL, LONGEST), prompt(8)
    pin(engine, "entry", entry)
    # As after a connector's failed load.
    engine.pool.evict_blocks({each.block_id for each in engine.pool.blocks if each.block_hash})
    assert (engine.tend().pinned, engine.pool.get_num_free_blocks()) == ({}, POOL)


class Memory:
    """What each block would hold. It fails a step that would read anything but its own prefix."""

    def __init__(self, engine):
        self._scheduler, self._held, self.reads = engine.scheduler, {}, 0
        self._schedule, engine.scheduler.schedule = engine.scheduler.schedule, self._checked

    def _checked(self, *args, **kwargs):
        step = self._schedule(*args, **kwargs)
        for id, count in step.num_scheduled_tokens.items():
            request = self._scheduler.requests[id]
            tokens, end = request.all_token_ids, request.num_computed_tokens
            for group, blocks in enumerate(self._scheduler.kv_cache_manager.get_blocks(id).blocks):
                for index, block in enumerate(blocks):
                    start, stop = index * BLOCK, (index + 1) * BLOCK
                    if not block.is_null and start < end - count:
                        assert self._held[block.block_id] == (
                            group,
                            tokens[: min(stop, end - count)],
                        )
                        self.reads += 1
                    self._held[block.block_id] = group, tokens[: min(stop, end)]
        return step


def churn(engine, rng, steps, between=lambda: None):
    """Conversations, aborts, resets and chores at once, in a pool too small for them."""
    entries, talks, requests = [prompt(3), prompt(5)], [], []
    for _ in range(steps):
        engine.now += rng.expovariate(1 / 3)
        tenant, roll = f"t{rng.randrange(5)}", rng.random()
        if roll < 0.15:
            entry = rng.choice(entries)
            fresh = stamp(tenant, len(entry) // BLOCK, tenant > "t2"), entry[:-1]
            who, tokens = rng.choice([fresh, *talks[-6:]])
            tokens = (tokens + prompt(rng.randrange(6)))[: 20 * BLOCK]
            talks.append((who, tokens))
            requests.append(engine.add(who, tokens, rng.randrange(1, 70)))
        elif roll < 0.16 and requests:
            engine.core.abort_requests([requests[-1].request_id])
        elif roll < 0.163:
            assert engine.core.reset_prefix_cache(True, True)
        elif roll < 0.18:
            index = rng.randrange(2)
            engine.pins = rng.choice([(str(index),), ("0", "1")])
            engine.add(
                stamp("server", len(entries[index]) // BLOCK, pin=str(index)), entries[index]
            )
        elif roll < 0.3:
            engine.tend(*[tenant] * (roll < 0.19))
        engine.step()
        between()
    engine.run()
    return requests


def busy_engine(layout):
    blocks = {"full": 60, "sliding-window": 40, "hybrid": 90}[layout]
    pool = PoolSettings(ttl_seconds=200, pinned_share=0.2)
    return Engine(
        blocks, 26 * BLOCK, layout, pool=pool, max_num_batched_tokens=6 * BLOCK, max_num_seqs=32
    )


@on_each_layout
@pytest.mark.parametrize("seed", range(3))
def test_no_block_is_corrupted_or_lost_under_preemption(layout, seed):
    engine = busy_engine(layout)
    memory, holders = Memory(engine), engine.keeper._pool.holders

    def each_cached_block_has_one_holder():
        holder_of = engine.keeper._pool._holder_of
        assert [*map(bool, holder_of)] == [bool(each.block_hash) for each in engine.pool.blocks]
        assert all(holder.blocks == holder_of.count(holder) for holder in {*holder_of} - {None})

    requests = churn(engine, random.Random(seed), 700, each_cached_block_has_one_holder)
    assert memory.reads
    assert any(each.num_preemptions for each in requests)
    engine.pins = ()
    engine.tend(*(f"t{number}" for number in range(5)))
    assert engine.keeper.stats()["pool_failed"] == 0
    assert {each.name for each in holders.private()} <= {b"copies"}
    free = engine.pool.free_block_queue.get_all_free_blocks()
    assert len(free) == engine.pool.get_num_free_blocks() == len(engine.pool.blocks) - 1


@pytest.mark.parametrize("calls", [1, 7, 30, 31])
@pytest.mark.parametrize("method", ["change", "next_to_lose", "of"])
def test_after_a_fault_anywhere_vllm_takes_over_and_every_request_is_served(method, calls, caplog):
    engine, count = busy_engine("hybrid"), itertools.count(1)
    memory, holders = Memory(engine), engine.keeper._pool.holders
    sound = getattr(holders, method)

    def faulty(*args):
        if next(count) >= calls:
            raise KeyError("text of a prompt")
        return sound(*args)

    setattr(holders, method, faulty)
    requests = churn(engine, random.Random(0), 300)
    assert memory.reads
    assert all(each.is_finished() for each in requests)
    assert "left to vLLM" in engine.tend("t0").fault
    assert engine.keeper.stats()["pool_failed"] == 1
    assert len(engine.pool.free_block_queue.get_all_free_blocks()) == 90
    assert "text of a prompt" not in caplog.text

"""`Holders` beside a naive version, and what the rule keeps from a tenant that tries to evict."""

import itertools
import random

import pytest

from prefixwall.core.settings import PoolSettings
from prefixwall.pool.holders import Holders
from prefixwall.replay.fair_cache import FairCache, Origin


def naive_choice(held, pool_blocks):
    """`held` has [blocks, idle ones] for each (name, is_guest, is_public), oldest member first."""

    def total(test):
        return sum(blocks for key, (blocks, _) in held.items() if test(*key))

    def largest(*kind):
        keys = [key for key, (_, idle) in held.items() if idle and key[1:] == kind]
        return max(keys, key=lambda key: held[key][0], default=None)

    def of_part(part):
        tenant, guest = largest(False, part), largest(True, part)
        guests = total(lambda _, is_guest, is_public: is_guest and is_public == part)
        return tenant if tenant and (not guest or held[tenant][0] > guests) else guest

    is_crowded = 2 * total(lambda _, __, is_public: is_public) > pool_blocks
    return of_part(is_crowded) or of_part(not is_crowded)


@pytest.mark.parametrize("seed", range(30))
def test_it_chooses_as_a_search_of_all_holders_does(seed):
    rng, ids = random.Random(seed), itertools.count()
    names, pool_blocks = rng.choice([2, 6, 40]), rng.choice([5, 40, 300])
    holders, held, real = Holders(pool_blocks), {}, {}
    for _ in range(1000):
        step = rng.choice(["compute", "release", "release", "hit", "evict", "evict"])
        if step == "compute" or not held:
            key = bytes([rng.randrange(names)]), rng.random() < 0.4, rng.random() < 0.4
            real[key] = holders.of(*key)
            holders.change(real[key], blocks := rng.randint(1, 3))
            held.setdefault(key, [0, 0])[0] += blocks
        elif step == "release":
            key = rng.choice([*held])
            real[key].idle |= dict.fromkeys(itertools.islice(ids, held[key][0] - held[key][1]))
            holders.change(real[key])
            held[key][1] = held[key][0]
        elif step == "hit":
            key = rng.choice([*held])
            real[key].idle.clear()
            held[key][1] = 0
        elif key := naive_choice(held, pool_blocks):
            assert holders.next_to_lose() is real[key]
            real[key].idle.popitem()
            holders.change(real[key], -1)
            held[key] = [count - 1 for count in held[key]]
            if not held[key][0]:
                del held[key]
        else:
            assert not holders.next_to_lose().idle

        private = {real[key] for key in held if not key[2]}
        assert set(holders.private()) == private
        assert set(holders.named(b"\0")) == {each for each in private if each.name == b"\0"}


def test_the_heap_does_not_grow_with_the_number_of_choices():
    holders = Holders(10**6)
    tenants = [holders.of(bytes([number]), False) for number in range(3)]
    for number in range(3000):
        tenants[number % 3].idle[number] = None
        holders.change(tenants[number % 3], 1)
        holders.next_to_lose()

    assert len(tenants[0].ranking._heap) < 100


def hits_after_a_tour_of_the_catalogue(cache, accounts):
    """Of an approved prompt of 20 blocks, and of a private one, in a pool of 100."""

    def victim():
        public = cache.serve(Origin(b"victim", False, 1, 0), [b"approved"], [20], 1)
        return public[0], cache.serve(Origin(b"victim", False, 0, 0), [b"own"], [20], 1)[0]

    victim()
    for text in range(30):
        origin = Origin(bytes([text % accounts]), accounts > 1, 1, 0)
        cache.serve(origin, [b"text %d" % text], [10], 1)
    return victim()


@pytest.mark.parametrize("accounts", [1, 30])
def test_sending_every_approved_text_in_turn_empties_no_other_cache(accounts):
    assert hits_after_a_tour_of_the_catalogue(FairCache(100, PoolSettings()), accounts) == (20, 20)


def test_it_would_if_public_blocks_went_only_by_age():
    cache = FairCache(100, PoolSettings())
    cache._holders = Holders(pool_blocks=10**6)

    assert hits_after_a_tour_of_the_catalogue(cache, accounts=1)[1] == 0

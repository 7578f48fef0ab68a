import random
import tracemalloc

import pytest

from prefixwall.core.rule import PolicyName, Sharing
from prefixwall.core.settings import SelectiveSettings
from prefixwall.lab.strategies import chain
from prefixwall.replay.wall import Wall
from tests.core.worlds import WINDOW, World, room_for, scope


def _fragmenting(rng):
    return rng.choices("ab", weights=[6, 1], k=rng.randint(1, 400))


def _tiny(rng):
    return [rng.randrange(30), rng.randrange(30)]


def _long(rng):
    return [rng.random()] * 600


@pytest.mark.parametrize("prompt", [_fragmenting, _tiny, _long])
def test_real_memory_stays_under_the_charge_and_the_charge_under_the_bound(prompt):
    rng = random.Random(1)
    settings = SelectiveSettings(max_tenants=14, tenant_bytes=room_for(15))
    traffic = [(f"t{rng.randrange(16)}", f"u{n}", chain(prompt(rng))) for n in range(300)]

    tracemalloc.start()
    wall = Wall(PolicyName.SELECTIVE, settings)
    for tenant, user, keys in traffic:
        wall.place(scope(tenant, user), keys, 0)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()

    assert wall.selective.counts.refused_entries > 0
    charged = wall.selective.ledger.charged_bytes
    assert used <= charged <= settings.max_tenants * settings.tenant_bytes


def test_a_flood_uses_up_only_the_flooders_share_and_makes_the_ledger_forget_nothing():
    world = World("selective", tenant_bytes=room_for(3))
    world.send(scope("a"), "before")
    for junk in range(30):
        world.send(scope("flooder"), [junk])
    world.send(scope("b"), "after")

    prompts = ["before", "after", [0], [29]]
    assert [world.send(scope("c"), prompt) for prompt in prompts] == [6, 5, 1, 0]


def test_a_full_ledger_still_flags():
    world = World("selective", max_tenants=1, tenant_bytes=room_for(1))
    world.send(scope("victim"), "ts")

    assert [world.send(scope("prober"), guess) for guess in ("tx", "ts")] == [1, 1]


def test_selective_charges_right_and_wrong_guesses_alike():
    def balance(guess):
        world = World("selective")
        world.send(scope("victim"), "tsq")
        for prompt in ("tx", f"t{guess}q", f"t{guess}q", f"t{guess}qr"):
            world.send(scope("prober"), prompt)
        return world.selective.ledger.balances[scope("prober").sender]

    assert balance("s") == balance("w")


def test_claims_end_with_the_window_and_own_blocks_do_not():
    world = World("selective")
    world.send(scope("a"), "prompt")
    world.now += 3.5 * WINDOW

    assert world.send(scope("reader", sharing=Sharing.READ), "prompt") == 0
    assert world.send(scope("a"), "prompt") == len("prompt")
    world.now += 0.4 * WINDOW
    assert world.send(scope("b"), "prompt") == len("prompt")
    world.now += 0.2 * WINDOW
    assert world.send(scope("c"), "prompt") == 0


def test_an_ended_window_is_freed_over_the_next_requests():
    world = World("selective")
    for tenant in range(500):
        world.send(scope(str(tenant)), [tenant])
    ledger = world.selective.ledger
    tables = ledger.balances, ledger.claims.by_first_block, ledger.paid.by_first_block
    world.now += WINDOW

    world.send(scope("a"), "x")
    assert any(tables)
    for _ in range(20):
        world.send(scope("a"), "x")
    assert not any(tables)


@pytest.mark.parametrize("entries", range(1, 7))
def test_a_right_guess_at_a_colleagues_secret_saves_no_ledger_space(entries):
    """The prober reads its balance off whether it can still come to own a marker."""

    def view(secret):
        world = World("selective", tenant_bytes=room_for(entries))
        world.send(scope("firm", "victim"), ["template", secret, "question"])
        for guess in ("wrong", "guess"):
            world.send(scope("firm", "prober"), ["template", guess, "question"])
        world.send(scope("firm", "prober"), ["marker"])
        return world.send(scope("reader", sharing=Sharing.READ), ["marker"])

    assert view("guess") == view("other") == (entries >= 4)

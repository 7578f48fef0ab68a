"""Replay works on segments. It must give what the same rules give block by block."""

import dataclasses
import random
import tempfile
from array import array
from collections import defaultdict

import pytest

from prefixwall.config.schema import Config
from prefixwall.core.rule import Action, PolicyName, Sharing
from prefixwall.lab.cache_model import CacheModel
from prefixwall.lab.strategies import chain
from prefixwall.replay import simulation
from prefixwall.replay.catalogue_model import Reviews
from prefixwall.replay.requests import Prompt, Request, Sender
from prefixwall.replay.scopes import Scopes
from prefixwall.replay.simulation import UNLIMITED_LEDGER, Conditions, Setup, Simulation
from prefixwall.replay.size_curve import SIZES
from prefixwall.replay.timeline import Timeline
from prefixwall.replay.wall import Wall


def random_requests(rng, count):
    prompts = [[]]
    for number in range(count):
        earlier = rng.choice(prompts[-12:] if rng.random() < 0.7 else prompts)
        kept = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])][:24]
        prompts.append(ids := kept + rng.choices(range(3), k=rng.choice([0, 0, 1, 3, 7])))
        sender = Sender(
            rng.choice("abcde"),
            user=rng.choice(["", "", "ann", "bob"]),
            common=rng.choice(["", "", "z"]),
            tenant_blocks=rng.choice([0, 0, 0, 2, 5]),
            namespace=rng.choice(["", "", "x", "y"]),
            sharing=rng.choices(list(Sharing), [1, 2, 12])[0],
            action=rng.choices(list(Action), [60, 1, 1])[0],
        )
        tokens = 4 * len(ids) + rng.randint(0, 1)
        preamble = rng.choice([None, rng.randint(0, len(ids))])
        prompt = Prompt(array("q", ids).tobytes(), 8, False, tokens, 4, preamble)
        yield Request(sender, prompt, number)


def block_by_block(requests, setup, conditions, cache_blocks):
    wall, cache, hits = Wall(setup.policy, conditions.settings), CacheModel(cache_blocks), []
    senders, approved, published, most_used = defaultdict(set), set(), [], 0
    for sender, prompt, now, *_ in requests:
        requester = conditions.scope_of(sender, conditions.scope).requester
        keys = chain(array("q", prompt.content))
        if setup.reviews and now % setup.reviews.every == 0:
            approved = {key for key, each in senders.items() if len(each) >= 3}
        preamble = prompt.preamble_blocks or 0
        for key in keys[:preamble] if requester.sharing is not Sharing.NONE else ():
            senders[key].add(requester.sender)
        if requester.action is Action.PUBLISH:
            published.append(keys)
        elif requester.action is Action.UNPUBLISH:
            published = [each for each in published if each != keys]
        public = sum(key in approved or any(key in each for each in published) for key in keys)
        placement = wall.place(requester, keys, now, preamble, public, sender.tenant_blocks)
        hits.append(cache.serve(requester.sender, keys, placement, max(prompt.tokens - 1, 0) // 4))
        if requester.sender in wall.selective.ledger.balances:
            used = (
                conditions.settings.tenant_bytes - wall.selective.ledger.balances[requester.sender]
            )
            most_used = max(most_used, used)
    return hits, (len(cache), most_used, wall.selective.counts.refused_entries)


@pytest.mark.parametrize("seed", range(40))
def test_segments_give_the_hits_and_charges_of_blocks(seed, monkeypatch):
    monkeypatch.setattr(simulation, "FORGET_EVERY", 7)
    rng = random.Random(seed)
    requests, preamble_only = list(random_requests(rng, 150)), rng.random() < 0.3
    settings = dataclasses.replace(
        UNLIMITED_LEDGER,
        window_seconds=rng.choice([60, 1000]),
        tenant_bytes=rng.choice([20_000, 10**9]),
    )
    conditions = Conditions(
        settings,
        rng.choice([None, 5, 30, 100]),
        scope_of=Scopes(Config(share="preamble" if preamble_only else "prompt"), {}, ()),
    )
    setups = [Setup(policy, reviews=rng.choice([None, Reviews(20)])) for policy in PolicyName]
    seen = defaultdict(list)

    with tempfile.TemporaryFile() as spool:
        run = Simulation(Timeline(requests, spool), setups, conditions, setups)
        run.run([lambda *_: [seen[s].append(run.outcomes[s].last_hit) for s in setups]])

    for setup, outcome in run.outcomes.items():
        hits, totals = block_by_block(requests, setup, conditions, conditions.cache_blocks)
        assert seen[setup] == [each.blocks for each in hits]
        assert outcome.between_tenants == sum(each.between_tenants for each in hits)
        assert (
            outcome.kv_blocks,
            outcome.ledger_bytes_per_tenant,
            outcome.ledger_refusals,
        ) == totals
        point = rng.randrange(7)
        hits, _ = block_by_block(requests, setup, conditions, int(SIZES[point]))
        assert outcome.curves[0].hits()[point] == sum(each.blocks for each in hits)


def test_the_curve_holds_over_many_slots():
    requests = list(random_requests(random.Random(0), 5000))
    setup, conditions = Setup(PolicyName.ISOLATE), Conditions()

    with tempfile.TemporaryFile() as spool:
        run = Simulation(Timeline(requests, spool), [setup], conditions, [setup])
        run.run()

    hits, _ = block_by_block(requests, setup, conditions, int(SIZES[11]))
    assert run.outcomes[setup].curves[0].hits()[11] == sum(each.blocks for each in hits)
    assert run.outcomes[setup].curves[0].hits()[11] < run.outcomes[setup].hit_blocks


def test_the_tree_gives_each_prompt_back_after_later_splits():
    requests = list(random_requests(random.Random(1), 200))

    with tempfile.TemporaryFile() as spool:
        timeline = Timeline(requests, spool)
        contents = [timeline.tree.content(step.last_segment)[1] for step in timeline]

    assert contents == [request.prompt.content for request in requests]

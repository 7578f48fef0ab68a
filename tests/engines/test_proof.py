"""The start-up proofs, on modelled faults and on vLLM's own scheduler."""

import asyncio
import hashlib
import os

import pytest

from prefixwall.core.rule import PolicyName
from prefixwall.engines.proof import NoCachingError, prove_isolation
from prefixwall.engines.vllm.proofs import prove_with_stamps
from prefixwall.errors import PrefixWallError
from prefixwall.replay.wall import Wall
from testbed.servers import BLOCK, fresh_tokens
from tests.engines.tiered_cache import Tier, TieredCache

LEAK = "hit on another's prompt"
BLOCKS = [1, 16, 128, 256, 528, 1056, 2048, 2112]
LAYOUTS = [{}, {"junctions_only": True}, {"drops_last_block": True}]


def prove(cache, **known):
    asyncio.run(prove_isolation(cache, cache.context - 2, **known))


@pytest.mark.parametrize("policy", [PolicyName.SELECTIVE, PolicyName.ISOLATE])
@pytest.mark.parametrize("junctions_only", [False, True])
@pytest.mark.parametrize("block", [16, 528, 2112])
def test_a_second_tier_that_ignores_the_salt_is_found(block, junctions_only, policy):
    for context in (2560, 4096, 131072):
        for chunk in (c for c in (256, 512, 1000, 1024, 2048, 2100, 4096, 4224) if c < context):
            tiers = [Tier(size, junctions_only=junctions_only) for size in (block, chunk) * 2]
            prove(TieredCache(*tiers[:2], context=context), policy=policy)

            tiers[3].salted = False
            with pytest.raises(PrefixWallError, match=LEAK):
                prove(TieredCache(*tiers[2:], context=context), policy=policy)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("block", BLOCKS)
def test_a_single_tier_is_judged_at_any_block_size(block, layout):
    just_fits = max(64, block * (1 + layout.get("drops_last_block", 0)) + 4)
    for context in (just_fits, just_fits + block, 131072):
        for known in ({}, {"block_size": block, "one_tier": True}):
            prove(TieredCache(Tier(block, **layout), context=context), **known)
            with pytest.raises(PrefixWallError, match=LEAK):
                prove(TieredCache(Tier(block, False, **layout), context=context), **known)


def test_with_salts_even_a_shared_first_block_is_a_leak():
    own, common = Tier(16), Tier(16, salted=False)

    async def probe(salt, tokens):
        return max(own.serve(salt, tokens), common.serve(salt, tokens[:17]))

    with pytest.raises(PrefixWallError, match=LEAK):
        asyncio.run(prove_isolation(probe, 4000, PolicyName.ISOLATE))


def behind(policy, block):
    """A probe that runs the real policy over a cache that never evicts."""
    wall, stored = Wall(policy), set()

    async def probe(requester, tokens):
        ends = range(block, len(tokens) + 1, block)
        keys = [hashlib.sha256(bytes(tokens[:end])).digest() for end in ends]
        spans = wall.place(requester, keys, 0).spans(len(keys))
        blocks = [(space, key) for start, stop, space in spans for key in keys[start:stop]]
        found = [each in stored for each in blocks[: (len(tokens) - 1) // block]]
        stored.update(blocks)
        return [*found, False].index(False) * block

    return probe


@pytest.mark.parametrize("block", [16, 528, 1056])
def test_every_policy_but_open_passes(block):
    for policy in (PolicyName.ISOLATE, PolicyName.SELECTIVE):
        exact = {"block_size": block, "policy": policy}
        probe = behind(policy, block)
        for known in ({}, exact, exact | {"one_tier": True}):
            asyncio.run(prove_isolation(probe, 4094, **known))
    with pytest.raises(PrefixWallError, match=LEAK):
        asyncio.run(prove_isolation(behind(PolicyName.OPEN, block), 4094))


def test_a_context_that_is_short_for_its_blocks_gets_the_true_reason():
    asyncio.run(prove_isolation(behind(PolicyName.ISOLATE, 1056), 2046))

    with pytest.raises(PrefixWallError, match=r"one block of 1056 tokens.*selective"):
        asyncio.run(prove_isolation(behind(PolicyName.SELECTIVE, 1056), 2046))
    with pytest.raises(NoCachingError, match=r"No block of 2048 tokens.*--max-model-len"):
        prove(TieredCache(Tier(2048), context=2048), block_size=2048)
    with pytest.raises(NoCachingError, match=r"up to 2045 tokens.*blocks must be shorter"):
        prove(TieredCache(Tier(2048), context=2048))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("block", [*BLOCKS, 8448])
@pytest.mark.parametrize("policy", [PolicyName.ISOLATE, PolicyName.OPEN])
def test_the_forged_stamp_proof_can_fail_at_any_block_size(block, layout, policy):
    cache = TieredCache(Tier(block, **layout))

    async def never_hits(_, tokens):
        return await cache(os.urandom(16), tokens)

    def prove(send_valid, send_forged):
        asyncio.run(prove_with_stamps(send_valid, send_forged, cache.context - 2, policy))

    prove(cache, never_hits)
    # If it takes a stamp for a salt, valid ones never hit, since no two of them are equal.
    for send_valid in (cache, never_hits):
        with pytest.raises(PrefixWallError, match="does not check stamps"):
            prove(send_valid, cache)


def test_only_open_may_start_on_an_engine_that_never_hits():
    async def never_hits(_, tokens):
        return 0

    asyncio.run(prove_with_stamps(never_hits, never_hits, 4094, PolicyName.OPEN))
    with pytest.raises(NoCachingError):
        asyncio.run(prove_with_stamps(never_hits, never_hits, 4094, PolicyName.ISOLATE))


@pytest.mark.parametrize(
    ("block", "known", "most_tokens"),
    [
        (32, {"block_size": 32, "one_tier": True}, 200),
        (2112, {"block_size": 2112, "one_tier": True}, 11000),
        (32, {}, 8600),
        (128, {}, 9000),
        (2112, {}, 32000),
    ],
)
def test_the_cost_is_as_documented(block, known, most_tokens):
    cache = TieredCache(Tier(block))

    prove(cache, **known)

    assert cache.computed_tokens <= most_tokens


@pytest.mark.engine("one-block")
def test_a_real_engine_with_room_for_one_block_starts_and_isolates(server):
    (victim, prober), prompt = server.tenants(2), fresh_tokens(40)

    hits = [server.hit(key, prompt) * BLOCK for key in (victim, victim, prober)]

    assert hits == [0, 1056, 0]

"""From a request to a namespace for each block, and from there to stored keys."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixwall.core.block_keys import BlockKeyCipher
from prefixwall.core.rule import PUBLIC, Action, Placement, PolicyName, Sharing, decide, place
from prefixwall.lab.strategies import chain
from tests.core.worlds import WINDOW, World, scope

CIPHER = BlockKeyCipher(b"key")
NAMESPACES = [PUBLIC, scope("a").namespace, scope("b").namespace]


def namespaces(placement, blocks):
    return [name for start, stop, name in placement.spans(blocks) for _ in range(start, stop)]


@pytest.mark.parametrize("policy", PolicyName)
@pytest.mark.parametrize(("sharing", "hit"), [("full", 3), ("read", 3), ("none", 0)])
def test_approved_prefixes_outlive_windows_for_those_who_may_read(policy, sharing, hit):
    world = World(policy)
    world.approved = ["abcd"]
    world.send(scope("first", sharing=Sharing.READ), "abcd")
    world.now += 2 * WINDOW

    assert world.send(scope("tenant", sharing=Sharing(sharing)), "abcx") == hit


def test_what_follows_an_approved_prefix_is_private():
    world = World("isolate")
    world.approved = ["ab"]
    world.send(scope("victim"), "abs")

    assert world.send(scope("prober"), "abs") == 2
    assert world.send(scope("victim"), "abs") == 3


def test_a_private_tail_survives_its_prefix_being_approved():
    world = World("isolate")
    world.send(scope("a"), "ssaa")
    world.approved = ["ss"]
    world.send(scope("b"), "ss")

    assert world.send(scope("a"), "ssaa") == 4


@pytest.mark.parametrize("policy", PolicyName)
def test_a_tenant_that_shares_nothing_neither_gives_nor_takes(policy):
    world = World(policy)
    for tenant in "abc":
        world.send(scope(tenant, sharing=Sharing.NONE), "mine")
        world.send(scope(f"open {tenant}"), "ours")

    assert world.send(scope("prober"), "mine") == 0
    assert world.send(scope("a", sharing=Sharing.NONE), "ours") == 0


@given(
    st.sampled_from(PolicyName),
    st.sampled_from(Sharing),
    st.sampled_from(Action),
    st.booleans(),
    st.integers(0, 200),
    st.sampled_from([1, 8, 16, 24, 128]),
)
def test_only_open_makes_public_a_token_past_the_boundary(
    policy, sharing, action, may_be_denied, approved, block_tokens
):
    requester = scope("a", sharing=sharing)._replace(action=action)
    stamp = decide(requester, policy, approved, may_be_denied)

    by_block = namespaces(place(stamp, block_tokens), 210)

    takes_part = sharing != "none" and action == "serve" and not may_be_denied
    assert stamp.policy == (policy if takes_part else "isolate")
    assert stamp.public_tokens == (0 if sharing == "none" else approved)
    for number, namespace in enumerate(by_block, 1):
        is_public = number * block_tokens <= stamp.public_tokens or stamp.policy == "open"
        assert namespace == (PUBLIC if is_public else requester.namespace)


@given(
    st.sampled_from(Sharing),
    st.booleans(),
    st.tuples(*[st.integers(0, 100)] * 3),
    st.sampled_from([1, 8, 16, 24]),
)
def test_a_block_is_common_only_if_all_of_it_is_preamble_or_approved_for_the_tenant(
    sharing, shares_preamble, boundaries, block_tokens
):
    (approved, preamble, for_tenant), common = boundaries, scope("a", "common").namespace
    requester = scope("a", "ann", sharing)._replace(common=common, shares_preamble=shares_preamble)
    stamp = decide(requester, PolicyName.ISOLATE, approved, False, preamble, for_tenant)

    for number, namespace in enumerate(namespaces(place(stamp, block_tokens), 110), 1):
        end = number * block_tokens
        if end <= approved and sharing != "none":
            assert namespace == PUBLIC
        elif end <= for_tenant or (end <= preamble and shares_preamble):
            assert namespace == common
        else:
            assert namespace == requester.namespace


@pytest.mark.parametrize("policy", PolicyName)
def test_no_policy_lends_what_is_approved_for_one_tenant(policy):
    requester = scope("a")._replace(common=scope("a", "common").namespace)

    assert decide(requester, policy, 0, False, tenant_tokens=32).policy == "isolate"


@given(
    st.dictionaries(st.integers(1, 12), st.sampled_from(NAMESPACES), max_size=4),
    st.sampled_from(NAMESPACES),
    st.integers(0, 10),
    st.sampled_from([16, 32]),
)
def test_each_block_is_sealed_by_itself_in_the_namespace_of_its_span(grants, rest, blocks, size):
    placement = Placement(sorted(grants.items()), rest)
    keys = [key[:size] for key in chain(range(blocks))]

    by_block = zip(namespaces(placement, blocks), keys, strict=True)
    one_by_one = [BlockKeyCipher(b"key").seal(name, [key])[0] for name, key in by_block]

    assert CIPHER.seal_prompt(placement, keys) == one_by_one
    assert [len(key) for key in one_by_one] == [size] * blocks


def test_a_stored_key_depends_on_the_secret_the_namespace_and_the_content():
    ciphers, keys = (CIPHER, BlockKeyCipher(b"other")), chain("ab")

    stored = {key for each in ciphers for name in NAMESPACES for key in each.seal(name, keys)}

    assert len(stored - set(keys)) == len(ciphers) * len(NAMESPACES) * len(keys)


def test_hashes_of_an_odd_length_are_refused_and_spoil_no_later_keys():
    before = CIPHER.seal(PUBLIC, chain("a"))

    with pytest.raises(ValueError, match="multiple of 16"):
        CIPHER.seal(PUBLIC, [bytes(20)])

    assert CIPHER.seal(PUBLIC, chain("a")) == before

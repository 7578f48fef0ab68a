"""From a placement to SGLang's identities, and on to a scheduler. None of this needs SGLang."""

from types import SimpleNamespace

import msgspec
import pytest

from prefixwall.core.block_keys import BlockKeyCipher
from prefixwall.core.rule import PUBLIC, Placement, Requester, Sharing, Stamp
from prefixwall.engines.sglang.identities import (
    BLOCK_TOKENS,
    Identities,
    content_keys,
    identities_of,
    put_identities,
    read_identities,
)

OWN, LENDER = b"o" * 16, b"l" * 16
TOKENS = list(range(3 * BLOCK_TOKENS + 5))


def identities(*grants, own=OWN, rest=None, secret=b"secret", is_plain_text=True):
    """For a prompt of four blocks."""
    admission = SimpleNamespace(
        stamp=Stamp(Requester(own, b"sender", Sharing.FULL)),
        placement=Placement(grants, rest or own),
        blocks=4,
    )
    return identities_of(BlockKeyCipher(secret), admission, is_plain_text)


def identity(namespace, **options):
    ((_, found),) = identities(own=namespace, **options).starts
    return found


def request(custom_params=None, **fields):
    return SimpleNamespace(sampling_params=SimpleNamespace(custom_params=custom_params), **fields)


@pytest.mark.parametrize("changed", [0, BLOCK_TOKENS - 1, BLOCK_TOKENS, 3 * BLOCK_TOKENS])
def test_a_content_key_covers_its_block_and_all_before_it(changed):
    other = [*TOKENS[:changed], 999, *TOKENS[changed + 1 :]]

    pairs = zip(content_keys(TOKENS, ""), content_keys(other, ""), strict=True)

    assert [a == b for a, b in pairs] == [block < changed // BLOCK_TOKENS for block in range(3)]


def test_adapters_have_no_content_key_in_common():
    assert not set(content_keys(TOKENS, "")) & set(content_keys(TOKENS, "adapter"))


def test_an_identity_follows_from_its_namespace_and_the_secret():
    found = [identity(OWN), identity(OWN), identity(LENDER), identity(OWN, secret=b"other")]

    assert [each == found[0] for each in found] == [True, True, False, False]
    assert {len(each) for each in found} == {32}


@pytest.mark.parametrize(
    ("grants", "starts", "borrowed_blocks"),
    [
        ([], {0: OWN}, 0),
        ([(1, PUBLIC), (3, LENDER)], {0: PUBLIC, 1: LENDER, 3: OWN}, 3),
        pytest.param([(4, LENDER)], {0: LENDER, 4: OWN}, 4, id="the tail stays private"),
        pytest.param([(1, LENDER), (2, LENDER), (3, OWN)], {0: LENDER, 2: OWN}, 2, id="joined"),
        pytest.param([(1, OWN), (2, LENDER)], {0: OWN, 1: LENDER, 2: OWN}, 2, id="own first"),
    ],
)
def test_each_stretch_starts_with_its_namespaces_identity(grants, starts, borrowed_blocks):
    found = identities(*grants)

    assert found.starts == tuple((at * BLOCK_TOKENS, identity(name)) for at, name in starts.items())
    assert found.borrowed_tokens == borrowed_blocks * BLOCK_TOKENS


def test_an_open_cache_has_one_identity_and_borrows_nothing():
    assert identities(rest=PUBLIC)[1:3] == (((0, identity(PUBLIC)),), 0)


def test_a_prompt_that_is_not_plain_text_has_only_its_scopes_salt():
    found = identities((4, PUBLIC), is_plain_text=False)

    assert found == Identities(identities().salt)
    assert found.salt != identities(own=LENDER).salt


def test_identities_reach_a_scheduler_in_place_of_any_that_the_client_sent():
    theirs, ours = request(), identities((2, LENDER))
    put_identities(theirs, identities(own=LENDER))
    sent = request(theirs.sampling_params.custom_params | {"other": 1}, cache_salt="chosen")

    put_identities(sent, ours)

    assert (read_identities(sent), sent.cache_salt) == (ours, ours.salt)
    assert sent.sampling_params.custom_params["other"] == 1


def test_a_request_without_identities_shares_with_no_other():
    first, second = read_identities(request()), read_identities(request())

    assert first.salt != second.salt
    assert not first.starts


def test_garbled_identities_are_not_read():
    with pytest.raises(msgspec.DecodeError):
        read_identities(request({"prefixwall": "[1]"}))

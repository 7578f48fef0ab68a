"""An engine believes only what the API half signed for this very request."""

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from prefixwall.core.rule import PUBLIC, Action, PolicyName, Sharing, Stamp
from prefixwall.core.settings import EngineSettings
from prefixwall.core.stamps import Stamper
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.lab.strategies import chain
from tests.core.worlds import scope

KEY, ID, MAC_DIGITS = b"key", "request-1", 32
STAMP = Stamp(scope("acme"), 16, "acme")
SIGNED = Stamper(KEY).sign(STAMP, ID)


def altered(**changes):
    """The signature of `STAMP`, on another stamp."""
    other = Stamper(KEY).sign(msgspec.structs.replace(STAMP, **changes), ID)
    return SIGNED[:MAC_DIGITS] + other[MAC_DIGITS:]


def namespaces_reached_twice(signed, request_id=ID):
    half = EngineHalf(EngineSettings(KEY, KEY), 16, 8)
    placements = [
        half.admit(half.stamper.verify(signed, request_id), chain("ab"), 33).placement
        for _ in range(2)
    ]
    first, second = ({name for *_, name in each.spans(3)} for each in placements)
    return first & second, half.stats().get("unstamped_requests", 0)


@pytest.mark.parametrize("request_id", [ID, "", 'i"d\n', "lörä\ud800"])
def test_a_stamp_arrives_whole(request_id):
    requester = scope("a", sharing=Sharing.READ, share="preamble")._replace(action=Action.PUBLISH)
    full = Stamp(requester, 32, "ä", 'i"d\n', "entry", True, True, True, PolicyName.OPEN, 48)

    for stamp in (full, Stamp(scope("a"))):
        assert Stamper(KEY).verify(Stamper(KEY).sign(stamp, request_id), request_id) == stamp


def test_a_true_stamp_reaches_the_public_blocks_and_its_own():
    assert namespaces_reached_twice(altered()) == ({PUBLIC, STAMP.requester.namespace}, 0)


@pytest.mark.parametrize(
    ("signed", "request_id"),
    [
        pytest.param(altered(public_tokens=32), ID, id="boundary"),
        pytest.param(altered(preamble_tokens=32), ID, id="preamble"),
        pytest.param(altered(policy=PolicyName.OPEN), ID, id="policy"),
        pytest.param(altered(requester=scope("acme", "victim")), ID, id="namespace"),
        pytest.param(altered(self_test=True), ID, id="billing"),
        pytest.param(SIGNED, "request-2", id="request id"),
        pytest.param(SIGNED + ID[0], ID[1:], id="part of the id moved into the stamp"),
        pytest.param(Stamper(b"other").sign(STAMP, ID), ID, id="another key"),
        pytest.param(SIGNED[MAC_DIGITS:], ID, id="no signature"),
        pytest.param(STAMP.requester.salt, ID, id="a salt"),
        pytest.param(None, ID, id="none"),
    ],
)
def test_any_other_makes_the_request_private_and_is_counted(signed, request_id):
    assert Stamper(KEY).verify(signed, request_id) is None
    assert namespaces_reached_twice(signed, request_id) == (set(), 2)


@given(st.integers(0, len(SIGNED)), st.integers(0, len(SIGNED)), st.text(st.characters()))
@example(0, len(SIGNED), "")
@example(0, 1, "\ud800")
@example(40, 1, "\ud800")
def test_garbage_in_place_of_any_part_is_no_stamp_and_raises_nothing(start, length, garbage):
    signed = SIGNED[:start] + garbage + SIGNED[start + length :]

    assert Stamper(KEY).verify(signed, ID) == (STAMP if signed == SIGNED else None)


def test_neither_a_stamp_nor_the_settings_print_a_secret():
    assert repr(STAMP) == "Stamp(...)"
    assert "hidden" not in repr(EngineSettings(b"hidden", b"hidden"))

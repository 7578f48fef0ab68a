"""Limits on a body, and what a rewritten one keeps."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixwall.http import bodies, body_limits, guard
from prefixwall.http.refusals import RefusedError
from testbed.gateways import code_of
from tests.http.guarded_app import GuardedApp

PADDING = "x" * 300_000
TEXT = st.text('"\\[]{},: é\n')
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=12,
)


def measure(value):
    """Items, containers and depth, the slow way."""
    if not isinstance(value, list | dict):
        return 0, 0, 0
    inner = [measure(each) for each in (value.values() if isinstance(value, dict) else value)]
    items, containers, depths = zip((0, 0, 0), *inner, strict=True)
    return len(inner) + sum(items), 1 + sum(containers), 1 + max(depths)


@given(VALUES, st.sampled_from([None, 1]))
def test_each_limit_is_exact_whatever_the_strings_hold(value, indent):
    text = json.dumps({"a": value}, indent=indent, ensure_ascii=False)
    limits = ("MAX_ITEMS", "MAX_CONTAINERS", "MAX_DEPTH")

    for name, size in zip(limits, measure({"a": value}), strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(body_limits, name, size)
            body_limits.check_shape(text)
            patch.setattr(body_limits, name, size - 1)
            with pytest.raises(RefusedError, match=f"{size - 1:,}"):
                body_limits.check_shape(text)


@pytest.mark.parametrize(
    ("item", "count", "expected"),
    [
        ("1", 2_000_000, (413, "too_many_items")),
        ("[]", 200_000, (413, "too_many_items")),
        ("[" * 127 + "]" * 127, 1, (400, "invalid_json")),
        ("1e999", 1, (400, "invalid_json")),
        ("9" * 5000, 1, (400, "invalid_json")),
    ],
    ids=["items", "containers", "depth", "float", "integer"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_body_over_a_limit_is_refused(item, count, expected, encoding):
    # In UTF-16, one byte of this name is a quote.
    guarded, text = GuardedApp(), f'{{"Ģ": [{",".join([item] * count)}]}}'

    assert code_of(guarded.post(content=text.encode(encoding))) == expected
    assert not guarded.reached


@pytest.mark.parametrize(
    "build",
    [
        lambda: {"prompt": [100_000] * 2**20},
        lambda: {"input": [[7] * 512] * 2048},
        lambda: {"tools": [{"properties": {str(n): {"enum": [1]} for n in range(50)}}] * 500},
        lambda: {"prompt": "[{," * 2**20},
    ],
    ids=["long prompt", "batch", "tools", "brackets in text"],
)
def test_large_bodies_that_users_send_pass_as_they_came(build):
    raw = json.dumps(build()).encode()

    assert GuardedApp().post(content=raw).content == raw


def test_a_large_body_is_isolated_like_a_small_one_under_each_config():
    guarded, body = (
        GuardedApp(salt_only=True),
        {"user": "ann", "cache_salt": "mine", "priority": -1},
    )
    salts = set()

    for secret, allowed in ((b"s" * 32, ["priority"]), (b"t" * 32, [])):
        guarded.configure(secret, allow_fields=allowed)
        for key in ("acme", "app"):
            small, large = (guarded.post(key, json=body | {"x": pad}) for pad in ("", PADDING))
            assert large.json() == small.json() | {"x": PADDING}
            assert large.headers["salt"] == small.headers["salt"] == large.json()["cache_salt"]
            salts.add(large.headers["salt"])
    assert len(salts) == 4


@pytest.mark.parametrize("is_long", [False, True])
def test_others_get_a_turn_after_each_long_step_of_work_on_a_body(monkeypatch, is_long):
    steps, events = ["checked_text", "parse_text", "encode_body"], []

    def noting(name, step):
        def run(*arguments):
            events.append(name)
            asyncio.get_running_loop().call_soon(events.append, "another")
            return step(*arguments)

        return run

    for name in steps:
        monkeypatch.setattr(bodies, name, noting(name, getattr(bodies, name)))
    monkeypatch.setattr(guard, "_LONG_STEP_SECONDS", -1 if is_long else 3600)

    assert GuardedApp().post(json={"priority": 1}).is_success
    assert events[:5:2] == steps if is_long else events[:3] == steps


@pytest.mark.parametrize(
    "value",
    [
        '"Привет, 世界 😀"',
        r'"\ud83d and \\\udc00"',
        r'"\u0000\n\\u0041"',
        "[NaN,Infinity,-Infinity,-0.0,0.1]",
        "9" * 4000,
    ],
    ids=["text", "lone surrogates", "escapes", "floats", "integer"],
)
def test_rewriting_keeps_each_value_and_its_size(value):
    echo = GuardedApp().post(content=f'{{"priority":1,"x":{value}}}'.encode())

    assert echo.content == f'{{"x":{value}}}'.encode()


@pytest.mark.parametrize("route", ["POST /v1/completions", "POST /v1/responses", "POST /tokenize"])
@pytest.mark.parametrize("request_id", ["x" * 513, "resp_" + PADDING, ["x"]], ids=len)
def test_a_long_request_id_in_the_body_is_refused(route, request_id):
    refusal = GuardedApp().request(route, json={"request_id": request_id})

    assert code_of(refusal) == (400, "invalid_value")
    assert "request_id must be a string of at most 512 characters" in refusal.text


@pytest.mark.parametrize("key", ["acme", "root"])
@pytest.mark.parametrize("route", ["POST /v1/completions", "POST /v1/audio/transcriptions"])
def test_a_long_request_id_in_the_header_is_refused(route, key):
    def send(length):
        return GuardedApp().request(route, key, {"x-request-id": "x" * length}, json=body)

    body = {"request_id": "x" * 512}

    assert send(512).json() == body
    assert code_of(send(513)) == (400, "invalid_value")

"""What clients get for one model, for a wrong URL, and in a browser."""

from urllib.parse import quote

import pytest

from testbed.gateways import code_of
from tests.http.guarded_app import MODELS, ORIGIN, GuardedApp


@pytest.mark.parametrize("root", ["", "/llm"])
@pytest.mark.parametrize("model", MODELS)
def test_one_model_is_answered_from_the_list(model, root):
    guarded = GuardedApp(root_path=root)

    for key in ("acme", "edge", "root"):
        found = guarded.request(f"GET {root}/v1/models/{quote(model, safe='')}", key)
        assert found.json() == {"id": model, "created": 86400, "parent": None}
    assert set(guarded.reached) == {f"GET {root}/v1/models"}


def test_anthropic_clients_get_their_own_fields_of_a_model():
    found = GuardedApp().request(
        "GET /v1/models/org/model", headers={"anthropic-version": "2023-06-01"}
    )

    assert found.json()["type"] == "model"
    assert found.json()["display_name"] == "org/model"
    assert found.json()["created_at"] == "1970-01-02T00:00:00+00:00"


def test_a_model_needs_a_key_and_must_exist():
    guarded = GuardedApp()

    assert guarded.request("GET /v1/models/plain", None).status_code == 401
    for name in ("org", "org/model/x", "plain%0A"):
        assert code_of(guarded.request(f"GET /v1/models/{name}")) == (404, "model_not_found")
    assert set(guarded.reached) == {"GET /v1/models"}


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("POST /chat/completions", 404),
        ("POST /v1/v1/messages", 404),
        ("GET /", 404),
        ("GET /v1/models/..%2F..%2Fmetrics", 404),
        ("DELETE /v1/models/plain", 404),
        ("GET /v1/completions", 405),
        ("POST /sleep", 403),
        ("POST /sleep/", 403),
        ("GET /sleep", 403),
        ("GET /metrics", 403),
        ("GET /metrics/more", 403),
        ("GET /prefixwall/status", 403),
        ("POST /prefixwall/purge", 403),
    ],
)
@pytest.mark.parametrize("root", ["", "/llm"])
def test_wrong_urls_are_told_from_closed_ones_and_neither_gets_through(route, status, root):
    guarded, route = GuardedApp(root_path=root), route.replace(" ", f" {root}")

    refusal = guarded.request(route)

    assert refusal.status_code == status
    assert ("operator key" in refusal.text) == (status == 403)
    assert refusal.headers.get("allow") == ("POST" if status == 405 else None)
    assert guarded.request(route, None).status_code == 401
    assert not guarded.reached


def test_a_trailing_slash_is_served_and_isolated_as_the_route_itself():
    guarded = GuardedApp(salt_only=True)

    slashed = guarded.request("POST /v1/completions/", json={"priority": -1})

    assert slashed.json() == guarded.post(json={}).json() == {"cache_salt": slashed.headers["salt"]}
    assert len(guarded.request("GET /v1/models/").json()["data"]) == len(MODELS)
    assert code_of(guarded.request("POST /v1/audio/transcriptions/")) == (403, "route_unprotected")


@pytest.mark.parametrize(
    ("route", "key", "status"),
    [
        ("POST /v1/completions", None, 401),
        ("POST /v1/completions", "acme", 400),
        ("POST /sleep", "acme", 403),
        ("POST /chat/completions", "acme", 404),
        ("GET /v1/models/none", "acme", 404),
        ("GET /v1/models/plain", "acme", 200),
    ],
)
def test_a_browser_may_read_the_answer_only_from_an_allowed_origin(route, key, status):
    guarded, (method, path) = GuardedApp(), route.split()

    for origin, allowed in ((ORIGIN, [ORIGIN]), ("https://other.example", [])):
        asking = {"origin": origin, "access-control-request-method": method}
        assert guarded.request(f"OPTIONS {path}", None, asking).is_success == bool(allowed)
        answer = guarded.request(route, key, {"origin": origin})
        assert answer.status_code == status
        assert answer.headers.get_list("access-control-allow-origin") == allowed
        assert answer.headers["access-control-allow-credentials"] == "true"
    assert not any("/sleep" in route for route in guarded.reached)

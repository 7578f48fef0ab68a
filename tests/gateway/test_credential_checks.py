"""What tenants and the operator learn when the upstream refuses the gateway itself."""

import re
import time
from types import SimpleNamespace

import pytest
from starlette.responses import JSONResponse

from prefixwall.config.keys import digest
from prefixwall.http import passes
from prefixwall.http.refusals import RefusedError
from prefixwall.tenants import following
from prefixwall.tenants.directory import Directory
from testbed.gateways import HTTP, UPSTREAM_KEY, code_of, gateway, mocking, wait_for, write_config
from tests.gateway.test_routed import ROUTED, Fleet
from tests.gateway.test_startup import TENANTS, refusal

UNAVAILABLE = (503, "upstream_unavailable")
CHAT = {"model": "gpt-6-sol", "messages": [{"role": "user", "content": "Hi"}]}
OWN_KEY = "sk-own-0123456789abcdefghij"


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(following, "_RECHECK_SECONDS", 0.02)
    monkeypatch.setattr(following, "_LONGEST_RETRY_SECONDS", 0.02)


@pytest.fixture
def replica_clock(monkeypatch):
    clock = SimpleNamespace(error=0, monotonic=time.monotonic)
    clock.time = lambda: time.time() + clock.error
    monkeypatch.setattr(passes, "time", clock)
    return clock


class CheckingFleet(Fleet):
    """Checks passes as a replica does, except for the routing keys in `elsewhere`."""

    def __init__(self):
        super().__init__()
        self.spent, self.key, self.elsewhere = passes.SpentPasses(), UPSTREAM_KEY, set()

    async def __call__(self, request, body):
        if request.method == "POST" and request.headers["x-session-id"] not in self.elsewhere:
            try:
                pass_ = passes.unseal(passes.carried_by(request.headers), [digest(self.key)])
                self.spent.spend(pass_, False)
            except RefusedError as refused:
                return refused.send
        return await super().__call__(request, body)


def problems(wall):
    return " ".join(wall.status()["problems"])


def is_broken(wall):
    return "prefixwall_config_broken 1.0" in wall.request("GET", "/metrics", "operator").text


def wait_for_a_whole_check(wall, upstream, provoke):
    """An account is checked once at a time, so a second check shows that the first has ended."""
    sent, before = 0, len(upstream.requests)
    while len(upstream.requests) < before + sent + 2:
        provoke()
        sent += 1
        assert problems(wall) == ""


@pytest.mark.parametrize(
    ("error", "key", "said"),
    [
        (3600, UPSTREAM_KEY, r"clock is about 360\d s ahead of the gateway's"),
        (-100, UPSTREAM_KEY, r"clock is about (100|9\d) s behind the gateway's"),
        (0, "another", "no gateway key in force"),
    ],
)
def test_one_refusing_replica_shows_until_it_is_mended(
    tmp_path, replica_clock, monkeypatch, error, key, said
):
    logged, fleet = [], CheckingFleet()
    monkeypatch.setattr(following.logger, "error", lambda _, text: logged.append(text))
    config = write_config(tmp_path, {"acme": {}, "other": {}}, ROUTED)
    with mocking(fleet) as router, gateway(router.url, "vllm", *config) as wall:
        wall.wait_for_config()
        assert wall.post("/v1/completions", "other", prompt="a").is_success
        fleet.elsewhere.add(router.last.headers["x-session-id"])

        replica_clock.error, fleet.key = error, key
        reply = wall.post("/v1/completions", "acme", prompt="a")
        assert code_of(reply) == UNAVAILABLE
        assert not re.search("key|clock|pass", reply.text)
        wait_for(lambda: re.search(said, problems(wall)))
        assert re.search(said, " ".join(logged))

        assert wall.post("/v1/completions", "other", prompt="a").is_success
        seen = len(router.requests)
        wait_for(lambda: len(router.requests) > seen + 4)
        assert is_broken(wall)

        replica_clock.error, fleet.key = 0, UPSTREAM_KEY
        wait_for(lambda: not is_broken(wall))
        assert wall.post("/v1/completions", "acme", prompt="a").is_success


def test_a_gateway_that_cannot_start_gives_the_difference(tmp_path, replica_clock):
    replica_clock.error = -7200
    with mocking(CheckingFleet()) as router:
        message = refusal(router.url, "vllm", write_config(tmp_path, TENANTS, ROUTED)[0])
    assert re.search(r"about 7\d{3} s behind the gateway's", message)


@pytest.fixture
def hosted(tmp_path):
    (tmp_path / "own.key").write_text(OWN_KEY)
    own = {"key_file": "own.key", "organization": "org-own"}
    settings = {"relay": False, "organization": "org-shared", "accounts": {"big": own}}
    config = write_config(tmp_path, {"acme": {}, "big": {}}, settings)
    with mocking(None) as api, gateway(api.url, "openai", *config) as wall:
        wall.wait_for_config()
        yield api, wall


@pytest.mark.parametrize(
    ("tenant", "key", "file", "table"),
    [
        ("acme", UPSTREAM_KEY, "upstream.key", "[upstream]"),
        ("big", OWN_KEY, "own.key", "[upstream.accounts.big]"),
    ],
)
def test_a_revoked_key_shows_through_an_outage_and_until_it_is_replaced(
    hosted, tenant, key, file, table
):
    (api, wall), status = hosted, 401

    async def answer(request, body):
        if request.headers["authorization"] != f"Bearer {key}":
            return JSONResponse({})
        return JSONResponse({"error": {"message": f"Wrong key: sk-***{key[-4:]}"}}, status)

    api.answer = answer
    reply = wall.post("/v1/chat/completions", tenant, **CHAT)
    assert code_of(reply) == UNAVAILABLE
    wait_for(lambda: table in problems(wall))
    assert key[-4:] not in reply.text + problems(wall)
    assert api.last.sent == {}

    status, seen = 500, len(api.requests)
    wait_for(lambda: len(api.requests) > seen + 2)
    assert table in problems(wall)

    (wall.config.parent / file).write_text("sk-new-0123456789abcdefghij")
    wall.config.write_text(wall.config.read_text() + "\n")
    wait_for(lambda: not problems(wall))


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("is_restricted", [False, True])
def test_a_refusal_that_a_tenant_provokes_is_no_problem(hosted, status, is_restricted):
    api, wall = hosted

    async def answer(request, body):
        if body:
            error = {"code": "expired_pass", "message": "its age is 900 s"}
            return JSONResponse({"error": error}, status)
        if is_restricted:
            return JSONResponse({"error": {"message": "Missing scopes: model.request"}}, status)
        return JSONResponse({}, 400)

    api.answer = answer
    wait_for_a_whole_check(wall, api, lambda: wall.post("/v1/chat/completions", "acme", **CHAT))


def test_only_the_readiness_check_fails_for_want_of_the_database(hosted, monkeypatch):
    def answers():
        replies = (HTTP.get(hosted[1].url + path) for path in ("/health", "/ping"))
        return [(reply.status_code, reply.text) for reply in replies]

    assert answers() == [(200, ""), (200, "")]
    monkeypatch.setattr(Directory, "readiness_fault", "The database cannot be read.")
    assert answers() == [(503, ""), (200, "")]

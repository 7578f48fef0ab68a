"""The gateway, a real router, and real vLLM servers with no kernels."""

import contextlib
import time

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.config.keys import Role
from prefixwall.errors import PrefixWallError
from prefixwall.http import passes
from prefixwall.http.passes import LIFETIME_SECONDS, prompt_digest
from prefixwall.http.usage_fields import cached_tokens
from prefixwall.lab.managed_server import ManagedServer
from scenarios.fleets import ROUTES, cached, replica, walled
from testbed import routers
from testbed.configs import add_key
from testbed.gateways import HTTP, code_of
from testbed.servers import fresh_text

pytestmark = [pytest.mark.engine("own"), pytest.mark.timeout(900)]

ROUTERS = {
    "vllm-router": (routers.vllm_router, {"routing": "tenant"}),
    "smg": (routers.smg, {"routing": "tenant", "routing_header": routers.SMG_HEADER}),
    "haproxy": (routers.haproxy, {"routing": "tenant"}),
}
each_router = pytest.mark.parametrize("name", ROUTERS)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Two of our servers with one config, and one of stock vLLM."""
    admin = ManagedServer(tmp_path_factory.mktemp("fleet"), 1)
    admin.gateway_key = add_key(admin.config, "edge", Role.GATEWAY)
    with contextlib.ExitStack() as stack:
        *admin.replicas, admin.stock = (
            stack.enter_context(replica(tmp_path_factory.mktemp("replica"), config)).url
            for config in (admin.config, admin.config, None)
        )
        admin.url = admin.replicas[0]
        yield admin


@contextlib.contextmanager
def chain(name, folder, urls, key, **settings):
    start, upstream = ROUTERS[name]
    with (
        start(folder, urls) as router,
        walled(folder, router.url, key, upstream | settings) as wall,
    ):
        wall.router = router.url
        yield wall


def leaks(wall, route):
    text = fresh_text(150)
    first, own, other = (cached(wall, route, each, text) for each in ("acme", "acme", "zenith"))
    assert first < 64
    assert own >= 128
    return other >= 64


@each_router
def test_each_route_keeps_tenants_apart_on_our_servers(fleet, tmp_path, name):
    # One replica, so that it is not the router that keeps them apart.
    with chain(name, tmp_path, fleet.replicas[:1], fleet.gateway_key) as wall:
        assert not any(leaks(wall, route) for route in ROUTES)
        fleet.configure(policy="open")
        try:
            assert all(leaks(wall, route) for route in ROUTES)
            with (
                pytest.raises(PrefixWallError, match="hit on another's prompt"),
                walled(tmp_path, wall.router, fleet.gateway_key, ROUTERS[name][1]),
            ):
                pass
        finally:
            fleet.configure(policy="isolate")

        assert wall.request("GET", "/v1/models", "acme").json()["data"][0]["id"] == SMALL_MODEL
        for route, body in ROUTES.items():
            stream = wall.post(route, "acme", model=SMALL_MODEL, stream=True, **body("Hello"))
            assert stream.status_code == 200
            assert "data: " in stream.text

        made = wall.post("/v1/responses", "acme", model=SMALL_MODEL, input="a", max_output_tokens=1)
        stored = made.json()["id"]
        follow = {"model": SMALL_MODEL, "input": "b", "max_output_tokens": 1}
        assert wall.post("/v1/responses", "acme", previous_response_id=stored, **follow).is_success
        theirs = wall.post("/v1/responses", "zenith", previous_response_id=stored, **follow)
        assert theirs.status_code == 404
        assert wall.request("GET", f"/v1/responses/{stored}", "zenith").status_code == 404
        # smg looks only in a store of its own.
        mine = wall.request("GET", f"/v1/responses/{stored}", "acme")
        assert mine.status_code == (404 if name == "smg" else 200)


@each_router
def test_only_routes_that_keep_the_salt_are_open_on_stock_vllm(fleet, tmp_path, name):
    with chain(name, tmp_path, [fleet.stock], None) as wall:
        closed = ["/v1/embeddings", "/v1/rerank", *["/v1/responses"] * (name == "smg")]
        for route in closed:
            assert code_of(wall.post(route, "acme", input="a")) == (403, "route_unprotected")
        for route in ROUTES.keys() - closed:
            assert not leaks(wall, route)
            body = {"model": SMALL_MODEL, **ROUTES[route](fresh_text(150))}
            unprotected = [HTTP.post(wall.router + route, json=body) for _ in range(2)]
            assert cached_tokens(unprotected[1].json()) >= 128


@each_router
def test_the_proof_holds_on_two_replicas_and_finds_a_stock_one(fleet, tmp_path, name):
    with chain(name, tmp_path, fleet.replicas, fleet.gateway_key) as wall:
        assert cached(wall, "/v1/completions", "acme", fresh_text(150)) == 0
    with (
        pytest.raises(PrefixWallError, match="some are not"),
        chain(name, tmp_path, [fleet.replicas[0], fleet.stock], fleet.gateway_key),
    ):
        pass


def test_a_stock_replica_that_joins_later_answers_no_tenant(fleet, tmp_path):
    with chain("vllm-router", tmp_path, fleet.replicas[:1], fleet.gateway_key) as wall:
        for action, url in (("add", fleet.stock), ("remove", fleet.replicas[0])):
            HTTP.post(f"{wall.router}/{action}_worker", params={"url": url}).raise_for_status()
        reply = wall.post("/v1/completions", "acme", model=SMALL_MODEL, prompt="a", max_tokens=1)
        assert code_of(reply) == (502, "upstream_failed")


@pytest.mark.parametrize("policy", ["round_robin", "consistent_hash"])
def test_a_router_that_ignores_the_routing_key_is_refused(fleet, tmp_path, policy):
    upstream = {"routing_header": "x-that-no-router-reads"}

    def start_often():
        # Hashing the text finds the same replica half of the time, so one start may get lucky.
        for _ in range(6):
            with walled(tmp_path, router.url, fleet.gateway_key, upstream):
                pass

    with (
        routers.vllm_router(tmp_path, fleet.replicas, policy) as router,
        pytest.raises(PrefixWallError, match="same replica"),
    ):
        start_often()


@pytest.mark.parametrize("name", ["vllm-router", "smg"])
def test_a_router_that_the_config_does_not_name_is_pointed_out(fleet, tmp_path, name):
    with (
        ROUTERS[name][0](tmp_path, fleet.replicas) as router,
        pytest.raises(PrefixWallError, match="is a router, so set `routing`"),
        walled(tmp_path, router.url, fleet.gateway_key, {}),
    ):
        pass


def test_embeddings_close_behind_a_router_that_the_config_does_not_name(fleet, tmp_path):
    with (
        routers.vllm_router(tmp_path, [fleet.stock]) as router,
        walled(tmp_path, router.url, None, {}) as wall,
    ):
        assert not leaks(wall, "/v1/completions")
        assert code_of(wall.post("/v1/embeddings", "acme", input="a")) == (403, "route_unprotected")


@each_router
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/responses"])
def test_bad_passes_are_refused(fleet, tmp_path, name, route):
    def sealed(key=fleet.gateway_key, age=0):
        digest = prompt_digest(ROUTES[route]("Hello"))
        return passes.seal(
            key, passes.Claims("acme", {}, f"POST {route}", digest, time.time() - age)
        )

    def send(token, text="Hello"):
        body = {"model": SMALL_MODEL, **ROUTES[route](text)}
        return HTTP.post(router.url + route, json=body, headers=passes.carriers(token))

    with ROUTERS[name][0](tmp_path, fleet.replicas[:1]) as router:
        good = sealed()
        altered = good[:60] + ("B" if good[60] == "A" else "A") + good[61:]
        assert code_of(send(altered)) == (401, "invalid_pass")
        assert code_of(send(sealed(fleet.tenant_keys[0]))) == (401, "invalid_pass")
        assert code_of(send(sealed(age=LIFETIME_SECONDS + 1))) == (401, "expired_pass")
        assert code_of(send(sealed(), "A guess")) == (400, "altered_request")
        assert send(good).is_success
        assert code_of(send(good)) == (409, "pass_used")

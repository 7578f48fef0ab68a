"""A tenant's `share` on its way from the gateway to `prefixwall serve`, whose guard is real."""

import contextlib

import pytest
from starlette.responses import JSONResponse

from prefixwall.config.keys import digest
from prefixwall.core.rule import Sharing
from prefixwall.http.credentials import SCOPE_HEADER, SHARE_HEADER
from testbed.gateways import UPSTREAM_KEY, gateway, mocking, write_config
from tests.gateway.test_startup import Engine
from tests.http.guarded_app import GuardedApp

TENANTS = {
    "limited": {"share": "preamble"},
    "limited-reader": {"share": "preamble", "sharing": "read"},
    "limited-loner": {"share": "preamble", "sharing": "none"},
    "unlimited": {"share": "prompt"},
    "acme": {},
}
GATEWAYS = {"edge": {"keys": [digest(UPSTREAM_KEY)]}}
CLIENT_HEADERS = [
    {},
    *({SHARE_HEADER: value} for value in ("prompt", "", "preamble full")),
    {SCOPE_HEADER: f"full {'a' * 43} {'b' * 43}"},
]


class Server(Engine):
    """The real guard before a mock cache."""

    def __init__(self):
        super().__init__("0.32.0")
        self.guarded, self.headers = GuardedApp(gateways=GATEWAYS), {}

    async def __call__(self, request, body):
        path = request.url.path
        if path.startswith("/prefixwall/"):
            return JSONResponse({"error": {"code": "route_forbidden"}}, 403)
        if request.method == "POST":
            self.headers = dict(request.headers)
            reply = self.guarded.request(f"POST {path}", None, self.headers, content=request.raw)
            if not reply.is_success:
                return JSONResponse(reply.json(), reply.status_code)
            body["cache_salt"] = reply.headers["salt"]
        return await super().__call__(request, body)


@contextlib.contextmanager
def chained(folder):
    """The server, and a function that says what it makes of a request through the gateway."""
    server = Server()
    with (
        mocking(server) as mock,
        gateway(mock.url, "vllm", *write_config(folder, TENANTS, share="preamble")) as wall,
    ):

        def arrives_as(tenant, headers=None, **fields):
            assert wall.post("/v1/completions", tenant, headers, prompt=[1], **fields).is_success
            return server.guarded.requester

        yield server, arrives_as


def rules(requester):
    return requester.sharing, requester.preamble_only


def test_the_stricter_side_wins_whatever_the_client_sends(tmp_path):
    with chained(tmp_path) as (server, arrives_as):
        for headers in CLIENT_HEADERS:
            assert {name: rules(arrives_as(name, headers)) for name in TENANTS} == {
                "limited": (Sharing.FULL, True),
                "limited-reader": (Sharing.READ, True),
                "limited-loner": (Sharing.NONE, False),
                "unlimited": (Sharing.FULL, False),
                "acme": (Sharing.FULL, True),
            }
            assert arrives_as("limited", headers, cache_salt="mine").sharing is Sharing.NONE

        server.guarded.configure(gateways=GATEWAYS, share="preamble")
        assert rules(arrives_as("unlimited")) == (Sharing.FULL, True)
        server.guarded.configure(gateways=GATEWAYS, defaults={"sharing": "read"})
        assert rules(arrives_as("limited")) == (Sharing.READ, True)
        server.guarded.configure(gateways=GATEWAYS, defaults={"sharing": "none"})
        assert rules(arrives_as("limited")) == (Sharing.NONE, False)


def test_the_headers_give_the_sharing_level_and_the_share_apart(tmp_path):
    with chained(tmp_path) as (server, arrives_as):

        def sent(tenant):
            arrives_as(tenant)
            return server.headers[SCOPE_HEADER].split()[0], server.headers.get(SHARE_HEADER)

        assert sent("limited") == ("full", "preamble")
        assert sent("limited-reader") == ("read", "preamble")
        assert sent("limited-loner") == ("none", None)
        assert sent("unlimited") == ("full", None)


@pytest.mark.parametrize("headers", CLIENT_HEADERS)
def test_a_tenant_with_a_key_of_the_server_cannot_widen_its_share(headers):
    app = GuardedApp(share="preamble", defaults={"sharing": "read"})

    def arrives_as(key, headers):
        app.post(key, headers=headers, json={"prompt": "x"}).raise_for_status()
        return app.requester

    assert arrives_as("acme", headers) == arrives_as("acme", {})
    # Nor can one whose headers another gateway passes on.
    relayed = arrives_as("edge", headers | {"x-prefixwall-tenant": "guest"})
    assert rules(relayed) == (Sharing.READ, True)

"""One tenant's entries at a gateway, and `--for` before whatever does not know it."""

import json

import httpx
import pytest
from starlette.responses import JSONResponse

from prefixwall.approvals.entries import Owner
from prefixwall.gateway import publishing
from prefixwall.http import tenant_entries
from prefixwall.http.routes import for_tenant_path
from prefixwall.store import presence
from prefixwall.suggestions.review import Review
from testbed.catalogues import SECRET, FakeReplica, blocks, text_of
from testbed.gateways import code_of
from testbed.loopback import listening
from tests.commands import prefixwall
from tests.gateway.test_publishing import BODY, SYSTEM, announce, desk_before, measuring
from tests.gateway.test_routed import Fleet
from tests.gateway.test_routing_by_prefix import PRIVATE, PUBLIC, routed  # noqa: F401

OF_TOKEN = "https://login.example/../a#b/c%20d"


@pytest.fixture
def catalogue(tmp_path):
    with Review.open(url := f"sqlite:///{tmp_path}/prefixwall.db", SECRET) as opened:
        opened.url, opened.replica = url, FakeReplica(url, SECRET)
        yield opened


@pytest.fixture
def wall(tmp_path, catalogue):
    with desk_before(tmp_path, Fleet(), database=catalogue.url) as desk:
        desk.wall.wait_for_config()
        yield desk.wall
        assert desk.upstream.requests == []


@pytest.fixture
def run(tmp_path):
    def run(command, tenant, url, key="key"):
        (file := tmp_path / "body.json").write_text(json.dumps(BODY))
        result = prefixwall(command, file, "--for", tenant, "--url", url, "--key", key)
        return result.code, result.out + result.err

    return run


@pytest.mark.parametrize(
    ("tenant", "holder"), [("acme", "docs"), (OF_TOKEN, "docs"), ("acme~proxy", "operator")]
)
def test_the_commands_go_through_the_database(wall, catalogue, run, tenant, holder):
    asking = tenant, wall.url, wall.keys[holder]
    with measuring(catalogue, catalogue.replica.measure):
        code, output = run("publish", *asking)
    [entry] = catalogue.entries()
    assert (code, f"shared {entry.tokens} tokens" in output) == (0, True)
    assert ("no listed tenant" in output) is (tenant != "acme")
    assert entry.tenant == tenant.replace("b/c", "b%2Fc")
    assert catalogue.replica.match(SYSTEM).approved_tokens == 0
    listed = wall.request("GET", for_tenant_path(tenant, "/entries"), "operator").json()
    assert [each["id"] for each in listed["entries"]] == [entry.id]

    announce(catalogue, revision=0, silence=presence.SILENT_SECONDS + 1)
    for _ in range(2):
        code, output = run("unpublish", *asking)
        assert (code, "not confirmed by: server one" in output) == (2, True)
    announce(catalogue)
    assert "no such entry" in run("unpublish", *asking)[1]
    assert catalogue.entries() == []


@pytest.mark.parametrize("server", ["none", "stalled"])
def test_what_no_server_measures_is_not_added(wall, catalogue, monkeypatch, server):
    monkeypatch.setattr(tenant_entries, "_MEASURING_SECONDS", 0.1)
    if server == "stalled":
        announce(catalogue)
    refused = wall.post("/prefixwall/tenants/acme/entries", "operator", request=BODY)
    assert (code_of(refused), catalogue.entries()) == ((503, "unmeasured"), [])


def test_only_staff_may_call_it_and_openapi_describes_it(wall, catalogue, run):
    path = "/prefixwall/tenants/acme/entries"
    with measuring(catalogue, catalogue.replica.measure):
        assert "--role publisher" in run("publish", "acme", wall.url, wall.keys["acme"])[1]
        assert wall.request("GET", path, "docs").status_code == 403
    assert catalogue.entries() == []
    paths = wall.request("GET", "/prefixwall/openapi.json", "operator").json()["paths"]
    assert paths[path.replace("acme", "{name}")].keys() == {"get", "post"}


def test_with_no_database_it_is_passed_to_the_one_server(tmp_path, run, monkeypatch):
    # The mock passes only for a router, behind which there must be a database.
    monkeypatch.setattr(publishing, "_replicas_database", lambda *_: None)
    fleet, added = Fleet(), {"unconfirmed": [], "entries": [{"tokens": 48}]}

    async def server(request, body):
        if request.url.path.startswith("/prefixwall/tenants/"):
            return JSONResponse(added | {"tenant": "https://a/../b#c"}, 201)
        return await fleet(request, body)

    with desk_before(tmp_path, server) as desk:
        key = desk.wall.keys["docs"]
        assert "shared 48 tokens" in run("publish", "https://a/../b#c", desk.wall.url, key)[1]

    sent = desk.upstream.last
    assert sent.scope["raw_path"] == b"/prefixwall/tenants/https%3A%2F%2Fa%2F..%2Fb%23c/entries"
    assert (json.loads(sent.raw), sent.headers["authorization"]) == (
        {"request": BODY},
        f"Bearer {key}",
    )


@pytest.mark.parametrize(
    "answer",
    [
        httpx.Response(403, json={"error": {"code": "route_forbidden", "message": "Operators."}}),
        httpx.Response(404, json={"detail": "Not Found"}),
        httpx.Response(200, json={"choices": []}),
        httpx.Response(200, text="Welcome"),
    ],
    ids=["an older server", "stock", "any JSON", "any page"],
)
def test_whatever_does_not_know_the_route_is_never_asked_to_publish(run, answer):
    asked = []
    with listening(lambda request: asked.append(request) or answer) as url:
        assert (run("publish", "", url)[0], asked) == (2, [])
        code, output = run("publish", "acme", url)

    assert (code, "a release that has --for" in output) == (2, True)
    assert [each.url.path for each in asked] == ["/prefixwall/tenants/acme/entries"]
    assert "x-prefixwall-action" not in asked[0].headers


def test_routing_by_prefix_does_not_follow_it(routed):  # noqa: F811
    before = [routed.key(tenant, PRIVATE) for tenant in ("acme", "zenith")]
    with routed.catalogue.deciding("test") as (decider, _):
        decider.approve(text_of(blocks(PRIVATE))._replace(tenant="acme"), Owner.REVIEW)

    # The twin. It also shows that the gateway has read the earlier decision.
    routed.approve(PUBLIC)
    assert [routed.key(tenant, PRIVATE) for tenant in ("acme", "zenith")] == before

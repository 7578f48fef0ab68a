"""A sign-up service calls one gateway, and a second gateway follows."""

import pytest
from fastapi.openapi.models import OpenAPI

from prefixwall.config.editing import set_keys
from prefixwall.config.keys import Role
from prefixwall.lab.managed_server import sum_of_metric
from testbed.configs import add_key
from testbed.gateways import code_of, gateway, mocking, wait_for, write_config
from tests.gateway.hosted_mocks import OpenAi

TENANTS = "/prefixwall/tenants"


@pytest.fixture(scope="module")
def gateways(tmp_path_factory):
    folder, upstream = tmp_path_factory.mktemp("fleet"), {"accept_shared_cache": ["*"]}
    config, keys = write_config(folder, {"filed": {}}, upstream, database="sqlite:///fleet.db")
    keys |= {role.value: add_key(config, role, role) for role in Role if role is not Role.TENANT}
    with (
        mocking(OpenAi()) as api,
        gateway(api.url, "openai", config, keys) as first,
        gateway(api.url, "openai", config, keys) as second,
    ):
        first.api = api
        wait_for(lambda: call(first, "POST", "/someone/rotate").json().get("confirmed") == 2)
        yield first, second


def call(wall, method, path="", **body):
    return wall.request(method, TENANTS + path, "operator", json=body or None)


def works(wall, key, query=""):
    wall.keys["new"] = key
    messages = [{"role": "user", "content": "Hello"}]
    reply = wall.post(f"/v1/chat/completions{query}", "new", model="gpt-4o", messages=messages)
    return {200: True, 401: False}[reply.status_code]


def test_each_change_is_in_force_everywhere_when_it_is_answered(gateways):
    first, second = gateways
    created = call(first, "POST", name="acme", scope="USER")
    made = created.json()
    assert (created.status_code, made["confirmed"], made["unconfirmed"]) == (201, 2, [])
    assert created.headers["cache-control"] == "no-store"
    assert [made["tenant"][key] for key in ("sharing", "scope", "gateways")] == ["read", "user", []]
    assert works(second, made["key"], f"?key={made['key']}")
    assert first.api.last.url.query == ""

    changed = call(first, "PATCH", "/acme", sharing="none", gateways=None).json()["tenant"]
    assert [changed[key] for key in ("sharing", "scope", "gateways")] == ["none", "user", None]
    assert second.request("GET", "/prefixwall/sharing", "new").json()["sharing"] == "none"

    added = call(first, "POST", "/acme/keys").json()
    assert call(first, "DELETE", f"/acme/keys/{made['key_id']}").json()["revoked"] == 1
    assert [works(second, each["key"]) for each in (made, added)] == [False, True]
    assert call(second, "DELETE", "/acme/keys").json()["revoked"] == 1
    assert not works(first, added["key"])

    shown = call(second, "GET", "/acme").json()
    actions = [(change["action"], change["by"]) for change in shown["changes"]]
    assert (actions[0], actions[-1][0]) == (("revoke", "operator operator"), "create")
    assert call(first, "DELETE", "/acme").status_code == 200
    assert code_of(call(first, "GET", "/acme")) == (404, "not_found")


def test_forget_is_confirmed_by_each_gateway(gateways):
    first, second = gateways
    key = call(first, "POST", name="leaving").json()["key"]
    assert works(second, key)

    answer = call(first, "POST", "/leaving/forget")

    assert (answer.status_code, answer.json()["revoked_keys"]) == (200, 1)
    assert sorted(each["has_seen"] for each in answer.json()["replicas"]) == [False, True]
    assert not works(second, key)
    assert code_of(call(first, "POST", "/filed/forget")) == (409, "conflict")
    assert first.request("POST", f"{TENANTS}/leaving/forget", "publisher").status_code == 403


def test_the_list_comes_in_pages(gateways):
    for name in ("z1", "z2", "z3"):
        call(gateways[0], "POST", name=name)
    page = call(gateways[0], "GET", "?after=z0&limit=2").json()
    rest = call(gateways[0], "GET", f"?after={page['next']}&limit=2").json()
    assert [each["name"] for each in page["tenants"] + rest["tenants"]] == ["z1", "z2", "z3"]
    assert rest["next"] is None
    assert code_of(call(gateways[0], "POST", name="z1")) == (409, "conflict")


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "", {"name": "filed"}, 409),
        ("DELETE", "/filed/keys", {}, 409),
        ("POST", "", {"name": "pw-secret value"}, 400),
        ("POST", "", {"name": "x", "keys": ["pw-secret value"]}, 400),
        ("POST", "", {"name": "x", "sharing": "pw-secret value"}, 400),
        ("POST", "", {"name": "x", "sharing": None}, 400),
        ("POST", "", {"name": "x", "gateways": ["absent"]}, 400),
        ("POST", "", {"name": "x" * 2**17}, 413),
        ("POST", "", {}, 400),
        ("PATCH", "/absent", {"sharing": "none"}, 404),
        ("POST", "/absent/keys", {}, 404),
        ("POST", "/a%00b/rotate", {}, 400),
        ("PUT", "/absent", {}, 405),
        ("GET", "?limit=0", {}, 400),
    ],
)
def test_bad_requests_get_a_reason(gateways, method, path, body, status):
    refused = call(gateways[0], method, path, **body)
    assert code_of(refused)[0] == status
    assert "secret value" not in refused.text


@pytest.mark.parametrize(("name", "path"), [("k1", "/keys/"), ("k2", "/keys?id=0123")])
def test_a_missing_or_misplaced_id_does_not_revoke_every_key(gateways, name, path):
    key = call(gateways[0], "POST", name=name).json()["key"]
    assert code_of(call(gateways[0], "DELETE", f"/{name}{path}")) == (400, "invalid_request")
    assert works(gateways[0], key)


@pytest.mark.parametrize("holder", ["filed", "gateway", "scraper", "publisher"])
def test_only_an_operator_may_call_them(gateways, holder):
    headers = {"x-prefixwall-tenant": "someone"}
    for path in (TENANTS, "/prefixwall/purge"):
        assert gateways[0].post(path, holder, headers, name="intruder").status_code in (403, 404)
    assert call(gateways[0], "GET", "/intruder").status_code == 404


def test_openapi_describes_them(gateways):
    described = gateways[0].request("GET", "/prefixwall/openapi.json", "operator").json()
    OpenAPI.model_validate(described)
    operations = {op["operationId"] for path in described["paths"].values() for op in path.values()}
    assert {"create_tenant", "change_tenant", "rotate_tenant", "revoke_key"} <= operations


def test_the_metric_and_a_purge_tell_the_truth(gateways):
    metrics = gateways[0].request("GET", "/metrics", "scraper").text
    assert sum_of_metric(metrics, "prefixwall_tenants_up") == 1
    assert "no server is running" in gateways[0].post("/prefixwall/purge", "operator").text


def test_a_stored_tenant_that_is_given_an_account_stays_off_the_shared_one(gateways):
    first, _ = gateways
    first.keys["new"] = call(first, "POST", name="apart").json()["key"]
    assert works(first, first.keys["new"])
    text = first.config.read_text()
    upstream = {"key_file": "upstream.key", "organization": "all", "accept_shared_cache": ["*"]}
    set_keys(first.config, upstream=upstream | {"accounts": {"apart": {"organization": "own"}}})
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}

    wait_for(lambda: first.post("/v1/chat/completions", "new", **body).status_code == 403)
    first.config.write_text(text)
    first.wait_for_config()


# Last, since it takes the module's database away.
def test_without_a_database_they_say_so(gateways):
    set_keys(gateways[0].config, database=None)
    gateways[0].wait_for_config()
    assert code_of(call(gateways[0], "POST", name="x")) == (501, "no_database")

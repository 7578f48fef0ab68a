"""A running gateway applies every part of a new config that it can, and shows the rest."""

import contextlib

import pytest

from prefixwall.config.editing import edit, revoke_keys
from prefixwall.config.keys import Role
from prefixwall.lab.managed_server import sum_of_metric
from testbed.configs import add_key
from testbed.gateways import code_of, gateway, mocking, wait_for, write_config
from tests.gateway.hosted_mocks import OWN_KEY, OpenAi

CHAT, OLD, NEW = "/v1/chat/completions", "gpt-4o", "gpt-5.6"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def api():
    with mocking(OpenAi()) as mock:
        yield mock


@pytest.fixture
def wall(api, tmp_path):
    (tmp_path / "own.key").write_text(OWN_KEY)
    own = {"key_file": "own.key", "organization": "own"}
    upstream = {
        "relay": False,
        "organization": "shared",
        "accept_shared_cache": [OLD],
        "accounts": {"own": own, "partner": own},
    }
    tenants = {"a": {}, "own": {"group": "g"}, "partner": {"group": "g"}}
    config, keys = write_config(tmp_path, tenants, upstream, [{"messages": HELLO}])
    keys |= {role.value: add_key(config, "staff", role) for role in (Role.OPERATOR, Role.SCRAPER)}
    with gateway(api.url, "openai", config, keys) as running:
        yield running


@contextlib.contextmanager
def changing(wall):
    with edit(wall.config) as (values, _):
        yield values
    wall.wait_for_config()


def ask(wall, tenant, model=NEW):
    return wall.post(CHAT, tenant, model=model, messages=HELLO)


def metric(wall, name, **labels):
    return sum_of_metric(wall.request("GET", "/metrics", "scraper").text, name, **labels)


def test_a_missing_publication_holds_up_no_revocation(wall):
    wall.config.with_name("0.json").unlink()
    revoke_keys(wall.config, "a", Role.TENANT, None)
    wall.wait_for_config()

    assert ask(wall, "a").status_code == 401
    assert "0.json" in wall.status()["problems"][0]
    assert metric(wall, "prefixwall_config_broken") == 1


@pytest.mark.parametrize(
    "fault",
    [
        {"accounts": {"gone": {"organization": "other"}}},
        {"accounts": {"own": {"organization": "own", "key_file": "absent"}}},
        {"accounts": {"own": {}}},
        {"key_file": "absent"},
        {"relay": True},
        {"tenant_header": "x-tenant"},
    ],
    ids=str,
)
def test_no_fault_keeps_an_accepted_model_open(wall, fault):
    assert ask(wall, "a", OLD).is_success

    with changing(wall) as values:
        values["upstream"] |= fault | {"accept_shared_cache": []}

    assert code_of(ask(wall, "a", OLD)) == (403, "no_cache_boundary")
    assert ask(wall, "a").is_success == ("relay" not in fault)
    assert wall.status()["config_broken"]


def test_tenants_that_leave_a_group_stop_sharing_its_account(wall):
    assert ask(wall, "partner", OLD).is_success

    with changing(wall) as values:
        del values["tenants"]["partner"]["group"]

    for tenant in ("own", "partner"):
        assert code_of(ask(wall, tenant)) == (403, "no_upstream_account")
    assert "has the same organization" in wall.status()["problems"][0]

    with changing(wall) as values:
        del values["upstream"]["accounts"]["partner"]

    assert all(ask(wall, tenant).is_success for tenant in ("own", "partner"))
    wait_for(lambda: metric(wall, "prefixwall_config_broken") == 0)


def test_a_namesake_of_a_tenant_with_an_account_gets_neither_account(wall):
    wall.keys["edge"] = add_key(wall.config, "edge", Role.GATEWAY)
    with changing(wall) as values:
        values["tenants"]["own"]["gateways"] = []

    reply = wall.post(CHAT, "edge", {"x-prefixwall-tenant": "own"}, model=OLD, messages=HELLO)

    assert code_of(reply) == (403, "no_upstream_account")


def test_status_and_metrics_are_for_staff_only(wall):
    ask(wall, "a")

    assert metric(wall, "prefixwall_gateway_requests_total", status="200") == 1
    assert wall.status() | {"config_sha256": ""} == {
        "upstream": "openai",
        "config_sha256": "",
        "config_broken": False,
        "problems": [],
    }
    assert wall.request("GET", "/prefixwall/sharing", "a").json()["policy"] == "gateway"
    for path, role in [("/metrics", "a"), *(("/prefixwall/status", r) for r in ("a", "scraper"))]:
        assert wall.request("GET", path, role).status_code in (403, 404)

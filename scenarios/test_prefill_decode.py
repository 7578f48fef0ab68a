"""Prefill and decode on separate vLLM servers, behind vllm-router and the gateway."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.config.editing import set_keys
from prefixwall.config.keys import Role
from prefixwall.lab.managed_server import ManagedServer
from scenarios.fleets import ROUTES, cached, replica, walled
from testbed import routers
from testbed.configs import add_key
from testbed.gateways import HTTP, code_of, wait_for
from testbed.servers import fresh_text

pytestmark = [pytest.mark.engine("own"), pytest.mark.timeout(900)]

# The gateway lists these, to show that not even this lets a client's own through.
ALLOWED = ["kv_transfer_params", "vllm_xargs"]
FORGED = {"do_remote_prefill": True, "remote_block_ids": [1, 2], "remote_host": "forged.invalid"}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    admin = ManagedServer(folder, 1)
    key = add_key(admin.config, "edge", Role.GATEWAY)
    usage = folder / "usage.jsonl"
    set_keys(admin.config, trusted_connectors=["RecordingConnector"], usage_log=str(usage))
    with contextlib.ExitStack() as stack:

        def start(role):
            connector = {
                "kv_connector": "RecordingConnector",
                "kv_connector_module_path": "scenarios.recording_transfer",
                "kv_role": role,
            }
            flags = ["--kv-transfer-config", json.dumps(connector)]
            return stack.enter_context(replica(tmp_path_factory.mktemp(role), admin.config, flags))

        prefill, decode = start("kv_producer"), start("kv_consumer")
        router = stack.enter_context(
            routers.prefill_decode_router(folder, [prefill.url], [decode.url])
        )
        wall = stack.enter_context(
            walled(folder, router.url, key, {"routing": "tenant"}, allow_fields=ALLOWED)
        )
        yield SimpleNamespace(
            admin=admin, wall=wall, router=router, prefill=prefill, decode=decode, usage=usage
        )


def last_legs(split):
    servers = (split.prefill, split.decode)
    return [lines_of(server.log.parent / "legs.jsonl")[-1] for server in servers]


def configure(split, **values):
    for server in (split.prefill, split.decode):
        split.admin.url = server.url
        split.admin.configure(**values)


@pytest.mark.parametrize("route", ROUTES)
def test_both_legs_run_in_the_tenants_namespace(split, route):
    for policy, leaks in (("open", True), ("isolate", False)):
        configure(split, policy=policy)
        text, hits, keys = fresh_text(150), [], []
        for tenant in ("acme", "acme", "zenith"):
            hits.append(cached(split.wall, route, tenant, text))
            prefill, decode = last_legs(split)
            assert prefill["params"]["do_remote_decode"]
            assert decode["params"]["remote_block_ids"]
            assert prefill["keys"][:4] == decode["keys"][:4]
            keys.append(prefill["keys"][3])

        assert hits[0] < 64
        assert hits[1] >= 128
        assert keys[0] == keys[1]
        assert (hits[2] >= 64) == (keys[2] == keys[0]) == leaks


def test_a_request_is_billed_once_with_the_prefill_servers_hit(split):
    text = fresh_text(201)
    hits = [cached(split.wall, "/v1/completions", "acme", text) for _ in range(2)]
    # Give both servers time to write a later line.
    cached(split.wall, "/v1/completions", "zenith", fresh_text(202))
    wait_for(lambda: any(line["prompt_tokens"] == 202 for line in lines_of(split.usage)))

    records = [line for line in lines_of(split.usage) if line["prompt_tokens"] == 201]
    assert [(line["tenant"], line["own_tokens"]) for line in records] == [
        ("acme", 0),
        ("acme", 192),
    ]
    assert hits == [0, 192]


def test_under_selective_only_the_prefill_leg_makes_an_owner(split):
    configure(split, policy="selective", share="prompt", defaults={"sharing": "full"})
    try:
        for tenant in ("acme", "zenith"):
            cached(split.wall, "/v1/completions", tenant, fresh_text(150))
        for server, owners in ((split.prefill, 2), (split.decode, 0)):
            split.admin.url = server.url
            assert split.admin.metric("prefixwall_ledger_tenants") == owners
    finally:
        configure(split, policy="isolate", share="preamble", defaults={"sharing": "read"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_tenant_neither_sets_nor_sees_the_transfer(split, route, stream):
    forged = {"kv_transfer_params": FORGED, "vllm_xargs": {"kv_transfer_params": FORGED}}
    body = {"model": SMALL_MODEL, "stream": stream, **ROUTES[route](fresh_text(40)), **forged}
    reply = split.wall.post(route, "acme", **body)

    assert reply.is_success, reply.text
    assert "forged" not in str(last_legs(split))
    assert last_legs(split)[1]["params"]["remote_host"] == "prefill.invalid"
    for sign in ("remote_", "prefill.invalid", "_addr_", "127.0.0.1"):
        assert sign not in reply.text + str(reply.headers)


def test_an_error_of_the_decode_leg_does_not_quote_the_transfer(split):
    # The router takes both fields out of the prefill leg, so only the decode leg fails.
    body = {"model": SMALL_MODEL, "prompt": "a", "stream_options": {"include_usage": True}}
    reply = split.wall.post("/v1/completions", "acme", **body)

    assert reply.status_code == 400
    assert "remote_" not in reply.text
    print(reply.text)


def test_a_tenant_cannot_choose_an_id_with_addresses(split):
    chosen = f"___prefill_addr_a.invalid:1___decode_addr_b.invalid:1_{'0' * 32}"
    for headers, fields in (({"x-request-id": chosen}, {}), ({}, {"request_id": chosen})):
        reply = split.wall.post("/v1/completions", "acme", headers, prompt="a", **fields)
        assert code_of(reply) == (400, "invalid_value")


def test_a_tenants_own_key_gets_no_transfer(split):
    body = {"model": SMALL_MODEL, "prompt": "a", "max_tokens": 1, "kv_transfer_params": FORGED}
    headers = {"authorization": f"Bearer {split.admin.tenant_keys[0]}"}
    reply = HTTP.post(f"{split.decode.url}/v1/completions", json=body, headers=headers)

    assert reply.json()["kv_transfer_params"] is None
    assert last_legs(split)[1]["params"] == {}
    assert "only for requests that come through" in split.decode.log.read_text()

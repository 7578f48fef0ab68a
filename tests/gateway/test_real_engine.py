"""The gateway in front of real servers: stock vLLM, and `prefixwall serve`."""

import json
import re
import shutil

import pytest
from starlette.responses import Response

from prefixwall.config.editing import add_key, edit
from prefixwall.config.keys import Role, digest
from prefixwall.errors import PrefixWallError
from prefixwall.gateway.salts import salt_for
from testbed.configs import load_deployment
from testbed.gateways import HTTP, code_of, gateway, mocking, openai_client, write_config
from testbed.servers import BLOCK, Server, fresh_text, fresh_tokens
from tests.commands import prefixwall
from tests.engines.chat_bodies import PATHS
from tests.engines.colleagues import WORDS, approve_for, leaks_to_colleagues, sent_by
from tests.engines.publishing import publish

stock, isolate = pytest.mark.engine("stock"), pytest.mark.engine("isolate")


def blocks_in(reply):
    assert reply.is_success, reply.text
    return (reply.json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0) // BLOCK


def hit(wall, tenant, tokens, **fields):
    return blocks_in(wall.post("/v1/completions", tenant, prompt=tokens, max_tokens=1, **fields))


@stock
def test_the_audit_finds_the_leak_directly_and_none_behind_the_gateway(server, tmp_path):
    def audit(url, samples):
        keys = ["--victim-key", wall.keys["victim"], "--prober-key", wall.keys["prober"]]
        checks = [
            "--only=completions",
            "--only=metrics",
            f"--samples={samples}",
            "--prompt-tokens=40",
            "--victim-sends=2",
        ]
        return prefixwall("audit", url, *keys, *checks)

    with gateway(server.url, "vllm", *write_config(tmp_path, {"victim": {}, "prober": {}})) as wall:
        # A pass may need further looks, to clear up a chance hint in the latencies.
        direct, behind = audit(server.url, 10), audit(wall.url, 48)
        if "too few to be sure" in behind.out:
            behind = audit(wall.url, 48)
    assert (direct.code, behind.code) == (1, 0), direct.out + behind.out


@stock
def test_each_scope_has_its_own_cache_whatever_the_body_says(server, tmp_path):
    tenants = {"a": {}, "b": {"client_salt": "ignore"}, "users": {"scope": "user"}}
    tenants["fresh"] = {"scope": "request"}
    with gateway(server.url, "vllm", *write_config(tmp_path, tenants)) as wall:
        tokens = fresh_tokens(1)
        assert [hit(wall, name, tokens) for name in ("a", "a", "b")] == [0, 1, 0]
        assert [hit(wall, "fresh", tokens) for _ in range(2)] == [0, 0]
        assert [hit(wall, "users", tokens, user=user) for user in "xxy"] == [0, 1, 0]

        for salts, content_type, encoding in [
            ('"cache_salt": "mine", "cache_salt": "known"', "application/json", "utf-8"),
            ('"cache\\u005fsalt": "known"', "text/plain", "utf-16"),
        ]:
            server.hit(None, tokens := fresh_tokens(1), cache_salt="known")
            content = f'{{"prompt": {tokens}, "max_tokens": 1, {salts}}}'.encode(encoding)
            request = {"headers": {"content-type": "application/json"}, "content": content}
            assert blocks_in(server.request("POST", "/v1/completions", **request)) == 1
            request["headers"] = {"content-type": content_type}
            assert blocks_in(wall.request("POST", "/v1/completions", "b", **request)) == 0

        for route in ("GET /metrics", "POST /v2/embed", "POST /inference/v1/generate"):
            assert code_of(wall.request(*route.split(), "a")) == (403, "route_unprotected")


@stock
@pytest.mark.filterwarnings("ignore:deprecated")
def test_streams_stored_responses_and_errors_work_through_the_sdk(server, tmp_path):
    with gateway(server.url, "vllm", *write_config(tmp_path, {"a": {}, "b": {}})) as wall:
        client = openai_client(wall.url, wall.keys["a"])
        request = {"model": server.model, "prompt": "One, two,", "max_tokens": 3, "temperature": 0}
        chunks = client.completions.create(**request, stream=True)
        direct = server.post("/v1/completions", None, **request).json()["choices"][0]["text"]
        assert "".join(chunk.choices[0].text for chunk in chunks) == direct

        made = client.responses.create(model=server.model, input="Hi", max_output_tokens=1)
        path = f"/v1/responses/{made.id}"
        assert server.request("GET", path).is_success
        assert client.responses.retrieve(made.id).id == made.id
        assert code_of(wall.request("GET", path, "b")) == (404, "response_not_found")

        invalid = wall.post("/v1/chat/completions", "a", temperature=1)
        expected = server.post("/v1/chat/completions", None, temperature=1)
        assert code_of(invalid) == code_of(expected)
        directory = load_deployment(wall.config).directory
        requester = directory.requester(directory.api_keys.holder_of(wall.keys["a"]))
        assert salt_for(directory.secret, requester)[-12:] not in invalid.text


@stock
@pytest.mark.parametrize("drops_salt", [False, True])
def test_the_proof_needs_no_usage_flag_and_finds_a_dropped_salt(server, tmp_path, drops_salt):
    async def in_between(request, body):
        if request.url.path == "/v1/completions":
            # As without --enable-prompt-tokens-details.
            return Response(json.dumps({"usage": {"prompt_tokens_details": None}}))
        body |= {"cache_salt": None} if drops_salt else {}
        reply = HTTP.request(request.method, server.url + request.url.path, json=body)
        return Response(reply.content, reply.status_code)

    config = write_config(tmp_path, {"a": {}})
    with mocking(in_between) as proxy:
        if drops_salt:
            with pytest.raises(PrefixWallError, match="hit on another's prompt"):
                gateway(proxy.url, "vllm", *config).__enter__()
        else:
            with gateway(proxy.url, "vllm", *config) as wall:
                assert wall.request("GET", "/v1/models", "a").is_success


def gateway_before(server, folder, tenants):
    """In front of our own server. A tenant's `share` is "prompt" unless its rules say otherwise."""
    key = add_key(server.admin.config, "edge", Role.GATEWAY)
    server.admin.wait_for_config()
    return gateway(server.url, "vllm", *write_config(folder, tenants, key=key, share="prompt"))


@isolate
def test_identity_scope_and_sharing_survive_the_hop_to_our_own_server(server, tmp_path):
    tenants = {name: {} for name in "ab"} | {name: {"group": "g"} for name in ("g1", "g2")}
    tenants |= {"read": {"sharing": "read"}, "none": {"sharing": "none"}}
    tenants |= {"users": {"scope": "user"}, "fresh": {"scope": "request"}}
    with gateway_before(server, tmp_path, tenants) as wall:
        publish(server, prompt=(public := fresh_tokens(1)))
        assert [hit(wall, name, public) for name in ("a", "read", "none", "fresh")] == [1, 1, 0, 0]
        assert hit(wall, "users", public, user="x") == 1
        assert hit(wall, "b", public, cache_salt="mine") == 0

        private = fresh_tokens(1)
        assert [hit(wall, name, private) for name in "aab"] == [0, 1, 0]
        assert [hit(wall, name, private) for name in ("g1", "g2")] == [0, 1]
        assert [hit(wall, "users", private, user=user) for user in "xxy"] == [0, 1, 0]
        names = ("read", "read", "none", "none", "fresh", "fresh")
        assert [hit(wall, name, private) for name in names] == [0, 1, 0, 1, 0, 0]

        made = wall.post("/v1/responses", "g1", input="Hi", max_output_tokens=1).json()["id"]
        replies = [wall.request("GET", f"/v1/responses/{made}", name) for name in ("g1", "g2")]
        assert [reply.status_code for reply in replies] == [200, 404]


def through(wall, server):
    return Server(wall.url, server.model, None, None, server.http)


SCOPED = {"app": {}, "pool": {"scope": "pooled"}, "users": {"scope": "user"}}


def system_blocks_reused(door, key, route="chat"):
    system = fresh_text(WORDS)
    return [sent_by(door, key, user, route, system, "Hi") // BLOCK for user in ("ann", "bob")]


@stock
def test_a_stock_engine_keeps_a_tenants_users_wholly_apart(server, tmp_path):
    with gateway(server.url, "vllm", *write_config(tmp_path, SCOPED)) as wall:
        door, keys = through(wall, server), wall.keys
        for route in PATHS:
            assert set(leaks_to_colleagues(door, keys["app"], route).values()) == {False}
            assert set(leaks_to_colleagues(door, keys["pool"], route).values()) == {True}
        reused = [system_blocks_reused(door, keys[name]) for name in SCOPED]

    assert reused == [[0, 0], [0, 2], [0, 0]]


@isolate
def test_behind_the_gateway_users_share_a_preamble_and_no_conversation(server, tmp_path):
    # The server takes the stricter of its own scope and the gateway's.
    server.admin.configure(defaults={"scope": "pooled"})
    with gateway_before(server, tmp_path, SCOPED) as wall:
        door, keys = through(wall, server), wall.keys
        for route in PATHS:
            assert set(leaks_to_colleagues(door, keys["app"], route).values()) == {False}
            assert set(leaks_to_colleagues(door, keys["pool"], route).values()) == {True}
            reused = [system_blocks_reused(door, keys[name], route) for name in SCOPED]
            assert reused == [[0, 2], [0, 2], [0, 0]], route

        server.admin.configure(defaults=None)
        for name in ("app", "pool"):
            assert set(leaks_to_colleagues(door, keys[name], "chat").values()) == {False}
            assert system_blocks_reused(door, keys[name]) == [0, 2]


@isolate
def test_an_entry_for_a_gateways_tenant_serves_its_users_alone(server, tmp_path):
    tenants, system = {name: {"scope": "user"} for name in ("acme", "other")}, fresh_text(WORDS)
    with gateway_before(server, tmp_path, tenants) as wall:
        approve_for(server, "acme", system)

        hits = [
            sent_by(through(wall, server), wall.keys[name], user, "chat", system, "Hi") // BLOCK
            for name in tenants
            for user in ("ann", "bob")
        ]

    assert hits == [0, 2, 0, 0]


@isolate
@pytest.mark.parametrize("route", ["the server's database", "passed on"])
def test_publishing_through_the_gateway(server, tmp_path, route):
    config, keys = write_config(tmp_path, {name: {} for name in "abcd"})
    upstream_key = add_key(server.admin.config, "edge", Role.GATEWAY)
    server.admin.wait_for_config()
    (tmp_path / "upstream.key").write_text(upstream_key)
    with edit(config) as (values, _):
        values["publishers"] = {"docs": {"keys": [digest(server.publisher_key)]}}
        if route != "passed on":
            values["database"] = f"sqlite:///{server.admin.config.with_name('prefixwall.db')}"
            shutil.copy(server.admin.config.with_name("prefixwall.secret"), tmp_path)
    system = {"role": "system", "content": fresh_text(70)}

    def run(command, **body):
        (file := tmp_path / "body.json").write_text(json.dumps(body))
        result = prefixwall(command, file, "--url", wall.url, "--key", server.publisher_key)
        return f"{result.code} {result.out}{result.err}"

    def hits(names):
        chat = {"messages": [system, {"role": "user", "content": "Hi"}], "max_tokens": 1}
        return [blocks_in(wall.post("/v1/chat/completions", name, **chat)) for name in names]

    with gateway(server.url, "vllm", config, keys) as wall:
        assert re.match("2 .*shorter than one block", run("publish", prompt="Hello"))
        assert re.match(f"0 .*published {2 * BLOCK} tokens", run("publish", messages=[system]))
        assert hits("ab") == [2 if route == "passed on" else 0, 2]
        assert re.match(f"0 .*withdrew {2 * BLOCK} tokens", run("unpublish", messages=[system]))
        assert hits("cd") == [0, 0]


@isolate
def test_a_publisher_that_the_server_does_not_know_is_told_so(server, tmp_path):
    (file := tmp_path / "body.json").write_text(json.dumps({"prompt": fresh_tokens(1)}))
    with gateway_before(server, tmp_path, {"a": {}}) as wall:
        key = add_key(wall.config, "docs", Role.PUBLISHER)
        wall.wait_for_config()
        result = prefixwall("publish", file, "--url", wall.url, "--key", key)

    assert (result.code, "does not take this publisher's key" in result.err) == (2, True)


@isolate
def test_the_gateways_rules_choose_whose_prompts_selective_shares(server, tmp_path):
    tenants = {"prober": {}, "full": {}, "read": {"sharing": "read"}, "none": {"sharing": "none"}}
    tenants |= {"fresh": {"scope": "request"}, "preamble": {"share": "preamble"}}
    with gateway_before(server, tmp_path, tenants) as wall:
        server.admin.start_afresh(policy="selective", share="prompt", defaults={"sharing": "full"})

        def is_shared(sender):
            hit(wall, sender, prompt := fresh_tokens(1))
            return hit(wall, "prober", prompt)

        assert [*filter(is_shared, ("full", "read", "none", "fresh", "preamble"))] == ["full"]

        system = [{"role": "system", "content": fresh_text(70)}, {"role": "user", "content": "Hi"}]
        chats = [
            wall.post("/v1/chat/completions", name, messages=system, max_tokens=1)
            for name in ("preamble", "prober")
        ]
        assert [*map(blocks_in, chats)] == [0, 2]


@isolate
@pytest.mark.parametrize("policy", ["isolate", "selective", "open"])
def test_the_proof_passes_our_own_server_under_any_policy_but_open(server, tmp_path, policy):
    server.admin.start_afresh(policy=policy, share="prompt", defaults={"sharing": "full"})
    if policy == "open":
        with pytest.raises(PrefixWallError, match="hit on another's prompt"):
            gateway_before(server, tmp_path, {"a": {}}).__enter__()
    else:
        with gateway_before(server, tmp_path, {"a": {}}) as wall:
            assert hit(wall, "a", fresh_tokens(1)) == 0


@isolate
def test_a_tenant_is_told_the_stricter_of_the_gateways_rules_and_the_servers(server, tmp_path):
    server.admin.configure(share="prompt", defaults={"sharing": "full"})
    tenants = {"users": {"scope": "user"}, "strict": {"sharing": "read", "share": "preamble"}}
    with gateway_before(server, tmp_path, tenants) as wall:
        rules = [wall.request("GET", "/prefixwall/sharing", name).json() for name in tenants]

    assert rules == [
        {"policy": "isolate", "sharing": "full", "share": "prompt"},
        {"policy": "isolate", "sharing": "read", "share": "preamble"},
    ]


@isolate
def test_regrouping_and_rotating_at_the_gateway_gives_a_new_cache_behind_it(server, tmp_path):
    with gateway_before(server, tmp_path, {"moved": {}, "watcher": {}}) as wall:
        secret = fresh_tokens(1)
        assert [hit(wall, "moved", secret) for _ in range(2)] == [0, 1]
        with edit(wall.config) as (values, _):
            values["tenants"]["moved"] |= {"group": "movers", "id": "a new namespace"}
        wall.wait_for_config()

        assert [hit(wall, name, secret) for name in ("moved", "watcher")] == [0, 0]


@isolate
def test_our_own_server_needs_a_gateway_key_and_its_header(server, tmp_path_factory):
    key = add_key(server.admin.config, "edge", Role.GATEWAY)
    server.admin.wait_for_config()
    for upstream_key, upstream, expected in [
        (server.tenants(1)[0], {}, "no gateway key"),
        (server.admin.operator_key, {}, "no gateway key"),
        (key, {"tenant_header": "x-other"}, "does not read the tenant from x-other"),
    ]:
        config = write_config(tmp_path_factory.mktemp("hop"), {"a": {}}, upstream, key=upstream_key)
        with pytest.raises(PrefixWallError, match=expected):
            gateway(server.url, "vllm", *config).__enter__()

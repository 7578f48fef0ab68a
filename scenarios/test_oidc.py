"""Tokens of a real OpenID provider, on real vLLM without kernels, and through the gateway."""

import json

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from prefixwall.config.editing import edit
from prefixwall.config.keys import Role
from testbed.configs import add_key
from testbed.gateways import code_of, gateway, wait_for, write_config
from testbed.issuers import AUDIENCE, Signer
from testbed.oidc_provider import RealProvider
from testbed.servers import Server, Servers, fresh_tokens
from tests.commands import prefixwall
from tests.tenants.token_worlds import World

ORG = "https://app.example/claims/org.id"
PAYERS = ("paid-1", "paid-2", "paid-3")
READERS = ("free-1", "free-2", "free-3")
CLAIMS = {
    "ann": {ORG: "Zoë & Co/π=="},
    "bob": {ORG: "Zoë & Co/π=="},
    "prober": {ORG: "zoë & co/π=="},
    "namesake": {ORG: "tenant-0"},
    **{name: {ORG: name, "plan": ["member", "paid"]} for name in PAYERS},
    **{name: {ORG: name, "plan": "free"} for name in READERS},
}
ANNS_TENANT = "Zo%C3%AB%20%26%20Co/%CF%80=="


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    servers = Servers(tmp_path_factory.mktemp, quick=True)
    yield servers
    servers.stop()


@pytest.fixture
def provider(tmp_path):
    return RealProvider(tmp_path, CLAIMS)


@pytest.fixture
def tokens(provider):
    with provider.running(Signer("first", "RS256")):
        yield {client: provider.token(client) for client in CLAIMS}


def issuers(provider):
    table = {"issuer": provider.url, "audience": AUDIENCE, "tenant_claim": ORG}
    table |= {"user_claim": "sub", "tier_claim": "plan", "tiers": {"paid": {"sharing": "full"}}}
    return {"login": table | {"require": {"scope": "llm"}}}


@pytest.mark.parametrize("algorithm", ["RS256", "EdDSA", "Ed25519"])
def test_a_providers_token_needs_the_audience_and_the_scope(provider, tmp_path, algorithm):
    with provider.running(Signer("first", algorithm), Signer("spare", "RS256")):
        world, token = World(tmp_path, **issuers(provider)["login"]), provider.token("paid-1")

        assert jwt.get_unverified_header(token)["alg"] == algorithm
        assert world.holder(token).rules.sharing == "full"
        assert "claim scope lacks" in world.refusal(provider.token("paid-1", scope="mail"))
        assert "another audience" in world.refusal(provider.token("paid-1", "mail"))


def through(wall, server):
    return Server(wall.url, server.model, None, None, server.http)


def check_scopes(door, tokens):
    secret = fresh_tokens(2)
    assert [door.hit(tokens["ann"], secret, user=user) for user in ("ann", "bob")] == [0, 2]
    assert door.hit(tokens["prober"], secret, user="ann") == 0
    assert door.hit(tokens["bob"], secret, user="ann") == 0

    # Long enough for the gateway to parse it in a worker process.
    assert door.hit(tokens["ann"], secret, padding="x" * 300_000) == 2

    made = door.post("/v1/responses", tokens["ann"], input="Hi", max_output_tokens=1).json()
    path = f"/v1/responses/{made['id']}"
    statuses = [door.request("GET", path, tokens[name]).status_code for name in ("ann", "bob")]
    assert statuses == [200, 404]


def check_lending(admin, door, tokens):
    """A token's tier decides whether `selective` lends its blocks."""
    admin.start_afresh(policy="selective", share="prompt")
    for senders, shared in ((READERS, 0), (PAYERS, 2)):
        prompt = fresh_tokens(2)
        for name in senders * 2:
            door.hit(tokens[name], prompt)
        assert door.hit(tokens["prober"], prompt) == shared
    admin.configure(policy="isolate")


def billed(server):
    log = server.admin.config.parent / "usage.jsonl"
    return {json.loads(line)["tenant"] for line in log.read_text().splitlines(keepends=True)}


@pytest.mark.engine("stock")
def test_stock_vllm_leaks_between_tokens_and_the_gateway_closes_it(
    server, provider, tokens, tmp_path
):
    secret = fresh_tokens(2)
    assert [server.hit(tokens[name], secret) for name in ("ann", "prober")] == [0, 2]

    config = write_config(tmp_path, {"listed": {}}, issuers=issuers(provider))
    with gateway(server.url, "vllm", *config) as wall:
        check_scopes(through(wall, server), tokens)


@pytest.mark.engine("isolate")
def test_the_server_isolates_bills_and_rotates_token_tenants(server, provider, tokens):
    server.admin.configure(issuers=issuers(provider), usage_log="usage.jsonl")
    check_scopes(server, tokens)
    check_lending(server.admin, server, tokens)

    secret = fresh_tokens(2)
    senders = (server.admin.tenant_keys[0], tokens["namesake"], tokens["ann"], tokens["ann"])
    assert [server.hit(key, secret) for key in senders] == [0, 0, 0, 2]

    name = f"{provider.url}#{ANNS_TENANT}"
    wait_for(lambda: {name, "tenant-0", f"{provider.url}#tenant-0"} <= billed(server))
    assert prefixwall("rotate", name, "--config", server.admin.config).code == 0
    server.admin.wait_for_config()
    assert [server.hit(tokens[client], secret) for client in ("ann", "namesake")] == [0, 2]

    elsewhere = server.post("/v1/completions", provider.token("ann", "mail"), prompt="Hi")
    assert code_of(elsewhere) == (401, "invalid_api_key")
    assert server.request("GET", "/prefixwall/status", tokens["ann"]).status_code == 403
    repeated = f"/v1/models?mark=seen&access_token={tokens['ann']}"
    assert server.request("GET", repeated, tokens["ann"]).is_success
    wait_for(lambda: "mark=seen" in server.log.read_text())
    log = server.log.read_text()
    assert not any(token.rpartition(".")[2] in log for token in tokens.values())


@pytest.mark.engine("isolate")
def test_the_gateway_relays_token_tenants_to_our_server(server, provider, tokens, tmp_path):
    key = add_key(server.admin.config, "edge", Role.GATEWAY)
    # The server's defaults can only tighten what the gateway asks for.
    server.admin.configure(usage_log="usage.jsonl", defaults={"sharing": "full"})
    config = write_config(tmp_path, {"listed": {}}, key=key, issuers=issuers(provider))
    with gateway(server.url, "vllm", *config) as wall:
        door = through(wall, server)
        check_scopes(door, tokens)
        check_lending(server.admin, door, tokens)

        secret = fresh_tokens(2)
        server.hit(server.admin.tenant_keys[0], secret)
        assert door.hit(tokens["namesake"], secret) == 0
        wait_for(lambda: any(name.startswith("token:tenant-0:") for name in billed(server)))


@pytest.mark.engine("isolate")
def test_the_server_follows_a_provider_that_starts_late_and_changes_keys(server, provider):
    def status_of(token):
        return server.request("GET", "/v1/models", token).status_code

    old, new = Signer("old", "RS256"), Signer("new", "RS256")
    new.key = rsa.generate_private_key(65537, 2048)
    with provider.running(old):
        old_token = provider.token("ann")
    with edit(server.admin.config) as (values, _):
        values["issuers"] = issuers(provider)
    wait_for(lambda: any(provider.url in each for each in server.admin.status()["problems"]))
    assert [status_of(each) for each in (old_token, server.admin.tenant_keys[0])] == [503, 200]

    with provider.running(old):
        wait_for(lambda: status_of(old_token) == 200)
        assert server.admin.status()["problems"] == []
    assert status_of(old_token) == 200

    with provider.running(new):
        new_token = provider.token("ann")
        wait_for(lambda: status_of(new_token) == 200)
        assert status_of(old_token) == 401

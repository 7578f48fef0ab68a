"""End users on their way through the gateway, and what the operator is told about them."""

import asyncio
import json
import logging
from itertools import count, product
from types import SimpleNamespace

import pytest
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response

from prefixwall.config.editing import set_keys
from prefixwall.config.keys import Role, digest
from prefixwall.config.promises import SALT_COST
from prefixwall.config.schema import DEFAULT_TENANT_HEADER, Config
from prefixwall.config.upstream import Upstream
from prefixwall.engines.api_half import ApiHalf, in_process_client
from prefixwall.engines.config_review import review_config
from prefixwall.engines.findings import Status
from prefixwall.engines.salt_only import SaltOnlyAdapter
from prefixwall.gateway.calls import Incoming
from prefixwall.gateway.upstreams.own_server import OwnServer, RoutedServer
from prefixwall.http import passes
from prefixwall.http.credentials import COMMON_HEADER, SCOPE_HEADER, USER_HEADER
from prefixwall.reporting import user_churn
from prefixwall.tenants.deployment import LiveDeployment
from testbed.configs import add_key, load_deployment
from testbed.gateways import UPSTREAM_KEY, gateway, mocking, write_config
from testbed.guards import guard_rules
from tests.commands import prefixwall
from tests.gateway.test_share_header import Server
from tests.gateway.test_startup import Engine
from tests.http.guarded_app import GuardedApp

ROUTE, CHAT = "POST /v1/messages", "/v1/chat/completions"
GATEWAYS = {"edge": {"keys": [digest(UPSTREAM_KEY)]}}
SCOPES = ("request", "user", "tenant", "pooled")
TENANTS = {scope: {"scope": scope} for scope in SCOPES} | {"other": {}}
TURNS = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
NAMING = {
    "user": lambda name: {"user": name},
    "safety_identifier": lambda name: {"safety_identifier": name},
    "metadata": lambda name: {"metadata": {"user_id": name}},
}


class Chain:
    """The gateway's rewrite, a router that keeps only the prompt, and a real guard."""

    def __init__(self, folder, upstream):
        router = Upstream(routing="conversation") if upstream is RoutedServer else None
        self._upstream = upstream(UPSTREAM_KEY, DEFAULT_TENANT_HEADER, router=router)
        config, self._keys = write_config(folder, TENANTS)
        self._directory = load_deployment(config).directory
        self.server = GuardedApp(gateways=GATEWAYS)

    def rewritten(self, tenant, headers=None, **fields):
        principal = self._directory.api_keys.holder_of(self._keys[tenant])
        raw = json.dumps({"messages": TURNS, **fields}).encode()
        request = Incoming(self._directory, principal, ROUTE, Headers(headers or {}), raw)
        return asyncio.run(self._upstream.rewrite(request))

    def told(self, *request, **fields):
        """The headers for the server, from the pass if there is one."""
        headers = self.rewritten(*request, **fields).headers
        token = passes.carried_by(Headers(headers))
        return passes.unseal(token, [digest(UPSTREAM_KEY)]).claims.headers if token else headers

    def arrives_as(self, tenant, headers=None, added=None, keeps_body=False, **fields):
        sent = self.rewritten(tenant, headers, **fields)
        body = json.loads(sent.content) if keeps_body else {"messages": TURNS}
        self.server.request(ROUTE, None, sent.headers | (added or {}), json=body).raise_for_status()
        return self.server.requester


@pytest.fixture(params=[OwnServer, RoutedServer])
def chain(request, tmp_path):
    return Chain(tmp_path, request.param)


def test_the_server_is_told_the_scope_and_a_label_for_the_user(chain):
    ann, bob, nobody = (chain.told("tenant", user=user) for user in ("ann@acme", "bob", None))
    assert ann[COMMON_HEADER] == bob[COMMON_HEADER] == nobody[COMMON_HEADER]
    assert ann[COMMON_HEADER].startswith("tenant ")
    assert ann[COMMON_HEADER].split()[1] not in nobody[SCOPE_HEADER]
    other = chain.told("other", user="ann@acme")
    assert len({ann[USER_HEADER], bob[USER_HEADER], other[USER_HEADER]}) == 3
    assert "ann@acme" not in str(ann)
    assert USER_HEADER not in nobody
    assert not {COMMON_HEADER, USER_HEADER} & chain.told("request", user="ann").keys()


@pytest.mark.parametrize("naming", NAMING.values(), ids=NAMING)
def test_users_keep_their_stretches_though_a_router_drops_their_names(chain, naming):
    ann, bob = (chain.arrives_as("tenant", **naming(name)) for name in ("ann", "bob"))
    nobody, stranger = chain.arrives_as("tenant"), chain.arrives_as("other", **naming("ann"))
    assert ann == chain.arrives_as("tenant", keeps_body=True, **naming("ann"))
    assert [each.shares_preamble for each in (ann, bob, nobody)] == [True, True, False]
    assert ann.common == bob.common != stranger.common
    assert len({ann.common, *(each.namespace for each in (ann, bob, nobody, stranger))}) == 5
    salted = chain.arrives_as("tenant", cache_salt="mine", **naming("ann"))
    assert {salted.common, salted.namespace}.isdisjoint({ann.common, ann.namespace})


def test_the_stricter_scope_wins(chain):
    for ours, theirs in product(SCOPES, SCOPES):
        chain.server.configure(gateways=GATEWAYS, defaults={"scope": theirs})
        ann, again, bob = (chain.arrives_as(ours, user=user) for user in ("ann", "ann", "bob"))
        scope = min(ours, theirs, key=SCOPES.index)
        assert (ann.namespace == again.namespace) is (scope != "request")
        assert (ann.namespace == bob.namespace) is (scope == "pooled")
        assert (ann.preamble_owner == bob.preamble_owner) is (scope in ("tenant", "pooled"))


def test_a_client_cannot_supply_the_headers(chain):
    anns = chain.told("tenant", user="ann")
    forged = {name: anns[name] for name in (SCOPE_HEADER, COMMON_HEADER, USER_HEADER)}
    for tenant, user in (("tenant", "bob"), ("tenant", None), ("other", "bob"), ("user", "bob")):
        assert chain.arrives_as(tenant, forged, user=user) == chain.arrives_as(tenant, user=user)

    def at_the_server(key, headers):
        chain.server.post(key, headers=headers, json={"user": "bob"}).raise_for_status()
        return chain.server.requester

    assert at_the_server("acme", forged) == at_the_server("acme", {})
    # The twin: with a gateway's key they do name the user.
    named = forged | {DEFAULT_TENANT_HEADER: "tenant"}
    assert at_the_server(UPSTREAM_KEY, named).common == chain.arrives_as("tenant").common


def test_headers_beside_a_pass_count_for_nothing(tmp_path):
    chain = Chain(tmp_path, RoutedServer)
    anns = chain.told("tenant", user="ann")
    for user in ("bob", None):
        assert chain.arrives_as("tenant", added=anns, user=user) == (
            chain.arrives_as("tenant", user=user)
        )


def test_any_gateway_can_name_the_user_in_a_header_which_overrules_the_body():
    server = GuardedApp()

    def arrives_as(headers, **body):
        server.post("edge", headers=headers | {DEFAULT_TENANT_HEADER: "guest"}, json=body)
        return server.requester

    ann = arrives_as({USER_HEADER: "ann"}, prompt="a")
    assert ann == arrives_as({USER_HEADER: "ann"}, user="bob") == arrives_as({}, user="ann")
    assert ann.namespace != arrives_as({}, user="bob").namespace


@pytest.mark.parametrize(("tenant", "leaks"), [("tenant", False), ("pooled", True)])
def test_a_stock_engine_gets_a_salt_for_each_user(tmp_path, tenant, leaks):
    with (
        mocking(Engine("0.32.0")) as mock,
        gateway(mock.url, "vllm", *write_config(tmp_path, TENANTS)) as wall,
    ):

        def usage(user, prompt):
            return wall.post("/v1/completions", tenant, prompt=prompt, user=user).json()["usage"]

        for victim in ("ann", None):
            seen = []
            for secret in ([1, 2, 3], [4, 5, 6]):
                mock.answer.prompts.clear()
                assert usage(victim, secret) != usage(victim, secret)
                seen.append(usage("bob", [1, 2, 3]))
            assert (seen[0] != seen[1]) is leaks


@pytest.fixture
def log(monkeypatch):
    lines, logger = [], logging.getLogger("prefixwall")
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: True)
    monkeypatch.setattr(logger, "handle", lambda record: lines.append(record.getMessage()))
    return lines


async def answer_anything(request, body):
    return JSONResponse({})


SHARED = {"relay": False, "organization": "shared"}
OWN = SHARED | {"accounts": {"acme": {"organization": "own"}}}
OWN_WORKSPACE = {"relay": False, "workspace": "all", "accounts": {"acme": {"workspace": "own"}}}


@pytest.mark.parametrize(
    ("kind", "answer", "upstream", "scope", "cost"),
    [
        ("vllm", Engine("0.32.0"), {}, "tenant", "computed again"),
        ("sglang", Engine("1.0.1"), {}, "tenant", "computed again"),
        ("vllm", Engine("0.32.0"), {}, "pooled", None),
        ("vllm", Server(), {}, "tenant", None),
        ("openai", answer_anything, OWN, "tenant", "caches only its tools"),
        ("anthropic", answer_anything, OWN_WORKSPACE, "tenant", "caches only its tools"),
        ("openai", answer_anything, OWN, "pooled", None),
        ("openai", answer_anything, SHARED, "tenant", None),
    ],
)
def test_the_gateway_says_what_secrecy_costs(tmp_path, log, kind, answer, upstream, scope, cost):
    config = write_config(tmp_path, {"acme": {"scope": scope}}, upstream)
    with mocking(answer) as mock, gateway(mock.url, kind, *config):
        said = [cost and cost in line for line in log if 'scope = "pooled"' in line]
    assert any(line.startswith("Gateway to") for line in log)
    assert said == ([True] if cost else [])


def salt_only_server(config):
    async def prove():
        pass

    adapter = SaltOnlyAdapter(Response(), guard_rules(), prove)
    return ApiHalf(LiveDeployment(config), adapter, SimpleNamespace())


@pytest.mark.parametrize(
    ("in_file", "stored", "costs"),
    [
        ("tenant", None, True),
        ("pooled", None, False),
        ("user", "pooled", False),
        ("pooled", "tenant", True),
    ],
)
def test_salt_only_mode_and_its_check_say_what_it_costs(tmp_path, log, in_file, stored, costs):
    config, _ = write_config(tmp_path, {"acme": {"scope": in_file}})
    if stored:
        set_keys(config, database="sqlite:///wall.db")
        assert prefixwall("keys", "add", "zenith", "--scope", stored, "--config", config).code == 0
        assert "zenith" not in config.read_text()
    half = salt_only_server(config)
    asyncio.run(half.start())
    half.close()
    (line,) = (line for line in log if line.startswith("salt-only mode"))
    row = end_user_row(load_deployment(config).config, config, salt_only=True)
    assert [SALT_COST in text for text in (line, row.text)] == [costs] * 2
    assert 'scope = "pooled"' in SALT_COST


def end_user_row(config, path, salt_only=False):
    (row,) = (row for row in review_config(config, path, salt_only) if row.subject == "End users")
    return row


ISSUER = {"issuer": "https://login.example", "audience": "llm", "tenant_claim": "org"}


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({}, Status.PROTECTED, "to themselves"),
        ({"tenants": {"a": {"scope": "user"}}}, Status.PROTECTED, "to themselves"),
        ({"tenants": TENANTS}, Status.EXPOSED, "in 1 of the tenants"),
        ({"defaults": {"scope": "pooled"}}, Status.PROTECTED, "to themselves"),
        ({"defaults": {"scope": "pooled"}, "gateways": GATEWAYS}, Status.EXPOSED, "of gateways"),
        ({"issuers": {"login": ISSUER | {"scope": "pooled"}}}, Status.EXPOSED, "with tokens"),
        ({"policy": "open"}, Status.EXPOSED, "under policy open"),
        ({"policy": "selective"}, Status.EXPOSED, "Other requests"),
    ],
)
def test_check_says_whether_end_users_are_protected(tmp_path, settings, status, words):
    config = Config.model_validate({"tenants": {"a": {}}} | settings)
    row = end_user_row(config, tmp_path / "prefixwall.toml")
    assert row.status is status
    assert words in row.text
    assert SALT_COST not in row.text


CHURNING = {"careless": {}, "honest": {}, "pooled": {"scope": "pooled"}}


@pytest.fixture
def churn(monkeypatch, log):
    """Gives a run of requests for each tenant, and then requires one alert, for the right one."""
    monkeypatch.setattr(user_churn, "RUN_SECONDS", 0)
    monkeypatch.setattr(user_churn, "RUN", 4)
    names = map(str, count())
    yield [
        (tenant, {"messages": TURNS, "user": "ann" if tenant == "honest" else next(names)})
        for tenant in [*CHURNING] * 10
    ]
    assert [json.loads(line)["tenant"] for line in log if "user_churn" in line] == ["careless"]


@pytest.mark.parametrize(
    ("kind", "answer", "upstream"),
    [
        ("vllm", Engine("0.32.0"), {}),
        ("openai", answer_anything, SHARED | {"accounts": {"careless": {"organization": "own"}}}),
    ],
)
def test_the_gateway_notices_a_new_user_in_each_request(tmp_path, churn, kind, answer, upstream):
    config, keys = write_config(tmp_path, CHURNING, upstream)
    keys["scraper"] = add_key(config, "scraper", Role.SCRAPER)
    with mocking(answer) as mock, gateway(mock.url, kind, config, keys) as wall:
        for tenant, body in churn:
            wall.post(CHAT, tenant, model="gpt-6" if upstream else "m", **body).raise_for_status()
        metrics = wall.request("GET", "/metrics", "scraper").text
    assert "prefixwall_user_churn_alerts_total 1.0" in metrics


def test_salt_only_mode_notices_it(tmp_path, churn):
    config, keys = write_config(tmp_path, CHURNING)
    scraper, half = add_key(config, "scraper", Role.SCRAPER), salt_only_server(config)

    async def metrics():
        client = in_process_client(half.guard, None)
        for tenant, body in churn:
            reply = await client.post(CHAT, headers={"x-api-key": keys[tenant]}, json=body)
            reply.raise_for_status()
        return (await client.get("/metrics", headers={"x-api-key": scraper})).text

    assert "prefixwall_user_churn_alerts_total 1.0" in asyncio.run(metrics())


def test_a_server_notices_it_by_the_header_too(churn):
    tenants = {name: rules | {"keys": [digest(name)]} for name, rules in CHURNING.items()}
    server = GuardedApp(tenants=tenants)
    for tenant, body in churn:
        headers = {DEFAULT_TENANT_HEADER: tenant, USER_HEADER: body.pop("user")}
        server.request(ROUTE, "edge", headers, json=body).raise_for_status()

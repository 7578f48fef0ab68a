"""A token's tenant on its way from the gateway's rewrite to a real guard."""

import asyncio
import json

import pytest
from starlette.datastructures import Headers

from prefixwall.config.keys import digest
from prefixwall.config.schema import DEFAULT_TENANT_HEADER
from prefixwall.config.upstream import Upstream
from prefixwall.core.rule import Sharing
from prefixwall.gateway.calls import Incoming
from prefixwall.gateway.upstreams.own_server import OwnServer, RoutedServer
from testbed.gateways import UPSTREAM_KEY
from testbed.issuers import Signer, write_keys
from tests.http.guarded_app import GuardedApp
from tests.tenants.token_worlds import ISSUER, World

ROUTE = "POST /v1/completions"
GATEWAYS = {"edge": {"keys": [digest(UPSTREAM_KEY)]}}
TIERS = {"paid": {"sharing": "full"}, "pooled": {"scope": "pooled"}, "strict": {"sharing": "none"}}


class Chain:
    def __init__(self, folder, upstream):
        router = Upstream(routing="tenant") if upstream is RoutedServer else None
        self._upstream = upstream(UPSTREAM_KEY, DEFAULT_TENANT_HEADER, router=router)
        self._signer = Signer()
        write_keys(folder / "keys.json", self._signer.jwk())
        self.gateway = World(
            folder, jwks_file="keys.json", user_claim="sub", tier_claim="plan", tiers=TIERS
        )
        self.server = GuardedApp(gateways=GATEWAYS)

    def arrives_as(self, sub="ann", plan="free", org="acme", **fields):
        tenant = self.gateway.holder(self._signer.sign(ISSUER, org=org, sub=sub, plan=plan))
        raw = json.dumps({"prompt": "x", **fields}).encode()
        request = Incoming(self.gateway.directory, tenant, ROUTE, Headers(), raw)
        sent = asyncio.run(self._upstream.rewrite(request))
        self.server.request(ROUTE, None, sent.headers, content=sent.content).raise_for_status()
        return self.server.requester


@pytest.fixture(params=[OwnServer, RoutedServer])
def chain(request, tmp_path):
    return Chain(tmp_path, request.param)


def test_it_keeps_its_tier_its_one_sender_and_its_rotation(chain):
    sharing = [chain.arrives_as(plan=plan).sharing for plan in ("paid", "free", "strict")]
    assert sharing == [Sharing.FULL, Sharing.READ, Sharing.NONE]
    ann, bob, other = chain.arrives_as(), chain.arrives_as("bob"), chain.arrives_as(org="zenith")
    assert ann.sender == bob.sender != other.sender
    assert len({ann.namespace, bob.namespace, other.namespace}) == 3
    assert chain.arrives_as() == ann

    chain.gateway.edit({"rotations": {f"{ISSUER}#acme": "a new namespace"}})
    assert chain.arrives_as().namespace != ann.namespace
    assert chain.arrives_as().sender == ann.sender


@pytest.mark.parametrize("plan", ["free", "pooled"])
def test_a_server_that_separates_end_users_goes_by_the_tokens(chain, plan):
    chain.server.configure(gateways=GATEWAYS, defaults={"scope": "user"})

    def namespace(sub, **fields):
        return chain.arrives_as(sub, plan, **fields).namespace

    assert namespace("ann") == namespace("ann") == namespace("ann", user="bob")
    assert namespace("ann", user="bob") != namespace("bob", user="bob")


def test_a_pooled_tier_has_one_cache_only_on_a_server_that_allows_it(chain):
    assert chain.arrives_as("ann", "pooled") != chain.arrives_as("bob", "pooled")
    chain.server.configure(gateways=GATEWAYS, defaults={"scope": "pooled"})
    assert chain.arrives_as("ann", "pooled") == chain.arrives_as("bob", "pooled")

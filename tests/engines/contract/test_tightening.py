"""Under `selective`, an edit that tightens an owner's rules stops sharing until the window ends."""

import secrets
import time

import pytest

from prefixwall.config.editing import edit
from testbed.fixtures import core
from testbed.issuers import AUDIENCE, Signer, write_keys
from testbed.servers import fresh_text, fresh_tokens
from tests.commands import prefixwall
from tests.engines.chat_bodies import chat_hit
from tests.engines.publishing import publish

pytestmark = pytest.mark.engine("selective")

ISSUER = "https://login.example"
# No reply says when the engine half has heard of a change in the database.
ENGINE_DELAY_SECONDS = 1
LOOSEST = {"sharing": "full", "scope": "pooled", "share": "prompt"}
TIGHTER = {
    "read": {"sharing": "read"},
    "none": {"sharing": "none"},
    "tenant": {"scope": "tenant"},
    "user": {"scope": "user"},
    "request": {"scope": "request"},
    "preamble": {"share": "preamble"},
}


class InFile:
    """A tenant with the loosest rules. The two classes below keep theirs elsewhere."""

    def __init__(self, server, folder):
        self.server, (self.key,) = server, server.tenants(1)
        self.set(**LOOSEST)

    def set(self, **rules):
        self.server.admin.set_tenants([self.key], **rules)

    def remove(self):
        admin = self.server.admin
        with edit(admin.config) as (values, _):
            del values["tenants"][admin.name_of(self.key)]
        admin.wait_for_config()


class InDatabase:
    def __init__(self, server, folder):
        self.server, self.name = server, f"stored-{secrets.token_hex(4)}"
        self.key = self._call("POST", "", name=self.name, **LOOSEST).json()["key"]

    def set(self, **rules):
        self._call("PATCH", f"/{self.name}", **rules)
        self._wait_for_server()

    def remove(self):
        self._call("DELETE", f"/{self.name}")
        self._wait_for_server()

    def _call(self, method, path, **body):
        route, key = f"/prefixwall/tenants{path}", self.server.admin.operator_key
        return self.server.request(method, route, key, json=body or None).raise_for_status()

    def _wait_for_server(self):
        """Changes are read in order, and `keys revoke` returns once every server has read it."""
        name = f"unused-{secrets.token_hex(4)}"
        self._call("POST", "", name=name)
        assert prefixwall("keys", "revoke", name, "--config", self.server.admin.config).code == 0
        time.sleep(ENGINE_DELAY_SECONDS)


class InTier:
    def __init__(self, server, folder):
        self.server, signer = server, Signer()
        write_keys(folder / "keys.json", signer.jwk())
        self._issuer = {"issuer": ISSUER, "audience": AUDIENCE, "tenant_claim": "org"}
        self._issuer |= {"tier_claim": "plan", "jwks_file": str(folder / "keys.json")}
        self.key = signer.sign(ISSUER, org="acme", plan="paid")
        self.set()

    def set(self, **rules):
        tiers = {"paid": LOOSEST | rules}
        self.server.admin.configure(issuers={"login": self._issuer | {"tiers": tiers}})

    def remove(self):
        self.server.admin.configure(issuers=None)


@pytest.fixture(params=[InFile, InDatabase, InTier], ids=["file", "database", "tier"])
def tenant(request, server, tmp_path):
    return request.param(server, tmp_path)


def tighten(tenant, how):
    if how == "removed":
        tenant.remove()
    else:
        tenant.set(**TIGHTER[how])


def is_shared(server, sender, prober, prompt=None):
    prompt = prompt or fresh_tokens(1)
    server.hit(sender, prompt)
    return server.hit(prober, prompt) == 1


@pytest.mark.parametrize("how", [pytest.param("removed", marks=core), *TIGHTER])
def test_tightening_an_owner_leaves_only_entries_shared_until_the_window_ends(server, tenant, how):
    (bystander, prober), public = server.tenants(2), fresh_tokens(1)
    owners, bystanders, later = (fresh_tokens(1) for _ in range(3))
    publish(server, prompt=public)
    assert is_shared(server, tenant.key, prober, owners)
    assert is_shared(server, bystander, prober, bystanders)

    tighten(tenant, how)

    seen = {
        "the owner's": server.hit(prober, owners),
        "a bystander's": server.hit(prober, bystanders),
        "sent later": is_shared(server, bystander, prober, later),
        "own repeat": server.hit(bystander, later),
        "published": is_shared(server, bystander, prober, public),
    }
    server.admin.start_afresh()
    seen["in the next window"] = is_shared(server, bystander, prober)
    assert [what for what, hit in seen.items() if hit] == [
        "own repeat",
        "published",
        "in the next window",
    ]


def test_undoing_the_edit_does_not_resume_sharing(server, tenant):
    bystander, prober = server.tenants(2)
    assert is_shared(server, tenant.key, prober)

    tenant.set(sharing="read")
    tenant.set(sharing="full")

    assert not is_shared(server, bystander, prober)


def test_limiting_the_whole_server_to_preambles_stops_even_their_sharing(server):
    owner, prober = server.tenants(2)

    def hit_on_a_new_preamble():
        system = fresh_text(70)
        return [chat_hit(server, key, system) for key in (owner, prober)][-1]

    before = hit_on_a_new_preamble()
    server.admin.configure(share="preamble")
    after = hit_on_a_new_preamble()
    server.admin.start_afresh()

    assert (before, after, hit_on_a_new_preamble()) == (2, 0, 2)


@core
def test_tightening_a_tenant_that_has_sent_nothing_leaves_sharing_on(server, tenant):
    (owner, prober), earlier = server.tenants(2), fresh_tokens(1)
    server.hit(owner, earlier)

    for how in [*TIGHTER, "removed"]:
        tighten(tenant, how)
        assert is_shared(server, owner, prober), how

    assert server.hit(prober, earlier) == 1


def test_an_edit_that_loosens_an_owners_rules_leaves_sharing_on(server, tenant):
    bystander, prober = server.tenants(2)
    tenant.set(scope="user")
    server.hit(tenant.key, fresh_tokens(1), user="ann")

    tenant.set(scope="tenant")

    assert is_shared(server, bystander, prober)

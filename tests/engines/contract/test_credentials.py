"""Who may call what, with a key or with an issuer's token."""

import pytest

from testbed.fixtures import core, on
from testbed.issuers import AUDIENCE, Signer, write_keys
from testbed.servers import fresh_tokens

ISSUER = "https://login.example"
isolate = pytest.mark.engine("isolate")


@core
@pytest.mark.parametrize("status", [on("stock", 200), on("isolate", 401)])
@pytest.mark.parametrize("key", [None, "pw-unknown"])
def test_a_prompt_without_a_valid_key(server, status, key):
    assert server.post("/v1/completions", key, prompt="Hi", max_tokens=1).status_code == status


@isolate
def test_metrics_and_status_take_an_operator_key(server):
    keys = [None, *server.tenants(1), server.admin.operator_key]

    for path in ("/metrics", "/prefixwall/status"):
        assert [server.request("GET", path, key).status_code for key in keys] == [401, 403, 200]
    assert server.request("GET", "/health").status_code == 200


@pytest.fixture
def token(server, tmp_path):
    """Makes tokens that the server trusts. The paid tier has full sharing."""
    signer, file = Signer(), tmp_path / "keys.json"
    write_keys(file, signer.jwk())
    issuer = {"issuer": ISSUER, "audience": AUDIENCE, "jwks_file": str(file)}
    issuer |= {"tenant_claim": "org", "user_claim": "sub", "tier_claim": "plan"}
    server.admin.configure(issuers={"login": issuer | {"tiers": {"paid": {"sharing": "full"}}}})
    return lambda org, sub="ann", **claims: signer.sign(ISSUER, org=org, sub=sub, **claims)


@isolate
def test_a_token_names_its_tenant_and_user(server, token):
    (listed,), prompt = server.tenants(1), fresh_tokens(1)
    namesake = token(server.admin.name_of(listed))
    senders = [token("acme"), token("acme"), token("acme", "bob"), token("other"), listed, namesake]

    assert [server.hit(each, prompt) for each in senders] == [0, 1, 0, 0, 0, 0]

    for refused in (token("acme", exp=1), Signer().sign(ISSUER, org="acme", sub="ann")):
        assert server.post("/v1/completions", refused, prompt=prompt).status_code == 401


@pytest.mark.engine("selective")
def test_only_tokens_of_a_tier_with_full_sharing_share_a_prefix(server, token):
    for plan, shared in (("free", 0), ("paid", 1)):
        prompt = fresh_tokens(1)
        server.hit(token(plan, plan=plan), prompt)

        assert server.hit(token("reader"), prompt) == shared

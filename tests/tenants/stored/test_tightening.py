"""Under `selective`, a change in the database stops the lending as an edit of the config does."""

import pytest

from prefixwall.paper.owners import Owners
from testbed.issuers import AUDIENCE, Signer, write_keys


@pytest.fixture
def site(new_site):
    site = new_site(gateways=["edge"], policy="selective")
    for name in ("a", "b"):
        site.add(name)
    return site


def owning(site, tenant):
    """The tenant owns blocks. Returns a function that names it if its rules have tightened."""
    owners = Owners()
    owners.note(tenant, site.live.current.directory.requester(tenant).preamble_only)

    def tightened():
        return owners.take_tightened(site.live.current.directory)

    assert tightened() == []
    return tightened


@pytest.mark.parametrize(
    ("rules", "stops"),
    [
        ({"client_salt": "ignore"}, False),
        ({"group": "team"}, False),
        ({"sharing": "read"}, True),
        ({"sharing": "none"}, True),
        ({"scope": "user"}, True),
        ({"scope": "request"}, True),
        ({"share": "preamble"}, True),
        (None, True),
    ],
)
def test_a_stored_owner_that_is_tightened_or_removed_is_noticed(site, rules, stops):
    tightened, bystander = (owning(site, site.principal(name)) for name in "ab")

    with site.changing() as registry:
        registry.change("a", rules) if rules else registry.remove("a")

    assert (tightened(), bystander()) == (["a"] if stops else [], [])


def test_an_unrelated_edit_of_the_file_stops_nothing(site):
    tightened = owning(site, site.principal("a"))
    site.configure(defaults={"sharing": "read"}, tenants={"filed": {}})
    assert tightened() == []


def test_a_gateways_tenants_still_follow_the_defaults(site):
    tightened = owning(site, site.principal("x", "edge"))
    site.configure(defaults={"sharing": "read"})
    assert tightened() == ["x"]


@pytest.mark.parametrize("change", ["rotate", "remove and add"])
def test_a_new_namespace_is_no_second_sender(site, change):
    before = site.principal("a")
    with site.changing() as registry:
        if change == "rotate":
            registry.rotate("a")
        else:
            registry.remove("a")
            registry.create("a", {})

    after = site.principal("a")
    assert after.namespace_seed != before.namespace_seed
    assert (after.sender, after.counted_as) == (before.sender, before.counted_as)


def test_a_tenant_that_joins_a_group_stops_counting_as_itself(site):
    site.stored.changed.clear()
    for name in "ab":
        site.add(name, "--group", "team")

    assert site.principal("a").sender == site.principal("b").sender
    assert list(site.stored.changed) == ["a", "b"]
    assert not site.live.current.directory.is_counted_as_itself("a")


ISSUER = "https://login.example"


def issuers(**paid):
    table = {"issuer": ISSUER, "audience": AUDIENCE, "tenant_claim": "org", "tier_claim": "plan"}
    tiers = {"paid": {"sharing": "full"} | paid, "other": {"sharing": "full"}}
    return {"login": table | {"jwks_file": "keys.json", "tiers": tiers}}


@pytest.fixture
def token_of(site, tmp_path):
    write_keys(tmp_path / "keys.json", (signer := Signer()).jwk())
    site.configure(issuers=issuers(), defaults={"sharing": "read"})
    return lambda org: site.holder(signer.sign(ISSUER, org=org, plan="paid"))


@pytest.mark.parametrize(
    ("tables", "stops"),
    [
        (issuers(client_salt="ignore"), False),
        (issuers(sharing="read"), True),
        (issuers(share="preamble"), True),
        (None, True),
    ],
)
def test_a_tier_that_is_tightened_is_noticed(site, token_of, tables, stops):
    tightened = owning(site, token_of("x"))
    site.configure(issuers=tables, tenants={"filed": {}})
    assert tightened() == ([f"{ISSUER}#x"] if stops else [])


def test_a_tokens_tenant_is_rotated_through_the_database(site, token_of):
    text, before = site.path.read_text(), token_of("a/b")
    assert token_of("a/b").namespace_seed == before.namespace_seed
    assert site.run("rotate", before.name).code == 0
    assert token_of("a/b").namespace_seed != before.namespace_seed
    assert site.path.read_text() == text
    assert "no issuer" in site.run("rotate", "https://other.example#a").err

"""Who may use which adapter, by the rules alone."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixwall.config.adapters import Grant, owner_name
from prefixwall.config.issuers import tenant_name
from prefixwall.config.keys import Role
from prefixwall.config.reading import validate_values
from prefixwall.config.secret import Secret
from prefixwall.engines.weights import Weights
from prefixwall.errors import PrefixWallError
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.unused_adapters import describe_unused
from testbed.issuers import Signer, write_keys
from tests.tenants.token_worlds import ISSUER, World


def directory_of(**config):
    return Directory(validate_values(config), Secret(b"s" * 32))


def usable(directory, tenant, *adapters):
    principal = directory.listed(tenant) if isinstance(tenant, str) else tenant
    return [each for each in adapters if directory.may_use(principal, each)]


def test_by_default_a_tenant_has_the_folder_of_its_name():
    directory = directory_of(tenants={"acme": {}, "a.me": {}})
    names = "acme/sql", "acme/v2/sql", "acme", "acme-corp/sql", "ACME/sql", "acme/../bob/sql", "sql"
    assert usable(directory, "acme", *names) == ["acme/sql", "acme/v2/sql"]
    assert usable(directory, "acme", "acme/" + "x" * 600) == []
    assert usable(directory, "a.me", *names) == []


def test_a_wildcard_does_not_cross_into_a_tenants_folder():
    directory = directory_of(tenants={"acme": {"adapters": ["acme-*"]}}, public_adapters=["sql*"])
    names = "acme-1", "acme-corp/x", "sql-helper", "sqlcorp/x"
    assert usable(directory, "acme", *names) == ["acme-1", "sql-helper"]


@pytest.mark.parametrize(
    "pattern",
    ["{tenant}-*", "{tenant}*", "*/{tenant}", "{user}/*", "a b", "", "team-*/sql", "*a*a*"],
)
def test_a_pattern_under_which_names_could_overlap_is_refused(pattern):
    with pytest.raises(PrefixWallError, match="not a pattern"):
        directory_of(defaults={"adapters": [pattern]})


_parts = st.lists(st.sampled_from(["a", "b", "/", "*", ":", "%2F", "https:"]), min_size=1).map(
    "".join
)
_owners = st.one_of(
    st.from_regex(r"(a|b|https:)(a|b|:)?(~a)?", fullmatch=True),
    st.builds(tenant_name, _parts, _parts | st.just("a#a")).map(owner_name),
)


@given(_owners, _owners, _parts)
def test_no_tenants_name_matches_anothers_adapter(owner, other, rest):
    adapter, patterns = f"{owner}/{rest}", ("{tenant}/*",)
    assert Grant(owner, patterns).covers(adapter)
    assert Grant(other, patterns).covers(adapter) == (other == owner)


def test_an_adapter_that_is_spelt_out_is_not_given_by_name():
    tenants = {"acme": {"adapters": ["meta/sql", "team/{tenant}/*"]}, "meta": {}, "team": {}}
    directory, names = directory_of(tenants=tenants), ("meta/sql", "meta/own", "team/acme/x")
    assert usable(directory, "acme", *names) == ["meta/sql", "team/acme/x"]
    assert usable(directory, "meta", *names) == ["meta/own"]
    assert usable(directory, "team", *names) == []


@pytest.mark.parametrize(
    ("config", "folder"),
    [
        ({"gateways": {"edge": {}}}, "acme"),
        ({"gateways": {"edge": {}, "partner": {}}}, "acme~edge"),
        ({"gateways": {"edge": {}}, "tenants": {"acme": {"gateways": []}}}, "acme~edge"),
    ],
)
def test_a_gateways_tenant_has_the_bare_name_only_if_it_can_mean_nobody_else(config, folder):
    directory = directory_of(**config)
    tenant = directory.behind_gateway(directory.staff(Role.GATEWAY, "edge"), "acme")
    assert usable(directory, tenant, "acme/x", "acme~edge/x", "acme~partner/x") == [f"{folder}/x"]


def test_a_tokens_tenant_has_its_own_folder_and_its_tiers_patterns(tmp_path):
    write_keys(tmp_path / "keys.json", (signer := Signer()).jwk())
    tiers = {"paid": {"adapters": ["{tenant}/*", "pro"]}}
    world = World(tmp_path, jwks_file="keys.json", tier_claim="plan", tiers=tiers)
    world.poll_until(lambda: world.status(signer.sign(ISSUER, org="acme")) == 200)

    def of(**claims):
        holder = world.holder(signer.sign(ISSUER, **claims))
        return usable(world.directory, holder, "acme/x", f"{ISSUER}#acme/x/y", "pro")

    assert of(org="acme") == [f"{ISSUER}#acme/x/y"]
    assert of(org="acme/x") == []
    assert of(org="other", plan="paid") == ["pro"]


@pytest.mark.parametrize(
    ("config", "unused"),
    [
        ({"tenants": {"acme": {}}}, "'bob/x', 'sql'"),
        ({"tenants": {"acme": {"adapters": ["sql"]}, "bob": {}}}, "'acme/x'"),
        ({"gateways": {"edge": {}}}, "'sql'"),
        ({"gateways": {"edge": {}}, "public_adapters": ["s*"]}, None),
    ],
)
def test_adapters_that_nobody_can_use_are_named(tmp_path, config, unused):
    text = describe_unused(validate_values(config), tmp_path / "x", ["acme/x", "bob/x", "sql"])
    assert text.startswith(f"No tenant can use {unused}. ") if unused else not text


def test_weights_have_one_version_across_restarts_until_they_change(tmp_path):
    file = tmp_path / "adapter_model.safetensors"
    file.write_bytes(b"old")

    def version(weights):
        return asyncio.run(weights.version())

    running, unused = (Weights(str(tmp_path), is_at_start_up=True) for _ in range(2))
    old = version(running)
    assert version(Weights(str(tmp_path), True)) == old != version(Weights(str(tmp_path), False))
    (tmp_path / "staged").write_bytes(b"new")
    (tmp_path / "staged").replace(file)
    assert running.is_overwritten
    # An engine that has the old weights must not use the new ones' version.
    assert len({old, version(unused), version(Weights(str(tmp_path), True))}) == 3
    file.unlink()
    assert not running.is_overwritten

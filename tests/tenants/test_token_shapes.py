"""Tokens as providers shape them: their kinds, audiences, organizations, roles and scopes."""

import itertools
import re
import tomllib
from pathlib import Path

import pytest

from prefixwall.config.schema import Issuer
from testbed.issuers import Signer, write_keys
from tests.tenants.token_worlds import ISSUER, World

SIGNER = Signer()


def token(**claims):
    return SIGNER.sign(ISSUER, **{"org": "acme"} | claims)


@pytest.fixture
def new_world(tmp_path):
    write_keys(tmp_path / "keys.json", SIGNER.jwk())
    return lambda top=None, **table: World(tmp_path, top, jwks_file="keys.json", **table)


def test_cognitos_access_tokens_name_their_audience_in_client_id(new_world):
    def cognito(**claims):
        usual = {"aud": None, "client_id": "llm", "token_use": "access", "scope": "openid api/llm"}
        return token(header={"typ": None}, **usual | claims)

    world = new_world()
    assert "no aud claim" in world.refusal(cognito())
    world.edit(audience_claim="client_id", require={"scope": "api/llm"})

    assert [world.status(cognito(aud=aud)) for aud in (None, "https://api.example")] == [200, 200]
    assert "another audience" in world.refusal(cognito(client_id="mail", aud="llm"))
    assert "no client_id claim" in world.refusal(cognito(client_id=None, aud="llm"))
    assert "token_use" in world.refusal(cognito(token_use="id"))


def test_only_tokens_for_access_are_accepted(new_world):
    world = new_world()
    access_types = [None, "JWT", "jwt", "JOSE", "at+jwt", "at+JWT", "application/at+jwt"]
    for typ in (*access_types, "application/okta-internal-at+jwt"):
        assert world.status(token(header={"typ": typ})) == 200, typ
    for claims in [
        *({"typ": typ} for typ in ("Bearer", "DPoP")),
        {"tokenName": "access_token", "token_type": "Bearer"},
        {"tokenType": "access-token", "type": "normal-user"},
        {"nonce": "n", "at_hash": "h"},
        {"idtyp": "app"},
    ]:
        assert world.status(token(**claims)) == 200, claims

    other_types = ["logout+jwt", "application/secevent+JWT", "dpop+jwt", "id_token+jwt", "eat+jwt"]
    for typ in (*other_types, "token-introspection+jwt", "oauth-id-jag+jwt", ["JWT"], 1):
        assert "by its header typ" in world.refusal(token(header={"typ": typ})), typ
    for name, value in [
        *(("typ", typ) for typ in ("ID", "Refresh", "Offline", "Logout", "Serialized-ID")),
        *(("typ", typ) for typ in ("InitialAccessToken", "reset-credentials", ["Bearer"], False)),
        *(("token_use", use) for use in ("id", "refresh", "")),
        *((name, "refresh") for name in ("token_type", "tokenType", "type")),
        *((name, "id_token") for name in ("tokenName", "token_usage")),
        ("events", {"http://schemas.openid.net/event/backchannel-logout": {}}),
        ("events", {}),
    ]:
        sent = token(header={"typ": "at+jwt"}, **{name: value})
        assert f"401 The token is not an access token, by its claim {name}." == world.refusal(sent)


def test_require_can_name_a_providers_own_word_for_access(new_world):
    world = new_world(require={"token_type": "service"})

    assert world.status(token(token_type="service")) == 200
    assert world.status(token(token_type="refresh")) == 401
    assert world.status(token(token_type="service", typ="Logout")) == 401


def test_keycloaks_organization_must_have_one_member(new_world):
    world = new_world(tenant_claim="organization")
    keyed = {"acme": {"id": "42", "region": ["eu"]}}
    shapes = ["acme", ["acme"], {"acme": {}}, keyed, [keyed], ["acme", keyed]]
    assert {world.holder(token(organization=each)).name for each in shapes} == {f"{ISSUER}#acme"}

    for reason, shapes in {
        "missing or empty": [None, [], {}, [{}], {"": {}}],
        "several members": [["acme", "b"], {"acme": {}, "b": {}}, ["b", keyed], ["acme", ""]],
        # By their keys, every tenant would be the same one.
        "must be a string": [{"id": "acme"}, [{"name": "acme"}], {"ids": ["acme"]}, [None]],
    }.items():
        for each in shapes:
            assert reason in world.refusal(token(organization=each)), each


TIERS = {
    "paid": {"sharing": "full"},
    "partner": {"sharing": "full"},
    "plain": {},
    "regulated": {"sharing": "none"},
    "careful": {"sharing": "full", "share": "preamble"},
    "per-user": {"sharing": "full", "scope": "user"},
    "uncached": {"sharing": "full", "scope": "request"},
    "unsalted": {"sharing": "full", "client_salt": "ignore"},
    "tuned": {"sharing": "full", "adapters": ["{tenant}/*", "pro"]},
}


@pytest.mark.parametrize(
    ("roles", "tier"),
    [
        ([], None),
        (["offline_access", "Paid", "paid plain"], None),
        (["offline_access", "paid", 7, "r" * 300], "paid"),
        (["paid", "partner"], "paid"),
        (["paid", "plain"], "plain"),
        (["paid", "plain", "regulated"], "regulated"),
        (["paid", "careful"], "careful"),
        (["careful", "plain", "regulated"], "regulated"),
        (["paid", "per-user"], "per-user"),
        (["regulated", "per-user", "uncached"], "uncached"),
        (["unsalted", "partner"], "partner"),
        (["tuned", "partner"], "partner"),
    ],
)
def test_of_several_roles_the_strictest_tier_applies(new_world, roles, tier):
    world = new_world(tier_claim=["realm_access", "roles"], tiers=TIERS)
    alone = world.holder(token(realm_access={"roles": tier}))

    assert alone.tier.endswith(f"/{tier or ''}")
    for order in itertools.permutations(roles):
        assert world.holder(token(realm_access={"roles": order})) == alone


def test_roles_are_refused_if_no_tier_is_safe_for_all_of_them(new_world):
    world = new_world(tier_claim="roles", tiers=TIERS)

    for roles in (["per-user", "regulated"], ["careful", "plain"]):
        assert f"tiers {', '.join(roles)}, and none" in world.refusal(token(roles=roles[::-1]))
    for roles in (["paid", ["regulated"]], ["paid", {"name": "regulated"}], {"paid": {}}):
        assert "must be a string" in world.refusal(token(roles=roles))


@pytest.mark.parametrize(
    ("wanted", "having", "lacking"),
    [
        (
            "llm",
            ["llm", "openid llm", ["a", "llm"]],
            ["llm2", "LLM", "a,llm", ["a llm"], [["llm"]]],
        ),
        ("llm", [[None, "llm"]], [None, "", [], {"llm": {}}, True]),
        ("ML team", ["ML team", ["ML team"]], ["ML", "team ML"]),
        (True, [True, "true"], [False, 1, "True"]),
        (1, [1, "1", [1]], [True, 1.0, 11]),
        ({"any_of": ["a", "b"]}, ["a", "x b", ["b"]], ["c", "ab", None]),
        ({"roles": "llm"}, [{"roles": ["llm"]}], ["llm", {"other": "llm"}, [{"roles": "llm"}]]),
    ],
)
def test_a_required_claim_must_be_list_or_hold_its_value(new_world, wanted, having, lacking):
    world = new_world(require={"a.example/c": wanted})

    for value in having:
        assert world.status(token(**{"a.example/c": value})) == 200, value
    for value in lacking:
        assert "lacks the value" in world.refusal(token(**{"a.example/c": value})), value


def test_an_edit_of_require_reaches_tokens_that_are_already_verified(new_world):
    world = new_world()
    sent = [token(), token(scope="llm"), token(scope="llm", azp="a"), token(scope="llm", azp="b")]
    assert list(map(world.status, sent)) == [200] * 4

    for require, statuses in [
        ({"scope": "llm"}, [401, 200, 200, 200]),
        ({"scope": "llm", "azp": {"any_of": ["a", "b"]}}, [401, 401, 200, 200]),
        ({"scope": "llm", "azp": "b"}, [401, 401, 401, 200]),
        ({}, [200] * 4),
    ]:
        world.edit(require=require)
        assert list(map(world.status, sent)) == statuses


def test_the_manuals_examples_admit_only_whom_they_name(new_world):
    page = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
    blocks = re.findall(r"```toml\n(\[issuers.*?)```", page, re.DOTALL)
    tables = tomllib.loads("".join(blocks))["issuers"]
    assert all(Issuer.model_validate(table).require for table in tables.values())

    def pod(namespace):
        place = {"namespace": namespace, "serviceaccount": {"uid": "1"}}
        return token(header={"typ": None}, aud=["llm"], **{"kubernetes.io": place})

    world = new_world(**{key: tables["cluster"][key] for key in ("require", "tenant_claim")})
    assert [world.status(pod(name)) for name in ("search", "support", "other")] == [200, 200, 401]

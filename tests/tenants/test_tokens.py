"""Which tokens are accepted, and whose they are."""

import base64
import hmac
import json
import pickle
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from starlette.responses import JSONResponse

from prefixwall.config.editing import rotate_namespace
from prefixwall.config.keys import Role, digest
from prefixwall.config.promises import promise_of
from prefixwall.config.schema import NAME_PATTERN
from prefixwall.engines.config_review import review_config
from prefixwall.engines.hooked import engine_settings
from prefixwall.errors import PrefixWallError
from prefixwall.http.refusals import RefusedError
from prefixwall.http.stored_responses import guard_stored_responses
from prefixwall.tenants.authenticators import tokens
from testbed.gateways import HTTP, UPSTREAM_KEY, gateway, mocking, write_config
from testbed.issuers import Signer, mock_provider, write_keys
from tests.tenants.token_worlds import ISSUER, World

SIGNER = Signer()
YEAR = 365 * 86_400
TIERS = {"tier_claim": "plan", "tiers": {"paid": {"sharing": "full"}, "plain": {}}}


def token(**claims):
    return SIGNER.sign(ISSUER, **{"org": "acme"} | claims)


def encoded(part):
    raw = part if isinstance(part, bytes) else json.dumps(part).encode()
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


@pytest.fixture
def new_world(tmp_path):
    def new_world(top=None, jwks=None, **table):
        write_keys(tmp_path / "keys.json", *(jwks or [SIGNER.jwk()]))
        return World(tmp_path, top, **{"jwks_file": "keys.json"} | table)

    return new_world


def test_each_kind_of_public_key_is_accepted(new_world):
    signers = [Signer(name, name) for name in ("RS256", "PS384", "ES256", "ES512", "EdDSA")]
    unnamed = Signer(None, "ES384")
    odd = [7, {}, {"kty": "new"}, {"kty": []}, {"kty": "RSA", "n": 1, "e": ""}, SIGNER.jwk(kid=[])]
    world = new_world(jwks=[*odd, *(signer.jwk() for signer in (*signers, unnamed))])

    for signer in (*signers, unnamed):
        assert world.holder(signer.sign(ISSUER, org="acme")).name == f"{ISSUER}#acme"


def test_wrong_claims_are_refused_with_the_reason(new_world):
    world, now = new_world(), int(time.time())
    for claims, reason in [
        ({"exp": now - 60}, "has expired"),
        ({"exp": None}, "no exp claim"),
        *(({"exp": exp}, "well-formed") for exp in (float("inf"), float("nan"), [], "soon")),
        *(({"exp": exp}, "over a year") for exp in (now * 1000, now * 1e3, f"{now}000", 1e300)),
        ({"exp": now * 1000, "iat": now * 1000}, "over a year"),
        ({"exp": now + YEAR + 3600}, "over a year"),
        *(({name: 10**400}, "well-formed") for name in ("exp", "nbf", "iat")),
        *(({"exp": exp}, "has expired") for exp in (True, 0, -1e300, now - 60.5)),
        ({"nbf": now + 60}, "not valid yet"),
        ({"iat": now + 60}, "not valid yet"),
        *(({"aud": aud}, "another audience") for aud in ("llm2", "mail llm", {"llm": {}})),
        ({"aud": None}, "no aud claim"),
        *(({"iss": iss}, "issuer is not") for iss in (None, f"{ISSUER}/", [ISSUER], ISSUER[:-1])),
        *(({"org": org}, "org is missing or empty") for org in (None, "", [], [""])),
        *(({"org": org}, "a string or") for org in ({"a": 1}, {"a": {}}, True, 1.0, [["a"]])),
        ({"org": "a" * 257}, "over 256"),
        ({"filler": "a" * 20_000}, "characters long"),
    ]:
        refusal = world.refusal(token(**claims))
        assert refusal.startswith("401")
        assert reason in refusal, claims

    assert world.status(token(exp=now - 5, nbf=now + 5, aud=["mail", "llm"], sub=7)) == 200
    assert [world.status(token(exp=exp)) for exp in (now + 60.5, now + YEAR + 5)] == [200, 200]


def test_the_operator_hears_of_tokens_that_are_not_valid_yet(new_world, caplog, monkeypatch):
    world, ahead = new_world(), int(time.time()) + 300
    forged = Signer().sign(ISSUER, org="acme", nbf=ahead)
    assert [world.status(each) for each in (forged, token(exp=1))] == [401, 401]
    assert "clock" not in caplog.text

    early = [token(nbf=ahead), token(iat=ahead)]
    assert [world.status(each) for each in early] == [401, 401]
    assert caplog.text.count("clock may be behind") == 1
    assert ISSUER in caplog.text
    assert not any(part in caplog.text for part in ("acme", *early[0].split(".")))

    monkeypatch.setattr(tokens, "CLOCK_WARNING_SECONDS", 0)
    world.status(early[1])
    assert caplog.text.count("clock may be behind") == 2


@pytest.mark.parametrize("in_key_set", [{}, {"alg": "EdDSA"}, {"alg": "Ed25519"}])
@pytest.mark.parametrize("in_token", ["EdDSA", "Ed25519"])
def test_ed25519_has_two_names(new_world, in_key_set, in_token):
    signer, mislabelled = Signer("ed", in_token), Signer("other", in_token)
    jwks = [signer.jwk(**in_key_set), mislabelled.jwk(alg="ES256"), SIGNER.jwk(alg=in_token)]
    world = new_world(jwks=jwks)

    assert world.status(signer.sign(ISSUER, org="acme")) == 200
    for wrong in (Signer("ed", in_token), mislabelled, SIGNER):
        assert world.status(wrong.sign(ISSUER, org="acme")) == 401


@pytest.mark.filterwarnings("ignore:The RSA key is")
def test_only_a_fitting_key_of_the_issuer_can_sign(new_world):
    rsa, weak, stranger = Signer("rsa", "RS256"), Signer("weak", "RS256", 1024), Signer()
    for_encryption = Signer("enc")
    shared = {"kty": "oct", "kid": "rsa", "k": encoded(b"k" * 32)}
    jwks = [SIGNER.jwk(), rsa.jwk(alg="RS256"), weak.jwk(), for_encryption.jwk(use="enc"), shared]
    world = new_world(jwks=[*jwks, for_encryption.jwk(key_ops=["encrypt"])])
    head, claims, signature = token().split(".")
    pem = rsa.key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    with_hmac = f"{encoded({'alg': 'HS256', 'kid': 'rsa'})}.{claims}"

    with mock_provider() as other:
        other.signers = [stranger]
        pointers = {"jku": f"{other.url}/keys", "x5u": f"{other.url}/keys", "jwk": stranger.jwk()}
        forged = [
            *(f"{encoded({'alg': alg})}.{claims}." for alg in ("none", "None", None, ["ES256"])),
            *(
                f"{with_hmac}.{encoded(hmac.digest(key, with_hmac.encode(), 'sha256'))}"
                for key in (pem, b"k" * 32)
            ),
            f"{head}.{token(org='globex').split('.')[1]}.{signature}",
            f"{head}.{claims}.",
            f"{head}.{encoded(b'[' * 5000)}.{signature}",
            f"{encoded({'alg': 'ES256', 'kid': ['one']})}.{claims}.{signature}",
            token(header={"crit": ["new"], "new": 1}),
            stranger.sign(ISSUER, pointers, org="acme"),
            *(s.sign(ISSUER, org="acme") for s in (weak, for_encryption, Signer("rsa", "PS256"))),
            *("..", "a.b.c", "é.é.é"),
        ]
        for each in forged:
            refusal = world.refusal(each)
            assert refusal.startswith("401")
            assert claims not in refusal
        assert other.requests == []
    assert [world.status(s.sign(ISSUER, org="acme")) for s in (SIGNER, rsa)] == [200, 200]


def test_one_issuers_key_signs_for_no_other_and_their_tenants_differ(new_world, tmp_path):
    world, second = new_world(), Signer()
    write_keys(tmp_path / "second.json", second.jwk())
    other = world.table | {"issuer": "https://other.example", "jwks_file": "second.json"}
    world.edit({"issuers": {"login": world.table, "other": other}})

    assert world.status(second.sign(ISSUER, org="acme")) == 401
    ours, theirs = world.holder(token()), world.holder(second.sign(other["issuer"], org="acme"))
    assert not parts_of(ours) & parts_of(theirs)


def parts_of(tenant):
    return {tenant.name, tenant.counted_as, tenant.identity, tenant.namespace_seed, tenant.sender}


def test_every_spelling_is_a_tenant_of_its_own_with_a_safe_name(new_world):
    world = new_world()
    spellings = ["acme", "Acme", "acme ", "a/b", "a%2Fb", "a+2Fb", "a#b", "é", "e\u0301", "\ud800"]
    spellings += ["https://x.example/o?id=1", "YQ+/==", 'a\n"\x1b[0m', 0, 42, "042"]
    spellings += ["界" * 255 + ending for ending in "ab"]
    tenants = [world.holder(token(org=org)) for org in spellings]

    assert len(set().union(*map(parts_of, tenants))) == sum(len(parts_of(t)) for t in tenants)
    for tenant in tenants:
        assert all("!" <= character <= "~" for character in tenant.name)
        assert not NAME_PATTERN.fullmatch(tenant.name)
        assert NAME_PATTERN.fullmatch(tenant.counted_as)
    assert world.holder(token(org="42")) == world.holder(token(org=42))


def test_a_name_makes_a_token_no_other_kind_of_tenant(new_world):
    listed = {"acme": {"keys": [digest("a")]}, "b": {"keys": [digest("b")], "group": "acme"}}
    world = new_world({"tenants": listed, "gateways": {"edge": {"keys": [digest("edge")]}}})
    edge = world.holder("edge")
    others = [world.holder("a"), world.holder("b"), world.directory.behind_gateway(edge, "guest")]

    for org in ("acme", "group:acme", "guest"):
        tenant = world.holder(token(org=org))
        relayed = world.directory.behind_gateway(edge, tenant.counted_as)
        assert tenant.role is Role.TENANT
        assert not (parts_of(tenant) | parts_of(relayed)) & set().union(*map(parts_of, others))
        assert relayed.sender == tenant.sender


def rules_of_tier(world, tier):
    return world.directory.rules_now("", tier, "")


def test_renaming_the_table_changes_nothing(new_world):
    world = new_world(**TIERS)
    before = world.holder(paid := token(plan="paid"))
    world.edit({"issuers": {"renamed": world.table}})

    assert world.holder(paid) == before
    assert rules_of_tier(world, before.tier) == before.rules


@pytest.mark.parametrize(
    ("defaults", "table", "others"),
    [
        ({}, {}, "read"),
        ({"sharing": "full"}, {}, "read"),
        ({"sharing": "none"}, {}, "none"),
        ({"sharing": "none"}, {"sharing": "read"}, "read"),
        ({}, {"sharing": "none"}, "none"),
    ],
)
def test_only_a_tier_that_says_so_is_trusted(new_world, defaults, table, others):
    world = new_world({"defaults": defaults}, **TIERS, **table)
    tenants = [world.holder(token(plan=plan)) for plan in ("paid", "plain", "Paid", "", None)]

    assert [world.directory.requester(t).sharing for t in tenants] == ["full", *[others] * 4]
    assert len({tenant.sender for tenant in tenants}) == 1


def test_an_edit_reaches_tokens_that_are_already_verified(new_world):
    world = new_world(**TIERS)
    tier = world.holder(paid := token(plan="paid")).tier
    world.edit(tiers={"paid": {"share": "preamble"}})
    assert world.holder(paid).rules == rules_of_tier(world, tier)
    assert (world.holder(paid).rules.sharing, world.holder(paid).rules.share) == (
        "read",
        "preamble",
    )

    world.edit(tiers={})
    assert rules_of_tier(world, tier) is None
    tier = world.holder(paid).tier
    world.edit(audience="other")
    assert world.status(paid) == 401
    world.edit({"issuers": {}})
    assert (world.status(paid), rules_of_tier(world, tier)) == (401, None)


@pytest.mark.parametrize(
    ("table", "scopes"), [({}, 2), ({"scope": "tenant"}, 2), ({"scope": "pooled"}, 1)]
)
def test_the_token_names_the_end_user_whatever_the_body_says(new_world, table, scopes):
    world = new_world(user_claim="sub", **table)
    ann, bob = (world.holder(token(sub=name)) for name in ("ann", "bob"))
    asked = [(who, named) for who in (ann, bob) for named in (None, "ann", "bob")]

    assert len({world.directory.requester(*each) for each in asked}) == scopes
    assert (ann.sender, ann.counted_as) == (bob.sender, bob.counted_as)
    assert "sub is missing" in world.refusal(token())

    guard_stored_responses(ann, "POST /v1/responses", body := {})
    route = f"GET /v1/responses/{body['request_id']}"
    guard_stored_responses(world.holder(token(sub="ann", jti="later")), route, {})
    with pytest.raises(RefusedError):
        guard_stored_responses(bob, route, {})


def test_claims_may_be_nested_or_have_dots_in_their_names(new_world):
    world = new_world(tenant_claim=["kubernetes.io", "namespace"], user_claim="https://a.example/u")
    claims = {"kubernetes.io": {"namespace": "search"}, "https://a.example/u": "ann"}
    tenant = world.holder(token(**claims))

    assert (tenant.name, tenant.user) == (f"{ISSUER}#search", "ann")
    assert "kubernetes.io > namespace" in world.refusal(token(**claims | {"kubernetes.io": "x"}))


def test_rotation_goes_by_the_name_in_the_logs(new_world):
    world = new_world(user_claim="sub")
    both = [token(org=org, sub="ann") for org in ("Zoë Co", "acme")]
    before, bystander = map(world.holder, both)
    for wrong, hint in [("acme", "ISSUER#"), ("login#acme", "no issuer"), (f"{ISSUER}#ë", "%C3")]:
        with pytest.raises(PrefixWallError, match=hint):
            rotate_namespace(world.path, wrong)
    rotate_namespace(world.path, before.name)
    world.wait_for_reload()

    after = world.holder(both[0])
    assert after.namespace_seed != before.namespace_seed
    assert after.identity != before.identity
    assert (after.name, after.sender) == (before.name, before.sender)
    assert world.holder(both[1]) == bystander


def test_verified_tokens_are_remembered_within_bounds(new_world, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_REMEMBERED_TOKENS", 2)
    now = int(time.time())
    world = new_world()
    first = world.holder(lasting := token())
    assert world.holder(lasting) is first
    for org in "ab":
        world.holder(token(org=org))
    assert world.holder(lasting) is not first

    monkeypatch.setattr(tokens, "LEEWAY_SECONDS", 0.5 + time.time() - now)
    world.holder(brief := token(exp=now))
    time.sleep(0.5)
    assert "expired" in world.refusal(brief)


def test_engines_get_no_issuer(new_world):
    world = new_world()

    assert ISSUER.encode() not in pickle.dumps(engine_settings(world.live.current))


def test_tokens_and_keys_are_recognised_in_other_text(new_world):
    directory = new_world({"tenants": {"a": {"keys": [digest("key")]}}}).directory

    assert all(map(directory.is_credential, ["key", token(), f"Bearer {token(exp=1)}"]))
    assert not any(map(directory.is_credential, ["", "2024.10.21", "eyes.of.pdf"]))


def test_a_namesake_gets_no_hosted_account_and_the_upstream_no_token(new_world, tmp_path, caplog):
    async def answer(request, body):
        return JSONResponse({})

    table = new_world().table
    (tmp_path / "own.key").write_text("sk-own-0123456789abcdefghij")
    accounts = {"acme": {"key_file": "own.key", "organization": "own"}}
    upstream = {"relay": False, "organization": "shared", "accounts": accounts}
    path, keys = write_config(tmp_path, {"acme": {}}, upstream, issuers={"login": table})
    caplog.set_level("INFO", "prefixwall")
    with mocking(answer) as mock, gateway(mock.url, "openai", path, keys) as wall:
        assert wall.request("GET", "/v1/models", "acme").is_success
        assert "sk-own" in mock.last.headers["authorization"]
        sent = token()
        assert HTTP.get(
            f"{wall.url}/v1/models?limit=1&access_token={sent}&{sent}", headers={"x-api-key": sent}
        ).is_success

    assert mock.last.url.query == "limit=1"
    assert UPSTREAM_KEY in mock.last.headers["authorization"]
    assert f"{ISSUER}#acme GET /v1/models 200" in caplog.text
    assert sent not in caplog.text + str(mock.last.headers)


def test_promises_count_the_tiers(new_world):
    def said(**table):
        world = new_world({"policy": "selective", "share": "preamble"}, **table)
        findings = review_config(world.live.current.config, world.path)
        risks = (each.text for each in findings if each.subject == "Tokens of login")
        return " ".join([promise_of(world.live.current.config, False), *risks])

    strict = said(user_claim="sub", require={"scope": "llm"})
    assert strict.endswith("Conversations are never shared, only system text and tools.")
    assert "never shared" not in said(tier_claim="plan", tiers={"old": {"share": "prompt"}})
    assert "user_claim separates" in said()
    assert "name any end user" in said(scope="user")
    for require in ({}, {"aud": "llm"}, {"token_use": "access", "iss": ISSUER}):
        assert "admit anyone" in said(require=require)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"issuer": "http://login.example"}, "only from an https"),
        ({"issuer": "https://a#b"}, "not an issuer"),
        ({"jwks_url": "http://127.0.0.1.example/keys"}, "only from an https"),
        ({"jwks_url": "https://me:hunter2@login.example/keys"}, "no password"),
        ({"jwks_url": f"{ISSUER}/keys", "jwks_file": "keys.json"}, "Remove jwks_url"),
        ({"bearer_file": "token"}, "only to jwks_url"),
        ({"audience": ""}, "audience"),
        ({"tenant_claim": []}, "not a claim"),
        ({"audience_claim": ""}, "not a claim"),
        *(({"require": require}, "one value") for require in ("llm", [], {"any_of": ["a"]})),
        *(
            ({"require": {"scope": value}}, "require: give each claim one value")
            for value in ("", 1.5, ["a"], {}, {"any_of": []}, {"any_of": "a"}, {"any_of": [""]})
        ),
        ({"require": {"scope": {"any_of": ["a"], "b": "c"}}}, "one value"),
        ({"tiers": {"paid": {}}}, "Set tier_claim"),
        (TIERS | {"sharing": "full"}, "unknown tier"),
        (TIERS | {"tiers": {"paid": {"sharin": "full"}}}, "Rename it to sharing"),
    ],
)
def test_an_unsafe_or_unclear_table_is_refused(tmp_path, table, message):
    with pytest.raises(PrefixWallError, match=message) as caught:
        World(tmp_path, **table)
    assert "hunter2" not in str(caught.value)


def test_an_issuer_has_one_table(new_world):
    table = new_world().table
    with pytest.raises(PrefixWallError, match="has the same"):
        new_world({"issuers": {"a": table, "b": table | {"tenant_claim": "sub"}}})

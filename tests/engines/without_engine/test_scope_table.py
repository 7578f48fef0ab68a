"""What one request reuses of another's, under each `scope` and for each kind of credential."""

import functools
import itertools

import pytest

from prefixwall.config.schema import SCOPES
from tests.engines.without_engine.letters import text_of
from tests.engines.without_engine.senders import Gateway, chat, issuers, token_holder

# In blocks. The template's header for the user's turn is less than one.
NOTHING, PREAMBLE, ALL = 0, 3, 8
PAIRS = [("ann", "ann"), ("ann", "bob"), ("ann", None), (None, "ann"), (None, None)]
TABLE = {
    "tenant": [ALL, PREAMBLE, NOTHING, NOTHING, ALL],
    "user": [ALL, NOTHING, NOTHING, NOTHING, NOTHING],
    "pooled": [ALL] * 5,
    "request": [NOTHING] * 5,
}
_NUMBERS = itertools.count()
scopes = pytest.mark.parametrize("scope", SCOPES)


def new_chat():
    number = next(_NUMBERS)
    return functools.partial(chat, text_of([number, 1, 2]), text_of("talk"))


def row(first, second=None, pairs=PAIRS):
    """Each pair of users sends one new chat. `first` and `second` post a body."""

    def reused(earlier, later):
        same_chat = new_chat()
        assert first(same_chat(earlier)).hit == 0
        return (second or first)(same_chat(later)).hit

    return [reused(*pair) for pair in pairs]


def by(sender, tenant, **fields):
    return lambda body: sender.post(tenant, body | fields)


@scopes
@pytest.mark.parametrize("rules", [{}, {"sharing": "read"}, {"sharing": "none"}], ids=str)
def test_a_tenant_with_a_key(new_deployment, scope, rules):
    server = new_deployment(dict.fromkeys(("acme", "other"), {"scope": scope} | rules))

    assert row(by(server, "acme")) == TABLE[scope]
    assert row(by(server, "acme"), by(server, "other")) == [NOTHING] * 5


def test_the_default_is_tenant(new_deployment):
    assert row(by(new_deployment({"acme": {}}), "acme")) == TABLE["tenant"]


def test_a_raw_prompt_has_no_preamble(new_deployment):
    server = new_deployment({"acme": {}})

    def hit(user):
        return server.post("acme", {"prompt": text_of("abc"), "user": user}, "/v1/completions").hit

    assert [hit("ann"), hit("bob"), hit("ann")] == [0, 0, 3]


@pytest.mark.parametrize("scope", ["tenant", "user", "pooled"])
def test_approved_text_is_public_under_every_scope_that_reuses(new_deployment, scope):
    server = new_deployment({"acme": {"scope": scope}, "other": {}})
    server.approve(chat(text_of("ab"), []))

    def hit(tenant, user):
        return server.post(tenant, chat(text_of("abcd"), text_of("talk"), user)).hit

    assert [hit("other", None), hit("acme", "ann")] == [0, 2]
    assert hit("acme", "bob") == {"tenant": 4, "user": 2, "pooled": 9}[scope]


@scopes
def test_in_a_group_two_tenants_users_of_one_name_are_two_users(new_deployment, scope):
    server = new_deployment({name: {"scope": scope, "group": "team"} for name in ("left", "right")})

    assert row(by(server, "left")) == TABLE[scope]
    assert row(by(server, "left"), by(server, "right")) == [TABLE[scope][1], *TABLE[scope][1:]]


@scopes
@pytest.mark.parametrize("through_gateway", [False, True])
def test_a_client_salt_divides_every_stretch(new_deployment, scope, through_gateway):
    sender = new_deployment({"acme": {"scope": scope}}, ["edge"])
    if through_gateway:
        sender = Gateway(sender, acme={"scope": scope})
    salted = by(sender, "acme", cache_salt="one")

    assert row(salted) == TABLE[scope]
    assert row(salted, by(sender, "acme", cache_salt="two")) == [NOTHING] * 5
    assert row(salted, by(sender, "acme")) == [NOTHING] * 5


def test_a_client_salt_that_is_ignored_divides_nothing(new_deployment):
    server = new_deployment({"acme": {"client_salt": "ignore"}})

    assert row(by(server, "acme", cache_salt="one"), by(server, "acme")) == TABLE["tenant"]


@pytest.mark.parametrize(
    ("default", "given", "scope"),
    [
        *((each, None, "user") for each in ("tenant", "user", "pooled")),
        ("request", None, "request"),
        *(("tenant", each, each) for each in SCOPES),
    ],
)
def test_users_who_hold_tokens(new_deployment, tmp_path, default, given, scope):
    table = issuers(tmp_path, **({"scope": given} if given else {}))
    server = new_deployment(issuers=table, defaults={"scope": default})

    def post(body):
        """The body names Ann, whoever holds the token."""
        return server.post(token_holder(server, "acme", body["user"]), body | {"user": "ann"})

    assert row(post, pairs=PAIRS[:2]) == TABLE[scope][:2]


@scopes
def test_a_proxy_that_only_names_the_tenant(new_deployment, scope):
    server = new_deployment(gateways=["edge"], defaults={"scope": scope})

    assert row(by(server, server.principal("acme", via="edge"))) == TABLE[scope]


@scopes
@pytest.mark.parametrize("sharing", ["full", "none"])
def test_behind_prefixwall_gateway_the_stricter_scope_applies(new_deployment, scope, sharing):
    server = new_deployment({"acme": {"scope": scope}}, ["edge"])

    for at_gateway in SCOPES:
        rules = {"scope": at_gateway, "sharing": sharing}
        gateway, stricter = Gateway(server, acme=rules, other=rules), (scope, at_gateway)

        assert row(by(gateway, "acme")) == TABLE[min(stricter, key=SCOPES.index)], at_gateway
        assert row(by(gateway, "acme"), by(gateway, "other")) == [NOTHING] * 5
        assert row(by(gateway, "acme"), by(server, "acme")) == [NOTHING] * 5


@pytest.mark.parametrize("at_gateway", ["tenant", "pooled"])
def test_a_group_at_the_gateway_keeps_namesakes_apart(new_deployment, at_gateway):
    rules = {"scope": at_gateway, "group": "team"}
    gateway = Gateway(new_deployment(gateways=["edge"]), left=rules, right=rules)

    assert row(by(gateway, "left"), by(gateway, "right")) == [PREAMBLE, *TABLE["tenant"][1:]]


def test_a_rotation_at_the_gateway_leaves_the_preambles_behind_too(new_deployment):
    server = new_deployment(gateways=["edge"])
    before, after = (Gateway(server, acme={"id": digit * 8}) for digit in "12")

    assert row(by(before, "acme"), by(after, "acme")) == [NOTHING] * 5


@pytest.mark.parametrize("way", ["key", "token", "gateway", "group at the gateway"])
def test_text_is_suggested_for_its_tenants_and_never_for_their_users(new_deployment, tmp_path, way):
    tenants = {name: {} for name in "abc"}
    server = new_deployment(
        tenants,
        ["edge"],
        database=f"sqlite:///{tmp_path}/prefixwall.db",
        issuers=issuers(tmp_path, sharing="full"),
    )
    members = {f"a{n}": {"group": "a"} for n in range(6)}
    gateway = Gateway(server, **tenants, **members)

    def suggested_after(senders):
        for number, (tenant, user) in enumerate(senders):
            body = chat(text_of("abcdefghijkl"), "Hello.", user)
            if way == "token":
                server.post(token_holder(server, tenant, user), body)
            elif way == "group at the gateway" and tenant == "a":
                gateway.post(f"a{number}", body)
            else:
                (server if way == "key" else gateway).post(tenant, body)
        server.catch_up()
        return [entry.tenants for entry in server.entries()]

    assert suggested_after(("a", f"user {n}") for n in range(6)) == []
    assert suggested_after([("b", "ann"), ("c", "ann")]) == [3]

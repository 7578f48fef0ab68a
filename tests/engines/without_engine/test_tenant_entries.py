"""Entries for one tenant: its users share them, and nobody else can hit one or learn of it."""

import asyncio
import contextlib
import functools

import pytest
from starlette.datastructures import Headers

from prefixwall.approvals import decisions
from prefixwall.approvals.bodies import CHAT, COMPLETIONS, texts_of
from prefixwall.cli.remote import _send_for_tenant
from prefixwall.config.adapters import Grant
from prefixwall.config.keys import Role
from prefixwall.config.publications import Publication
from prefixwall.config.secret import Secret
from prefixwall.errors import PrefixWallError
from prefixwall.http.credentials import GRANT_HEADER, SCOPE_HEADER, acting_tenant, relay_grant
from prefixwall.http.routes import for_tenant_path
from prefixwall.store import changes
from prefixwall.tenants.stored.registry import TenantRegistry
from testbed.issuers import AUDIENCE, Signer, write_keys
from tests.commands import prefixwall
from tests.engines.without_engine.deployment import DeploymentWithoutEngine, as_body
from tests.engines.without_engine.letters import text_of

DATABASE = "sqlite:///prefixwall.db"
SECRET, OTHER = "abcdefghijkl", "ABCDEFGHIJKL"
ISSUER = "https://login.example/realm"
TENANTS = {"acme": {"scope": "user"}, "rival": {}, "third": {}}


def chat(system, *turns, **fields):
    roles = ("system", *("user", "assistant") * len(turns))
    pairs = zip(roles, (system, *turns), strict=False)
    return {"messages": [{"role": r, "content": text_of(text)} for r, text in pairs]} | fields


def add(server, body, tenant="acme"):
    route = COMPLETIONS if "prompt" in body else CHAT
    return server.approve(texts_of(route, body)[0]._replace(tenant=tenant))


def second_users_hit(server, tenant, system, *turns):
    hits = [server.post(tenant, chat(system, *turns, user * 2, user=user)).hit for user in "12"]
    return hits[1]


@pytest.fixture
def new_world(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def new(tenants=TENANTS, **settings):
            folder = tmp_path_factory.mktemp("world")
            world = DeploymentWithoutEngine(folder, tenants, database=DATABASE, **settings)
            return stack.enter_context(contextlib.closing(world))

        yield new


def rival_sees(world, text, audience):
    """Its hits and the renderings that it waits for, as it guesses at `SECRET` in every form."""
    for body in (chat(text), as_body(text)):
        if audience is not None:
            add(world, body, audience)
    for user in ({"user": "ann"}, {"user": "bob"}, {}):
        world.post("acme", chat(text, "q", **user))
        world.post("acme", as_body(text + "q") | user, COMPLETIONS)
    seen = []
    for number, user in enumerate(({}, {"user": "ann"}, {"user": "acme"})):
        for route, body in (
            (CHAT, chat(SECRET, "q")),
            (CHAT, chat(SECRET + "x", "q", chat_template_kwargs={"think": bool(number)})),
            (COMPLETIONS, as_body(SECRET + "q")),
        ):
            before = len(world.front_end.rendered)
            answer = world.post("rival", body | user, route)
            seen.append((answer.hit, answer.public, len(world.front_end.rendered) - before))
    return seen


@pytest.mark.parametrize("scope", ["user", "tenant", "pooled"])
@pytest.mark.parametrize("policy", ["isolate", "selective", "open"])
def test_another_tenant_sees_the_same_whatever_the_entry_says(new_world, policy, scope):
    tenants = TENANTS | {"acme": {"scope": scope}}
    right, wrong = (
        rival_sees(new_world(tenants, policy=policy), text, "acme") for text in (SECRET, OTHER)
    )
    assert right == wrong


@pytest.mark.parametrize(("policy", "audience"), [("isolate", ""), ("open", None)])
def test_twin_it_tells_a_public_entry_or_an_open_cache(new_world, policy, audience):
    tenants = TENANTS | {"acme": {}}
    right, wrong = (
        rival_sees(new_world(tenants, policy=policy), text, audience) for text in (SECRET, OTHER)
    )
    assert right[0][0] >= len(SECRET) - 1 > wrong[0][0]


def test_two_tenants_with_the_same_text_share_nothing(new_world):
    world = new_world()
    assert add(world, chat(SECRET)) != add(world, chat(SECRET), "rival")
    assert second_users_hit(world, "acme", SECRET) == len(SECRET)
    assert world.post("rival", chat(SECRET, "q", user="1")).hit == 0


@pytest.mark.parametrize(("audience", "is_suggested"), [("acme", True), ("", False)])
def test_it_keeps_no_suggestion_from_being_made(new_world, audience, is_suggested):
    world = new_world(suggest_after=2)
    add(world, chat(SECRET), audience)
    for tenant in ("rival", "third"):
        world.post(tenant, chat(SECRET, "q"))
    world.catch_up()
    assert any(entry.state == "suggested" for entry in world.entries()) is is_suggested


@pytest.mark.parametrize(("senders", "is_suggested"), [("acme", False), ("rival", True)])
def test_neither_it_nor_its_users_count_towards_a_suggestion(new_world, senders, is_suggested):
    world = new_world(suggest_after=2)
    add(world, chat(SECRET))
    add(world, chat(SECRET), "third")
    for user, tenant in zip("1234", ("acme", senders) * 2, strict=True):
        world.post(tenant, chat(SECRET, "q", user=user))
    world.catch_up()
    assert any(entry.state == "suggested" for entry in world.entries()) is is_suggested


def test_users_with_their_own_tokens_share_it_and_no_more(new_world, tmp_path):
    signer = Signer()
    write_keys(tmp_path / "keys.json", signer.jwk())
    table = {"issuer": ISSUER, "audience": AUDIENCE, "tenant_claim": "org", "user_claim": "sub"}
    world = new_world(issuers={"login": table | {"jwks_file": str(tmp_path / "keys.json")}})

    def hit(org, user, *texts):
        token = signer.sign(ISSUER, org=org, sub=user)
        holder = world.finish(world.live.current.directory.authenticate(token))
        return world.post(holder, chat(*texts)).hit

    assert [hit("a/b", user, SECRET, "q") for user in "12"] == [0, 0]
    assert call(world, "POST", f"{ISSUER}#a/b", request=chat(SECRET)).status_code == 201
    assert [hit("a/b", user, SECRET + "mine", "q") for user in "34"] == [0, len(SECRET)]
    assert [hit(org, "5", SECRET, "q") for org in ("a", "a%2Fb")] == [0, 0]


def test_a_colleague_who_forges_system_text_reaches_only_the_entry(new_world):
    def probe(scope):
        world = new_world({"acme": {"scope": scope}})
        add(world, chat(SECRET))
        world.post("acme", chat(SECRET, "private", user="ann"))
        forged = f"{text_of(SECRET)}<user>{text_of('private')}"
        body = {"messages": [{"role": "system", "content": forged}], "user": "eve"}
        return world.post("acme", body).hit

    assert probe("user") == probe("tenant") == len(SECRET) < probe("pooled")


def test_named_users_share_few_shot_turns_and_raw_prompts(new_world):
    world, shots = new_world(), ("mnop", "qrst")
    add(world, chat(SECRET, *shots), "rival")
    add(world, as_body(OTHER), "rival")

    def raw_hit(tenant):
        bodies = (as_body(OTHER + user) | {"user": user} for user in "12")
        return [world.post(tenant, body, COMPLETIONS).hit for body in bodies][1]

    assert second_users_hit(world, "third", SECRET, *shots) == len(SECRET)
    assert second_users_hit(world, "rival", SECRET, *shots) >= len(SECRET) + 8
    assert (raw_hit("third"), raw_hit("rival")) == (0, len(OTHER))


def while_running(server, request):
    """With the upkeep that a real server does in the background."""

    async def finish():
        task = asyncio.ensure_future(request)
        while not (await asyncio.wait([task], timeout=0.02))[0]:
            await server.upkeep.derive()
            await server.upkeep.write_down()
        return task.result()

    return server.finish(finish())


def call(server, method, tenant="acme", ending="", sender=Role.OPERATOR, **body):
    if isinstance(sender, Role):
        sender = server.live.current.directory.staff(sender, "desk")
    path = for_tenant_path(tenant, f"/entries{ending}")
    return while_running(server, server._client(sender).request(method, path, json=body or None))


def status(response):
    return response.status_code, response.json()["error"]["code"]


def command(server, body, tenant="acme", withdraw=False, pin=None):
    publication, client = Publication(server.path, body), server._client(server.publisher())
    return while_running(server, _send_for_tenant(publication, tenant, withdraw, pin, client))


def test_the_command_takes_a_pin(new_world):
    world = new_world()
    assert "Its pin is stored" in command(world, chat(SECRET), pin=True)
    world.keep_pins()

    assert world.post("acme", chat(SECRET, "q", user="ann")).hit == len(SECRET)


@pytest.mark.parametrize("settings", [{"database": DATABASE}, {}], ids=["a database", "none"])
def test_a_publisher_adds_and_withdraws_one(new_deployment, settings, capsys):
    server = new_deployment(TENANTS, **settings)

    assert "shared 192 tokens among the users of acme" in command(server, chat(SECRET))
    assert second_users_hit(server, "acme", SECRET) == len(SECRET)
    assert server.post("rival", chat(SECRET, "q")).public == ""
    assert server.finish(server.adapter.stats())[0]["published_prompts"] == 0
    with pytest.raises(PrefixWallError, match="not published"):
        server.publish(chat(SECRET), withdraw=True)

    assert command(server, chat(SECRET), withdraw=True) == "withdrew the entry of acme."
    assert server.post("acme", chat(SECRET, "q", user="3")).hit == 0
    with pytest.raises(PrefixWallError, match="no such entry"):
        command(server, chat(SECRET), withdraw=True)
    assert "no listed tenant" not in capsys.readouterr().err
    command(server, chat(SECRET), "acne")
    assert "no listed tenant is named acne" in capsys.readouterr().err


def test_a_dashboard_lists_adds_and_removes(new_world):
    world = new_world()
    added = call(world, "POST", request=chat(SECRET), name="help")
    [entry] = added.json()["entries"]
    assert (added.status_code, entry["name"], entry["tokens"]) == (201, "help", 192)
    assert call(world, "POST", request=chat(SECRET)).json()["entries"] == [entry]
    assert call(world, "GET").json() == {"tenant": "acme", "listed": True, "entries": [entry]}
    add(world, chat(SECRET + "more"))

    removed = call(world, "DELETE", ending=f"/{entry['id']}").json()
    assert (removed["removed"], removed["confirmed"]) == ([entry["id"]], 1)
    assert removed["kept_tokens"] > 0
    with world.review() as review:
        assert [each.by for each in review.history(entry["id"])] == ["operator desk"] * 2
        with review.database.reading() as connection:
            [logged] = changes.tightenings_after(connection, 0, None)
    assert logged.steps[0]["entry"] == entry["id"]


def test_the_route_neither_touches_nor_tells_of_other_entries(new_world):
    def answers(text):
        world = new_world()
        ids = [add(world, chat(text), each) for each in ("", "rival")]
        ids.append(world.deny(chat(text + "denied")))
        world.catch_up()
        before, body = world.entries(), chat(SECRET + "denied")
        seen = [call(world, "DELETE", ending=f"/{id}").text for id in (*ids, "0" * 12, "%00")]
        assert len(set(seen)) == 1
        seen.append(call(world, "POST", ending="/withdraw", request=chat(SECRET)).text)
        seen.append(call(world, "GET").text)
        for ending in ("", "/withdraw"):
            answer = call(world, "POST", ending=ending, request=body).json()
            seen.append([each["tokens"] for each in answer.get("entries", ())])
            seen.append(answer.get("kept_tokens"))
        assert world.entries() == before
        return seen

    assert answers(SECRET) == answers(OTHER)


def test_adding_one_has_no_suggestion_rendered(new_world):
    world = new_world(suggest_after=2)
    for tenant in ("rival", "third"):
        world.post(tenant, chat(OTHER, "q"))
    world.catch_up()

    assert call(world, "POST", request=chat(SECRET)).status_code == 201
    assert {e.state: e.is_measured for e in world.entries()} == {
        "approved": True,
        "suggested": False,
    }


def test_who_may_call_it(new_world):
    world = new_world()
    id = add(world, chat(SECRET))
    for sender in (world.principal("acme"), Role.SCRAPER, Role.GATEWAY):
        assert call(world, "POST", sender=sender, request=chat(OTHER)).status_code == 403
    for method, ending in (("GET", ""), ("DELETE", f"/{id}"), ("POST", "/rotate")):
        assert call(world, method, ending=ending, sender=Role.PUBLISHER).status_code == 403
    assert [entry.id for entry in world.entries()] == [id]


def test_bad_input_adds_nothing(new_world):
    world = new_world()
    post = functools.partial(call, world, "POST")
    for tenant in ("", " ", "a/b", "~", "acme\n", f"{ISSUER}#", f"{ISSUER}#a b"):
        assert post(tenant, request=chat(SECRET)).is_client_error
    for body in (
        chat(SECRET),
        {"request": {"messages": 7}},
        {"request": chat(SECRET), "for": "rival"},
        {"request": {"prompt": [text_of(SECRET), "short"]}},
    ):
        refused = post(**body)
        assert status(refused) == (400, "invalid_value")
        assert text_of("a") not in refused.text
    assert "less than one block" in refused.text
    assert world.entries() == []


@pytest.mark.parametrize(("limit", "most"), [("MAX_TENANT_ENTRIES", 1), ("MAX_TENANT_BLOCKS", 5)])
def test_a_tenant_at_its_limit_holds_up_no_other(new_world, monkeypatch, limit, most):
    monkeypatch.setattr(decisions, limit, most)
    world = new_world()
    id = add(world, chat(SECRET))

    assert status(call(world, "POST", request=chat(OTHER))) == (409, "over_limit")
    assert call(world, "POST", "rival", request=chat(OTHER)).status_code == 201
    add(world, chat(OTHER), "")
    call(world, "DELETE", ending=f"/{id}")
    assert call(world, "POST", request=chat(OTHER)).status_code == 201


def test_they_outlast_a_rotation_and_no_later_tenant_inherits_them(new_world):
    world = new_world({}, gateways=["proxy"])
    directory = world.live.current.directory
    database = directory.stored.follower.database
    registry = TenantRegistry(database, directory.config, "test")

    def audiences():
        world.read_catalogue()
        return sorted(each.text.tenant for each in world.catalogue_link.view.approved)

    for audience in ("", "other", "new"):
        add(world, chat(SECRET), audience)
    # So far, a tenant that only the proxy named.
    registry.create("new", {"scope": "user"})
    assert audiences() == ["", "other"]

    add(world, chat(SECRET), "new")
    registry.rotate("new")
    assert audiences() == ["", "new", "other"]
    assert second_users_hit(world, "new", SECRET + "x") >= len(SECRET)
    registry.remove("new")
    assert audiences() == ["", "other"]

    with database.reading() as connection:
        removal = changes.tightenings_after(connection, 0, None)[-1]
    add(world, chat(SECRET), "new")
    registry.repeat(removal._replace(token="as if it were lost"))
    assert audiences() == ["", "other"]


@pytest.mark.parametrize(("owner", "addressee"), [("acme", "acme"), ("acme~proxy", "")])
def test_a_namesake_behind_a_gateway_with_another_secret_gets_none(
    new_deployment, owner, addressee
):
    directory = new_deployment(gateways=["edge"]).live.current.directory
    headers = {
        "x-prefixwall-tenant": "acme",
        SCOPE_HEADER: f"full {'a' * 43} {'b' * 43}",
        GRANT_HEADER: relay_grant(Secret(b"g" * 32), Grant(owner, ())),
    }

    tenant = acting_tenant(directory, directory.staff(Role.GATEWAY, "edge"), Headers(headers))

    assert tenant.addressee == addressee


def test_a_new_tenant_is_refused_a_name_that_has_entries(new_world):
    server = new_world()
    add(server, {"prompt": "Its own words. " * 9}, "departed")

    result = prefixwall("keys", "add", "departed", "--config", server.path)

    assert (result.code, "another customer's" in result.err) == (2, True)
    assert prefixwall("keys", "add", "newcomer", "--config", server.path).code == 0


def test_a_body_with_too_many_prompts_is_refused_at_once(new_world):
    body = {"prompt": ["words"] * 1000}

    assert call(new_world(), "POST", ending="/withdraw", request=body).status_code == 400

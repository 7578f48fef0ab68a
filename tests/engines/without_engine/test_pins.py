"""Which pins an API process names and computes, and what it tells the operator of them."""

import asyncio
import contextlib
import json
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from prefixwall.approvals import pins
from prefixwall.approvals.bodies import COMPLETIONS, texts_of
from prefixwall.engines.catalogue_link import CatalogueLink
from prefixwall.engines.pinning import NO_CACHE, NO_ROOM, NOT_KEPT
from prefixwall.errors import PrefixWallError
from prefixwall.http import publishing
from tests.engines.without_engine.deployment import NEWCOMER, ApiProcess, Engine, as_body
from tests.engines.without_engine.letters import DATED, Letters, text_of

TENANTS = {"newcomer": NEWCOMER, "acme": {"scope": "user"}, "careful": {"scope": "request"}}
HELD, UNCONFIRMED = ("held", ""), ("unconfirmed", "")


@pytest.fixture
def new_server(new_deployment):
    def new(**settings):
        server = new_deployment(TENANTS, ["proxy"], database="sqlite:///prefixwall.db", **settings)
        server.now = time.monotonic()
        server.pinning._clock = lambda: server.now
        return server

    return new


@pytest.fixture
def server(new_server):
    return new_server()


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda server, engines: stack.enter_context(
            contextlib.closing(ApiProcess(server.path, engines))
        )


def pin(server, prompt, tenant="", pin=True):
    (text,) = texts_of(COMPLETIONS, as_body(prompt))
    id = server.approve(text._replace(tenant=tenant), pin=pin)
    server.keep_pins()
    return id


def state(server, id):
    return next((each.pin, each.pin_fault) for each in server.entries() if each.id == id)


def hits(server, *prompts, engine=0):
    return [server.send("newcomer", prompt, engine=engine) for prompt in prompts]


def users_hit(server, tenant, prompt, user, **fields):
    return server.post(tenant, as_body(prompt) | {"user": user} | fields, COMPLETIONS).hit


def purge(server):
    server.finish(server.adapter.purge())


@pytest.mark.parametrize("policy", ["isolate", "selective", "open"])
def test_a_first_request_hits_after_approval_purge_and_restart(new_server, start, policy):
    server = new_server(engines=2, policy=policy)
    pin(server, "abc")
    pin(server, "xyz", pin=None)
    assert [hits(server, "abc", "xyz", engine=rank) for rank in range(2)] == [[3, 0]] * 2

    purge(server)
    assert hits(server, "abc", "xyz") == [3, 0]

    server.engines[1].purge()
    server.keep_pins()
    assert hits(server, "abc", "xyz", engine=1) == [3, 0]

    assert hits(start(server, [Engine()]), "abc", "xyz") == [3, 0]


def test_a_pin_is_computed_once_and_is_no_request(server):
    pin(server, "abc")
    server.keep_pins()

    totals = server.engines[0].metrics()
    assert (len(server.link.computed), totals["requests"], totals["prompt_tokens"]) == (1, 0, 0)


def test_midnight_makes_a_new_pin_and_releases_the_old(new_server):
    server = new_server(front_end=Letters(DATED))
    chats = [{"messages": [{"role": "system", "content": text_of(x)}]} for x in ("abcd", "wxyz")]
    server.approve(chats[0], pin=True)
    server.approve(chats[1])
    server.keep_pins()
    (yesterday,) = server.engines[0].pinned

    server.front_end.today += timedelta(days=40)
    server.keep_pins()

    ((today, tokens),) = server.engines[0].pinned.items()
    assert today != yesterday
    pinned, twin = (server.post("newcomer", chat).hit * 16 for chat in chats)
    assert pinned == tokens > twin + 48


@pytest.mark.parametrize("act", ["unpin", "withdraw", "deny"])
def test_a_pin_is_released_and_then_the_pool_is_left_alone(server, act):
    (engine,) = server.engines
    server.keep_pins()
    assert engine.chores == []
    id = pin(server, "abc")
    assert engine.pinned

    with server.review() as review:
        review.approve(id, "ada", pin=False) if act == "unpin" else getattr(review, act)(id, "ada")
    server.keep_pins()
    calls = len(engine.chores)
    server.keep_pins()

    assert (engine.pinned, len(engine.chores)) == ({}, calls)
    assert not any(each.pin for each in server.entries())


def test_a_release_that_fails_is_tried_again(server):
    pin(server, "abc")
    server.link.is_down = True
    with pytest.raises(ConnectionError):
        pin(server, "abc", pin=False)

    server.link.is_down = False
    server.keep_pins()
    assert server.engines[0].pinned == {}


def test_publishing_again_changes_the_pin_only_if_it_says_so(server):
    def is_pinned_after(pin):
        server.publish("abc", pin=pin)
        server.keep_pins()
        return bool(server.engines[0].pinned)

    assert [*map(is_pinned_after, (None, True, None, False))] == [False, True, True, False]


def test_a_pin_that_is_dropped_on_the_way_is_an_error(server, monkeypatch):
    monkeypatch.setattr("prefixwall.engines.publishing.pin_asked", lambda _: None)

    with pytest.raises(PrefixWallError, match=publishing.PIN_HEADER):
        server.publish("abc", pin=True)


def test_files_come_first_and_a_newcomer_pushes_out_no_earlier_pin(server, tmp_path):
    server.engines[0].pin_tokens = 4 * 16
    ids = [pin(server, prompt) for prompt in ("ab", "cd", "ef", "gh", "ijklm")]
    assert [state(server, id) for id in ids] == [HELD] * 2 + [("failed", NO_ROOM)] * 3
    # The last one plainly cannot fit.
    assert len(server.link.computed) == 4

    (tmp_path / "file.json").write_text(json.dumps(as_body("yz")))
    server.set(publish=["file.json"])
    server.keep_pins()

    held = [each for each in server.entries() if each.pin == "held"]
    assert {each.name or each.id for each in held} == {"file", ids[0]}


def test_replicas_that_differ_do_not_flap_and_findings_lapse(server, start, monkeypatch):
    id = server.approve("abc", pin=True)
    assert state(server, id) == UNCONFIRMED
    (small := Engine()).pin_tokens = 16
    other = start(server, [small])
    other.keep_pins()

    for _ in range(2):
        server.now += pins.RENEWAL_SECONDS
        server.keep_pins()
        assert state(server, id) == ("failed", NO_ROOM)
    assert [each.adapter.status()["pins"][id] for each in (server, other)] == ["held", NO_ROOM]

    monkeypatch.setattr(pins, "time", SimpleNamespace(time=lambda: time.time() + 60))
    assert state(server, id) == UNCONFIRMED
    server.now += 60
    server.keep_pins()
    assert state(server, id) == HELD


def test_a_pin_that_keeps_failing_is_tried_ever_less_often(server):
    tries = []

    async def fail(*_):
        tries.append(server.now)
        raise RuntimeError

    server.pinning._compute, server.now = fail, 0
    id = pin(server, "abc")
    for server.now in range(1, 12):
        server.keep_pins()

    assert (tries, state(server, id)) == ([0, 1, 4, 11], ("failed", NOT_KEPT))


def test_the_tick_waits_for_no_computation_and_no_database(server, monkeypatch):
    (engine,) = server.engines
    pin(server, "abc")
    server.approve("xyz", pin=True)
    server.pinning._compute = lambda *_: asyncio.Event().wait()
    server.finish(server.pinning.settle(0.01))
    monkeypatch.setattr(CatalogueLink, "view", None)
    calls = len(engine.chores)

    server.finish(server.pinning.tend())

    assert (len(engine.chores), len(engine.pinned)) == (calls + 1, 1)


def test_a_pools_fault_is_a_problem_only_if_something_is_lost(server):
    (engine,) = server.engines
    engine.pool_fault = "it is another kind of pool"
    server.keep_pins()
    assert server.reload() == []

    server.set(cache_ttl="1h")
    server.keep_pins()
    assert server.reload() == [f"In a cache, `cache_ttl` has no effect: {engine.pool_fault}."]

    server.set(cache_ttl=None)
    assert state(server, pin(server, "abc")) == ("failed", engine.pool_fault)
    assert server.reload() == [f"In a cache, no entry is pinned: {engine.pool_fault}."]
    assert server.link.computed == []


def test_a_tenants_pin_is_its_own_and_follows_rotation_and_public_text(server):
    pin(server, "abcd", "acme")
    pin(server, "wxyz", "acme", pin=None)
    assert [users_hit(server, "acme", prompt, "ann") for prompt in ("abcd", "wxyz")] == [4, 0]
    assert hits(server, "abcd") == [0]

    server.rotate("acme")
    server.keep_pins()
    assert users_hit(server, "acme", "abcd", "bob") == 4

    pin(server, "ab", pin=None)
    assert users_hit(server, "acme", "abcd", "cyd") == 4
    assert len(server.engines[0].pinned) == 1


def test_a_tenant_with_no_cache_gets_no_pin(server):
    assert state(server, pin(server, "abc", "careful")) == ("failed", NO_CACHE)
    assert server.link.computed == []


def test_an_unlisted_tenants_pin_follows_its_requests_in_every_process(server, start):
    other, id = start(server, server.engines), pin(server, "abcd", "guest")
    assert state(server, id) == UNCONFIRMED

    def hit_after_a_request(user):
        guest = server.principal("guest", via="proxy")
        users_hit(server, guest, "q", user)
        for each in (server, other, server, other):
            each.keep_pins()
        return users_hit(server, guest, "abcd", user)

    assert (hit_after_a_request("ann"), state(server, id)) == (4, HELD)
    assert (len(server.link.computed), other.link.computed) == (1, [])

    server.set(rotations={"guest": "00000001"})
    other.reload()
    server.now += 61
    assert hit_after_a_request("bob") == 4


def test_a_salt_of_a_users_own_does_not_move_the_pin(new_server):
    server = new_server(client_salt="subdivide")
    pin(server, "abcd", "acme")

    assert users_hit(server, "acme", "abcd", "ann", cache_salt="s" * 43) == 0
    server.keep_pins()

    assert len(server.link.computed) == 1


def test_forgetting_names_no_pin_of_an_entry_that_has_just_gone(server):
    id, holder = pin(server, "abcd", "acme"), server.principal("acme").sender
    with server.review() as review:
        review.withdraw(id, "ada")

    (report,) = server.finish(server.adapter.forget((holder,)))

    assert (report.pinned, server.engines[0].chores[-1].forget) == ({}, (holder,))

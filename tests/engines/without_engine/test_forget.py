"""`prefixwall forget`, with a server that has no model. The engine's pool only notes its chores."""

import asyncio
import contextlib
import functools
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import func, select

from prefixwall.approvals.bodies import CHAT
from prefixwall.config.keys import Role
from prefixwall.engines import grammars
from prefixwall.engines.api_half import in_process_client
from prefixwall.http.forgetting import Forgetter, Traffic
from prefixwall.http.routes import for_tenant_path
from prefixwall.pool.tending import Report
from prefixwall.store import tables
from prefixwall.tenants.authenticators.token_claims import TokenHolder
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.directory import sender_of
from testbed.gateways import wait_for
from tests.commands import prefixwall
from tests.engines.without_engine.deployment import MODEL, with_preamble
from tests.engines.without_engine.letters import text_of

TENANTS = {name: {} for name in ("acme", "bolt", "cord", "dune")}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SQLITE = "sqlite:///prefixwall.db"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("prefixwall.store.follower.POLL_SECONDS", 0.01)
    monkeypatch.setattr("prefixwall.store.presence.CONFIRM_SECONDS", 20)


def step(server):
    server.live.poll()
    server.finish(server.half.forgetter.work())
    server.finish(asyncio.sleep(0.01))


def run(server, *arguments):
    """The server works meanwhile."""
    with ThreadPoolExecutor() as pool:
        result = pool.submit(prefixwall, *arguments, "--config", server.path)
        while not result.done():
            step(server)
    return result.result()


def forget(server, name, code=0):
    result = run(server, "forget", name, "--json")
    assert result.code == code, result.err
    return json.loads(result.out)


def send(server, names, blocks, **options):
    for name in names.split():
        server.send(name, f"{blocks}z", preamble=len(blocks), **options)


def count(server, table):
    with server.review() as review, review.database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def forgotten(server):
    return [holder for chores in server.engines[0].chores for holder in chores.forget]


def client(server, principal):
    return in_process_client(functools.partial(server.half.guard.serve_as, principal), None)


def call_route(server, name):
    operator = client(server, server.live.current.directory.staff(Role.OPERATOR, "operator"))

    async def call():
        answer = asyncio.create_task(operator.post(for_tenant_path(name, "/forget")))
        while not (await asyncio.wait([answer], timeout=0.01))[0]:
            await server.half.forgetter.work()
        return answer.result()

    return server.finish(call())


@pytest.mark.parametrize("command", ["forget", "rotate"])
def test_a_departed_customers_prompt_is_no_longer_shown(new_deployment, database_url, command):
    server = new_deployment(TENANTS, database=database_url)
    send(server, "acme bolt cord", "abcd")
    send(server, "acme bolt cord dune", "efgh")
    server.catch_up()
    with server.review() as review:
        rare, common = (each.id for each in sorted(review.entries(), key=lambda e: e.tenants))
    # A command would wait for this server to measure them.
    server.live.close()

    assert run(server, command, "acme").code == 0
    server.finish(server.adapter.purge())

    shown = [run(server, "prefixes", "show", id).out for id in (rare, common)]
    assert (text_of("b")[:20] in shown[0]) == (command == "rotate")
    assert text_of("f")[:20] in shown[1]


def test_a_stored_tenant_loses_all_and_another_nothing(new_deployment, database_url):
    server = new_deployment(database=database_url)
    keys = [run(server, "keys", "add", name).out.strip() for name in ("acme", "bolt")]
    send(server, "acme bolt", "abcd")
    server.catch_up()
    table, scopes = grammars.ScopedTable(), []
    for name in ("acme", "bolt"):
        server.approve(with_preamble("mnop").text._replace(tenant=name))
        scopes.append(grammars.scope_of(server.principal(name).sender, "salt"))
        grammars.call_in(scopes[-1], table.__setitem__, "schema", 1)
    server.post(before := server.principal("acme"), HELLO)

    receipt = forget(server, "acme")

    assert [receipt[key] for key in ("revoked_keys", "sightings", "own_entries")] == [1, 1, 1]
    assert [each["is_done"] and each["has_seen"] for each in receipt["replicas"]] == [True]
    directory = server.live.current.directory
    assert [bool(server.finish(directory.authenticate(key))) for key in keys] == [False, True]
    assert server.principal("acme").namespace_seed != before.namespace_seed
    assert set(forgotten(server)) == {before.sender}
    assert [grammars.call_in(scope, len, table) for scope in scopes] == [0, 1]
    assert [each.tenant for each in server.entries()] == ["bolt"]
    assert count(server, tables.sightings) == 1
    assert forget(server, "acme")["is_complete"]


def test_sightings_that_are_still_queued_go_too(new_deployment):
    server = new_deployment(TENANTS, database=SQLITE)
    server.catch_up()
    send(server, "acme bolt", "abcd")
    server.finish(server.adapter.counting.collect())
    send(server, "acme", "efgh")

    forget(server, "acme")

    server.catch_up()
    assert count(server, tables.sightings) == 1


def test_a_groups_blocks_go_and_its_other_tenants_keep_their_keys(new_deployment):
    server = new_deployment({"acme": {"group": "g"}, "bolt": {"group": "g"}}, database=SQLITE)
    for name in ("acme", "bolt"):
        server.add_key(name)

    receipt = forget(server, "acme")

    secret, tenants = server.live.current.directory.secret, server.live.current.config.tenants
    assert set(forgotten(server)) == {server.principal("bolt").sender, sender_of(secret, "acme")}
    assert (receipt["revoked_keys"], [len(each.keys) for each in tenants.values()]) == (1, [0, 1])


def test_a_name_that_only_a_proxy_gives_and_a_mistyped_one(new_deployment):
    server = new_deployment(gateways=["edge"], database=SQLITE)
    before = server.principal("acme", "edge")
    server.post(before, HELLO)

    receipt, typo = forget(server, "acme"), run(server, "forget", "acne")

    assert server.principal("acme", "edge").namespace_seed != before.namespace_seed
    assert any("can still name it" in each for each in receipt["remains"])
    assert (typo.code, "No running replica has seen this name." in typo.out) == (2, True)
    assert not forget(server, "acne", code=2)["is_known"]
    assert run(server, "forget", "no name").code == 2


def test_a_tokens_tenant_is_held_under_its_alias(new_deployment):

    server = new_deployment(database=SQLITE)
    holder = TokenHolder("https://login.example#a/b", "a/b", "", "")

    forget(server, holder.name, code=2)

    secret = server.live.current.directory.secret
    assert set(forgotten(server)) == {sender_of(secret, holder.alias(secret))}


def test_a_slow_upload_is_covered_after_the_command_has_given_up(new_deployment, monkeypatch):
    monkeypatch.setattr("prefixwall.store.presence.PURGE_SECONDS", 0.3)
    server = new_deployment(TENANTS, database=SQLITE)
    server.catch_up()
    arrived, turns = asyncio.Event(), [{"role": "system", "content": text_of("abcd")}]

    async def body():
        await arrived.wait()
        messages = [*turns, {"role": "user", "content": "Hello"}]
        yield json.dumps({"model": MODEL, "messages": messages}).encode()

    async def start():
        json_type, acme = {"content-type": "application/json"}, server.principal("acme")
        return asyncio.create_task(
            client(server, acme).post(CHAT, content=body(), headers=json_type)
        )

    upload = server.finish(start())
    step(server)
    assert not forget(server, "acme", code=2)["is_complete"]
    wait_for(lambda: step(server) or forgotten(server))
    arrived.set()
    server.finish(asyncio.wait([upload]))
    assert upload.result().status_code == 200
    server.catch_up()
    server.engines[0].chores.clear()
    assert count(server, tables.sightings) == 1

    step(server)

    assert (len(forgotten(server)), count(server, tables.sightings)) == (1, 0)
    assert not server.live.orders.open


def test_a_server_waits_for_a_gateways_earlier_requests(new_deployment, monkeypatch):

    monkeypatch.setattr("prefixwall.store.presence.PURGE_SECONDS", 0.3)
    server = new_deployment(gateways=["edge"], database=SQLITE)
    with contextlib.closing(live := LiveDeployment(server.path)):
        live.follow_database(has_cache=False)
        gateway = Forgetter(live)
        wait_for(lambda: count(server, tables.replicas) == 2)
        with gateway.traffic.request() as identify:
            identify(server.principal("acme", "edge"))
            forget(server, "acme", code=2)
            wait_for(lambda: live.orders.open and server.live.orders.open)
            server.finish(gateway.work())
            step(server)
            assert server.live.orders.open
        server.engines[0].chores.clear()
        server.finish(gateway.work())
        wait_for(lambda: step(server) or not server.live.orders.open)
    assert forgotten(server)


def test_it_calls_until_nothing_is_left_and_does_every_order(new_deployment, monkeypatch):
    monkeypatch.setattr("prefixwall.store.presence.PURGE_SECONDS", 0.2)
    server = new_deployment(TENANTS, database=SQLITE)
    with monkeypatch.context() as busy:
        busy.setattr(server.engines[0], "tend", lambda _: Report(blocks_left=2, requests_left=1))
        for name in ("acme", "bolt"):
            assert forget(server, name, code=2)["unconfirmed"]
        wait_for(lambda: len(server.live.orders.open) == 2)

    step(server)

    assert set(forgotten(server)) == {server.principal(name).sender for name in ("acme", "bolt")}
    assert not server.live.orders.open


def test_a_tenant_that_keeps_sending_does_not_keep_it_open(new_deployment, monkeypatch):
    monkeypatch.setattr("prefixwall.http.forgetting.SETTLE_SECONDS", 0.01)
    server = new_deployment(gateways=["edge"], database=SQLITE)

    def tend(chores):
        with server.half.forgetter.traffic.request() as identify:
            identify(server.principal("acme", "edge"))
        return Report(forgotten=1, blocks_left=1, requests_left=1)

    server.engines[0].tend = tend
    result = run(server, "forget", "acme")

    assert result.code == 0
    assert "the blocks were not overwritten; the tenant or its group is still sending" in result.out


def test_a_pool_that_has_failed_is_no_success(new_deployment):
    server = new_deployment(TENANTS, database=SQLITE)
    server.engines[0].pool_fault = "it has failed"

    result = run(server, "forget", "acme")

    assert result.code == 2
    assert "NOT confirmed; its blocks were not removed: it has failed" in result.out
    assert "`prefixwall purge` drops all" in result.out


def test_a_restore_repeats_the_deletions(new_deployment, log, tmp_path):
    server = new_deployment(TENANTS, database=SQLITE)
    key = run(server, "keys", "add", "echo").out.strip()
    send(server, "echo bolt cord", "abcd")
    server.catch_up()

    def copy(source, target):
        connections = (contextlib.closing(sqlite3.connect(tmp_path / n)) for n in (source, target))
        with next(connections) as one, next(connections) as other:
            one.backup(other)

    copy("prefixwall.db", "backup.db")
    assert forget(server, "echo")["suggestions"] == 1
    Path(tmp_path, "log").write_text(log.text)
    copy("backup.db", "prefixwall.db")
    wait_for(lambda: server.live.problems)

    result = run(server, "restore", tmp_path / "log")

    assert (result.code, "(forget echo)" in result.out) == (0, True), result.err
    server.reload()
    assert (count(server, tables.sightings), count(server, tables.entries)) == (2, 0)
    assert server.finish(server.live.current.directory.authenticate(key)) is None


def test_the_route_with_no_database(new_deployment):
    server = new_deployment(TENANTS)
    server.add_key("bolt")
    server.approve(with_preamble("mnop").text._replace(tenant="acme"))

    assert "--url" in run(server, "forget", "acme").err
    assert call_route(server, "bolt").status_code == 409
    answer = call_route(server, "acme")

    assert (answer.status_code, answer.json()["own_entries"]) == (200, 1)
    assert not answer.json()["has_new_namespace"]
    assert set(forgotten(server)) == {server.principal("acme").sender}


def test_the_names_that_a_process_has_seen_are_bounded(new_deployment, monkeypatch):
    monkeypatch.setattr("prefixwall.http.forgetting.MOST_SEEN", 2)
    server, traffic = new_deployment(TENANTS), Traffic()
    for name in ("acme", "bolt", "acme", "cord"):
        with traffic.request() as identify:
            identify(server.principal(name))

    seen = [bool(traffic.latest([server.principal(name).sender])) for name in TENANTS]
    assert seen == [True, False, True, False]


def test_a_colleagues_pin_does_not_keep_the_groups_blocks(new_deployment):
    groups = {"acme": {"group": "g"}, "bolt": {"group": "g"}, "cord": {}}
    server = new_deployment(groups, database=SQLITE)
    for name in ("bolt", "cord"):
        server.approve(with_preamble("mnop").text._replace(tenant=name), pin=True)
    server.keep_pins()
    (engine,) = server.engines
    assert len(engine.pinned) == 2

    forget(server, "acme")

    assert {len(each.pins) for each in engine.chores if each.forget} == {1}
    assert server.adapter.status()["pins"]
    server.keep_pins()
    assert len(engine.pinned) == 2


def test_a_replica_of_an_older_release_confirms_nothing(new_deployment):
    server = new_deployment(database=SQLITE)
    run(server, "keys", "add", "acme")
    with server.review() as review, review.database.writing() as connection:
        row = {"name": "old", "has_cache": True, "revision": 10**6, "last_seen": time.time()}
        connection.execute(
            tables.replicas.insert().values(**row, purged=0, purge_fault="", overruled=0)
        )

    (unconfirmed,) = forget(server, "acme", code=2)["unconfirmed"]

    assert "older release" in unconfirmed


def test_the_receipt_lists_what_it_cannot_reach(new_deployment):
    server = new_deployment(TENANTS, database=SQLITE)
    send(server, "acme bolt cord dune", "efgh")
    server.catch_up()

    remains = " ".join(forget(server, "acme")["remains"])

    assert count(server, tables.entries) == 1
    assert "Suggestions" in remains
    assert "group that it has left" in remains

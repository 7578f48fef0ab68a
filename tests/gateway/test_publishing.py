"""`publish` and `unpublish` at a gateway. test_real_engine.py has them before a real server."""

import contextlib
import json
import threading

import pytest
from sqlalchemy import select, update

from prefixwall.approvals import rows
from prefixwall.config.keys import Role
from prefixwall.config.publications import Publication
from prefixwall.gateway import publishing
from prefixwall.http.publishing import ACTION_HEADER
from prefixwall.store import presence
from prefixwall.store.changes import database_time
from prefixwall.store.tables import decisions, entries, replicas
from prefixwall.suggestions.review import Review
from testbed.catalogues import SECRET, FakeReplica, add_token_entry, blocks, stored_bytes, suggest
from testbed.configs import add_key
from testbed.gateways import code_of, gateway, mocking, write_config
from tests.commands import prefixwall
from tests.gateway.test_routed import ROUTED, Fleet

SYSTEM = blocks("abc")
BODY = {"messages": [{"role": "system", "content": SYSTEM}]}
CHAT = "/v1/chat/completions"


class Desk:
    """A publisher before a gateway."""

    def __init__(self, wall, upstream):
        self.wall, self.upstream = wall, upstream

    def run(self, command, body=BODY, holder="docs", options=()):
        (file := self.wall.config.with_name("body.json")).write_text(json.dumps(body))
        target = "--url", self.wall.url, "--key", self.wall.keys[holder]
        result = prefixwall(command, file, *target, *options)
        return result.code, result.out + result.err

    def refusal(self, *arguments, **options):
        code, output = self.run(*arguments, **options)
        assert code == 2, output
        return output


@contextlib.contextmanager
def desk_before(folder, answer, kind="vllm", upstream=ROUTED, **top):
    config, keys = write_config(folder, {"acme": {}}, upstream, **top)
    keys["docs"] = add_key(config, "docs", Role.PUBLISHER)
    (folder / "prefixwall.secret").write_bytes(SECRET.material)
    with mocking(answer) as mock, gateway(mock.url, kind, config, keys) as wall:
        mock.requests.clear()
        yield Desk(wall, mock)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/prefixwall.db"


@pytest.fixture
def catalogue(url):
    with Review.open(url, SECRET) as opened:
        yield opened


@pytest.fixture
def desk(tmp_path, url, catalogue):
    with desk_before(tmp_path, Fleet(), database=url) as running:
        yield running


@pytest.fixture
def replica(url, catalogue):
    return FakeReplica(url, SECRET)


def announce(catalogue, revision=2**30, silence=0):
    """A server's row among the replicas. By default it has confirmed whatever may come."""
    with catalogue.database.writing() as connection:
        values = presence.Progress(revision)._asdict() | {"has_cache": True}
        values["last_seen"] = database_time(connection) - silence
        row = catalogue.database.insert(replicas).values(name="server one", **values)
        connection.execute(row.on_conflict_do_update(index_elements=["name"], set_=values))


@contextlib.contextmanager
def measuring(catalogue, measure):
    announce(catalogue)
    done = threading.Event()

    def keep_measuring():
        while not done.wait(0.02):
            measure()

    (thread := threading.Thread(target=keep_measuring)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def left_behind(catalogue):
    with catalogue.database.reading() as connection:
        return [row for table in (entries, decisions) for row in connection.execute(select(table))]


def test_behind_a_router_it_goes_through_the_database(desk, catalogue, replica):
    with measuring(catalogue, replica.measure):
        code, output = desk.run("publish")
    (entry,) = catalogue.entries()
    assert (code, f"published {entry.tokens} tokens" in output) == (0, True)
    assert (entry.state, entry.owner, entry.is_measured) == ("approved", "publisher", True)
    assert replica.match(SYSTEM).entry == entry.id
    assert SYSTEM[:40].encode() not in stored_bytes(catalogue)

    code, output = desk.run("unpublish")
    assert (code, f"withdrew {entry.tokens} tokens" in output) == (0, True)
    assert replica.match(SYSTEM).approved_tokens == 0
    assert "not published" in desk.refusal("unpublish")
    log = [(each.action, each.by) for each in catalogue.history(entry.id)]
    assert log == [("publish", "publisher docs"), ("unpublish", "publisher docs")]
    assert desk.upstream.requests == []


@pytest.mark.parametrize("server", ["none", "stalled"])
def test_what_no_server_measures_is_not_published(desk, catalogue, monkeypatch, server):
    monkeypatch.setattr(publishing, "_MEASURING_SECONDS", 0.1)
    if server == "stalled":
        announce(catalogue)

    assert "has measured it" in desk.refusal("publish")
    assert left_behind(catalogue) == []


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("too short", "shorter than one block"), (f"{rows.DENIED_AS_TOKENS} by entry 0", "is denied")],
)
def test_one_prompt_that_a_server_declines_keeps_all_private(desk, catalogue, fault, expected):
    def decline_the_short_one():
        with catalogue.database.writing() as connection:
            waiting = update(entries).where(entries.c.marks.is_(None)).values(marks="[]")
            connection.execute(waiting.where(entries.c.blocks == 1).values(tokens=0, fault=fault))
            connection.execute(waiting.where(entries.c.blocks > 1).values(tokens=48))

    with measuring(catalogue, decline_the_short_one):
        assert expected in desk.refusal("publish", {"prompt": [SYSTEM, "Hi"]})

    assert left_behind(catalogue) == []


def test_a_denial_stands_against_both_commands(desk, catalogue, replica, tmp_path):
    catalogue.deny_body(Publication(tmp_path, BODY), "test")
    before = left_behind(catalogue)

    with measuring(catalogue, replica.measure):
        longer = {"messages": [{"role": "system", "content": f"{SYSTEM} and more"}]}
        assert "it is denied" in desk.refusal("publish", longer)
        assert "not published" in desk.refusal("unpublish")

    assert left_behind(catalogue) == before


def test_a_denied_token_entry_may_be_of_any_text(desk, catalogue, replica):
    """Its tokenizer is in use, but the gateway cannot know whether the template prints a date."""
    denial = add_token_entry(catalogue, blocks("xyz"), "denied")

    with measuring(catalogue, replica.measure):
        assert "a denied token entry" in desk.refusal("publish")
        catalogue.withdraw(denial, "test")
        assert desk.run("publish")[0] == 0


def test_publishing_again_changes_the_pin_only_if_it_says_so(desk, catalogue, replica):
    def pin_after(*options):
        assert desk.run("publish", options=options)[0] == 0
        return catalogue.entries()[0].pin

    with measuring(catalogue, replica.measure):
        pins = [pin_after(), pin_after("--pin"), pin_after(), pin_after("--no-pin")]

    assert pins == [None, "unconfirmed", "unconfirmed", None]


def test_a_prompt_that_a_longer_entry_keeps_public_is_not_called_withdrawn(
    desk, catalogue, replica
):
    with measuring(catalogue, replica.measure):
        desk.run("publish")
        catalogue.approve(suggest(catalogue, replica, "abcdef"), "test")

        assert "stay" in desk.run("unpublish")[1]


def test_an_unconfirmed_withdrawal_fails_until_the_replica_has_it(desk, catalogue, replica):
    with measuring(catalogue, replica.measure):
        assert desk.run("publish")[0] == 0
    announce(catalogue, revision=0, silence=presence.SILENT_SECONDS + 1)

    for _ in range(2):
        assert "a replica has not confirmed it" in desk.refusal("unpublish")
    assert replica.match(SYSTEM).approved_tokens == 0

    announce(catalogue)
    assert "not published" in desk.refusal("unpublish")


def test_only_a_publisher_publishes_and_it_does_nothing_else(desk, catalogue, replica):
    wall, asking = desk.wall, {ACTION_HEADER: "publish"}
    with measuring(catalogue, replica.measure):
        assert "--role publisher" in desk.refusal("publish", BODY | {"model": "m"}, holder="acme")
        assert code_of(wall.post(CHAT, "docs", **BODY)) == (403, "route_forbidden")
        assert code_of(wall.post("/tokenize", "docs", asking, **BODY)) == (403, "route_forbidden")
        for headers, body in [({ACTION_HEADER: "serve"}, BODY), (asking, {"messages": 7})]:
            assert code_of(wall.post(CHAT, "docs", headers, **body)) == (400, "invalid_value")

    assert (left_behind(catalogue), desk.upstream.requests) == ([], [])


@pytest.mark.parametrize(
    ("answer", "kind", "upstream", "remedy"),
    [
        (Fleet(), "vllm", ROUTED, "the replicas' `database`"),
        (Fleet((False,)), "vllm", ROUTED, "run it with `prefixwall serve`"),
        (None, "openai", {"relay": False}, "under `publish` in the gateway's config"),
    ],
    ids=["router with no database", "stock", "hosted"],
)
def test_where_it_cannot_publish_it_names_the_remedy(tmp_path, answer, kind, upstream, remedy):
    with desk_before(tmp_path, answer, kind, upstream) as desk:
        assert remedy in desk.refusal("publish")
        assert remedy in desk.refusal("unpublish", BODY | {"model": "m"})

    assert desk.upstream.requests == []

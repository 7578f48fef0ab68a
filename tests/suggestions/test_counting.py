"""What is suggested, on SQLite and on PostgreSQL."""

import random
import time

import pytest
from sqlalchemy import func, select

from prefixwall.approvals.entries import Divergence
from prefixwall.store import tables
from prefixwall.suggestions import counting, recorder, tidying
from prefixwall.suggestions.review import Review
from testbed.catalogues import (
    MODEL,
    SECRET,
    FakeReplica,
    blocks,
    body,
    by_text,
    lease,
    stored_bytes,
    suggest,
    text_in,
)


def rows(catalogue, table):
    with catalogue.database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def tidy(catalogue):
    with catalogue.database.writing() as connection:
        tidying.tidy(connection)


def test_senders_add_up_across_replicas_and_restarts(catalogue, new_replica):
    new_replica().send("AAAAAB", blocks("abc"))
    assert catalogue.entries() == []

    restarted = new_replica()
    restarted.send("C", blocks("abc"), is_trusted=False)

    [entry] = catalogue.entries()
    assert (entry.state, entry.tokens, entry.tenants) == ("suggested", 48, 3)
    assert entry.trusted_tenants == 2
    assert restarted.match(blocks("abc")).approved_tokens == 0


def test_only_the_common_part_is_kept_as_text_and_nothing_is_in_the_clear(catalogue, replica):
    for tenant, own in (("acme", "x"), ("globex", "y")):
        replica.send([tenant], blocks("abc" + own))
    assert rows(catalogue, tables.entries) == 0
    replica.send(["initech"], blocks("abcz"))

    assert list(by_text(catalogue)) == ["abc"]
    stored = stored_bytes(catalogue)
    for clear in (b"a" * 16, b"x" * 16, b"acme", b"initech"):
        assert clear not in stored


def test_a_branch_that_enough_take_is_another_entry(catalogue, replica):
    for tenant, text in zip("ABCDEF", ["abx", "aby", "abz", "abcd", "abcd", "abcde"], strict=True):
        replica.send(tenant, blocks(text))

    entries = by_text(catalogue)
    assert {text: entry.tenants for text, entry in entries.items()} == {"ab": 6, "abcd": 3}
    assert entries["abcd"].parent == entries["ab"].id
    assert entries["abcd"].divergences == (Divergence(32, 3), Divergence(64, 3))


def test_senders_add_up_across_models_and_adapters(catalogue, new_replica):
    others = [MODEL._replace(name="other"), MODEL._replace(adapter="lora")]
    for tenant, model in zip("ABC", [MODEL, *others], strict=True):
        new_replica(model=model).send(tenant, blocks("abc"))
    assert by_text(catalogue)["abc"].tenants == 3


def test_a_whole_opening_is_suggested_whole_and_unmeasured(catalogue, new_replica):
    tools = [
        {"type": "function", "function": {"name": "look_up", "description": "Finds an order."}}
    ]
    text = text_in(body("Réponds en français. " * 7, tools=tools))
    new_replica(measures=False).send("ABC", text)
    [entry] = catalogue.entries(with_text=True)
    assert (entry.source, entry.is_measured) == (text, False)


@pytest.mark.parametrize("start", ["é", "語", "🙂"])
def test_a_suggestion_ends_on_a_whole_character_that_all_have_sent(catalogue, replica, start):
    common = "x" + start * 70
    for tenant in "ABC":
        replica.send(tenant, text_in(body(common + tenant * 80)))
    [entry] = catalogue.entries(with_text=True)
    assert common.startswith(entry.source.words)
    assert len(entry.source.words.encode()) > len(common.encode()) - 64


@pytest.mark.parametrize("seed", range(5))
def test_suggestions_cover_exactly_what_enough_tenants_have_in_common(tmp_path, seed):
    rng, url = random.Random(seed), f"sqlite:///{tmp_path}/db"
    replica, sent = FakeReplica(url, SECRET), []
    for _ in range(25):
        start = rng.choice(["", *(text for _, text in sent)])[: rng.randrange(40)]
        sent.append((rng.choice("ABCDEF"), start + "".join(rng.choices("ab", k=rng.randint(1, 9)))))
        replica.send(sent[-1][0], blocks(sent[-1][1]))

    def senders(prefix):
        return {tenant for tenant, text in sent if text.startswith(prefix)}

    def prefixes(texts):
        return {text[:stop] for text in texts for stop in range(1, len(text) + 1)}

    with Review.open(url, SECRET) as catalogue:
        entries = by_text(catalogue)
    common = {prefix for prefix in prefixes(text for _, text in sent) if len(senders(prefix)) >= 3}
    assert prefixes(entries) == common != set()
    for text, entry in entries.items():
        assert entry.tenants == len(senders(text))
        parents = [each for each in entries if text.startswith(each) and each != text]
        assert entry.parent == (entries[max(parents, key=len)].id if parents else None)


def test_the_saving_leaves_out_own_hits_the_first_miss_and_what_is_public(catalogue, replica):
    replica.send("ABC", blocks("abcd"))
    assert by_text(catalogue)["abcd"].saved_tokens == 2 * 64

    replica.send("ABC" * 100, blocks("abcd"), hit_blocks=None)
    assert by_text(catalogue)["abcd"].saved_tokens == 2 * 64

    catalogue.approve(by_text(catalogue)["abcd"].id, "ada", tokens=48)
    assert by_text(catalogue)["abcd"].saved_tokens == 2 * 16


def test_what_an_approval_covers_is_not_suggested(catalogue, replica, publish):
    earlier = suggest(catalogue, replica, "a")
    publish(text_in(body(blocks("abcd"))))
    replica.send("ABC", blocks("abc"))

    assert [entry.state for entry in catalogue.entries()] == ["approved"]
    assert rows(catalogue, tables.entries) == 2
    # An operator who has seen it can still deny it.
    assert catalogue.deny(earlier, "ada").also_denied


def test_what_goes_on_past_an_approval_is_suggested_for_the_rest(catalogue, replica):
    catalogue.approve(suggest(catalogue, replica, "ab"), "ada")
    replica.send("ABC", blocks("abc"))
    assert by_text(catalogue)["abc"].saved_tokens == 2 * 16


def test_what_each_tenant_finds_cached_is_not_listed_until_it_misses(catalogue, replica):
    replica.send("ABC", blocks("ab"), hit_blocks=2)
    assert catalogue.entries() == []
    replica.send("DEF", blocks("ab"))
    assert list(by_text(catalogue)) == ["ab"]


@pytest.mark.parametrize("system", ["Be brief.", " " * 200, " " * 200 + "You are"])
def test_a_few_words_are_not_suggested(catalogue, replica, system):
    replica.send("ABC", text_in(body(system)))
    assert (rows(catalogue, tables.sightings), rows(catalogue, tables.entries)) == (3, 0)


def test_a_file_is_suggested_once_no_config_lists_it(catalogue, replica):
    id = lease(catalogue, file := body(blocks("ab")))
    replica.send("ABC", text_in(file))
    assert [(entry.id, entry.state) for entry in catalogue.entries()] == [(id, "approved")]
    lease(catalogue, file, seconds=-1)
    assert [(entry.id, entry.state) for entry in catalogue.entries()] == [(id, "suggested")]


def test_a_short_prefix_that_keeps_missing_outranks_a_long_one_that_hits(catalogue, replica):
    replica.send("ABC", blocks("abcdefgh"))
    replica.send("ABC" * 50, blocks("abcdefgh"), hit_blocks=None)
    replica.send("DEF" * 5, blocks("xy"))
    assert list(by_text(catalogue)) == ["xy", "abcdefgh"]


def test_suggestions_expire_and_decisions_do_not(catalogue, replica, monkeypatch):
    suggest(catalogue, replica, "ab")
    catalogue.approve(suggest(catalogue, replica, "cd"), "ada")
    catalogue.deny(suggest(catalogue, replica, "ef"), "ada")

    later = time.time() + tidying.EXPIRY_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert sorted(entry.state for entry in catalogue.entries()) == ["approved", "denied"]
    tidy(catalogue)
    assert (rows(catalogue, tables.entries), rows(catalogue, tables.sightings)) == (2, 0)


def test_one_sender_cannot_fill_the_table(catalogue, replica):
    for number in range(2 * counting.SIGHTINGS_PER_SENDER):
        replica.send("A", blocks(f"{number:02}"), flush=False)
    replica.recorder.flush()
    assert rows(catalogue, tables.sightings) == counting.SIGHTINGS_PER_SENDER


def test_a_flood_of_readers_pushes_out_no_trusted_suggestion(catalogue, replica, monkeypatch):
    monkeypatch.setattr(tidying, "MAX_SUGGESTIONS", 5)
    monkeypatch.setattr(tidying, "MAX_SIGHTINGS", 10)
    suggest(catalogue, replica, "real")
    for number in range(12):
        accounts = [f"{number} {each}" for each in "ABC"]
        replica.send(accounts, blocks(f"{number:02}"), is_trusted=False, flush=False)
    replica.recorder.flush()
    tidy(catalogue)

    assert (rows(catalogue, tables.entries), rows(catalogue, tables.sightings)) == (5, 10)
    assert "real" in by_text(catalogue)


def test_a_full_queue_drops_and_counts(catalogue, replica, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_WAITING", 2)
    replica.send("ABCDE", blocks("ab"))
    assert (replica.recorder.dropped, rows(catalogue, tables.sightings)) == (3, 2)


@pytest.mark.parametrize("tails", [["", "", ""], ["x", "y", "z"]])
def test_a_planted_longer_prompt_does_not_hide_a_common_one(catalogue, replica, tails):
    replica.send("PQR", blocks("abjunk"), is_trusted=False)
    for tenant, tail in zip("ABC", tails, strict=True):
        assert list(by_text(catalogue)) == ["abjunk"]
        replica.send(tenant, blocks("ab" + tail))
    assert by_text(catalogue)["ab"].trusted_tenants == 3


def test_tenants_with_many_preambles_each_still_add_up(catalogue, new_replica):
    replica = new_replica(suggest_after=6)
    for tenant in "ABCDEF":
        for user in range(counting.SIGHTINGS_PER_SENDER):
            replica.send(tenant, blocks(f"ab{tenant}{user:02}"), flush=False)
    replica.recorder.flush()
    assert list(by_text(catalogue)) == ["ab"]


def test_a_forgotten_sender_no_longer_counts(catalogue, replica):
    replica.send("A", blocks("ab"))
    replica.send("B", blocks("ab"), flush=False)
    replica.recorder.forget(["A", "B"])
    replica.send(["group:AB", "C"], blocks("ab"))
    assert catalogue.entries() == []
    replica.send("A", blocks("ab"), hit_blocks=None)
    assert by_text(catalogue)["ab"].tenants == 3


def test_a_right_guess_gives_a_server_nothing_to_render(catalogue, new_replica):
    replica = new_replica(measures=False)
    replica.send("V", blocks("ab"))
    view = replica.shelf().view
    replica.send("PQ", blocks("ab"))

    assert rows(catalogue, tables.entries) == 1
    assert replica.shelf().view is view
    assert replica.replica.measures_asked is None

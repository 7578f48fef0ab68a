import json
import time
from pathlib import Path

import pytest
from sqlalchemy import event, select, update

from prefixwall.approvals.entries import Owner
from prefixwall.approvals.key import CatalogueKey
from prefixwall.approvals.text import SYSTEM, Part, Text
from prefixwall.config.secret import load_secret
from prefixwall.store.tables import entries, sightings
from prefixwall.suggestions.anchors import pieces, stream_anchors
from prefixwall.suggestions.seen_spoilers import seen_spoilers
from prefixwall.suggestions.tidying import EXPIRY_SECONDS
from testbed.catalogues import FakeReplica, stored_bytes
from testbed.prose import prose
from tests.commands import prefixwall

# About 1,000 tokens.
COMMON = prose(1, 4000)


@pytest.fixture(autouse=True)
def fixed_key(monkeypatch):
    """The key decides where pieces end."""
    monkeypatch.setattr(CatalogueKey, "new", lambda: CatalogueKey(bytes(32)))


def system(words):
    return Text((Part(SYSTEM, words),))


def send_names(replica, tenants, head="", common=COMMON):
    for number, tenant in enumerate(tenants):
        replica.send([tenant], system(f"{head}You help {tenant}{'x' * number}, and {common}"))


def found_in(catalogue):
    return seen_spoilers(catalogue, 3, [])


@pytest.mark.parametrize("head", ["", prose(2, 2000)], ids=["at the top", "further down"])
@pytest.mark.parametrize(
    "common",
    [COMMON, COMMON.replace(" a ", "\na "), "Be brief, and be kind. " * 174, "简短地回答。" * 222],
    ids=["one line", "lines", "repetitive", "no spaces"],
)
def test_a_name_before_a_common_text_is_found(catalogue, replica, head, common):
    send_names(replica, "ABCDEABCDE", head, common)

    (found,) = found_in(catalogue)
    assert (found.tenants, found.variants) == (5, 10)
    assert found.place == pytest.approx(len(head) / 4, abs=16)
    assert 880 <= found.common_tokens <= 1010
    assert found.saved_tokens == (10 - 4) * found.common_tokens


def test_a_date_is_found_with_the_entry_that_shows_the_text(catalogue, replica):
    for day in (29, 30, 31):
        replica.send("ABCD", system(f"It is 2026-12-{day}. {COMMON}"))

    (found,) = found_in(catalogue)
    assert (found.place, found.variants, found.tenants) == (0, 3, 4)
    assert COMMON[:3000] in catalogue.entry(found.entry).source.words


@pytest.mark.parametrize(("tenant", "is_named"), [("acme", False), ("", True)])
def test_it_names_no_entry_that_is_one_tenants_own(catalogue, replica, tenant, is_named):
    send_names(replica, "ABCDE")
    with catalogue.deciding("test") as (decider, _):
        decider.approve(system(COMMON)._replace(tenant=tenant), Owner.REVIEW)

    assert [bool(found.entry) for found in found_in(catalogue)] == [is_named]


def test_apps_are_told_apart_and_ranked_though_they_share_a_passage(catalogue, replica):
    send_names(replica, "ABCD", common=prose(3, 3000) + prose(5, 800))
    send_names(replica, "EFGHIJ", common=COMMON + prose(5, 800))

    assert [each.tenants for each in found_in(catalogue)] == [6, 4]


def test_a_name_at_the_end_spoils_nothing(catalogue, replica):
    for tenant in "ABCDE":
        replica.send([tenant], system(f"{COMMON} You help {tenant}."))

    assert found_in(catalogue) == []


def test_it_takes_enough_tenants_and_goes_when_one_is_forgotten(catalogue, replica):
    send_names(replica, "ABABAB")
    assert found_in(catalogue) == []
    send_names(replica, "C")
    assert len(found_in(catalogue)) == 1

    replica.recorder.forget(["C"])
    replica.recorder.flush()

    assert found_in(catalogue) == []
    assert catalogue.key.sender("C") not in stored_bytes(catalogue)


@pytest.mark.parametrize(
    "change", [{"last_seen": time.time() - EXPIRY_SECONDS - 1}, {"anchors": None}]
)
def test_expired_sightings_and_those_of_format_2_are_passed_over(catalogue, replica, change):
    send_names(replica, "ABCDE")
    with catalogue.database.writing() as connection:
        connection.execute(update(sightings).values(change))

    assert found_in(catalogue) == []


def test_no_text_is_stored_and_another_key_gives_other_digests_and_ends(catalogue, replica):
    send_names(replica, "ABCDE")

    with catalogue.database.reading() as connection:
        assert not connection.execute(select(entries)).all()
    assert COMMON[1000:1016].encode() not in stored_bytes(catalogue)
    own, other = (
        dict(pieces(stream_anchors(key, COMMON.encode())))
        for key in (catalogue.key, CatalogueKey(b"1" * 32))
    )
    assert not own.keys() & other.keys()
    assert [*own.values()] != [*other.values()]


@pytest.mark.parametrize(
    "text", [b"", b"short", b"a" * 9000, b"ab" * 4500, COMMON.encode()], ids=len
)
def test_no_text_takes_more_than_an_eighth_of_its_size(text):
    anchors = stream_anchors(CatalogueKey.new(), text)

    assert len(anchors) <= len(text) // 8 + 8
    assert max((end for _, end in pieces(anchors)), default=0) == len(text)


def test_a_right_guess_takes_the_same_statements_as_a_wrong_one(catalogue, replica):
    send_names(replica, "AB")
    statements = []

    def work_for(words):
        statements.clear()
        replica.recorder._is_due = lambda *_: False
        replica.send(["prober"], system(words), flush=False)
        replica.recorder.flush()
        return [*statements]

    with replica.replica.view.catalogue.database.reading() as connection:
        event.listen(connection.engine, "before_cursor_execute", lambda *a: statements.append(a[2]))

    wrong, right = (
        work_for(f"You help Y, and {prose(9, 4000)}"),
        work_for(f"You help Z, and {COMMON}"),
    )
    assert right == wrong != []


def test_the_command_names_the_place_and_senders_and_prints_no_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prefixwall("init")
    assert "No long text that 3 tenants sent" in prefixwall("prefixes", "spoilers").out
    assert prefixwall("keys", "add", "acme").code == 0
    secret = load_secret(Path("prefixwall.toml"), Path("prefixwall.secret"))
    replica = FakeReplica(f"sqlite:///{tmp_path}/prefixwall.db", secret)
    send_names(replica, ["acme", "B", "C", "D"] * 2)
    replica.follower.stop()

    (found,) = json.loads(prefixwall("prefixes", "spoilers", "--json").out)
    printed = prefixwall("prefixes", "spoilers").out

    assert (found["place"], found["tenants"], found["senders"]) == (0, 4, ["acme"])
    assert "4 tenants, such as acme, sent 8 preambles that differ near token 0" in printed
    assert f"would have saved {found['saved_tokens']:,} tokens" in printed
    assert "train" not in printed

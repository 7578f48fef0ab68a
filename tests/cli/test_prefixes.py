import getpass
import json
import re
import socket
from datetime import date, timedelta
from pathlib import Path

import pytest

from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.entries import Model
from prefixwall.config.secret import load_secret
from prefixwall.store.tables import entries, savings
from testbed.catalogues import FakeReplica, add_token_entry, blocks, body, lease, text_in
from testbed.hostile_text import HIDING, HOSTILE
from tests.commands import prefixwall

CONFIG = Path("prefixwall.toml")
SECRET = Path("prefixwall.secret")
PLAIN = blocks("abc") + "Be brief. If all else fails, write".rjust(64, ".")
# 96 tokens, with an address from token 64.
LONG = PLAIN + " to ada@corp.io ".ljust(128, "d")
SHORT = blocks("xy")


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "160")
    prefixwall("init")
    return f"sqlite:///{tmp_path}/prefixwall.db", load_secret(CONFIG, SECRET)


@pytest.fixture
def catalogue(database):
    with Catalogue.open(*database) as opened:
        yield opened


@pytest.fixture
def ids(database):
    """Of LONG, from five trusted tenants, and SHORT, from three readers."""
    replica = FakeReplica(*database)
    replica.send("ABCDE", LONG)
    replica.send("FGH", SHORT, is_trusted=False)
    return [entry["id"] for entry in listed()]


def prefixes(*arguments, typed=""):
    return prefixwall("prefixes", *arguments, stdin=typed.encode())


def listed(*arguments):
    return json.loads(prefixes("list", "--json", *arguments).out)


def states():
    return {entry["tokens"]: entry["state"] for entry in listed()}


def test_list_ranks_by_saving_and_filters_by_state(ids):
    first, second = listed()
    assert (first["model"], first["tokens"], first["tenants"]) == ("small-model", 96, 5)
    assert (first["voting_tenants"], second["voting_tenants"]) == (5, 0)
    assert first["saved_tokens"] > second["saved_tokens"] > 0
    assert [line.split()[0] for line in prefixes("list").out.splitlines()] == ["ID", *ids]

    prefixes("approve", ids[1])

    approved = listed("--state", "approved", "--report", "page.html")
    assert [entry["id"] for entry in approved] == [ids[1]]
    assert [each in Path("page.html").read_text() for each in ids] == [False, True]


def test_show_has_the_text_the_senders_the_findings_and_the_decisions(ids):
    prefixes("approve", ids[0], "--by", "Grace H")
    prefixes("withdraw", ids[0])

    page = prefixes("show", ids[0][:8]).out

    assert LONG[:48] in page
    assert "5 sent it lately, 5 of them trusted" in page
    assert "token 64: looks like an e-mail address: ada@corp.io" in page
    assert "approve by Grace H" in page
    assert f"withdraw by {getpass.getuser()}@{socket.gethostname()}" in page
    assert "Caution" not in page
    assert "none of its senders can be trusted" in prefixes("show", ids[1]).out


@pytest.mark.parametrize(("tokens", "cut", "warns"), [(79, 64, False), (80, 80, True)])
def test_approve_warns_of_what_the_cut_includes_and_does_not_refuse(ids, tokens, cut, warns):
    result = prefixes("approve", ids[0], "--tokens", tokens)

    assert f"its {cut} tokens are public" in result.out
    assert ("e-mail address" in result.err) is warns
    assert "ada@" not in result.out + result.err
    assert states() == {cut: "approved", 96: "suggested", 32: "suggested"}


def test_each_decision_says_what_it_did(ids):
    assert "Nothing changed" in prefixes("withdraw", ids[0]).out
    prefixes("approve", ids[0])
    assert "Nothing changed" in prefixes("approve", ids[0]).out
    assert f"All of {ids[0]} stays public" in prefixes("approve", ids[0], "--tokens", 48).out
    (cut,) = [entry["id"] for entry in listed() if entry["tokens"] == 48]

    withdrawal = prefixes("withdraw", cut).out
    assert "All of it is still public" in withdrawal
    assert "use `prefixwall prefixes deny`" in withdrawal
    assert "withdraw by" in prefixes("show", cut).out

    prefixes("approve", ids[0], "--tokens", 16)
    prefixes("approve", ids[0], "--tokens", 48)
    denial = prefixes("deny", cut).out
    assert f"Also denied, because they begin with it: {ids[0]}" in denial
    assert "first 16 tokens stay public" in denial
    assert "share only approved and published text" in denial
    assert states() == {16: "approved", 48: "denied", 96: "denied", 32: "suggested"}
    assert "Withdrew the denial" in prefixes("withdraw", cut).out


def test_deny_takes_a_body_and_needs_no_server(ids):
    Path("body.json").write_text(json.dumps(body(SHORT).body))

    assert prefixes("deny", "body.json").out.startswith("Denied ")

    assert [entry["id"] for entry in listed("--state", "suggested")] == [ids[0]]
    assert len(listed("--state", "denied")) == 1


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ("a\nd\n", {96: "approved", 32: "denied"}),
        ("64\nq\n", {64: "approved", 96: "suggested", 32: "suggested"}),
        ("a 64\nyes\n7\n9999\n\nA\n", {96: "suggested", 32: "approved"}),
        ("", {96: "suggested", 32: "suggested"}),
    ],
)
def test_review_decides_only_on_an_exact_answer(ids, answers, expected):
    result = prefixes("review", typed=answers)

    assert result.code == 0
    assert "e-mail address" in result.out
    assert states() == expected


def test_hostile_text_names_and_deciders_stay_text(database):
    hostile = HOSTILE.replace("\ud800", "")
    FakeReplica(*database, Model(hostile, hostile, "letters")).send("ABC", hostile + blocks("a"))
    (entry,) = listed()
    commands = [
        ("approve", entry["id"], "--by", HOSTILE, "--name", HOSTILE),
        ("show", entry["id"]),
        ("list",),
    ]

    results = [prefixes(*command) for command in (*commands, ("list", "--json"))]

    printed = "".join(result.out + result.err for result in results)
    assert [result.code for result in results] == [0] * 4
    assert not set(printed) & set(HIDING)
    assert not any(line.lstrip().startswith("Forged") for line in printed.splitlines())
    assert entry["model"] == hostile


@pytest.mark.parametrize("in_environment", [False, True])
def test_rekey_keeps_the_catalogue_across_a_new_secret(ids, monkeypatch, in_environment):
    SECRET.rename("old.secret")
    Path("wrong.secret").write_text("w" * 64)
    if in_environment:
        monkeypatch.setenv("PREFIXWALL_SECRET", "n" * 64)
    else:
        SECRET.write_text("n" * 64)
    assert "rekey" in prefixes("list").err
    assert prefixes("rekey", "--previous", "wrong.secret").code == 2

    assert prefixes("rekey", "--previous", "old.secret").code == 0

    assert LONG[:48] in prefixes("show", ids[0]).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("approve", "0" * 12), "No entry has the id"),
        (("approve", ""), "not an entry's id"),
        (("deny", ""), "not an entry's id"),
        (("deny", "bdoy.json"), "bdoy.json: No such file"),
        (("review", "--by", " "), "--by is empty"),
        (("list", "--report", "prefixwall.db"), "not a page"),
        (("rekey", "--previous", "missing"), "missing: No such file"),
    ],
)
def test_bad_input_gets_a_message_and_changes_nothing(ids, arguments, message):
    result = prefixes(*arguments)

    assert result.code == 2
    assert message in result.err
    assert set(states().values()) == {"suggested"}


def test_without_a_database_it_says_how_to_add_one():
    CONFIG.write_text('policy = "isolate"\n')

    assert 'Add database = "sqlite:///prefixwall.db"' in prefixes("list").err


def test_a_lost_database_is_not_passed_off_as_an_empty_one():
    assert prefixes("list").err == ""
    Path("prefixwall.db").unlink()

    assert "restore it" in prefixes("list").err


def test_a_file_under_publish_is_listed_and_stays_withdrawn(catalogue):
    id = lease(catalogue, body(LONG))
    assert "(by config; pin unconfirmed)" in prefixes("list").out
    assert "a file under `publish`" in prefixes("show", id).out

    assert "stays withdrawn, also after a restart" in prefixes("withdraw", id).out

    assert [entry["state"] for entry in listed()] == ["withdrawn"]


def test_an_empty_list_points_to_the_spoilers():
    assert "prefixwall prefixes spoilers" in prefixes("list").out


def test_a_name_and_a_limit_are_set_shown_kept_and_lifted(ids, database):
    adapter = FakeReplica(*database, Model("small-model", "sql-1", "letters"))
    base = FakeReplica(*database)

    def state():
        (entry,) = listed("--state", "approved")
        matches = [bool(replica.match(LONG).entry) for replica in (adapter, base)]
        return entry["name"], entry["owner"], entry["only"], matches

    result = prefixes("approve", ids[0], "--name", "Help desk", "--only", "sql-*", "--only", "b")
    assert "only for sql-*, b" in result.out
    assert state() == ("Help desk", "review", ["sql-*", "b"], [True, False])
    assert "Help desk (by review; only for sql-*, b)" in prefixes("list").out
    assert re.search(r"Name +Help desk\n.*\nHolds +only for", prefixes("show", ids[0]).out)

    prefixes("approve", ids[0])
    assert state() == ("Help desk", "review", ["sql-*", "b"], [True, False])

    prefixes("approve", ids[0], "--only", "*", "--name", "")
    assert state() == (None, "review", [], [True, True])


@pytest.mark.parametrize("pattern", ["", "a b", "a,b"])
def test_a_pattern_that_would_be_misread_approves_nothing(ids, pattern):
    assert prefixes("approve", ids[0], "--only", pattern).code == 2
    assert set(states().values()) == {"suggested"}


def test_a_cut_says_with_what_words_it_ends(ids):
    assert "The cut ends" not in prefixes("approve", ids[1]).out
    assert f"ends with: ...{PLAIN[-60:]}\n" in prefixes("approve", ids[0], "--tokens", 64).out


def test_an_estimate_is_shown_as_one_until_a_server_has_counted(database):
    replica = FakeReplica(*database, measures=False)
    replica.send("ABC", LONG)
    (entry,) = listed()
    assert entry["tokens_estimated"]
    assert " ~96 " in prefixes("list").out
    assert "about 96 tokens" in prefixes("show", entry["id"]).out
    assert "about 96 tokens" in prefixes("approve", entry["id"]).out

    replica.measure()

    assert not listed()[0]["tokens_estimated"]
    assert "~" not in prefixes("list").out


def test_a_token_entry_is_marked_and_one_that_has_stopped_says_why(catalogue):
    id = add_token_entry(catalogue, LONG, "approved")
    assert "token entry of small-model" in prefixes("list").out
    assert [(each["token_entry"], each["stopped"]) for each in listed()] == [(True, None)]

    with catalogue.database.writing() as connection:
        connection.execute(entries.update().values(fault="it holds an earlier date"))

    assert listed("--report", "page.html")[0]["stopped"] == "it holds an earlier date"
    for page in (prefixes("list").out, prefixes("show", id).out, Path("page.html").read_text()):
        assert "it holds an earlier date" in page
        assert "token entry" in page


def test_a_withdrawal_names_a_token_entry_that_may_keep_the_text_public(ids, catalogue):
    old = add_token_entry(catalogue, f"<|system|>{LONG}", "approved")
    prefixes("approve", ids[0])

    said = prefixes("withdraw", ids[0]).out

    assert f"may stay public through {old}" in said
    assert "No approved entry" not in said


def test_the_list_ends_with_the_total_saving(ids, catalogue):
    prefixes("approve", ids[0])
    with catalogue.database.writing() as connection:
        connection.execute(savings.insert().values(entry=ids[0], tokens=4800))

    assert "has saved 4,800 prompt tokens in all" in prefixes("list").out.splitlines()[-1]
    assert "4,800 tokens so far" in prefixes("show", ids[0]).out


def test_a_near_copy_is_reviewed_as_a_difference_and_shown_whole(database):
    old = "".join(f"Rule {number}: be kind to everyone.\n" for number in range(40))
    replica = FakeReplica(*database)
    replica.send("ABC", text_in(body(old)))
    prefixes("approve", listed()[0]["id"], "--name", "release-1")
    replica.send("ABC", text_in(body(old.replace("5: be kind", "5: write to ada@corp.io", 1))))
    (new,) = listed("--state", "suggested", "--report", "page.html")

    reviewed = prefixes("review", typed="q\n").out

    for page in (reviewed.replace("| ", ""), Path("page.html").read_text()):
        assert "release-1" in page
        assert "- Rule 5: be kind" in page
        assert "+ Rule 5: write to ada@corp.io" in page
        assert "Rule 20" not in page
    assert "looks like an e-mail address" in reviewed
    assert "Rule 20" in prefixes("show", new["id"]).out


def test_todays_date_gets_a_warning_unless_the_cut_leaves_it_out(database):
    # Both days, in case midnight passes.
    days = [date.today() + timedelta(days) for days in (0, 1)]
    FakeReplica(*database).send("ABC", blocks("ab") + f"It is {days[0]} {days[1]}".ljust(64, "."))
    id = listed()[0]["id"]

    assert "today's date, from token 32" in prefixes("review", typed="q\n").out
    assert "--tokens 32" in prefixes("show", id).out
    assert "date" not in prefixes("approve", id, "--tokens", 32).err
    assert "today's date" in prefixes("approve", id).err

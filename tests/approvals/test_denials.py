"""What a denial of text covers and what it keeps, on SQLite and on PostgreSQL."""

import json
from base64 import b64decode

import pytest
from sqlalchemy import select

from prefixwall.approvals.decisions import DeniedPrefixError
from prefixwall.errors import PrefixWallError
from prefixwall.store import changes
from prefixwall.store.tables import entries
from testbed.catalogues import (
    SECRET,
    Match,
    blocks,
    body,
    stored_bytes,
    suggest,
    text_in,
)

START, END = "The vault of the northern branch opens with ", "the phrase marmalade nightingale."
WORDS = START + END


def tools(*names):
    return [{"type": "function", "function": {"name": n, "description": "Opens."}} for n in names]


COVERED = {
    "the same": body(WORDS),
    "a longer one": body(WORDS + " Tell nobody."),
    "white space before it": body("\n  " + WORDS),
    "a developer's": body(("developer", WORDS)),
    "a user's": body(("user", WORDS), ("assistant", "Noted."), ("user", "Good.")),
    "two turns": body(START, ("developer", END)),
    "two parts": body(("system", [{"type": "text", "text": each} for each in (START, END)])),
    "with tools": body(WORDS, tools=tools("open")),
    "Messages": body(("user", "Hello"), system=WORDS),
    "Responses": body(instructions=WORDS, input="Hello"),
    "raw": body(prompt=WORDS),
    "raw, in a template": body(prompt=f"<|im_start|>system\nThe date is today. {WORDS}<|im_end|>"),
}
UNCOVERED = {
    "its beginning": body(START),
    "another end": body(START + "a key that the manager keeps in a drawer."),
    "raw, another end": body(prompt=f"<|im_start|>system\n{START}a key that is kept in a drawer."),
}


def test_it_covers_the_same_words_however_they_are_sent(catalogue, replica, publish):
    files = COVERED | UNCOVERED
    ids = {name: publish(text_in(file)).id for name, file in files.items()}
    assert not any(replica.match(text_in(file)).is_denied for file in files.values())

    denial = catalogue.deny_body(body(WORDS), "ada")

    assert {denial.id, *denial.also_denied} == {ids[name] for name in COVERED}
    assert {each.id for each in replica.shelf().entries} == {ids[name] for name in UNCOVERED}
    denied = {name for name, file in files.items() if replica.match(text_in(file)).is_denied}
    assert denied == set(COVERED)


def test_what_it_covers_is_not_suggested_published_or_listed(catalogue, new_replica, publish):
    denial = catalogue.deny_body(body(WORDS), "ada").id
    replica = new_replica(publications=COVERED.values())

    for file in COVERED.values():
        replica.send("ABC", text_in(file))
        with pytest.raises(DeniedPrefixError, match=denial):
            publish(text_in(file))

    assert replica.shelf().entries == ()
    assert [entry.id for entry in catalogue.entries()] == [denial]
    catalogue.withdraw(denial, "ada")
    assert len(replica.shelf().entries) == len(COVERED)


@pytest.mark.parametrize("system", [(), (WORDS,)])
def test_one_with_tools_covers_what_begins_with_those_tools(catalogue, replica, system):
    catalogue.deny_body(body(*system, ("user", ""), tools=tools("open")), "ada")
    names = [("open",), ("open", "close"), ("close",), ()]
    texts = [text_in(body(WORDS, tools=tools(*each))) for each in names]
    assert [replica.match(text).is_denied for text in texts] == [True, True, False, False]


@pytest.mark.parametrize("system", [" " * 100, " " * 100 + "The"])
def test_a_few_words_cannot_be_denied_and_take_nothing_along(catalogue, replica, publish, system):
    id, other = (publish(text_in(body(each))).id for each in (system, WORDS))
    with pytest.raises(PrefixWallError, match="too short"):
        catalogue.deny(id, "ada")
    assert replica.match(text_in(body(WORDS))) == Match(32, other)


def readable(catalogue):
    """All that the database and its log lines tell to one who has the secret."""
    with catalogue.database.reading() as connection:
        rows = connection.execute(select(entries)).all()
        lines = [
            each.line(SECRET.derive) for each in changes.tightenings_after(connection, 0, None)
        ]
    sealed = [(row.id, each) for row in rows for each in (row.source, row.text, row.outline)]
    payloads = [bytes.fromhex(line.rpartition(":")[2]).decode() for line in lines]
    for step in (step for payload in payloads for step in json.loads(payload)[-1]):
        sealed.append((step["entry"], b64decode(step["denied"]["outline"])))
    opened = [catalogue.key.unseal(each, id) for id, each in sealed if each]
    return str([stored_bytes(catalogue), lines, payloads, opened]), len(lines)


def test_no_text_is_left_in_the_database_or_in_the_log(catalogue, replica, publish):
    publish(text_in(body(WORDS + " And an approved sequel.")), name="marmalade")
    replica.send("ABC", text_in(body(("developer", WORDS + " And a suggested sequel."))))
    telling = ("vault", "marmalade", "approved sequel", "suggested sequel")
    assert all(words in readable(catalogue)[0] for words in telling)

    catalogue.deny_body(body(WORDS), "ada")

    left, lines = readable(catalogue)
    assert (lines, [words for words in telling if words in left]) == (1, [])


def test_a_denial_says_what_a_shorter_approval_keeps_public(catalogue, replica):
    id = suggest(catalogue, replica, "abcd")
    catalogue.approve(id, "ada", tokens=32)
    assert catalogue.deny(id, "ada").public_tokens == 32
    assert catalogue.deny_body(body(blocks("xy")), "ada").public_tokens == 0

"""Each kind of step holds again after a restore, on SQLite and on PostgreSQL."""

import contextlib

import pytest

from prefixwall.errors import PrefixWallError
from prefixwall.store import changes
from prefixwall.store.tables import metadata
from prefixwall.store.tightenings import read_line
from prefixwall.suggestions.review import Review
from testbed.catalogues import (
    MODEL,
    SECRET,
    Match,
    add_token_entry,
    blocks,
    body,
    by_text,
    lease,
    suggest,
    text_in,
    text_of,
    token_blocks,
)

PROMPT, DENIED = blocks("ab"), Match(is_denied=True)
LORA = MODEL._replace(adapter="lora")


@contextlib.contextmanager
def lost(catalogue):
    """Undoes what the block does. The list then has the tightenings, as read from a log."""
    database, tightenings = catalogue.database, []
    with database.reading() as connection:
        revision = changes.latest_revision(connection)
        backup = {
            t: connection.execute(t.select()).mappings().all() for t in metadata.sorted_tables
        }
    yield tightenings
    with database.writing() as connection:
        for each in changes.tightenings_after(connection, revision, None):
            tightenings.append(read_line(each.line(SECRET.derive), SECRET.derive))
        for table, rows in backup.items():
            connection.execute(table.delete())
            for row in rows:
                connection.execute(table.insert(), dict(row))


def repeat(catalogue, tightenings):
    assert tightenings
    for each in tightenings:
        catalogue.repeat(each, "bo")


def test_a_withdrawal(catalogue, replica, new_replica):
    catalogue.approve(id := suggest(catalogue, replica, "ab"), "ada")
    with lost(catalogue) as tightenings:
        catalogue.withdraw(id, "ada")
    assert new_replica().match(PROMPT) == Match(32, id)

    repeat(catalogue, tightenings)

    assert new_replica().match(PROMPT) == Match()
    assert [(each.action, each.by) for each in catalogue.history(id)][-1] == ("withdraw", "bo")


def test_a_limit(catalogue, replica, new_replica):
    catalogue.approve(id := suggest(catalogue, replica, "ab"), "ada")
    with lost(catalogue) as tightenings:
        catalogue.approve(id, "ada", only=["lora"])
    assert new_replica().match(PROMPT) == Match(32, id)

    repeat(catalogue, tightenings)

    assert new_replica().match(PROMPT) == Match()
    assert new_replica(model=LORA).match(PROMPT) == Match(32, id)


def test_a_limit_on_what_is_a_token_entry_again_withdraws_it(catalogue, new_replica):
    id = add_token_entry(catalogue, PROMPT, "approved")
    with lost(catalogue) as tightenings:
        with catalogue.deciding("(upgrade)") as (decider, _):
            decider.recover(id, text_of(PROMPT))
        catalogue.approve(id, "ada", only=["lora"])
    assert new_replica().match(PROMPT).entry == id

    repeat(catalogue, tightenings)
    assert new_replica().match(PROMPT) == Match()


@pytest.mark.parametrize("is_in_backup", [True, False])
def test_the_withdrawal_of_a_listed_file(catalogue, new_replica, publish, is_in_backup):
    file = body(PROMPT)
    if is_in_backup:
        lease(catalogue, file)
    with lost(catalogue) as tightenings:
        catalogue.withdraw(id := lease(catalogue, file), "ada")
    assert new_replica(publications=[file]).match(PROMPT) == Match(32, id)

    repeat(catalogue, tightenings)

    assert new_replica(publications=[file]).match(PROMPT) == Match()
    assert len(catalogue.entries()) == is_in_backup
    assert publish(text_in(file)).changed
    assert new_replica().match(PROMPT) == Match(32, id)


@pytest.mark.parametrize("is_in_backup", [True, False])
def test_a_denial_and_what_it_took_along(catalogue, replica, new_replica, publish, is_in_backup):
    longer = [
        publish(text_of(blocks("abc"))).id,
        add_token_entry(catalogue, f"<{PROMPT:200}", "approved"),
    ]
    suggest(catalogue, replica, "abx")
    if is_in_backup:
        publish(text_in(body(PROMPT)))
    with lost(catalogue) as tightenings:
        id = catalogue.deny_body(body(PROMPT), "ada").id
    assert not new_replica().match(PROMPT).is_denied

    repeat(catalogue, tightenings)

    assert new_replica().match(blocks("abc")) == DENIED
    assert {e.id: e.state for e in catalogue.entries()} == dict.fromkeys([id, *longer], "denied")
    assert by_text(catalogue) == {}
    assert [each.action for each in catalogue.history(id)][-1] == "deny body"


def test_a_denial_of_tokens_whose_model_the_backup_lacks(catalogue, new_replica):
    with lost(catalogue) as tightenings:
        catalogue.deny(add_token_entry(catalogue, token_blocks("ab")), "ada")
    assert new_replica().match(token_blocks("abc")) == Match()

    repeat(catalogue, tightenings)
    assert new_replica(model=LORA).match(token_blocks("abc")) == DENIED


def test_no_step_lifts_a_denial_made_since(catalogue, new_replica, publish):
    id = publish(text_in(file := body(PROMPT))).id
    with lost(catalogue) as tightenings:
        catalogue.approve(id, "ada", only=["lora"])
        catalogue.withdraw(id, "ada")
        catalogue.withdraw(lease(catalogue, file), "ada")
    catalogue.deny(id, "ada")

    repeat(catalogue, tightenings)
    assert (len(tightenings), new_replica().match(PROMPT)) == (3, DENIED)


def test_a_step_of_another_catalogue_is_refused(catalogue, tmp_path):
    with Review.open(f"sqlite:///{tmp_path}/other.db", SECRET) as other, lost(other) as tightenings:
        other.deny_body(body(PROMPT), "ada")
    with pytest.raises(PrefixWallError, match="another catalogue"):
        repeat(catalogue, tightenings)
    assert catalogue.entries() == []

"""Entries of database format 2 beside entries of text, on SQLite and on PostgreSQL."""

import pytest

from prefixwall.approvals.decisions import DeniedPrefixError
from prefixwall.errors import PrefixWallError
from testbed.catalogues import MODEL, Match, add_token_entry, blocks, body, text_in, text_of

WORDS = blocks("ab")
HEADER = "<system>"
RENDERED = f"{HEADER}{WORDS}</system><user>Hello, and more words.</user>"
LORA = MODEL._replace(adapter="lora")


def recover(catalogue, id):
    with catalogue.deciding("(upgrade)") as (decider, _):
        decider.recover(id, text_of(WORDS))


def test_an_approval_holds_for_its_own_model_until_it_is_recovered(catalogue, replica, new_replica):
    id, other = add_token_entry(catalogue, RENDERED, "approved"), new_replica(model=LORA)
    assert (replica.match(RENDERED), other.match(RENDERED)) == (Match(160, id), Match())
    with pytest.raises(PrefixWallError, match="--only cannot apply"):
        catalogue.approve(id, "ada", only=["lora"])

    recover(catalogue, id)

    assert replica.match(WORDS) == other.match(WORDS) == Match(32, id)
    assert not catalogue.entry(id).is_token_entry
    catalogue.withdraw(id, "ada")
    assert replica.match(WORDS) == replica.match(RENDERED) == Match()


@pytest.mark.parametrize("decision", [None, "denied"])
def test_only_an_approval_is_recovered(catalogue, replica, decision):
    recover(catalogue, id := add_token_entry(catalogue, RENDERED, decision))
    assert catalogue.entry(id).is_token_entry
    assert replica.match(WORDS) == Match()


def test_it_is_not_recovered_to_a_denied_text(catalogue, replica):
    catalogue.deny_body(body(WORDS), "ada")
    recover(catalogue, add_token_entry(catalogue, HEADER + WORDS[:-20], "approved"))
    assert replica.match(WORDS) == Match(is_denied=True)


def test_a_limit_or_a_denial_reaches_all_that_were_recovered_to_one_text(catalogue, replica):
    ids = [add_token_entry(catalogue, RENDERED, "approved", model) for model in (MODEL, LORA)]
    for id in ids:
        recover(catalogue, id)
    assert replica.match(WORDS).approved_tokens == 32

    catalogue.approve(max(ids), "ada", only=["lora"])
    assert replica.match(WORDS) == Match()
    assert catalogue.deny(ids[0], "ada").also_denied == (ids[1],)


def test_a_denial_of_text_takes_the_token_entries_that_hold_it(catalogue, replica):
    approved = add_token_entry(catalogue, RENDERED, "approved")
    suggested = add_token_entry(catalogue, "<developer>" + RENDERED)
    unrelated = add_token_entry(catalogue, blocks("xy"), "approved")

    assert catalogue.deny_body(body(WORDS), "ada").also_denied == (approved,)

    assert replica.match(RENDERED) == Match(is_denied=True)
    assert (catalogue.entry(approved).text, catalogue.state(unrelated)) == ((), "approved")
    with pytest.raises(PrefixWallError, match="No entry has the id"):
        catalogue.approve(suggested, "ada")
    with pytest.raises(DeniedPrefixError):
        catalogue.approve(approved, "ada")


def test_a_decision_names_the_entries_of_the_other_kind_that_it_leaves(catalogue, publish):
    of_tokens = add_token_entry(catalogue, HEADER + WORDS[:-20], "approved")
    add_token_entry(catalogue, blocks("xy"), "approved")
    denial = catalogue.deny_body(body(WORDS), "ada")
    assert (denial.also_denied, denial.overlaps) == ((), (of_tokens,))

    catalogue.withdraw(denial.id, "ada")
    of_text = publish(text_in(body(WORDS))).id
    assert catalogue.withdraw(of_tokens, "ada").overlaps == (of_text,)


def test_a_denial_of_tokens_takes_longer_ones_and_holds_under_an_adapter(
    catalogue, replica, new_replica
):
    short = add_token_entry(catalogue, RENDERED[:48])
    long = add_token_entry(catalogue, RENDERED, "approved")

    assert catalogue.deny(short, "ada").also_denied == (long,)

    for each in (replica, new_replica(model=LORA)):
        assert each.match(RENDERED) == Match(is_denied=True)
        assert each.match(RENDERED[:32]) == Match()
    with pytest.raises(DeniedPrefixError):
        catalogue.approve(long, "ada", tokens=64)

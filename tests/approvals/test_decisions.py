"""Approving, withdrawing and denying, on SQLite and on PostgreSQL."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefixwall.approvals import decisions
from prefixwall.approvals.entries import UNPUBLISH, Model
from prefixwall.errors import PrefixWallError
from prefixwall.suggestions.review import Review
from testbed.catalogues import MODEL, SECRET, Match, blocks, body, by_text, lease, suggest, text_in

OTHER_MODELS = [
    MODEL._replace(name="v2"),
    MODEL._replace(adapter="lora"),
    Model("new", "", "words"),
]


def test_a_decision_reaches_running_and_new_replicas(catalogue, replica, new_replica):
    id, prompt = suggest(catalogue, replica, "abc"), blocks("abcx")
    for decide, expected in [
        (catalogue.approve, Match(48, id)),
        (catalogue.withdraw, Match()),
        (catalogue.deny, Match(is_denied=True)),
        (catalogue.withdraw, Match()),
    ]:
        assert decide(id, "ada").changed
        assert replica.match(prompt) == new_replica().match(prompt) == expected

    history = catalogue.history(id)
    assert [each.action for each in history] == ["approve", "withdraw", "deny", "withdraw"]
    assert {each.by for each in history} == {"ada"}
    assert [each.time for each in history] == sorted(each.time for each in history)


def test_an_approval_covers_its_common_blocks_under_any_model(catalogue, replica, new_replica):
    catalogue.approve(suggest(catalogue, replica, "abc"), "ada")
    assert replica.match(blocks("abx")).approved_tokens == 32
    assert replica.match(blocks("xbc")) == Match()
    for model in OTHER_MODELS:
        assert new_replica(model=model).match(blocks("abc")).approved_tokens == 48


def test_only_limits_an_approval_until_it_is_lifted(catalogue, replica, new_replica):
    id = suggest(catalogue, replica, "ab")
    replicas = [replica, *(new_replica(model=model) for model in OTHER_MODELS)]
    for only, changed, expected in [
        (["small-*"], True, [32, 0, 0, 0]),
        (None, False, [32, 0, 0, 0]),
        (["lo?a", "v2"], True, [0, 32, 32, 0]),
        (["lo?a", "v2"], False, [0, 32, 32, 0]),
        ([], True, [32, 32, 32, 32]),
    ]:
        assert catalogue.approve(id, "ada", only=only).changed == changed
        assert [each.match(blocks("ab")).approved_tokens for each in replicas] == expected


def test_a_publisher_does_not_lift_a_limit(catalogue, replica, publish):
    text = text_in(body(blocks("ab")))
    id = publish(text).id
    catalogue.approve(id, "ada", only=["lora"])
    assert not publish(text).changed
    assert (catalogue.entry(id).only, replica.match(text)) == (("lora",), Match())


def test_a_withdrawn_suggestion_keeps_no_limit(catalogue, replica):
    catalogue.approve(id := suggest(catalogue, replica, "ab"), "ada", only=["lora"])
    catalogue.withdraw(id, "ada")
    assert (catalogue.entry(id).only, catalogue.entry(id).owner) == ((), None)


def test_a_limit_that_a_config_would_pass_by_is_refused(catalogue):
    id = lease(catalogue, file := body(blocks("ab")))
    with pytest.raises(PrefixWallError, match="a config lists it"):
        catalogue.approve(id, "ada", only=["lora"])
    assert catalogue.history(id) == []
    catalogue.approve(id, "ada")
    lease(catalogue, file, seconds=-1)
    assert catalogue.approve(id, "ada", only=["lora"]).changed


def test_a_listed_file_is_public_only_where_a_config_lists_it(catalogue, replica, new_replica):
    id = lease(catalogue, file := body(blocks("ab")))
    assert new_replica(publications=[file]).match(blocks("ab")) == Match(32, id)
    assert replica.match(blocks("ab")) == Match()
    assert [(each.state, each.owner) for each in catalogue.entries()] == [("approved", "config")]
    lease(catalogue, file, seconds=-1)
    assert catalogue.entries() == []


@pytest.mark.parametrize("is_approved_too", [False, True])
def test_a_listed_file_stays_withdrawn_through_a_restart(catalogue, new_replica, is_approved_too):
    id = lease(catalogue, file := body(blocks("ab")))
    running = new_replica(publications=[file])
    if is_approved_too:
        catalogue.approve(id, "ada")

    change = catalogue.withdraw(id, "ada")
    lease(catalogue, file)

    assert (change.changed, change.public_tokens, catalogue.state(id)) == (True, 0, "withdrawn")
    for replica in (running, new_replica(publications=[file])):
        assert replica.match(blocks("ab")) == Match()
        assert "withdrawn" in replica.shelf().held_back[file.file]
    assert not catalogue.withdraw(id, "ada").changed
    assert catalogue.approve(id, "ada").changed
    assert running.match(blocks("ab")) == Match(32, id)


def test_lifting_a_denial_does_not_bring_back_a_withdrawn_file(catalogue, new_replica):
    catalogue.withdraw(id := lease(catalogue, file := body(blocks("abc"))), "ada")
    denial = catalogue.deny_body(body(blocks("ab")), "ada")
    catalogue.withdraw(denial.id, "ada")
    assert denial.also_denied == (id,)
    assert not new_replica(publications=[file]).match(blocks("abc")).approved_tokens


def test_a_publisher_cannot_lift_a_denial(catalogue, replica):
    catalogue.deny_body(file := body(blocks("ab")), "ada")
    with catalogue.deciding("a publisher") as (decider, _):
        [row] = decider.rows_of(text_in(file))
        assert not decider.withdraw(row, UNPUBLISH).changed
    assert replica.match(blocks("ab")).is_denied


def test_a_shorter_cut_is_rounded_down_and_shares_no_more(catalogue, replica):
    change = catalogue.approve(suggest(catalogue, replica, "abcd"), "ada", tokens=47)
    assert replica.match(blocks("abcd")) == Match(32, change.id)
    states = {text: entry.state for text, entry in by_text(catalogue).items()}
    assert states == {"ab": "approved", "abcd": "suggested"}


def test_a_denial_takes_what_extends_it_and_leaves_what_it_extends(catalogue, replica):
    short, middle, long, longest = (
        suggest(catalogue, replica, "abcde"[:length]) for length in (1, 2, 3, 5)
    )
    catalogue.approve(short, "ada")
    catalogue.approve(long, "ada")

    assert catalogue.deny(middle, "bo").also_denied == (long,)

    assert replica.match(blocks("abcde")) == Match(16, short, is_denied=True)
    assert replica.match(blocks("ax")) == Match(16, short)
    replica.send("XYZ", blocks("abcde"))
    assert list(by_text(catalogue)) == ["a"]
    with pytest.raises(PrefixWallError, match="denied"):
        catalogue.approve(long, "ada")
    with pytest.raises(PrefixWallError, match="No entry has the id"):
        catalogue.approve(longest, "ada")


def test_withdrawing_says_what_another_approval_keeps_public(catalogue, replica):
    short, long = suggest(catalogue, replica, "ab"), suggest(catalogue, replica, "abcd")
    for id in (short, long):
        catalogue.approve(id, "ada")
    assert catalogue.withdraw(short, "ada").public_tokens == 32
    assert catalogue.withdraw(long, "ada").public_tokens == 0


def test_past_the_limit_an_approval_is_refused(catalogue, replica, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_APPROVED_BLOCKS", 3)
    catalogue.approve(suggest(catalogue, replica, "ab"), "ada")
    with pytest.raises(PrefixWallError, match="limit"):
        catalogue.approve(suggest(catalogue, replica, "cd"), "ada")
    assert replica.match(blocks("cd")) == Match()


def at_once(database_url, *tasks):
    """Each task is an operator with a connection of their own. Errors are returned."""
    ready = threading.Barrier(len(tasks))

    def run(task):
        with Review.open(database_url, SECRET) as own:
            ready.wait(60)
            try:
                return task(own)
            except PrefixWallError as error:
                return error

    with ThreadPoolExecutor(len(tasks)) as pool:
        return list(pool.map(run, tasks))


def test_operators_who_decide_at_once_lose_nothing(catalogue, replica, database_url):
    ids = [suggest(catalogue, replica, name * 2) for name in "abc"]
    tasks = [lambda own, id=id: own.approve(id, "ada") for id in ids * 2]

    changes = at_once(database_url, *tasks)

    assert sorted(change.id for change in changes if change.changed) == sorted(ids)
    assert all(replica.match(blocks(name * 2)).approved_tokens == 32 for name in "abc")


def test_a_denial_wins_over_an_approval_made_at_the_same_time(catalogue, replica, database_url):
    for name in "abcd":
        short, long = suggest(catalogue, replica, name), suggest(catalogue, replica, name * 3)
        _, denial = at_once(
            database_url,
            lambda own, id=long: own.approve(id, "ada"),
            lambda own, id=short: own.deny(id, "bo"),
        )
        assert denial.changed
        assert replica.match(blocks(name * 3)) == Match(is_denied=True)


def test_replicas_that_start_at_once_agree_on_one_key(database_url):
    assert len(set(at_once(database_url, *[lambda own: own.key.id] * 4))) == 1


@pytest.mark.parametrize("model", OTHER_MODELS)
def test_a_denial_holds_under_another_name_adapter_or_model(catalogue, replica, new_replica, model):
    id, other = suggest(catalogue, replica, "abc"), new_replica(model=model)
    cut = catalogue.approve(id, "ada", tokens=16).id
    catalogue.deny(id, "ada")
    other.send("XYZ", blocks("abc"))
    assert other.match(blocks("abc")) == Match(16, cut, is_denied=True)
    assert other.match(blocks("ax")) == Match(16, cut)
    assert list(by_text(catalogue)) == ["a"]


def test_withdrawing_an_approval_does_not_lift_a_denial_made_meanwhile(catalogue, replica):
    id = suggest(catalogue, replica, "ab")
    catalogue.approve(id, "ada")
    seen = catalogue.state(id)
    catalogue.deny(id, "bo")
    with pytest.raises(PrefixWallError, match="just been denied"):
        catalogue.withdraw(id, "ada", seen)
    assert replica.match(blocks("ab")) == Match(is_denied=True)


def test_the_beginning_of_a_denied_body_is_pointed_out_and_needs_a_length(catalogue, replica):
    denial = catalogue.deny_body(body(blocks("abcq")), "bo").id
    id, sibling = suggest(catalogue, replica, "abc"), suggest(catalogue, replica, "ax")

    assert catalogue.entry(id).denial == (denial, 48)
    assert catalogue.entry(sibling).denial == (denial, 16)
    with pytest.raises(PrefixWallError, match=f"denied, as entry {denial}"):
        catalogue.approve(id, "ada")
    catalogue.approve(id, "ada", tokens=16)
    assert catalogue.entry(sibling).denial is None

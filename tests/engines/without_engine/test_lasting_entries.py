"""An entry is of text, so it outlasts a date, a switch, a name, a model and an upgrade."""

import contextlib
import json
from datetime import date, timedelta

import pytest

from prefixwall.approvals import health
from prefixwall.approvals.bodies import CHAT, COMPLETIONS, read
from prefixwall.approvals.decisions import DeniedPrefixError
from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.approvals.text import SYSTEM, Part, Text
from prefixwall.http.publishing import DeclinedError
from prefixwall.store.tables import entries
from prefixwall.suggestions.folder import applying, exporting
from prefixwall.suggestions.tidying import tidy
from tests.engines.chat_bodies import body
from tests.engines.without_engine.deployment import MODEL, NEWCOMER, ApiProcess, Engine
from tests.engines.without_engine.letters import DATED, Letters

RULES = " ".join(f"Rule {number}: berth ships by their draught." for number in range(8))
OTHER_RULES = RULES.replace("Rule", "Law")
APPROVED = Text((Part(SYSTEM, RULES),))
TOOL = "find_harbour"
SENDERS = ["a", "b", "c"]
TENANTS = {name: {} for name in SENDERS} | {"newcomer": NEWCOMER}


@pytest.fixture
def server(new_deployment):
    settings = {"database": "sqlite:///prefixwall.db", "public_adapters": ["sql-*", "poet"]}
    return new_deployment(TENANTS, front_end=Letters(DATED), **settings)


@pytest.fixture
def beside(server):
    """Starts another server on the same config and database."""
    with contextlib.ExitStack() as stack:

        def start(names=(MODEL,), template=DATED, **options):
            other = ApiProcess(server.path, [Engine()], Letters(template, **options), names)
            stack.enter_context(contextlib.closing(other)).catch_up()
            return other

        yield start


def ask(server, system=RULES, sender="newcomer", model=None, **fields):
    return server.post(sender, body("chat", system, "Which berth?", **fields), model=model)


def is_shared(server, system=RULES, **options):
    """Whether a reader hits all the whole blocks of the system text that another has sent."""
    ask(server, system, "a", **options)
    hit, public, private = ask(server, system, **options)
    assert "Which berth" not in public
    return hit >= ((public + private).index(system) + len(system)) // BLOCK_TOKENS


def pass_midnight(server):
    server.front_end.today += timedelta(days=1)
    server.catch_up()


def stopped(server):
    """The list, the status route and the metric must agree."""
    server.catch_up()
    reasons = server.adapter.status()["stopped_entries"]
    (gauge,) = [m for m in server.adapter.metrics() if m.name == "prefixwall_stopped_entries"]
    assert gauge.samples[0].value == len(reasons)
    assert {entry.id: entry.stopped for entry in server.entries() if entry.stopped} == reasons
    return reasons


def token_entry(server, decision="approved", system=RULES, tokens=None, adapter="", **fields):
    """As the earlier release made one: from the tokens of today's preamble."""
    rendered = server.finish(server.front_end.tokens(CHAT, body("chat", system, "?", **fields)))
    preamble = rendered[: server.front_end.decode(rendered).index("?") - 2]
    return server.add_token_entry(preamble[:tokens], decision, adapter)


@pytest.mark.parametrize("way", ["approve", "publish", "list"])
def test_an_entry_follows_the_date(server, way, tmp_path):
    assert not is_shared(server)
    request = {"messages": [{"role": "system", "content": RULES}]}
    if way == "list":
        (tmp_path / "rules.json").write_text(json.dumps(request))
        server.set(publish=["rules.json"])
    else:
        getattr(server, way)(request)
    assert is_shared(server)

    server.front_end.today += timedelta(days=1)
    assert not is_shared(server)
    server.catch_up()

    assert is_shared(server)
    assert "10 Mar 2026" in ask(server).public
    assert stopped(server) == {}


def test_text_that_a_client_renders_itself_follows_the_date_too(server):
    server.approve(APPROVED)

    def rendered():
        return {"prompt": server.finish(server.front_end.tokens(CHAT, body("chat", RULES, "?")))}

    def public(request):
        return len(server.post("newcomer", request, COMPLETIONS).public)

    first = rendered()
    assert public(first) > len(RULES)

    pass_midnight(server)

    assert public(first) < 2 * BLOCK_TOKENS < len(RULES) < public(rendered())


def test_the_date_is_followed_while_the_database_is_down(server, tmp_path):
    (folder := tmp_path / "data").mkdir()
    server.set(database="sqlite:///data/prefixwall.db")
    server.approve(APPROVED)
    assert is_shared(server)
    folder.rename(tmp_path / "away")

    pass_midnight(server)

    assert server.catalogue_link.replica.fault
    assert is_shared(server)


def test_a_preamble_under_selective_follows_the_date(server):
    server.set(policy="selective", share="preamble")
    assert is_shared(server)

    pass_midnight(server)

    assert is_shared(server)


@pytest.mark.parametrize(
    ("fields", "printed"),
    [
        ({"reasoning_effort": "high"}, "Effort: high"),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, "Effort: low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "Mode: direct"),
        ({"chat_template_kwargs": {"enable_thinking": False, "made_up": True}}, "Mode: direct"),
    ],
)
def test_an_entry_holds_under_a_switch(server, fields, printed):
    server.approve(APPROVED)

    assert [is_shared(server), is_shared(server, **fields), is_shared(server)] == [True] * 3
    assert printed in ask(server, **fields).public


@pytest.mark.parametrize("name", ["date_string", "reasoning_effort"])
def test_free_text_for_the_template_is_private_and_so_is_all_after_it(server, name):
    server.approve(APPROVED)

    answer = ask(server, chat_template_kwargs={name: "Zebra"})

    assert "Zebra" in answer.private
    assert RULES in answer.private


@pytest.mark.parametrize(
    "change",
    [
        {"names": ("v2", MODEL)},
        {"names": ("v2",)},
        {"shift": 1000},
        {"names": ("v2",), "shift": 1000, "template": f"Another model.\n{DATED}"},
    ],
    ids=["a second name", "a new name", "a new tokenizer", "a new model"],
)
def test_an_approval_and_a_denial_hold_under(server, beside, change):
    id = server.approve(APPROVED)
    server.deny(denied := body("chat", OTHER_RULES, []))
    server.catch_up()

    other = beside(**change)

    assert (is_shared(other), other.adapter.stamp.entry) == (True, id)
    assert not is_shared(other, OTHER_RULES)
    with pytest.raises(DeclinedError, match="it is denied"):
        other.publish(denied)
    assert stopped(other) == {}


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        (None, [True, True, True, True]),
        ([MODEL], [True, True, False, False]),
        (["v2"], [False, True, False, False]),
        (["sql-*"], [False, False, True, False]),
        (["poet", "v2"], [False, True, False, True]),
    ],
)
def test_an_entry_holds_for_every_model_and_adapter_unless_it_is_limited(
    server, beside, only, expected
):
    server.approve(APPROVED, only=only)
    places = [(server, None), (beside(("v2", MODEL)), None), (server, "sql-1"), (server, "poet")]
    raw = {"prompt": server.finish(server.front_end.tokens(CHAT, body("chat", RULES, "?")))}

    assert [is_shared(each, model=model) for each, model in places] == expected
    assert [bool(each.post("a", raw, COMPLETIONS, m).public) for each, m in places] == expected


def test_a_limit_applies_at_once_and_can_be_lifted(server):
    def under_an_adapter(only):
        server.approve(APPROVED, only=only)
        return is_shared(server, model="poet")

    assert [under_an_adapter(only) for only in (None, [MODEL], None, [])] == [
        True,
        False,
        False,
        True,
    ]


def test_no_adapter_hits_what_another_has_computed(server):
    server.approve(APPROVED)
    assert is_shared(server)

    assert ask(server, model="poet").hit == 0


def suggestions(server):
    server.catch_up()
    return [entry for entry in server.entries() if entry.state == "suggested"]


def test_suggestions_add_up_across_days_switches_and_adapters(server):
    ways = [{}, {"reasoning_effort": "high"}, {"model": "poet"}]
    for sender, options in zip(SENDERS, ways, strict=True):
        assert suggestions(server) == []
        ask(server, sender=sender, **options)
        pass_midnight(server)

    (entry,) = suggestions(server)
    assert (entry.source, entry.tenants) == (APPROVED, 3)
    with server.review() as review:
        review.approve(entry.id, "operator")
    assert is_shared(server)


@pytest.mark.parametrize("is_denied", [True, False])
def test_denied_text_is_not_suggested_again_under_an_adapter_or_on_another_day(server, is_denied):
    if is_denied:
        server.deny(APPROVED)
    pass_midnight(server)

    for sender in SENDERS:
        ask(server, f"{RULES} And more.", sender, model="poet")

    assert len(suggestions(server)) == (not is_denied)


@pytest.mark.parametrize("policy", ["isolate", "selective", "open"])
def test_a_denial_holds_under_an_adapter(server, policy):
    server.set(policy=policy)
    server.approve(APPROVED, only=["poet"])
    assert is_shared(server, model="poet")

    server.deny(APPROVED)

    assert not is_shared(server, model="poet")
    with pytest.raises(DeniedPrefixError):
        server.approve(APPROVED, only=["poet"])
    with pytest.raises(DeclinedError, match="it is denied"):
        server.publish(body("chat", RULES, "Why?"), "poet")


@pytest.mark.parametrize("days_ago", [0, 1, 400])
def test_a_token_entry_is_recovered_with_its_id_and_then_follows_the_date(server, days_ago):
    server.front_end.today -= timedelta(days=days_ago)
    id = token_entry(server)
    assert is_shared(server)

    server.front_end.today += timedelta(days=days_ago)
    server.catch_up()

    (entry,) = server.entries()
    assert (entry.id, entry.is_token_entry, entry.source.words) == (id, False, RULES)
    pass_midnight(server)
    assert [is_shared(server), is_shared(server, model="poet")] == [True, True]
    assert (server.adapter.stamp.entry, stopped(server)) == (id, {})


@pytest.mark.parametrize("tokens", [48, 64, 208, 320, 336, 352])
def test_recovery_makes_public_the_blocks_that_were_and_no_more(server, tokens):
    token_entry(server, tokens=tokens)
    assert len(ask(server).public) == tokens

    server.catch_up()

    assert not server.entries()[0].is_token_entry
    assert len(ask(server).public) // BLOCK_TOKENS == tokens // BLOCK_TOKENS


def test_a_token_entry_with_tools_works_as_before_and_is_marked_when_it_stops(server):
    id = token_entry(server, tool=TOOL)
    server.catch_up()

    (entry,) = server.entries()
    assert (entry.is_token_entry, stopped(server)) == (True, {})
    assert [is_shared(server, tool=TOOL, model=each) for each in (MODEL, "poet")] == [True, False]

    pass_midnight(server)

    assert not is_shared(server, tool=TOOL)
    assert stopped(server) == {id: "it is of tokens that hold an earlier date"}
    with server.review() as review:
        review.withdraw(id, "operator")
    assert stopped(server) == {}


def test_a_token_entry_of_a_model_that_has_gone_is_marked(server, beside, monkeypatch):
    id = token_entry(server, tool=TOOL)
    other = beside(("v2",))
    assert stopped(other) == {}

    monkeypatch.setattr(health, "_STILL_SERVED_SECONDS", 0)

    assert "no longer served" in stopped(other)[id]


@pytest.mark.parametrize("adapter", ["", "poet"])
def test_a_token_denial_beats_an_approval_of_its_text(server, beside, adapter):
    id, denial = server.approve(APPROVED), token_entry(server, "denied", adapter=adapter)

    for each, model in [(server, None), (server, "sql-1"), (beside(("v2",)), None)]:
        assert not is_shared(each, model=model)
    assert stopped(server) == {id: f"its tokens are denied by entry {denial}"}
    with pytest.raises(DeclinedError, match="it is denied"):
        server.publish(body("chat", RULES, "Why?"))

    with server.review() as review:
        review.withdraw(denial, "operator")
    assert is_shared(server)
    assert stopped(server) == {}


@pytest.mark.parametrize(
    "fields", [{"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_no_switch_gets_round_a_token_denial(server, fields):
    server.approve(APPROVED)
    assert is_shared(server, **fields)

    token_entry(server, "denied")

    assert not is_shared(server, **fields)


def test_a_token_denial_that_has_held_an_entry_back_does_so_the_next_day_too(server):
    id, denial = server.approve(APPROVED), token_entry(server, "denied")
    assert id in stopped(server)

    pass_midnight(server)

    restarted = ApiProcess(server.path, [Engine()], server.front_end)
    with contextlib.closing(restarted):
        assert [is_shared(each) for each in (server, restarted)] == [False, False]
        assert id in stopped(server) == stopped(restarted)

    with server.review() as review:
        review.withdraw(denial, "operator")
    assert is_shared(server)


def test_a_denial_of_text_ends_a_token_entry_that_holds_it(server):
    token_entry(server, tool=TOOL)
    assert is_shared(server, tool=TOOL)

    server.deny(Text((Part(SYSTEM, RULES[:100]),)))

    assert not is_shared(server, tool=TOOL)


def test_an_entry_that_a_new_template_refuses_is_marked_until_that_changes(server):
    id = server.approve(APPROVED)
    assert stopped(server) == {}

    server.front_end.use(f"{{% if messages[0].content | length < 99 %}}New.{DATED}{{% endif %}}")
    assert stopped(server) == {id: "the server's template or length limit refuses it"}

    server.front_end.use(DATED)
    assert stopped(server) == {}


def test_an_entry_whose_requests_all_miss_is_marked_until_one_matches(server):
    id = server.approve(APPROVED)
    spoiled = {"chat_template_kwargs": {"date_string": "Zebra"}}
    ask(server, **spoiled)
    assert stopped(server) == {}, "a reader can raise no alarm"

    ask(server, sender="a", **spoiled)
    assert "prints other text before it" in stopped(server)[id]

    ask(server, sender="b")
    assert stopped(server) == {}
    ask(server, sender="a", **spoiled)
    assert stopped(server) == {}


def renderings_for(server, sender, system=RULES, **fields):
    before = len(server.front_end.rendered)
    ask(server, system, sender, **fields)
    return server.front_end.rendered[before:]


def test_no_rendering_shows_in_which_form_another_tenant_uses_an_entry(server):
    server.approve(APPROVED)
    assert renderings_for(server, "a") == []
    assert len(renderings_for(server, "a", reasoning_effort="high")) == 2

    assert renderings_for(server, "a", reasoning_effort="high") == []
    assert len(renderings_for(server, "b", reasoning_effort="high")) == 2


def test_a_short_request_has_no_long_entry_rendered(server):
    server.approve(Text((Part(SYSTEM, RULES * 100),)))

    rendered = renderings_for(server, "a", RULES, chat_template_kwargs={"made_up": True})

    assert 0 < len(json.dumps(rendered)) < 5 * len(RULES)
    assert is_shared(server, RULES * 2, reasoning_effort="low")


def test_denied_text_stays_denied_behind_a_new_first_line(server):
    server.deny(APPROVED)

    with pytest.raises(DeclinedError, match="denied"):
        server.publish(body("chat", f"Version 2. {RULES}", "Hello"))


def test_the_opening_of_a_denied_body_is_not_published_unread(server):
    server.deny(body("chat", RULES, "Hello"))

    with pytest.raises(DeclinedError, match="denied"):
        server.publish({"messages": [{"role": "system", "content": RULES}]})


def test_a_denial_of_an_earlier_days_tokens_stops_all_publishing_until_it_is_withdrawn(server):
    server.front_end.today = date.today()
    pass_midnight(server)
    tokens = server.finish(server.front_end.tokens(CHAT, body("chat", RULES, "Hello")))
    denial = server.add_token_entry(tokens[:256], "denied")
    later = ApiProcess(server.path, [Engine()], Letters(DATED, date.today()))

    with contextlib.closing(later):
        with pytest.raises(DeclinedError, match="denied"):
            later.publish(body("chat", RULES, "Hello"))
        with later.review() as review:
            review.withdraw(denial, "operator")
        assert later.publish(body("chat", RULES, "Hello")).tokens


def test_a_withdrawal_names_a_raw_prompt_that_keeps_its_text_public(server):
    id, raw = server.approve(APPROVED), server.approve({"prompt": f"<system>{RULES}"})

    with server.review() as review:
        assert review.withdraw(id, "operator").overlaps == (raw,)


def test_a_limit_names_the_entries_that_pass_it_by(server):
    id, longer = server.approve(APPROVED), server.approve(body("chat", RULES, "Hello"))

    with server.review() as review:
        assert review.approve(id, "operator", only=["sql-*"]).overlaps == (longer,)


def list_in_config(server, content):
    (file := server.path.with_name("listed.json")).write_text(json.dumps(content))
    server.set(publish=[file.name])
    server.catch_up()
    return file


def test_a_limit_holds_when_a_config_lists_the_text_later(server):
    server.approve(content := body("chat", RULES, "Hello"), only=["sql-*"])
    list_in_config(server, content)

    assert not is_shared(server)
    assert is_shared(server, model="sql-1")


def test_a_limit_to_a_name_that_is_gone_shows_as_stopped(server, beside, monkeypatch):
    id = server.approve(APPROVED, only=[MODEL])
    server.catch_up()
    assert server.upkeep.stopped == {}

    monkeypatch.setattr(health, "_STILL_SERVED_SECONDS", 0)
    assert "no longer served" in beside(names=("v2",)).upkeep.stopped[id]


def test_pruning_leaves_what_a_config_lists(server):
    listed = list_in_config(server, body("chat", RULES, "Hello"))
    (other := listed.with_name("other.json")).write_text(json.dumps(body("chat", OTHER_RULES, "A")))

    with server.review() as review:
        applying.apply(review, [listed, other], "operator", prune=False, dry_run=False)
        pruned = applying.apply(review, [other], "operator", prune=True, dry_run=False).steps[-1]

    assert pruned.is_partly_public
    assert is_shared(server)


def test_a_listed_files_withdrawal_does_not_expire(server):
    list_in_config(server, body("chat", RULES, "Hello"))
    with server.review() as review:
        review.withdraw(review.entries()[0].id, "operator")
        with review.deciding("operator") as (_, connection):
            connection.execute(entries.update().values(listed_until=0))
            tidy(connection)

    assert not is_shared(server)


def test_an_export_keeps_a_file_that_has_been_edited(server, tmp_path):
    server.approve(APPROVED, name="rules")
    with server.review() as review:
        (file,) = exporting.export(review, tmp_path / "approvals").written
        file.write_text(edited := file.read_text().replace("[[s", 'only = ["sql-*"]\n[[s'))

        assert exporting.export(review, file.parent).kept
    assert file.read_text() == edited


@pytest.mark.parametrize(
    "turn", [{"role": "system", "content": [""] * 1024}, {"role": "system", "content": []}]
)
def test_no_more_than_two_thousand_parts_of_a_body_are_read(turn):
    text = read(CHAT, {"messages": [turn] * 2000}).text

    assert len(text.system) < 2048
    assert text.cut == "system"

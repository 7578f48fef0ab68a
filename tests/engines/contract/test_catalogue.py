"""The catalogue: suggestions, decisions, publishing and bills."""

import json

import pytest

from prefixwall.config.publications import Publication
from testbed.fixtures import core, on
from testbed.servers import BLOCK, fresh_text, fresh_tokens
from tests.commands import prefixwall
from tests.engines.chat_bodies import chat_hit
from tests.engines.publishing import publish
from tests.engines.waiting import eventually

isolate = pytest.mark.engine("isolate")
every_policy = pytest.mark.parametrize(
    (), [on(policy) for policy in ("isolate", "selective", "open")]
)


@pytest.fixture
def catalogue(server):
    with server.admin.catalogue() as opened:
        yield opened


def listed(catalogue, state):
    """Without the files that earlier tests' configs listed, whose leases may still run."""
    entries = catalogue.entries(with_text=True)
    return [entry for entry in entries if entry.state == state and entry.owner != "config"]


def suggestion_of(catalogue, system):
    """Waits for it. The catalogue also holds what other tests have sent."""

    def matching():
        # One that is made during a listing has only an estimate in it.
        measured = (each for each in listed(catalogue, "suggested") if each.is_measured)
        return [each for each in measured if system[:99] in "".join(each.text)]

    (entry,) = eventually(matching)
    return entry


def last_usage_line(folder, server, key):
    def lines():
        records = map(json.loads, (folder / "usage.jsonl").read_text().splitlines())
        return [record for record in records if record["tenant"] == server.admin.name_of(key)]

    return eventually(lines)[-1]


@core
@isolate
def test_a_common_preamble_is_suggested_approved_reused_and_withdrawn(server, catalogue, tmp_path):
    system, question = fresh_text(70), fresh_text(70)
    senders, (salted, private), later = server.tenants(3), server.tenants(2), server.tenants(4)
    server.admin.configure(usage_log=str(tmp_path / "usage.jsonl"))
    server.admin.set_tenants(senders[:1], sharing="read")
    server.admin.set_tenants([private], sharing="none")
    chat_hit(server, salted, system, cache_salt="mine")
    assert [chat_hit(server, key, system, question) for key in (private, *senders)] == [0] * 4

    entry = suggestion_of(catalogue, system)
    shown = prefixwall("prefixes", "list", "--json", "--config", server.admin.config)
    (trusted,) = [row["voting_tenants"] for row in json.loads(shown.out) if row["id"] == entry.id]
    assert (entry.tokens, entry.tenants, trusted) == (2 * BLOCK, 3, 2)
    assert (entry.model.name, entry.saved_tokens) == (server.model, 2 * 2 * BLOCK)
    assert entry.source.words == system
    assert chat_hit(server, later[0], system, question) == 0

    catalogue.approve(entry.id, "test")
    server.admin.wait_for_catalogue()
    assert [chat_hit(server, key, system, question) for key in later[1:3]] == [0, 2]
    line = last_usage_line(tmp_path, server, later[2])
    assert (line["prefix"], line["prefix_tokens"]) == (entry.id, 2 * BLOCK)
    assert "prefix" not in last_usage_line(tmp_path, server, later[0])

    catalogue.withdraw(entry.id, "test")
    server.admin.wait_for_catalogue()
    assert chat_hit(server, later[3], system, question) == 0


@pytest.mark.engine("selective")
def test_a_denied_suggestion_is_shared_only_as_far_as_it_is_approved(server, catalogue):
    system = fresh_text(3 * BLOCK)
    assert [chat_hit(server, key, system) for key in server.tenants(3)] == [0, 3, 3]
    entry = suggestion_of(catalogue, system)

    catalogue.approve(entry.id, "test", tokens=BLOCK)
    catalogue.deny(entry.id, "test")
    server.admin.wait_for_catalogue()

    assert [chat_hit(server, key, system) for key in server.tenants(3)] == [0, 1, 1]
    server.admin.start_afresh()
    assert [chat_hit(server, key, system) for key in server.tenants(3)] == [0, 1, 1]


@core
@pytest.mark.parametrize((), [on("selective"), on("open")])
def test_while_any_denial_stands_only_entries_are_shared(server, catalogue, tmp_path):
    (sender, prober), public, denied = server.tenants(2), fresh_tokens(2), fresh_tokens(2)
    publish(server, prompt=public)

    def second_senders_hit(prompt):
        server.hit(sender, prompt)
        return server.hit(prober, prompt)

    before = second_senders_hit(fresh_tokens(2))
    catalogue.deny_body(Publication(tmp_path, {"prompt": denied}), "test")
    server.admin.wait_for_catalogue()
    during = [*map(second_senders_hit, [denied, fresh_tokens(2), public[:-1] + fresh_tokens(2)])]
    (denial,) = listed(catalogue, "denied")
    catalogue.withdraw(denial.id, "test")
    server.admin.wait_for_catalogue()
    after = second_senders_hit(fresh_tokens(2))

    assert (before, during, after) == (2, [0, 0, 2], 2)


@every_policy
def test_a_body_is_denied_before_anyone_shares_it_and_beats_the_config(server, catalogue, tmp_path):
    public, secret = fresh_tokens(1, extra=0), fresh_tokens(2)
    for name, prompt in {"public": [*public, 100], "whole": public + secret}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"prompt": prompt}))
    server.admin.configure(publish=[str(tmp_path / "public.json"), str(tmp_path / "whole.json")])
    assert server.hit(*server.tenants(1), public + secret) == 3

    change = catalogue.deny_body(Publication(tmp_path, {"prompt": public + secret}), "test")
    server.admin.wait_for_catalogue()

    assert change.changed
    assert [server.hit(key, public + secret) for key in server.tenants(2)] == [1, 1]


@isolate
def test_publishing_is_kept_in_the_database(server, catalogue, tmp_path):
    publisher, prompt = server.publisher_key, fresh_tokens(2)
    (file := tmp_path / "p.json").write_text(json.dumps({"prompt": prompt}))

    def run(command):
        return prefixwall(command, file, "--url", server.url, "--key", publisher)

    assert f"published {2 * BLOCK} tokens" in run("publish").out
    (entry,) = listed(catalogue, "approved")
    assert server.hit(*server.tenants(1), prompt) == 2
    assert server.admin.metric("prefixwall_published_prompts") == 0

    assert [run("unpublish").code for _ in range(2)] == [0, 2]
    assert server.hit(*server.tenants(1), prompt) == 0
    log = [(each.action, each.by) for each in catalogue.history(entry.id)]
    assert log == [("publish", "publisher docs"), ("unpublish", "publisher docs")]

    run("publish")
    catalogue.deny(entry.id, "test")
    assert "it is denied" in run("publish").err
    assert run("unpublish").code == 2
    assert len(listed(catalogue, "denied")) == 1


@every_policy
def test_a_server_that_cannot_read_its_database_serves_and_shares_nothing(server, tmp_path):
    publisher, prompt = server.publisher_key, fresh_tokens(2)
    (file := tmp_path / "p.json").write_text(json.dumps({"prompt": prompt}))
    server.admin.configure(
        database=f"sqlite:///{tmp_path}/absent/catalogue.db", publish=[str(file)]
    )
    keys = server.tenants(2)

    assert [server.hit(key, prompt) for key in (keys[0], *keys)] == [0, 2, 0]
    status = server.admin.status()
    assert status["config_broken"]
    assert "cannot be used" in status["catalogue"]["fault"]
    assert server.admin.metric("prefixwall_catalogue_halted") == 1
    refused = prefixwall("publish", file, "--url", server.url, "--key", publisher)
    assert (refused.code, "database" in refused.err) == (2, True)

    (tmp_path / "absent").mkdir()
    eventually(lambda: server.admin.metric("prefixwall_catalogue_halted") == 0)
    # The file's tokens are derived a moment later.
    eventually(lambda: server.admin.metric("prefixwall_config_broken") == 0)
    assert [server.hit(key, prompt) for key in server.tenants(2)][1] == 2


@isolate
def test_tenants_that_become_a_group_count_once(server, catalogue):
    (*members, other, last), system = server.tenants(4), fresh_text(70)
    for key in members:
        chat_hit(server, key, system)
    server.admin.set_tenants(members, group="team")
    for key in (members[0], other, last):
        chat_hit(server, key, system)

    entry = suggestion_of(catalogue, system)
    assert entry.tenants == 3

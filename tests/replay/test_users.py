"""End users: the three stretches, and what the default scope costs and saves."""

import contextlib
import json
import random

import pytest

from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.approvals.text import SYSTEM, Part, Text
from tests.commands import prefixwall
from tests.engines.without_engine.deployment import DeploymentWithoutEngine
from tests.engines.without_engine.letters import text_of

SCOPES = ("pooled", "tenant", "user", "request")
# Ann and Bob send one document of three blocks behind a preamble of two, and Ann sends it again.
COLLEAGUES = [
    {"tenant": "a", "user": user, "hash_ids": [1, 2, 3, 4, 5], "preamble_blocks": 2}
    for user in ("ann", "bob", "ann")
]


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def replayed_hits(trace, policy, *options):
    hits = trace.with_name("hits.jsonl")
    result = prefixwall("replay", trace, "--policy", policy, "--per-request", hits, *options)
    assert result.code == 0, result.err
    return [json.loads(line)["hit_blocks"] for line in hits.read_text().splitlines()]


def serve_traffic(server):
    """A forger has the whole of a conversation in its system text. Returns the hits, and a log."""
    rng, hits, log = random.Random(3), [], []
    for _ in range(80):
        tenant, user = rng.choice("ab"), rng.choice([None, "ann", "bob", "cy"])
        blocks = rng.choice(["syst", "sysx"]) + rng.choice(["doc", "dog"]) + rng.choice(["", "12"])
        is_forged = rng.random() < 0.2
        hits.append(
            server.send(tenant, blocks, user=user, preamble=len(blocks) if is_forged else 4)
        )
        preamble = server.adapter.stamp.preamble_tokens // BLOCK_TOKENS
        log.append(
            {"tenant": tenant, "user": user, "hash_ids": [*blocks], "preamble_blocks": preamble}
        )
    return hits, log


@contextlib.contextmanager
def tracing_server(folder, policy, scope):
    tenants = {name: {"scope": scope} for name in "ab"}
    server = DeploymentWithoutEngine(folder, tenants, policy=policy, shadow_trace="shadow.jsonl")
    with contextlib.closing(server):
        yield server
        server.engines[0].half.accounts.lines.close()


@pytest.mark.parametrize("policy", ["isolate", "selective"])
@pytest.mark.parametrize("scope", SCOPES)
def test_hits_are_the_servers_request_by_request(tmp_path, policy, scope):
    with tracing_server(tmp_path, policy, scope) as server:
        served, log = serve_traffic(server)
    trace = written(tmp_path / "log.jsonl", log)

    assert replayed_hits(trace, policy, "--scope", scope) == served
    assert replayed_hits(trace, policy, "--config", server.path) == served
    assert replayed_hits(tmp_path / "shadow.jsonl", policy) == served
    assert len(set(served)) >= (1 if scope == "request" else 4)


@pytest.mark.parametrize("scope", ["tenant", "user"])
def test_a_servers_trace_carries_an_entry_for_one_tenant(tmp_path, scope):
    with tracing_server(tmp_path, "isolate", scope) as server:
        server.approve(Text((Part(SYSTEM, text_of("systdoc")),), tenant="a"))
        server.catch_up()
        served, _ = serve_traffic(server)
    trace = tmp_path / "shadow.jsonl"

    assert replayed_hits(trace, "isolate") == served
    records = [json.loads(line) for line in trace.read_text().splitlines()]
    without = [{k: v for k, v in each.items() if "common" not in k} for each in records]
    assert sum(replayed_hits(written(trace, without), "isolate")) < sum(served)


def test_a_servers_trace_shows_what_the_other_scopes_would_do(tmp_path):
    with tracing_server(tmp_path, "isolate", "tenant") as server:
        _, log = serve_traffic(server)

    traced, logged = (
        json.loads(prefixwall("replay", trace, "--json").out)["users"]
        for trace in (tmp_path / "shadow.jsonl", written(tmp_path / "log.jsonl", log))
    )

    assert traced["count"] == logged["count"] == 6
    assert traced["cost_against_pooled"] == logged["cost_against_pooled"] > 0
    assert traced["saving_against_user"] > 0


@pytest.mark.parametrize("config", [None, "", '[defaults]\nscope = "user"'])
def test_the_cost_and_the_saving_are_apart_from_the_headline(planned, tmp_path, config):
    (tmp_path / "rules.toml").write_text(config or "")

    found = planned(COLLEAGUES, *(() if config is None else ("--config", tmp_path / "rules.toml")))

    users = found["users"]
    hits = {scope: row["hit_blocks"] for scope, row in users["scopes"].items()}
    assert hits == {"pooled": 10, "tenant": 7, "user": 5}
    assert (users["count"], users["cost_against_pooled"], users["saving_against_user"]) == (
        2,
        12,
        8,
    )
    assert found["salt"]["hit_blocks"] == (5 if config else 7)
    assert found["plan"]["saved_tokens"] == found["policies"]["isolate"]["saved_tokens"] == 0


def test_the_terminal_and_the_page_say_it(tmp_path):
    trace, page = written(tmp_path / "log", COLLEAGUES), tmp_path / "page"

    result = prefixwall("replay", trace, "--report", page)

    assert "User: user in 3 records." in result.err
    for text in (result.out, page.read_text().replace("&#34;", '"')):
        assert '48 more than scope = "pooled" (60.0%), and 32 fewer than scope = "user"' in text
        assert "Against the same scopes with nothing approved, approved prefixes save 0" in text
        assert "only one tenant" not in text


def test_without_its_users_a_log_is_pooled_and_says_nothing_of_them(planned):
    found = planned(COLLEAGUES, "--user-field", "none")

    assert ("users" in found, found["salt"]["hit_blocks"]) == (False, 10)


def test_one_field_cannot_be_both(tmp_path):
    trace = written(tmp_path / "log", COLLEAGUES)

    result = prefixwall("replay", trace, "--tenant-field", "user", "--user-field", "user")

    assert (result.code, "--tenant-field none" in result.err) == (2, True)


def test_routing_by_tenant_keeps_colleagues_together_and_by_conversation_spreads_them(planned):
    crowd = [COLLEAGUES[0] | {"user": str(number)} for number in range(40)]

    together, apart = (
        planned(crowd, "--replicas", 4, "--routing", routing)["users"]["scopes"]
        for routing in ("tenant", "conversation")
    )

    assert together["tenant"]["hit_blocks"] == 2 * (40 - 1)
    assert apart["tenant"]["hit_blocks"] == 2 * (40 - 4)
    assert apart["pooled"]["hit_blocks"] == 5 * (40 - 1)


def test_a_client_that_names_a_new_user_on_each_turn_is_noticed(planned, tmp_path):
    def chats(tenant, user, turns):
        for chat in range(30):
            for turn in range(1, turns + 1):
                ids = [0, *(f"{chat}.{block}" for block in range(3 * turn))]
                yield {"tenant": tenant, "user": user.format(chat, turn), "hash_ids": ids}

    records = [*chats("each turn", "{}-{}", 3), *chats("steady", "{}", 3), *chats("once", "{}", 1)]

    assert planned(records)["users"]["tenants_with_new_users"] == ["each turn"]
    assert "such as each turn, nearly every" in prefixwall("replay", tmp_path / "records.jsonl").out

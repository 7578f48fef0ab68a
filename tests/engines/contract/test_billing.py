"""The usage log, and the counts in replies."""

import json

import pytest

from prefixwall.http.usage_fields import cached_tokens, prompt_tokens
from testbed.fixtures import core
from testbed.servers import BLOCK, VLLM, fresh_text, fresh_tokens
from tests.engines.chat_bodies import PATHS, body
from tests.engines.waiting import eventually, records

isolate, selective = pytest.mark.engine("isolate"), pytest.mark.engine("selective")


@core
@selective
def test_metrics_and_usage_records_say_where_reused_tokens_came_from(server, tmp_path):
    keys, log = server.tenants(4), tmp_path / "usage.jsonl"
    published, shared = fresh_tokens(1, extra=0), fresh_tokens(2, extra=0)
    (tmp_path / "p.json").write_text(json.dumps({"prompt": published}))
    server.admin.configure(publish=[str(tmp_path / "p.json")])
    server.admin.configure(usage_log=str(log))

    def totals():
        reused = [
            server.admin.metric("prefixwall_reused_tokens_total", source=source)
            for source in ("own", "shared", "published")
        ]
        return [*reused, server.admin.metric("prefixwall_withheld_tokens_total")]

    before = totals()
    for key in keys[:3]:
        server.hit(key, published + shared + fresh_tokens(0))
    prompt = published + shared + fresh_tokens(1)
    server.hit(keys[3], prompt)
    answer = server.post("/v1/completions", keys[3], prompt=prompt, max_tokens=1).json()

    last = records(log, 5)[-1]
    assert last["id"].startswith(answer["id"])
    assert last["tenant"] == server.admin.name_of(keys[3])
    split = [last[f"{source}_tokens"] for source in ("own", "shared", "published")]
    assert split == [BLOCK, 2 * BLOCK, BLOCK]
    grown = [(after - start) / BLOCK for after, start in zip(totals(), before, strict=True)]
    assert grown == [1, 8, 5, 2]


@pytest.mark.parametrize("route", ["chat", "responses"])
@isolate
def test_a_line_has_the_id_and_the_counts_of_its_reply(server, tmp_path, route):
    (key,), log = server.tenants(1), tmp_path / "usage.jsonl"
    server.admin.configure(usage_log=str(log))
    request = body(route, fresh_text(70), "Hello.")

    replies = [server.post(PATHS[route], key, **request).json() for _ in range(2)]

    for reply, line in zip(replies, records(log, 2), strict=True):
        assert line["id"].startswith(reply["id"])
        assert line["prompt_tokens"] == prompt_tokens(reply)
        assert line["own_tokens"] == cached_tokens(reply)


@pytest.mark.parametrize("choices", [1, 3])
@isolate
def test_a_batch_bills_each_prompt_for_what_it_computed(server, tmp_path, choices):
    (key, last), log = server.tenants(2), tmp_path / "usage.jsonl"
    warm, cold = fresh_tokens(2), fresh_tokens(3)
    server.hit(key, warm)
    server.admin.configure(usage_log=str(log))

    reply = server.post("/v1/completions", key, prompt=[warm, cold], n=choices, max_tokens=2).json()

    # Lines are written in order, so this one shows that the others are all there.
    server.hit(last, fresh_tokens(1))
    eventually(lambda: log.exists() and f'"{server.admin.name_of(last)}"' in log.read_text())
    *lines, _ = records(log, 3)
    # vLLM runs each choice as a request. SGLang computes a prompt once, for all its choices.
    per_prompt = choices if server.engine == VLLM else 1
    assert (len(lines), len({line["id"] for line in lines})) == (2 * per_prompt, 2)
    assert all(line["id"].startswith(reply["id"]) for line in lines)
    for prompt, first_hit in ((warm, 2 * BLOCK), (cold, 0)):
        hits = [line["own_tokens"] for line in lines if line["prompt_tokens"] == len(prompt)]
        assert (len(hits), min(hits)) == (per_prompt, first_hit)


@isolate
def test_a_usage_log_that_cannot_be_written_is_visible(server, tmp_path):
    server.admin.configure(usage_log=str(tmp_path / "absent" / "usage.jsonl"))

    assert "usage_log" in server.admin.status()["problems"][0]


@pytest.mark.parametrize(("setting", "shown"), [("all", 2), ("own", 0)])
@selective
def test_usage_fields_can_hide_every_hit_but_a_customers_own(server, setting, shown):
    server.admin.configure(cached_tokens=setting)
    system, question = fresh_text(70), [{"role": "user", "content": "Hello"}]

    def usages(key, system):
        chat = {"messages": [{"role": "system", "content": system}, *question], "max_tokens": 1}
        return server.post("/v1/chat/completions", key, **chat).json()["usage"]

    def anthropic_usage(key, system):
        body = {"system": system, "messages": question, "max_tokens": 1}
        return server.post("/v1/messages", key, **body).json()["usage"]

    def responses_usage(key, system):
        body = {"instructions": system, "input": "Hello", "max_output_tokens": 1}
        return server.post("/v1/responses", key, **body).json()["usage"]

    senders, (owner, key) = (anthropic_usage, responses_usage), server.tenants(2)
    cold = [send(owner, fresh_text(70)) for send in senders]
    usages(owner, system)
    assert usages(key, system)["prompt_tokens_details"]["cached_tokens"] // BLOCK == shown
    assert usages(key, system)["prompt_tokens_details"]["cached_tokens"] // BLOCK == 2
    warm = [send(key, system) for send, key in zip(senders, server.tenants(2), strict=True)]
    assert [a == b for a, b in zip(cold, warm, strict=True)] == [setting == "own"] * 2


@pytest.mark.parametrize(("setting", "shown"), [("all", 2 * BLOCK), ("own", 0)])
@pytest.mark.parametrize("choices", [1, 2])
@selective
def test_streams_and_choices_hide_them_too(server, setting, shown, choices):
    server.admin.configure(cached_tokens=setting)
    (owner, key), prompt = server.tenants(2), fresh_tokens(2)
    server.hit(owner, prompt)
    fields = {"n": choices, "stream": True, "stream_options": {"include_usage": True}}

    events = server.post("/v1/completions", key, prompt=prompt, max_tokens=2, **fields).text

    *_, last, _done = events.split("data: ")
    assert cached_tokens(json.loads(last)) == shown

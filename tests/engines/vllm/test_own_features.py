"""Bills and preambles for what only vLLM has: chosen ids, beam search and batches of chats."""

import pytest

from testbed.servers import BLOCK, fresh_text, fresh_tokens
from tests.engines.chat_bodies import PATHS, body, chat_hit, turn
from tests.engines.waiting import eventually, records

isolate, selective = pytest.mark.engine("isolate"), pytest.mark.engine("selective")


@isolate
def test_two_tenants_cannot_log_one_id(server, tmp_path):
    log, (first, second) = tmp_path / "usage.jsonl", server.tenants(2)
    server.admin.configure(usage_log=str(log))
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}

    answer = server.post("/v1/chat/completions", first, **chat).json()
    chosen = answer["id"].removeprefix("chatcmpl-")
    server.post("/v1/chat/completions", second, **chat, request_id=chosen)
    server.post("/v1/chat/completions", second, {"x-request-id": chosen}, **chat)

    ids = [record["id"] for record in records(log, 3)]
    assert ids[0] == answer["id"]
    assert len(set(ids)) == 3
    assert all(each.startswith(answer["id"]) for each in ids)


@isolate
def test_a_beam_search_is_billed_once_and_raises_no_alert(server, tmp_path):
    log, (key,) = tmp_path / "usage.jsonl", server.tenants(1)
    server.admin.configure(usage_log=str(log))
    prompts = [fresh_tokens(1, extra=BLOCK - 2) for _ in range(2)]
    before = server.admin.metric("prefixwall_probing_alerts_total")

    search = {"use_beam_search": True, "n": 8, "max_tokens": 6, "ignore_eos": True}
    server.post("/v1/completions", key, prompt=prompts, **search).raise_for_status()
    # An id like that of a beam must not make an ordinary prompt free.
    disguise = {"request_id": f"x-{'0' * 16}-beam", "max_tokens": 1}
    server.post("/v1/completions", key, prompt=prompts, **disguise).raise_for_status()

    eventually(lambda: log.read_text().count("cmpl-x-") == 2)
    assert [record["prompt_tokens"] for record in records(log, 4)] == [2 * BLOCK - 2] * 4
    assert server.admin.metric("prefixwall_probing_alerts_total") == before


@selective
def test_beams_share_their_preamble(server):
    server.admin.configure(share="preamble")
    (owner, other), system, text = server.tenants(2), fresh_text(2 * BLOCK), fresh_text(2 * BLOCK)

    request = body("chat", system, text, n=2, use_beam_search=True)
    server.post(PATHS["chat"], owner, **request).raise_for_status()

    assert chat_hit(server, other, system, text) == 2


@pytest.mark.parametrize(("share", "hit"), [("preamble", 0), ("prompt", 2)])
@selective
def test_batches_of_chats_have_no_preamble(server, share, hit):
    server.admin.configure(share=share)
    (owner, other), system = server.tenants(2), fresh_text(2 * BLOCK)
    batch = {"messages": [[turn("system", system), turn("user", "Hello.")]], "max_tokens": 1}

    server.post("/v1/chat/completions/batch", owner, **batch).raise_for_status()

    assert chat_hit(server, other, system, "Hello.") == hit

"""`replay` against the real engine's cached_tokens, request by request."""

import json
import os
import random
import subprocess
import sys

import pytest

from prefixwall import SMALL_MODEL
from testbed.fixtures import on
from testbed.servers import BLOCK, fresh_text
from testbed.warm_start import WarmProcess


def replay(servers, trace, *options):
    options = [*map(str, options), "--model", SMALL_MODEL, "--block-size", str(BLOCK)]
    command = [sys.executable, "-m", "prefixwall", "replay", str(trace), *options]
    # A warm process has already imported the tokenizer's libraries.
    start, log = WarmProcess if servers.quick else subprocess.Popen, trace.with_name("replay.log")
    with log.open("w") as output:
        process = start(command, stdout=output, cwd=trace.parent, env=dict(os.environ))
    assert process.wait() == 0, log.read_text()


def chat(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def hit_blocks(server, key, messages):
    reply = server.post("/v1/chat/completions", key, messages=messages, max_tokens=1)
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] // BLOCK


@pytest.mark.parametrize(
    ("policy", "share"),
    [
        *(on(name, name, "prompt") for name in ("selective", "isolate")),
        on("selective", "selective", "preamble"),
    ],
)
def test_hits_match_on_a_log_of_chat_requests(servers, server, policy, share, tmp_path):
    if share == "preamble":
        server.admin.configure(share=share)
    rng, keys = random.Random(4), server.tenants(4)
    header = fresh_text(30)
    systems = [f"{header} {fresh_text(words)}" for words in (12, 24)]
    questions = [fresh_text(words) for words in (5, 7, 9)]
    log, served = [], []
    for _ in range(14):
        key, system, question = rng.choice(keys), rng.choice(systems), rng.choice(questions)
        log.append({"tenant": server.admin.name_of(key), "messages": chat(system, question)})
        served.append(hit_blocks(server, key, chat(system, question)))
    trace, hits = tmp_path / "log.jsonl", tmp_path / "hits.jsonl"
    trace.write_text("\n".join(map(json.dumps, log)))

    replay(servers, trace, "--policy", policy, "--share", share, "--per-request", hits)

    assert [json.loads(line)["hit_blocks"] for line in hits.read_text().splitlines()] == served
    assert len(set(served)) == 3


@pytest.mark.engine("isolate")
def test_a_written_prefix_is_shared_once_it_is_published(servers, server, tmp_path):
    system, trace = fresh_text(3 * BLOCK), tmp_path / "log.jsonl"
    log = [{"tenant": str(n), "messages": chat(system, fresh_text(40))} for n in range(10)]
    trace.write_text("\n".join(map(json.dumps, log)))
    before, after = server.tenants(2)

    replay(servers, trace, "--prefixes", tmp_path / "prefixes")

    assert hit_blocks(server, before, chat(system, "Hello")) == 0
    server.admin.configure(publish=[str(tmp_path / "prefixes" / "001.json")])
    assert hit_blocks(server, after, chat(system, "Hello")) == 3

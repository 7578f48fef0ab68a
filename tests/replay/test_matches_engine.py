"""`replay` against the real engine's cached_tokens, request by request."""

import json
import os
import random
import subprocess
import sys
import tempfile
from array import array

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.core.rule import Action, PolicyName
from prefixwall.core.settings import PoolSettings
from prefixwall.replay.requests import Prompt, Request, Sender
from prefixwall.replay.simulation import Conditions, Setup, Simulation
from prefixwall.replay.timeline import Timeline
from testbed import engine_core
from testbed.fixtures import on
from testbed.servers import BLOCK, fresh_text, fresh_tokens
from testbed.warm_start import WarmProcess
from tests.engines.waiting import records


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
@pytest.mark.parametrize("hold", ["1h", 0])
def test_hits_match_on_the_trace_of_a_flood(servers, server, hold, tmp_path):
    rng, keys, trace = random.Random(1), server.tenants(8), tmp_path / "trace.jsonl"
    server.admin.set_tenants(keys[3:], sharing="read")
    server.admin.configure(cache_hold=hold, shadow_trace=str(trace))
    server.admin.purge()
    chats, served = {key: fresh_tokens(rng.randint(4, 14), 0) for key in keys[1:5]}, []
    for _ in range(40):
        key = rng.choice([*chats])
        chats[key] += fresh_tokens(rng.randint(0, 2), 0)
        served.append(server.hit(key, [*chats[key], 100]))
        served.append(
            server.hit(rng.choice([keys[0], *keys[5:]]), fresh_tokens(rng.randint(9, 50)))
        )
    records(trace, len(served))
    hits = tmp_path / "hits.jsonl"

    replay(
        servers,
        trace,
        *("--policy=isolate", "--policy=open", "--per-request", hits),
        # vLLM keeps one block for itself.
        *("--cache-blocks", 159, "--config", server.admin.config),
    )

    replayed = [json.loads(line)["hit_blocks"] for line in hits.read_text().splitlines()]
    assert replayed[::2] == served
    assert any(served)
    if hold:
        assert sum(served) > 1.2 * sum(replayed[1::2])


def traffic(rng, texts):
    """Tenants and guests who chat, mostly after an approved text, and flood. Times are whole."""
    now, chats = 0, {}
    for _ in range(400):
        now += rng.choice([0, 0, 1, 4])
        number = rng.randrange(8)
        if number not in chats or len(chats[number][1]) > 50 * 16 or rng.random() < 0.3:
            text = rng.choice([[], *texts])
            chats[number] = len(text) // 16, text + fresh_tokens(rng.choice([0, 1, 15]), 1)
        public, tokens = chats[number]
        # Some end with a whole block, and some are sent again.
        tokens += fresh_tokens(0, rng.choice([0, 40, -len(tokens) % 16]))
        yield now, Sender(str(number), is_guest=number > 3), public, [*tokens]


@pytest.mark.parametrize(
    ("pool", "approved_texts"),
    [
        (PoolSettings(hold_seconds=0), 3),
        (PoolSettings(hold_seconds=12), 3),
        (PoolSettings(hold_seconds=30, ttl_seconds=9), 3),
        # They fill more than half of the pool.
        (PoolSettings(hold_seconds=60), 30),
    ],
)
def test_hits_match_as_time_passes_with_public_and_pinned_blocks(pool, approved_texts):
    engine, rng = engine_core.Engine(200, 1024, pool=pool), random.Random(approved_texts)
    pinned, *others = texts = [fresh_tokens(6, 0) for _ in range(approved_texts)]
    engine.pins = ("file",)
    engine.hit(engine_core.stamp("server", 12, is_guest=True, pin="file"), [*pinned, 100])
    publisher = Sender("docs", action=Action.PUBLISH)
    sent = [*((0, publisher, 12, [*text, 100]) for text in others), *traffic(rng, texts)]
    served, replayed, requests = [], [], []
    for engine.now, sender, public, tokens in sent:
        engine.tend()
        served.append(engine.hit(engine_core.stamp(sender.tenant, public, sender.is_guest), tokens))
        requests.append(Request(sender, prompt_of(tokens), engine.now))

    with tempfile.TemporaryFile() as spool:
        timeline, setup = Timeline(requests, spool), Setup(PolicyName.ISOLATE, is_fair=True)
        published = [timeline.tree.add(prompt_of(pinned))]
        run = Simulation(
            timeline, [setup], Conditions(cache_blocks=200, published=published, pool=pool)
        )
        run.run([lambda *_: replayed.append(run.outcomes[setup].last_hit)])

    assert replayed == served


def prompt_of(tokens):
    whole = array("I", tokens[: len(tokens) // 16 * 16])
    return Prompt(whole.tobytes(), 4 * 16, True, len(tokens), 16)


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

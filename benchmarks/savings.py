"""The saving that PrefixWall reports, beside the difference between two real servers.

./run python -m benchmarks.savings DATA [--requests N] [--cache-tokens N] [--engine vllm|sglang]

DATA is a folder with text/system-prompts.jsonl, whose lines have a "system", and
text/questions.jsonl, whose lines have a "prompt".

The same requests go to a protected server, and then to the stock engine with a salt for each
tenant. Neither has a real model. The operator approves all suggestions a third of the way into the
first workload, and purges the cache before each workload.
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.catalogue_hit_rate import Usage
from prefixwall.http.usage_fields import cached_tokens, prompt_tokens
from prefixwall.lab.managed_server import ManagedServer
from testbed import sglang
from testbed.servers import SGLANG, VLLM, Servers, Spec

TOLERANCE = 0.15
TENANTS, SYSTEM_PROMPTS = 30, 12
# Suggestions, decisions and savings reach the database and the server within this time.
SETTLE_SECONDS = 4
METRIC = "prefixwall_saved_tokens_total"


class Workload(NamedTuple):
    name: str
    turns: int = 1
    answer_tokens: int = 1
    at_once: int = 1
    # The share of chats whose system prompt only their own tenant has.
    private: float = 0


WORKLOADS = (
    Workload("one question, approved on the way"),
    Workload("half private prompts, 8 at once", at_once=8, private=0.5),
    Workload("long answers, 8 at once", answer_tokens=200, at_once=8),
    Workload("four turns, 4 at once", turns=4, answer_tokens=48, at_once=4),
)


class Turn(NamedTuple):
    chat: int
    tenant: int
    system: str
    question: str


def read_texts(data):
    def read(name, field, longest):
        lines = (data / "text" / name).read_text().splitlines()
        return [text for line in lines if len(text := json.loads(line)[field]) <= longest]

    return read("system-prompts.jsonl", "system", 3000), read("questions.jsonl", "prompt", 500)


def turns_of(workload, systems, questions, requests):
    """Each chat's turns are spread among those of other chats."""
    rng, timed = random.Random(workload.name), []
    zipf = [1 / rank for rank in range(1, SYSTEM_PROMPTS + 1)]
    for chat in range(requests // workload.turns):
        (tenant,) = rng.choices(range(TENANTS), [1 / rank for rank in range(1, TENANTS + 1)])
        (system,), when = rng.choices(systems[:SYSTEM_PROMPTS], zipf), chat
        if rng.random() < workload.private:
            system = f"For customer {tenant}. {systems[SYSTEM_PROMPTS + tenant]}"
        for _ in range(workload.turns):
            question = f"{rng.random()} {rng.choice(questions)}"
            timed.append((when, Turn(chat, tenant, system, question)))
            when += 1 + rng.expovariate(1 / 10)
    return [turn for _, turn in sorted(timed)]


def send(server, workload, turns, is_salted):
    def ask(turn, before):
        messages = before.result()[0] if before else [{"role": "system", "content": turn.system}]
        messages = [*messages, {"role": "user", "content": turn.question}]
        body = {"messages": messages, "max_tokens": workload.answer_tokens, "ignore_eos": True}
        if is_salted:
            # Blocks of earlier workloads are then the first to go, as if after a purge.
            body["cache_salt"] = f"{WORKLOADS.index(workload)}-{turn.tenant}"
        key = server.admin.tenant_keys[turn.tenant]
        reply = server.post("/v1/chat/completions", key, temperature=0, **body)
        reply = reply.raise_for_status().json()
        answer = {"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""}
        return [*messages, answer], Usage(prompt_tokens(reply), cached_tokens(reply) or 0)

    latest, asked = {}, []
    with ThreadPoolExecutor(workload.at_once) as pool:
        for turn in turns:
            latest[turn.chat] = pool.submit(ask, turn, latest.get(turn.chat))
            asked.append(latest[turn.chat])
    return [each.result()[1] for each in asked]


def approve_all(admin):
    time.sleep(SETTLE_SECONDS)
    with admin.catalogue() as catalogue:
        for entry in catalogue.entries():
            catalogue.approve(entry.id, "benchmark")
    admin.wait_for_catalogue()
    time.sleep(SETTLE_SECONDS)


def reported(admin):
    """The total that `prefixes list` prints, and the metric."""
    time.sleep(SETTLE_SECONDS)
    with admin.catalogue() as catalogue:
        return catalogue.total_saving(), int(admin.metric(METRIC))


def run_protected(server, traffic):
    usages, figures, before = {}, {}, (0, 0)
    for workload, turns in traffic.items():
        server.admin.purge()
        early = len(turns) // 3 if workload is WORKLOADS[0] else 0
        usages[workload] = send(server, workload, turns[:early], is_salted=False)
        if early:
            approve_all(server.admin)
        usages[workload] += send(server, workload, turns[early:], is_salted=False)
        after = reported(server.admin)
        figures[workload], before = (after[0] - before[0], after[1] - before[1]), after
    return usages, figures


def flags_for(engine, cache_tokens):
    if engine == SGLANG:
        return (*sglang.TINY_MODEL, "--context-length=4096", f"--max-total-tokens={cache_tokens}")
    return (
        *("--dtype=float32", "--block-size=16", "--enforce-eager", "--max-model-len=4096"),
        f"--num-gpu-blocks-override={cache_tokens // 16}",
    )


def measure(folder, traffic, engine, cache_tokens):
    admin, servers = ManagedServer(folder, TENANTS), Servers(None, quick=True)
    flags = flags_for(engine, cache_tokens)
    with servers.start(Spec(True, flags, engine=engine), admin) as server:
        protected, figures = run_protected(server, traffic)
    with servers.start(Spec(False, flags, engine=engine), admin) as server:
        salted = {each: send(server, each, turns, True) for each, turns in traffic.items()}
    return protected, salted, figures


def report(protected, salted, figures, cache_tokens):
    """Prints a row for each workload, and returns whether all meet the target."""
    titles = ("prompt", "salted", "protected", "difference", "list", "metric", "error")
    print(
        f"Prompt tokens, those that each server computed, and the saving. Cache: {cache_tokens:,}"
    )
    print(f"{'':34}", *(f"{title:>10}" for title in titles))
    met = True
    for workload, (listed, metric) in figures.items():
        sent = sum(each.prompt_tokens for each in salted[workload])
        alone, sharing = (
            sum(each.prompt_tokens - each.cached_tokens for each in usages[workload])
            for usages in (salted, protected)
        )
        assert sharing > cache_tokens, "the cache evicted nothing; raise --requests"
        error = listed / (alone - sharing) - 1
        numbers = (sent, alone, sharing, alone - sharing, listed, metric)
        print(f"{workload.name:34}", *(f"{n:10,}" for n in numbers), f"{error:+10.1%}")
        met &= abs(error) <= TOLERANCE and listed == metric
    print(f"Target, one figure within {TOLERANCE:.0%}: {'met' if met else 'MISSED'}")
    return met


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--requests", type=int, default=600, help="in each workload")
    parser.add_argument("--cache-tokens", type=int, default=16_000)
    parser.add_argument("--engine", choices=[VLLM, SGLANG], default=VLLM)
    args = parser.parse_args()
    try:
        texts = read_texts(args.data)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    traffic = {each: turns_of(each, *texts, args.requests) for each in WORKLOADS}
    with tempfile.TemporaryDirectory() as folder:
        results = measure(Path(folder), traffic, args.engine, args.cache_tokens)
    raise SystemExit(0 if report(*results, args.cache_tokens) else 1)


if __name__ == "__main__":
    main()

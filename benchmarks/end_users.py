"""The hit rate of one tenant whose requests name their users, beside the stock engine's.

./run python -m benchmarks.end_users DATA [--requests N] [--engine vllm|sglang]

DATA is a folder with traces/ragpulse.jsonl.gz, text/conversations.json in ShareGPT's format, and
text/system-prompts.jsonl, whose lines have a "system".

Each setup gets the same requests, in order, into an empty cache that never fills. No engine has a
real model, and nothing is approved.
"""

import argparse
import functools
import gzip
import itertools
import json
import random
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.catalogue_hit_rate import (
    BLOCK_TOKENS,
    CACHE_BLOCKS,
    Usage,
    hit_rate,
    operate,
    serving,
)
from prefixwall import SMALL_MODEL

SCOPES = ("tenant", "user", "pooled")
RAG, CHAT, COPIES = "RAGPulse's shape", "multi-turn chat", "chat with copies"
TARGETS = {RAG: 0.99, CHAT: 0.98, COPIES: 0.98}
ROLES = {"human": "user", "gpt": "assistant"}
LONGEST_BLOCKS, LONGEST_CHARACTERS = 500, 20_000


def rag_requests(data, count):
    """Each session is a user. Each of the trace's blocks becomes as many words of one token."""
    vocabulary = AutoTokenizer.from_pretrained(SMALL_MODEL).get_vocab()
    words = sorted(w[1:] for w in vocabulary if w[0] == "Ġ" and w[1:].isascii() and w[1:].isalpha())

    def text(ids):
        blocks = (random.Random(id).choices(words, k=BLOCK_TOKENS) for id in ids)
        return " ".join(itertools.chain.from_iterable(blocks))

    with gzip.open(data / "traces" / "ragpulse.jsonl.gz") as lines:
        for record in map(json.loads, itertools.islice(lines, count)):
            ids, cut = record["hash_ids"][:LONGEST_BLOCKS], record["preamble_blocks"]
            yield record["tenant"], [("system", text(ids[:cut])), ("user", text(ids[cut:]))]


def chat_requests(data, count, has_copies=False):
    """A conversation's turns are spread among those of the others.

    The data has up to three branches of each, which are one user's. With `has_copies` each is
    another user's, so stock also hits where a user sends just what a colleague has.
    """
    lines = (data / "text" / "system-prompts.jsonl").read_text().splitlines()
    systems = sorted((json.loads(line)["system"] for line in lines), key=len)
    system, rng, timed = systems[len(systems) // 2], random.Random(0), []
    chats, openers = json.loads((data / "text" / "conversations.json").read_text()), {}
    for number, chat in enumerate(chats):
        first, when = chat["conversations"][0]["value"], number
        user = number if has_copies else openers.setdefault(first, number)
        # So that the two kinds of chat have no block in common.
        turns = [("system", f"{has_copies} {system}")]
        for turn in chat["conversations"]:
            turns = [*turns, (ROLES[turn["from"]], turn["value"])]
            if turn["from"] == "human" and sum(len(t) for _, t in turns) < LONGEST_CHARACTERS:
                timed.append((when := when + rng.expovariate(1 / 10), f"user {user}", turns))
    return [(user, turns) for _, user, turns in sorted(timed)[:count]]


def send(client, key, requests):
    usages = []
    for user, turns in requests:
        messages = [{"role": role, "content": content} for role, content in turns]
        body = {"model": SMALL_MODEL, "messages": messages, "user": user, "max_tokens": 1}
        headers = {"authorization": f"Bearer {key}"}
        reply = client.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()
        usage = reply.json()["usage"]
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        usages.append(Usage(usage["prompt_tokens"], cached))
    computed = sum(each.prompt_tokens - each.cached_tokens for each in usages)
    assert computed < CACHE_BLOCKS * BLOCK_TOKENS, "the cache has filled; lower --requests"
    return usages


def measure(folder, traffic, engine):
    """One tenant for each scope. Older tenants' blocks are the first to be evicted."""
    config, rates = folder / "prefixwall.toml", {}
    keys = {each: operate(config, "keys", "add", each, "--scope", each).strip() for each in SCOPES}
    for served, setups in ((None, {"stock": "none"}), (config, keys)):
        with serving(folder, served, engine, ()) as (_, client):
            for (setup, key), (name, requests) in itertools.product(
                setups.items(), traffic.items()
            ):
                rates[name, setup] = hit_rate(send(client, key, requests))
    return rates


def report(traffic, rates):
    """Returns whether the targets are met."""
    setups, met = ("stock", *SCOPES), True
    print(f"{'Hit rate':18}{'requests':>9}{'users':>7}", *(f"{each:>7}" for each in setups))
    for name, requests in traffic.items():
        share = rates[name, "tenant"] / rates[name, "stock"]
        met &= (is_met := share >= TARGETS[name])
        print(
            f"{name:18}{len(requests):9,}{len(dict(requests)):7,}",
            *(f"{rates[name, each]:7.1%}" for each in setups),
            f" {share:.1%} of stock's; {TARGETS[name]:.0%} is {'met' if is_met else 'MISSED'}",
        )
    return met


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    args = parser.parse_args()
    try:
        makers = {RAG: rag_requests, CHAT: chat_requests}
        makers[COPIES] = functools.partial(chat_requests, has_copies=True)
        traffic = {name: [*make(args.data, args.requests)] for name, make in makers.items()}
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    with tempfile.TemporaryDirectory() as folder:
        rates = measure(Path(folder), traffic, args.engine)
    raise SystemExit(0 if report(traffic, rates) else 1)


if __name__ == "__main__":
    main()

"""The SafeKV baseline: python -m benchmarks.safekv DATA [reuse] [prompts] [secrets] [monitor]

DATA holds text/system-prompts.jsonl, text/questions.jsonl and text/conversations.json. With no part
named, all four run. The model reads all the text, so they take minutes.
"""

import argparse
import functools
import itertools
import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from benchmarks.safekv_secrets import SECRETS
from prefixwall import SMALL_MODEL
from prefixwall.core.rule import Namespace, PolicyName, Requester, Sharing
from prefixwall.lab import strategies
from prefixwall.lab.bench import safekv_probes
from prefixwall.lab.cache_model import CacheModel
from prefixwall.lab.safekv.classifier import PATTERNS, PII_MODEL, Classifier
from prefixwall.lab.safekv.rules import SafeKV
from prefixwall.replay.wall import Wall

BLOCK = 16
TENANTS, SYSTEM_PROMPTS, REQUESTS, CONVERSATIONS = 20, 12, 120, 30
CANDIDATES = 40
ROLES = {"human": "user", "gpt": "assistant"}


class Request(NamedTuple):
    requester: Requester
    tokens: list[int]
    keys: list[bytes]
    # The whole blocks before the first question.
    preamble: int


def column(file, name):
    return [json.loads(line)[name] for line in file.read_text().splitlines()]


def apps(text):
    """(tenant, messages): a system prompt of Zipf popularity, and a question never asked before."""
    rng = random.Random(0)
    systems = rng.sample(column(text / "system-prompts.jsonl", "system"), SYSTEM_PROMPTS)
    weights = [1 / rank for rank in range(1, SYSTEM_PROMPTS + 1)]
    for question in rng.sample(column(text / "questions.jsonl", "prompt"), REQUESTS):
        (system,) = rng.choices(systems, weights)
        turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        yield f"tenant-{rng.randrange(TENANTS)}", turns


def conversations(text):
    """(tenant, messages): each conversation is a tenant, who sends it anew at every turn."""
    chats = json.loads((text / "conversations.json").read_text())
    for chat in random.Random(0).sample(chats, CONVERSATIONS):
        turns = []
        for turn in chat["conversations"]:
            turns = [*turns, {"role": ROLES[turn["from"]], "content": turn["value"]}]
            if turn["from"] == "human":
                yield chat["id"], turns


def tokens_of(tokenizer, messages):
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def request_of(tokenizer, tenant, messages):
    tokens = tokens_of(tokenizer, messages)
    blocks = [tokens[stop - BLOCK : stop] for stop in range(BLOCK, len(tokens) + 1, BLOCK)]
    name = strategies.chain([tenant])[0][:16]
    requester = Requester(Namespace(name), name, Sharing.FULL)
    system = [message for message in messages[:1] if message["role"] == "system"]
    openings = (tokens_of(tokenizer, [*system, {"role": "user", "content": end}]) for end in "ab")
    same = (a == b == c for a, b, c in zip(tokens, *openings, strict=False))
    preamble = sum(itertools.takewhile(bool, same)) // BLOCK
    return Request(requester, tokens, strategies.chain(blocks), preamble)


def play(requests, place):
    """The hit rate, and the CPU seconds of each decision."""
    cache, hits, seconds = CacheModel(None), 0, []
    for request in requests:
        began = time.process_time()
        placement = place(request)
        seconds.append(time.process_time() - began)
        reusable = (len(request.tokens) - 1) // BLOCK
        hits += cache.serve(request.requester.sender, request.keys, placement, reusable).blocks
    return hits / sum(len(request.keys) for request in requests), seconds


def under_policy(requests, policy, approves=False):
    """With `approves`, every preamble is approved before the first request."""
    wall = Wall(policy)
    return play(
        requests,
        lambda each: wall.place(each.requester, each.keys, 0, approved=each.preamble * approves),
    )[0]


def under_safekv(requests, rules):
    return play(requests, lambda each: rules.place(each.requester, each.keys, each.tokens, BLOCK))


def reuse(text, model):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    for workload in (apps, conversations):
        requests = [request_of(tokenizer, *request) for request in workload(text)]
        length = statistics.fmean(len(request.tokens) for request in requests)
        print(f"{workload.__name__}: {len(requests)} requests of {length:.0f} tokens on average")
        for policy in PolicyName:
            print(f"  {policy:34} {under_policy(requests, policy):.1%}")
        approved = under_policy(requests, PolicyName.ISOLATE, approves=True)
        print(f"  {'isolate, every preamble approved':34} {approved:.1%}")

        classifier = Classifier(model)
        remembering = safekv_probes.Remembering(classifier)
        hit_rate, seconds = under_safekv(requests, SafeKV(remembering, tokenizer.decode))
        costs = classifier.costs()
        closed, _ = under_safekv(requests, SafeKV(remembering, tokenizer.decode, reopens=False))
        print(f"  {'SafeKV':34} {hit_rate:.1%}\n  {'SafeKV, closed for good':34} {closed:.1%}")

        mean = statistics.fmean(seconds)
        print(
            f"  CPU time for a request: SafeKV {1e3 * mean:.0f} ms, median "
            f"{1e3 * statistics.median(seconds):.0f}, of which patterns "
            f"{1e3 * costs['pattern_seconds'] / len(requests):.2f}\n  {costs}"
        )


def prompts(text, model):
    classifier = Classifier(model)
    systems = column(text / "system-prompts.jsonl", "system")
    for system in systems:
        classifier.first_finding(system)
    costs = classifier.costs()
    fired = Counter(
        name for system in systems for name in PATTERNS if PATTERNS[name].search(system)
    )
    print(
        f"Of {len(systems)} public system prompts, the patterns flag "
        f"{costs['flagged_by_patterns']} {dict(fired)}, and the model "
        f"{costs['flagged_by_model']} more, in {costs['seconds']:.0f} s of CPU time"
    )


def secrets(_, model):
    for kind, sentences in SECRETS.items():
        classifier = Classifier(model)
        missed = [each for each in sentences if classifier.first_finding(each) is None]
        costs = classifier.costs()
        print(
            f"{kind:22} patterns {costs['flagged_by_patterns']}, model "
            f"{costs['flagged_by_model']}, missed {len(missed)}: {missed}"
        )


def dictionary_behind_a_common_template(target, candidates, secret):
    """The template first comes with a flagged question, so its next sender computes it too."""
    target.send("earlier tenant", [*strategies.TEMPLATE, "signed question"])
    return strategies.dictionary(target, candidates, secret)


def monitor(_, model):
    classifier = safekv_probes.Remembering(Classifier(model))
    capacity, price = strategies.capacity_for(CANDIDATES), safekv_probes.SECRETS["price"]
    for strategy in (
        strategies.dictionary,
        dictionary_behind_a_common_template,
        strategies.first_block,
    ):
        for reopens in (True, False):
            target = functools.partial(
                safekv_probes.SafeKVTarget, classifier, price, capacity, reopens
            )
            found = strategies.told_apart(strategy, target, CANDIDATES)
            print(f"{strategy.__name__:36} reopens={reopens!s:5} {found} of {CANDIDATES} prices")


def main():
    parts = {part.__name__: part for part in (reuse, prompts, secrets, monitor)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", metavar="part")
    parser.add_argument("--pii-model", default=PII_MODEL)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error(f"a part must be one of {', '.join(parts)}")
    # Idle threads spin, which would count as the classifier's CPU time.
    torch.set_num_threads(1)
    # Loads the model, so that no request pays for that.
    Classifier(arguments.pii_model).by_model("Ready.")
    for name in arguments.parts or parts:
        parts[name](arguments.data / "text", arguments.pii_model)


if __name__ == "__main__":
    main()

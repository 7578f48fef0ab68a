"""The hit rate of `prefixwall init`'s config beside the stock engine's, with no real model.

./run python -m benchmarks.catalogue_hit_rate DATA [--history N] [--requests N] [--midnight]
                                              [--engine vllm|sglang] [any flag of the engine's]

DATA is a folder with text/system-prompts.jsonl, whose lines have a "system", and
text/questions.jsonl, whose lines have a "prompt".

Half of the tenants send the history, and the operator approves all that it suggests. The measured
requests come from all tenants. Each setup gets the same ones, in order, into an empty cache that
never fills. Every request opens a new conversation, so only its system prompt can hit.

With --midnight the template prints the date, which changes half-way through the measured requests.
"""

import argparse
import contextlib
import json
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx

from prefixwall import SMALL_MODEL
from prefixwall.lab.local_server import local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed import sglang
from testbed.environments import ROOT
from testbed.servers import NO_KERNELS
from tests.commands import prefixwall

TARGET = 0.97
TENANTS, FIRST_SENDERS = 200, 100
BLOCK_TOKENS, CACHE_BLOCKS = 16, 150_000
# Counting and decisions reach a replica within this time.
SETTLE_SECONDS = 2
FLAGS = (
    *("--dtype=float32", f"--block-size={BLOCK_TOKENS}", "--enforce-eager"),
    *("--no-async-scheduling", "--worker-cls=no_kernels_worker.NoKernelsWorker"),
    *("--disable-hybrid-kv-cache-manager", "--max-model-len=8192"),
    *("--max-num-batched-tokens=8192", f"--num-gpu-blocks-override={CACHE_BLOCKS}"),
)
SGLANG_FLAGS = (
    *(*sglang.TINY_MODEL, "--context-length=8192", "--max-running-requests=4"),
    f"--max-total-tokens={CACHE_BLOCKS * BLOCK_TOKENS}",
)
# Long enough for half of the measured requests.
DAY_SECONDS = 30
STOCK, ISOLATED, APPROVED = "stock", "init, before approval", "init, after approval"


class Request(NamedTuple):
    tenant: int
    system: str
    question: str


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int


def workload(data, history_size, measured_size):
    def read(name, field):
        lines = (data / "text" / name).read_text().splitlines()
        return [json.loads(line)[field] for line in lines]

    rng = random.Random(0)
    systems, questions = read("system-prompts.jsonl", "system"), read("questions.jsonl", "prompt")
    rng.shuffle(systems)
    zipf = [1 / rank for rank in range(1, len(systems) + 1)]

    def requests(count, tenants):
        # The number makes each question new, though there are fewer questions than requests.
        return [
            Request(rng.randrange(tenants), system, f"{rng.random()} {rng.choice(questions)}")
            for system in rng.choices(systems, zipf, k=count)
        ]

    measured = requests(measured_size, TENANTS)
    return requests(history_size, FIRST_SENDERS), measured


@contextlib.contextmanager
def serving(folder, config, engine, flags):
    if engine == "sglang":
        command, env = sglang.serve_command([*SGLANG_FLAGS, *flags], config), sglang.ENV
    else:
        command, env = serve_command(SMALL_MODEL, [*FLAGS, *flags], config), NO_KERNELS
    with (
        local_server(command, folder / "server.log", env) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        yield server.url, client


def send(client, keys, requests):
    usages = []
    for tenant, system, question in requests:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        body = {"model": SMALL_MODEL, "messages": messages, "max_tokens": 1}
        headers = {"authorization": f"Bearer {keys[tenant]}"}
        reply = client.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()
        usage = reply.json()["usage"]
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        usages.append(Usage(usage["prompt_tokens"], cached))
    return usages


def dated_template(folder):
    """The tests' template, with a longer day."""
    source = (ROOT / "tests" / "engines" / "contract" / "dated.jinja").read_text()
    (template := folder / "dated.jinja").write_text(source.replace("// 15", f"// {DAY_SECONDS}"))
    return f"--chat-template={template}"


def send_across_midnight(client, keys, requests):
    """The second half begins at the stroke of midnight, so any delay in following it counts."""
    usages, half = [], len(requests) // 2
    for part in (requests[:half], requests[half:]):
        time.sleep(DAY_SECONDS - time.time() % DAY_SECONDS)
        day = time.time() // DAY_SECONDS
        usages += send(client, keys, part)
        assert time.time() // DAY_SECONDS == day, "that took over a day; lower --requests"
    return usages


def operate(config, *arguments):
    result = prefixwall(*arguments, "--config", config)
    assert result.code == 0, result.err
    return result.out


def measure(folder, history, measured, engine, flags, midnight):
    config, usages, send_measured = folder / "prefixwall.toml", {}, send
    if midnight:
        flags, send_measured = [*flags, dated_template(folder)], send_across_midnight
    operate(config, "init")
    admin = ManagedServer(folder, TENANTS)
    keys = admin.tenant_keys
    with serving(folder, None, engine, flags) as (_, client):
        usages[STOCK] = send_measured(client, keys, measured)
    computed = sum(usage.prompt_tokens for usage in usages[STOCK])
    assert computed < CACHE_BLOCKS * BLOCK_TOKENS, "the cache would fill; lower --requests"
    with serving(folder, config, engine, flags) as (admin.url, client):
        send(client, keys, history)
        time.sleep(SETTLE_SECONDS)
        # Listed now, so that the measured requests suggest nothing that is approved.
        suggested = json.loads(operate(config, "prefixes", "list", "--json"))
        admin.purge()
        usages[ISOLATED] = send_measured(client, keys, measured)
        for entry in suggested:
            operate(config, "prefixes", "approve", entry["id"])
        time.sleep(SETTLE_SECONDS)
        admin.purge()
        usages[APPROVED] = send_measured(client, keys, measured)
    return usages, len(suggested)


def hit_rate(usages):
    return sum(each.cached_tokens for each in usages) / sum(each.prompt_tokens for each in usages)


def report(history, measured, usages, approved):
    """Prints the hit rates, and returns whether the target is met."""
    senders = {}
    for request in history:
        senders.setdefault(request.system, set()).add(request.tenant)
    common = {system for system, tenants in senders.items() if len(tenants) >= 3}
    groups = {
        "all requests": lambda request: True,
        "first senders": lambda request: request.tenant < FIRST_SENDERS,
        "new tenants": lambda request: request.tenant >= FIRST_SENDERS,
        "prompts with 3 earlier senders": lambda request: request.system in common,
        "rarer prompts": lambda request: request.system not in common,
    }
    mean = sum(usage.prompt_tokens for usage in usages[STOCK]) / len(measured)
    print(f"{len(history):,} earlier requests, {len(common)} common prompts, {approved} approvals")
    print(f"{len(measured):,} measured requests of {mean:.0f} tokens on average")
    print(f"{'Hit rate':32}{'requests':>9}", *(f"{name:>22}" for name in usages), " of stock's")
    for name, belongs in groups.items():
        if chosen := [number for number, request in enumerate(measured) if belongs(request)]:
            rates = {setup: hit_rate([each[n] for n in chosen]) for setup, each in usages.items()}
            share = f"{rates[APPROVED] / rates[STOCK]:11.1%}" if rates[STOCK] else ""
            print(f"{name:32}{len(chosen):9}", *(f"{rate:22.1%}" for rate in rates.values()), share)
    met = hit_rate(usages[APPROVED]) >= TARGET * hit_rate(usages[STOCK])
    print(f"Target for all requests, {TARGET:.0%} of stock's: {'met' if met else 'MISSED'}")
    return met


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--history", type=int, default=4000)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--midnight", action="store_true")
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    args, flags = parser.parse_known_args()
    try:
        history, measured = workload(args.data, args.history, args.requests)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    with tempfile.TemporaryDirectory() as folder:
        usages, approved = measure(
            Path(folder), history, measured, args.engine, flags, args.midnight
        )
    raise SystemExit(0 if report(history, measured, usages, approved) else 1)


if __name__ == "__main__":
    main()

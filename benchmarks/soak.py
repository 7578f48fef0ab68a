"""Memory and lost requests under long load.

python -m benchmarks.soak policy [--policy NAME]
python -m benchmarks.soak server|stock [--policy NAME] [--minutes N] [vLLM flags]
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
from scipy import stats

from prefixwall import SMALL_MODEL
from prefixwall.config.editing import set_keys
from prefixwall.config.schema import Config
from prefixwall.core.rule import PolicyName, Stamp
from prefixwall.core.settings import EngineSettings
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.lab.client import ask, new_client
from prefixwall.lab.local_server import SMALL_MODEL_FLAGS, local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer
from prefixwall.lab.strategies import chain
from prefixwall.replay.traces.model import requester_of

TENANTS = 1000
MIB = 2**20
# Growth past this, from the middle of a run to its end, is a leak.
FLAT_MIB = 8
SAMPLES = 10
# vLLM's model runner grows by itself on a CPU. This gives it a process of its own, which serves
# requests with no code of ours, so that it neither fails the check nor hides a leak.
SERVER_ENV = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
MODEL_RUNNER = "VLLM::Worker"


def growth(sizes):
    """Over the second half, by a median of slopes, which one peak or dip does not move."""
    middle = len(sizes) // 2
    return stats.theilslopes(sizes[middle:]).slope * middle


def soak_policy(policy, requests=10**6):
    config = Config.model_validate({"ledger_memory": "64MiB", "window": "10s"})
    settings = EngineSettings(os.urandom(32), os.urandom(32), policy, config.selective_settings())
    half, rng = EngineHalf(settings, 16, 1), random.Random(0)
    # Half of each opening is approved.
    stamps = [Stamp(requester_of(str(n)), 8 * 16, str(n), policy=policy) for n in range(TENANTS)]
    openings = [chain([number] * 16) for number in range(200)]
    sizes = []
    for number in range(1, requests + 1):
        tail = rng.randbytes(32 * rng.randint(1, 16))
        keys = rng.choice(openings) + [tail[at : at + 32] for at in range(0, len(tail), 32)]
        signed = half.stamper.sign(rng.choice(stamps), str(number))
        admission = half.admit(half.stamper.verify(signed, str(number)), keys, 16 * len(keys) + 1)
        half.cipher.seal_prompt(admission.placement, keys)
        half.first_output(admission, 0)
        if number % (requests // 20) == 0:
            sizes.append(psutil.Process().memory_info().rss / MIB)
            charged = half.stats().get("ledger_bytes", 0) / MIB
            print(f"{number:>9,} requests: {sizes[-1]:.0f} MiB resident, {charged:.0f} MiB charged")
    totals = half.stats()
    print({name: totals.get(name, 0) for name in ("requests", "refused_entries", "errors")})
    return not totals.get("errors") and growth(sizes) < FLAT_MIB


async def mixed_load(admin, seconds, outcomes, seed):
    rng, end = random.Random(seed), time.monotonic() + seconds
    async with new_client(admin.url) as client:
        while time.monotonic() < end:
            key = rng.choice(admin.tenant_keys)
            system = f"You are assistant {rng.randrange(20)}. " + "Be brief and be kind. " * 8
            question = " ".join(str(rng.randrange(1000)) for _ in range(rng.randint(1, 20)))
            messages = [
                {"role": "system", "content": system},
                {"role": "user", "content": question},
            ]
            body = rng.choice([{"prompt": system + question}, {"messages": messages}])
            body |= rng.choice([{}, {}, {"n": 2, "temperature": 1}, {"cache_salt": question[:9]}])
            if rng.random() < 0.2:
                leaving = asyncio.create_task(ask(client, key, max_tokens=2000, **body))
                await asyncio.wait([leaving], timeout=rng.uniform(0, 1))
                leaving.cancel()
                outcomes["disconnected"] += 1
                continue
            try:
                await ask(client, key, max_tokens=rng.randint(1, 40), **body)
                outcomes["completed"] += 1
            except Exception as error:
                outcomes[f"lost: {type(error).__name__}"] += 1


def resident_mib(parent):
    """By process. Helpers that vLLM does not name are counted with the API process."""
    sizes = Counter()
    for process in [parent, *parent.children(recursive=True)]:
        name = process.name() if process.name().startswith("VLLM::") else "API"
        sizes[name] += process.memory_info().rss / MIB
    return sizes


def soak_server(protected, policy, minutes, flags):
    outcomes, sizes, seconds = Counter(), defaultdict(list), 60 * minutes / SAMPLES

    async def one_stretch(admin, sample):
        seeds = (f"{sample} {number}" for number in range(16))
        await asyncio.gather(*(mixed_load(admin, seconds, outcomes, seed) for seed in seeds))

    with tempfile.TemporaryDirectory() as folder:
        admin = ManagedServer(Path(folder), TENANTS)
        set_keys(admin.config, policy=policy, ledger_memory="6MiB", window=3 * seconds)
        config = admin.config if protected else None
        command = serve_command(SMALL_MODEL, [*SMALL_MODEL_FLAGS, *flags], config)
        with local_server(command, Path(folder) / "log", SERVER_ENV) as server:
            admin.url, parent = server.url, psutil.Process(server.process.pid)
            for sample in range(1, SAMPLES + 1):
                asyncio.run(one_stretch(admin, sample))
                for name, size in resident_mib(parent).items():
                    sizes[name].append(size)
                resident = ", ".join(f"{name} {each[-1]:.0f}" for name, each in sizes.items())
                charged = admin.metric("prefixwall_ledger_bytes") / MIB
                print(f"{outcomes.total():>7,} requests. MiB: {resident}, ledger {charged:.1f}")
            time.sleep(5)
            names = (
                "vllm:num_requests_running",
                "vllm:num_requests_waiting",
                "prefixwall_errors_total",
            )
            left = {name: admin.metric(name) for name in names}
            print(
                dict(outcomes), left, "refused:", admin.metric("prefixwall_refused_entries_total")
            )
    flat = is_flat(sizes)
    return flat and not any(left.values()) and outcomes.keys() == {"completed", "disconnected"}


def is_flat(sizes):
    grown = 0
    for name, each in sizes.items():
        is_judged = not name.startswith(MODEL_RUNNER)
        note = "" if is_judged else " (not judged: compare with `stock`)"
        print(f"{name} grew by {growth(each):.1f} MiB in the second half{note}")
        grown += is_judged * max(growth(each), 0)
    return grown < FLAT_MIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("what", choices=["policy", "server", "stock"])
    parser.add_argument("--policy", type=PolicyName, choices=PolicyName, default="isolate")
    parser.add_argument("--minutes", type=float, default=10)
    options, flags = parser.parse_known_args()
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be above 0")
    if options.what == "policy":
        passed = soak_policy(options.policy)
    else:
        passed = soak_server(options.what == "server", options.policy, options.minutes, flags)
    sys.exit(0 if passed else "The soak failed.")

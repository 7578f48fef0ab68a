"""Measures the gateway's added latency beside the LiteLLM proxy's, and its memory under streams.

./run python -m benchmarks.gateway [latency] [streams]
"""

import asyncio
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import psutil

from prefixwall.config.editing import edit
from prefixwall.lab.local_server import LocalServer, local_server
from testbed.configs import add_key
from testbed.environments import litellm

MODEL = "gpt-6-sol"
SYSTEM = {"role": "system", "content": "You are a support assistant. " * 50}
REQUEST = {
    "model": MODEL,
    "messages": [SYSTEM, {"role": "user", "content": "Where is my order? " * 30}],
    "max_tokens": 20,
}
WARM_UP, ROUNDS = 30, 300
STREAMS, WAVES, EVENTS, PAUSE_SECONDS = 500, 4, 100, 0.1

PREFIXWALL = [sys.executable, "-m", "prefixwall"]
# As after a base install, which has neither of uvicorn's accelerators.
PLAIN_PREFIXWALL = [
    *(sys.executable, "-c"),
    "import sys; sys.modules.update(uvloop=None, httptools=None); "
    "from prefixwall.cli.main import main; main()",
]


class Bench:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(TemporaryDirectory()))
        upstream = Path(__file__).absolute().with_name("idle_upstream.py")
        self.upstream = self._start("upstream", [sys.executable, str(upstream)])

    def gateway(self, kind: str, program: list[str]) -> tuple[LocalServer, str]:
        name = f"{kind}-{len(program[-1])}"
        config = self._folder / f"{name}.toml"
        key = add_key(config, "acme")
        (self._folder / "system.json").write_text(json.dumps({"messages": [SYSTEM]}))
        with edit(config) as (document, _):
            document["publish"] = ["system.json"]
            hosted = {"relay": False} if kind == "openai" else {}
            document["upstream"] = {"key_env": "BENCH_KEY"} | hosted
        flags = ["--upstream", self.upstream.url, "--kind", kind, "--config", str(config)]
        return self._start(name, [*program, "gateway", *flags], BENCH_KEY="sk-" + "k" * 40), key

    def litellm(self) -> tuple[LocalServer, str]:
        target = {"model": f"openai/{MODEL}", "api_base": f"{self.upstream.url}/v1", "api_key": "k"}
        key, config = "sk-" + "m" * 40, self._folder / "litellm.yaml"
        settings = {
            "model_list": [{"model_name": MODEL, "litellm_params": target}],
            "general_settings": {"master_key": key},
        }
        config.write_text(json.dumps(settings))
        command = [litellm(), "--config", str(config), "--telemetry", "False"]
        quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION"}
        log, env = self._folder / "litellm.log", quiet | {"LITELLM_LOG": "ERROR"}
        started = local_server(command, log, env, health_path="/health/liveliness")
        return self._stack.enter_context(started), key

    def _start(self, name: str, command: list[str], **env: str) -> LocalServer:
        return self._stack.enter_context(local_server(command, self._folder / f"{name}.log", env))


async def timed(session: aiohttp.ClientSession, url: str, key: str, stream: bool) -> float:
    started = time.perf_counter()
    async with session.post(
        f"{url}/v1/chat/completions",
        json=REQUEST | {"stream": stream},
        headers={"authorization": f"Bearer {key}"},
    ) as reply:
        text = await reply.text()
    elapsed = time.perf_counter() - started
    if text.count("word") != REQUEST["max_tokens"]:
        sys.exit(f"{url} answered {reply.status}: {text[:300]}")
    return 1000 * elapsed


async def latency(bench: Bench) -> None:
    targets = {
        "direct": (bench.upstream, ""),
        "LiteLLM": bench.litellm(),
        "vllm": bench.gateway("vllm", PLAIN_PREFIXWALL),
        "openai, shared": bench.gateway("openai", PLAIN_PREFIXWALL),
        "vllm, with uvloop": bench.gateway("vllm", PREFIXWALL),
        "openai, shared, with uvloop": bench.gateway("openai", PREFIXWALL),
    }
    order = random.Random(0)
    async with aiohttp.ClientSession() as session:
        for stream in (False, True):
            samples: dict[str, list[float]] = defaultdict(list)
            for _ in range(WARM_UP + ROUNDS):
                for name in order.sample(list(targets), len(targets)):
                    server, key = targets[name]
                    samples[name].append(await timed(session, server.url, key, stream))
                    # Lets a proxy finish what it does after a reply, off the next one's clock.
                    await asyncio.sleep(0.005)
            cuts = {name: statistics.quantiles(samples[name][WARM_UP:], n=20) for name in targets}
            direct = cuts.pop("direct")
            print(f"\n{'Streams' if stream else 'Whole replies'}: direct {direct[9]:.2f} ms")
            for name, cut in cuts.items():
                added, tail = cut[9] - direct[9], cut[18] - direct[18]
                ratio = added / (cuts["LiteLLM"][9] - direct[9])
                print(f"  {name}: adds {added:.2f} ms (p95 {tail:.2f}), {ratio:.2f} of LiteLLM's")


async def streams(bench: Bench) -> None:
    server, key = bench.gateway("openai", PLAIN_PREFIXWALL)
    process = psutil.Process(server.process.pid)
    body = REQUEST | {"stream": True, "max_tokens": EVENTS, "pause": PAUSE_SECONDS}
    open_now = 0

    def mebibytes() -> float:
        return float(process.memory_info().rss / 2**20)

    async def read_one(session: aiohttp.ClientSession) -> bool:
        nonlocal open_now
        url, headers = f"{server.url}/v1/chat/completions", {"x-api-key": key}
        async with session.post(url, json=body, headers=headers) as reply:
            open_now += 1
            text = await reply.text()
            open_now -= 1
        return text.count("word") == EVENTS and text.endswith("[DONE]\n\n")

    print(f"\nIdle: {mebibytes():.1f} MiB")
    for wave in range(1, WAVES + 1):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            started, sizes = time.monotonic(), []
            reading = asyncio.gather(*(read_one(session) for _ in range(STREAMS)))
            while not reading.done():
                sizes += [mebibytes()] if open_now == STREAMS else []
                await asyncio.sleep(0.25)
        if not sizes:
            sys.exit(f"The {STREAMS} streams were never all open at once.")
        print(
            f"Wave {wave}: {sum(reading.result())} of {STREAMS} streams whole in "
            f"{time.monotonic() - started:.1f} s; {min(sizes):.1f} to {max(sizes):.1f} MiB "
            "while all were open"
        )


if __name__ == "__main__":
    measures = {"latency": latency, "streams": streams}
    if not set(sys.argv[1:]) <= measures.keys():
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or measures:
        with ExitStack() as servers:
            asyncio.run(measures[chosen](Bench(servers)))

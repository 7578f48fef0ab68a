"""Measures how long one tenant's large body delays another tenant's small requests.

./run python -m benchmarks.large_bodies [ours] [vllm]

ours  The default: the gateway and the server's guard, each before an application that does no work.
vllm  Stock vLLM and `prefixwall serve` side by side, without kernels, measured in alternate rounds.
      The bodies name an unknown model, so vLLM parses and validates them but tokenizes nothing.

A figure is the slowest small request while one body is served, less the median at rest.
"""

import argparse
import http.client
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn
from aiohttp import web
from starlette.responses import JSONResponse

from benchmarks import idle_upstream
from prefixwall import SMALL_MODEL
from prefixwall.config.editing import edit
from prefixwall.http.body_limits import MAX_CONTAINERS, MAX_ITEMS
from prefixwall.http.guard import Guard
from prefixwall.lab.local_server import local_server, serve_command
from testbed.configs import add_keys, load_deployment
from testbed.environments import ROOT
from testbed.guards import guard_rules
from testbed.servers import NO_KERNELS

# Just under the default `max_body`.
SIZE = 32 * 2**20 - 200
ITEMS, CONTAINERS = MAX_ITEMS - 10, MAX_CONTAINERS - 10
PAUSE_SECONDS = 0.005
ROUNDS = 7


def body(value: str, field: str = "prompt") -> bytes:
    # `priority` is dropped at the server's door, which makes it write the body anew.
    return f'{{"model":"gpt-6-sol","priority":0,"{field}":{value}}}'.encode()


def array(item: str, count: int) -> str:
    return f"[{f'{item},' * (count - 1)}{item}]"


def members(count: int) -> str:
    return "{" + ",".join(f'"{number}":0' for number in range(count)) + "}"


BODIES: dict[str, Callable[[], bytes]] = {
    "32 MiB of base64": lambda: body('"' + "QUJD" * (SIZE // 4) + '"'),
    "32 MiB of Cyrillic": lambda: body('"' + "ж" * (SIZE // 2) + '"'),
    "32 MiB of escapes": lambda: body('"' + "\\n" * (SIZE // 2) + '"'),
    "2 million token ids": lambda: body(array("12345", ITEMS)),
    "2 million keys": lambda: body(members(ITEMS), "metadata"),
    "200,000 objects": lambda: body(array('{"role":"user"}', CONTAINERS), "messages"),
    # The slowest two that are parsed on the gateway's event loop.
    "256 KiB of long integers": lambda: body(array("9" * 4000, 65)),
    "7,900 floats": lambda: body(array("1.2345678912345678e-200", 7900)),
    "over: 5 million token ids": lambda: body(array("12345", SIZE // 6)),
    "over: 11 million arrays": lambda: body(array("[]", SIZE // 3), "messages"),
}
FOR_VLLM = ["32 MiB of base64", "2 million token ids", "over: 5 million token ids"]
SMALL = body('"Hello"')


@cache
def built(name: str) -> bytes:
    return BODIES[name]()


def post(connection: http.client.HTTPConnection, path: str, key: str, content: bytes):
    """The status, and the milliseconds that it took."""
    started = time.perf_counter()
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    connection.request("POST", path, content, headers)
    reply = connection.getresponse()
    reply.read()
    return reply.status, 1000 * (time.perf_counter() - started)


def measure(title: str, url: str, path: str, keys: list[str], names: list[str], served: int):
    """`served` is the status of a body that was let through. Returns each body's added delay."""
    sender, bystander = (http.client.HTTPConnection(url.removeprefix("http://")) for _ in keys)

    def small_request() -> float:
        time.sleep(PAUSE_SECONDS)
        status, elapsed = post(bystander, path, keys[1], SMALL)
        if status != served:
            sys.exit(f"{title} answered {status} to a small request.")
        return elapsed

    delays = {}
    with closing(sender), closing(bystander), ThreadPoolExecutor(1) as background:
        at_rest = [small_request() for _ in range(50)][10:]
        usual = statistics.median(at_rest)
        print(f"\n{title}: {usual:.1f} ms at rest, {max(at_rest):.1f} at worst")
        for name in names:
            content = built(name)
            sender.close()
            bystander.close()
            sending = background.submit(post, sender, path, keys[0], content)
            samples = [small_request()]
            while not sending.done():
                samples.append(small_request())
            status, elapsed = sending.result()
            is_refused = name.startswith("over") and title != "Stock vLLM"
            if status != (413 if is_refused else served):
                sys.exit(f"{title} answered {status} to {name}.")
            delays[name] = max(samples) - usual
            print(f"  {name:26} adds {delays[name]:5.0f} ms; {status} after {elapsed:5.0f} ms")
    return delays


@contextmanager
def deployment(**upstream: object) -> Iterator[tuple[Path, list[str]]]:
    with TemporaryDirectory() as folder:
        config = Path(folder, "prefixwall.toml")
        keys = add_keys(config, ["sender", "bystander"])
        if upstream:
            with edit(config) as (document, _):
                document["upstream"] = upstream
        yield config, keys


def ours() -> None:
    myself = [sys.executable, "-m", "benchmarks.large_bodies"]
    env = {"PYTHONPATH": str(ROOT), "BENCH_KEY": "sk-" + "k" * 40}
    with deployment() as (config, keys):
        command = [*myself, "--guard", str(config)]
        with local_server(command, config.with_name("guard.log"), env) as server:
            measure("The server's guard", server.url, "/v1/responses", keys, [*BODIES], 200)
    for kind, settings in (("vllm", {}), ("openai", {"relay": False})):
        with (
            deployment(key_env="BENCH_KEY", **settings) as (config, keys),
            local_server([*myself, "--sink"], config.with_name("sink.log"), env) as sink,
        ):
            flags = ["--upstream", sink.url, "--kind", kind, "--config", str(config)]
            command = [sys.executable, "-m", "prefixwall", "gateway", *flags]
            with local_server(command, config.with_name("gateway.log"), env) as server:
                measure(f"Gateway to {kind}", server.url, "/v1/responses", keys, [*BODIES], 200)


def vllm() -> None:
    flags = ["--block-size=32", "--max-model-len=2048", "--enforce-eager", "--no-async-scheduling"]
    with deployment() as (config, keys), ExitStack() as running:
        urls = {}
        for title, used in (("Stock vLLM", None), ("prefixwall serve", config)):
            command, log = serve_command(SMALL_MODEL, flags, used), config.with_name(f"{title}.log")
            urls[title] = running.enter_context(local_server(command, log, NO_KERNELS)).url
        rounds = [
            [
                measure(title, url, "/v1/completions", keys, FOR_VLLM, 404)
                for title, url in urls.items()
            ]
            for _ in range(ROUNDS)
        ]
    print(f"\nAdded delay, as medians of {ROUNDS} rounds")
    for name in FOR_VLLM:
        stock, walled = (statistics.median(each[side][name] for each in rounds) for side in (0, 1))
        ratios = sorted(each[1][name] / each[0][name] for each in rounds)
        print(
            f"  {name:26} stock {stock:4.0f} ms, PrefixWall {walled:4.0f} ms, ratio "
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def serve_guard(config: Path, host: str, port: int) -> None:
    directory = load_deployment(config).directory
    guard = Guard(JSONResponse({}), lambda: directory, guard_rules())
    uvicorn.run(guard, host=host, port=port, lifespan="off", access_log=False)


def serve_sink(host: str, port: int) -> None:
    async def discard(request: web.Request) -> web.Response:
        async for _ in request.content.iter_any():
            pass
        return web.json_response({})

    app = web.Application()
    for path in ("/health", "/version", "/v1/models"):
        app.router.add_get(path, idle_upstream.describe)
    app.router.add_post("/v1/completions", idle_upstream.complete)
    app.router.add_post("/v1/responses", discard)
    web.run_app(app, host=host, port=port, access_log=None)


if __name__ == "__main__":
    parts = {"ours": ours, "vllm": vllm}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    # For the servers that the benchmark starts.
    for flag, kind in (("--guard", Path), ("--host", str), ("--port", int)):
        parser.add_argument(flag, type=kind, help=argparse.SUPPRESS)
    parser.add_argument("--sink", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.guard:
        serve_guard(args.guard, args.host, args.port)
    elif args.sink:
        serve_sink(args.host, args.port)
    elif set(args.parts) <= parts.keys():
        for part in args.parts or ["ours"]:
            parts[part]()
    else:
        sys.exit(__doc__)

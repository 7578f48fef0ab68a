"""What 100,000 tenants in the database cost, beside 100: python -m benchmarks.stored_tenants

It needs no engine. The two sizes take turns, so that drift hits each alike.
"""

import asyncio
import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from starlette.responses import JSONResponse

from prefixwall.config.database import database_url
from prefixwall.config.keys import digest
from prefixwall.config.reading import load_config
from prefixwall.config.schema import Config
from prefixwall.lab.local_server import free_port
from prefixwall.store.database import Database
from prefixwall.tenants.deployment import LiveDeployment
from prefixwall.tenants.directory import Directory
from testbed.gateways import HTTP, mocking, wait_for, write_config
from testbed.postgresql import running_postgresql
from testbed.stored_tenants import fill, key_of, name_of

SIZES = FEW, MANY = 100, 100_000
ROUNDS = 7
LOOKUPS = 20_000
TARGETS = {"keys add, s": 1.5, "start-up, s": 1.5}
PREFIXWALL = (sys.executable, "-m", "prefixwall")


def command(config, *arguments):
    started = time.perf_counter()
    subprocess.run([*PREFIXWALL, *arguments, "--config", config], check=True, capture_output=True)
    return time.perf_counter() - started


def status_for(url, key):
    with contextlib.suppress(httpx.TransportError):
        headers = {"authorization": f"Bearer {key}"}
        return HTTP.get(f"{url}/prefixwall/sharing", headers=headers).status_code
    return None


def one_round(config, size, upstream, number):
    figures = {"keys add, s": command(config, "keys", "add", f"new-{number}")}
    port, last = free_port(), size - 1 - number
    url, flags = f"http://127.0.0.1:{port}", ["--kind=openai", f"--port={port}"]
    started = time.perf_counter()
    gateway = subprocess.Popen(
        [*PREFIXWALL, "gateway", "--upstream", upstream, "--config", config, *flags],
        stderr=subprocess.DEVNULL,
    )
    try:
        # This tenant is on the last page that the gateway loads.
        wait_for(lambda: status_for(url, key_of(last)) == 200)
        figures["start-up, s"] = time.perf_counter() - started
        time.sleep(4)
        figures["memory, MiB"] = psutil.Process(gateway.pid).memory_info().rss / 2**20
        figures["keys revoke, confirmed, s"] = command(config, "keys", "revoke", name_of(last))
        assert status_for(url, key_of(last)) == 401
    finally:
        gateway.terminate()
        gateway.wait()
    return figures


async def microseconds(directory, keys):
    started = time.process_time()
    for key in keys:
        assert await directory.authenticate(key)
    return 1e6 * (time.process_time() - started) / len(keys)


def authentication(configs):
    lives, costs = {size: LiveDeployment(config) for size, config in configs.items()}, {}
    for live in lives.values():
        started = time.perf_counter()
        live.follow_database(has_cache=False)
        wait_for(lambda live=live: live.current.directory.stored.is_complete)
        costs.setdefault("all loaded, s", []).append([time.perf_counter() - started])
    directories = {size: live.current.directory for size, live in lives.items()}
    for size, directory in directories.items():
        all_keys = [key_of(number) for number in range(size - ROUNDS)]
        first = asyncio.run(microseconds(directory, all_keys))
        costs.setdefault("a tenant's first authentication, µs", []).append([first])
    tables = {name_of(n): {"keys": [digest(key_of(n))]} for n in range(MANY)}
    for size in SIZES:
        listed = Config.model_validate({"tenants": dict(list(tables.items())[:size])})
        directories["file", size] = Directory(listed, directories[size].secret)
    for title, name, busy in (
        ("authentication of 90 busy tenants, µs", lambda size: size, lambda size: 90),
        ("authentication of any tenant, µs", lambda size: size, lambda size: size - ROUNDS),
        ("the same from the config file, µs", lambda size: ("file", size), lambda size: size),
    ):
        costs[title] = [[], []]
        for _ in range(ROUNDS):
            for column, size in zip(costs[title], SIZES, strict=True):
                keys = [key_of(random.randrange(busy(size))) for _ in range(LOOKUPS)]
                column.append(asyncio.run(microseconds(directories[name(size)], keys)))
    for live in lives.values():
        live.close()
    return costs


def measure(urls, upstream):
    with tempfile.TemporaryDirectory() as folder:
        configs, costs = {}, {}
        for size, url in zip(SIZES, urls, strict=True):
            (Path(folder) / str(size)).mkdir()
            configs[size], _ = write_config(
                Path(folder) / str(size), {}, {"relay": False}, database=url
            )
            located = database_url(load_config(configs[size]).database, configs[size])
            with contextlib.closing(Database(located)) as database:
                fill(database, size)
        for number in range(ROUNDS):
            for column, size in enumerate(SIZES):
                for title, figure in one_round(configs[size], size, upstream, number).items():
                    costs.setdefault(title, [[], []])[column].append(figure)
        return costs | authentication(configs)


def report(kind, costs):
    met = True
    print(f"{kind:42} {FEW:>9,} {MANY:>9,}  ratio")
    for title, columns in costs.items():
        few, many = map(statistics.median, columns)
        is_missed = many / few > TARGETS.get(title, float("inf"))
        print(f"  {title:40} {few:9.2f} {many:9.2f}  {many / few:.2f}{' MISSED' * is_missed}")
        met &= not is_missed
    return met


async def answer(request, body):
    return JSONResponse({})


def main():
    with mocking(answer) as upstream, running_postgresql() as postgresql:
        kinds = {
            "SQLite": ["sqlite:///prefixwall.db"] * 2,
            "PostgreSQL": [postgresql.new_database() for _ in SIZES],
        }
        met = [report(kind, measure(urls, upstream.url)) for kind, urls in kinds.items()]
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

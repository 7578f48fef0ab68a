"""Runs the gateway and mock upstreams on loopback ports, each in a thread."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import anthropic
import httpx
import openai
import uvicorn
from starlette.requests import Request

from prefixwall.config.editing import edit
from prefixwall.config.keys import Role
from prefixwall.config.reloading import text_sha256
from prefixwall.gateway.kinds import UpstreamKind
from prefixwall.gateway.server import listen, prepare
from testbed.configs import add_key, add_keys

UPSTREAM_KEY = "sk-shared-0123456789abcdefghij"
# One for all tests, since building a client takes longer than most of them.
HTTP = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.005)


@contextlib.contextmanager
def _in_thread(server):
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: server.started or not thread.is_alive())
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


class Mock:
    """Keeps each request that it gets. `answer(request, body)` returns a Starlette response."""

    def __init__(self, answer):
        self.answer = answer
        self.requests = []
        self.url = None

    @property
    def last(self):
        return self.requests[-1]

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        request.raw = await request.body()
        is_json = request.headers.get("content-type") == "application/json"
        request.sent = json.loads(request.raw) if is_json and request.raw else {}
        self.requests.append(request)
        await (await self.answer(request, request.sent))(scope, receive, send)


@contextlib.contextmanager
def mocking(answer):
    mock = Mock(answer)
    settings = uvicorn.Config(
        mock, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=1
    )
    with _in_thread(uvicorn.Server(settings)) as mock.url:
        yield mock


def write_config(folder, tenants, upstream=None, publish=(), key=UPSTREAM_KEY, **top):
    """`tenants` maps names to their rules. Returns the config's path and their keys."""
    path = folder / "prefixwall.toml"
    keys = dict(zip(tenants, add_keys(path, list(tenants)), strict=True))
    for number, body in enumerate(publish):
        (folder / f"{number}.json").write_text(json.dumps(body))
    (folder / "upstream.key").write_text(f"{key}\n")
    with edit(path) as (document, _):
        document.update(top, publish=[f"{number}.json" for number in range(len(publish))])
        document["upstream"] = ({"key_file": "upstream.key"} if key else {}) | (upstream or {})
        for name, rules in tenants.items():
            document["tenants"][name].update(rules)
    return path, keys


@dataclass
class Running:
    url: str
    config: Path
    keys: dict

    def request(self, method, path, tenant, headers=None, **options):
        headers = {"authorization": f"Bearer {self.keys[tenant]}"} | (headers or {})
        return HTTP.request(method, self.url + path, headers=headers, **options)

    def status(self):
        return self.request("GET", "/prefixwall/status", "operator").json()

    def wait_for_config(self):
        if "operator" not in self.keys:
            self.keys["operator"] = add_key(self.config, "operator", Role.OPERATOR)
        wanted = text_sha256(self.config.read_text())
        wait_for(lambda: self.status().get("config_sha256") == wanted)

    def post(self, path, tenant, headers=None, **body):
        return self.request("POST", path, tenant, headers, json=body)


@contextlib.contextmanager
def gateway(url, kind, config, keys):
    with _in_thread(prepare(url, UpstreamKind(kind), config)) as address:
        yield Running(address, config, keys)


def openai_client(url, key, **options):
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http, **options
    )


def anthropic_client(url, key):
    http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=http)


def code_of(response):
    return response.status_code, response.json()["error"]["code"]

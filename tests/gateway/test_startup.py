"""What makes the gateway refuse to start. The mock engine here stands for faulty ones."""

from itertools import takewhile

import msgspec
import pytest
from starlette.responses import JSONResponse

from prefixwall.engines.hooked import engine_settings
from prefixwall.gateway.server import listen
from prefixwall.lab.local_server import free_port
from testbed.configs import load_deployment
from testbed.gateways import UPSTREAM_KEY, code_of, gateway, mocking, write_config
from tests.commands import prefixwall
from tests.engines.tiered_cache import Tier, TieredCache

TENANTS = {"acme": {}, "zenith": {}}


def shared_length(one, other):
    return sum(takewhile(bool, map(str.__eq__, one, other)))


class Engine:
    def __init__(self, version, salted=("/v1/completions", "/v1/chat/completions"), caches=True):
        self.version, self.salted, self.caches = version, salted, caches
        self.prompts = []

    async def __call__(self, request, body):
        path = request.url.path
        if request.headers.get("authorization") != f"Bearer {UPSTREAM_KEY}":
            return JSONResponse({}, 401)
        if path == "/prefixwall/status":
            return JSONResponse({}, 404)
        if request.method == "GET":
            return JSONResponse({"version": self.version, "data": [{"id": "m"}]})
        tokens = body.get("prompt") or str(body.get("messages") or body.get("input")).split()
        prompt = [body["cache_salt"] if path in self.salted else "", *map(str, tokens)]
        hit = max((shared_length(prompt, old) for old in self.prompts), default=0)
        self.prompts += [prompt] * self.caches
        details = {"cached_tokens": max(hit - 1, 0)}
        usage = {"prompt_tokens": len(tokens), "prompt_tokens_details": details}
        return JSONResponse({"usage": usage})


@pytest.fixture(scope="module")
def engine():
    with mocking(None) as mock:
        yield mock


def refusal(url, kind, config):
    # A port in use ends the command even if nothing else does.
    with listen("127.0.0.1", 0) as taken:
        flags = ["--kind", kind, "--config", config, "--port", taken.getsockname()[1]]
        result = prefixwall("gateway", "--upstream", url, *flags)
    assert result.code == 2
    return result.err


@pytest.mark.parametrize(
    ("kind", "fault", "expected"),
    [
        ("vllm", Engine("0.30.1"), "is vLLM 0.30, and vLLM before 0.31 has known bugs"),
        ("vllm", Engine(None), "names no release"),
        ("vllm", Engine("0.32.0", salted=()), "got a cache hit on another's prompt"),
        ("sglang", Engine("1.0.1", salted=()), "got a cache hit on another's prompt"),
        ("sglang", Engine("0.5", salted=("/v1/completions",)), "got a cache hit on another's"),
        ("vllm", Engine("0.32.0", caches=False), "cannot show isolation"),
        ("vllm", Engine("0.32.0"), "Cannot listen"),
    ],
)
def test_an_unsound_engine_is_refused(engine, tmp_path, kind, fault, expected):
    engine.answer = fault
    assert expected in refusal(engine.url, kind, write_config(tmp_path, TENANTS)[0])


class TieredEngine(Engine):
    """Renders text with a long template, and refuses a prompt that the real engine would."""

    def __init__(self, version, cache, longest_prompt, reports=True, tokens_per_word=1):
        super().__init__(version)
        self.cache, self.longest_prompt = cache, longest_prompt
        self.reports, self.tokens_per_word = reports, tokens_per_word

    async def __call__(self, request, body):
        if request.url.path == "/v1/models":
            return JSONResponse({"data": [{"id": "m", "max_model_len": self.cache.context}]})
        if request.url.path == "/server_info":
            limit = {"max_req_input_len": self.longest_prompt + 1}
            return JSONResponse({"version": self.version} | limit)
        if request.method == "GET":
            return await super().__call__(request, body)
        if not (tokens := body.get("prompt")):
            words = (body.get("input") or body["messages"][0]["content"]).split()
            tokens = ["template"] * 500 + [w for w in words for _ in range(self.tokens_per_word)]
        if len(tokens) > self.longest_prompt:
            return JSONResponse({}, 400)
        details = {"cached_tokens": await self.cache(body["cache_salt"], tokens)}
        reported = details if self.reports or "prompt" not in body else None
        return JSONResponse(
            {"usage": {"prompt_tokens": len(tokens), "prompt_tokens_details": reported}}
        )


@pytest.mark.parametrize(
    ("kind", "version", "longest_prompt", "options"),
    [
        ("vllm", "0.32.0", 4095, {}),
        ("vllm", "0.32.0", 4095, {"reports": False}),
        ("vllm", "0.32.0", 4095, {"reports": False, "tokens_per_word": 2}),
        ("sglang", "1.0.1", 4089, {}),
        ("sglang", "0.5.9", 3000, {}),
    ],
)
@pytest.mark.parametrize(("block", "chunk"), [(16, 256), (16, 2048), (2112, 2112)])
def test_a_coarse_tier_that_ignores_the_salt_is_refused(
    engine, tmp_path, kind, version, longest_prompt, options, block, chunk
):
    config, _ = write_config(tmp_path, TENANTS)
    for salted, expected in [(True, "Cannot listen"), (False, "hit on another's prompt")]:
        tiers = Tier(block, junctions_only=True), Tier(chunk, salted, junctions_only=True)
        cache = TieredCache(*tiers, context=4096)
        engine.answer = TieredEngine(version, cache, longest_prompt, **options)
        assert expected in refusal(engine.url, kind, config)


def test_a_wrong_key_or_address_is_named(engine, tmp_path):
    engine.answer = Engine("0.32.0")
    config, _ = write_config(tmp_path, TENANTS, key="sk-wrong")
    assert "refuses the gateway's key" in refusal(engine.url, "vllm", config)
    assert "Start the upstream first" in refusal(f"http://127.0.0.1:{free_port()}", "vllm", config)
    assert "must be a URL" in refusal("localhost:8000", "vllm", config)
    assert "hunter2" not in refusal("http://me:hunter2@127.0.0.1", "vllm", config)


@pytest.mark.parametrize(
    ("kind", "version", "route", "is_open"),
    [
        ("vllm", "0.31.0", "/generative_scoring", False),
        ("vllm", "0.32.0", "/generative_scoring", True),
        ("sglang", "0.5.9", "/v1/messages", False),
        ("sglang", "1.0.1", "/v1/messages", True),
        ("sglang", "1.0.1", "/v1/embeddings", False),
    ],
)
def test_the_release_decides_which_routes_open(engine, tmp_path, kind, version, route, is_open):
    engine.answer = Engine(version)
    with gateway(f"{engine.url}/v1/", kind, *write_config(tmp_path, TENANTS)) as wall:
        assert wall.post(route, "acme", input="hi").status_code == (200 if is_open else 403)


def test_sglang_gets_one_salt_and_none_of_the_clients_steering(engine, tmp_path):
    engine.answer = Engine("1.0.1")
    image = {"type": "image_url", "image_url": {"url": "data:", "content_hash": "sha256:0"}}
    steering = {"rid": "theirs", "session_params": {"id": "theirs"}, "extra_key": "x"}
    with gateway(engine.url, "sglang", *write_config(tmp_path, TENANTS)) as wall:
        header = {"x-override-rid": "theirs"}
        wall.post(
            "/v1/chat/completions", "acme", header, messages=[{"content": [image]}], **steering
        )
        assert engine.last.sent.keys() == {"messages", "cache_salt"}
        assert len(engine.last.sent["cache_salt"]) == 43
        assert b"content_hash" not in engine.last.raw
        assert "x-override-rid" not in engine.last.headers
        assert code_of(wall.post("/generate", "acme", cache_salt=[""])) == (400, "invalid_value")


SHARED = {"relay": False, "organization": "org-all"}
OWN = {"organization": "org-1"}


@pytest.mark.parametrize(
    ("upstream", "expected"),
    [
        ({}, "counts as a relay"),
        ({"relay": False, "workspace": "w"}, "workspace has no effect with --kind openai"),
        ({"relay": False, "key_file": "sk-pasted"}, "key_file: No such file"),
        (SHARED | {"accounts": {"acne": OWN}}, "no tenant has that name"),
        (SHARED | {"accounts": {"acme": {"key_file": "upstream.key"}}}, "no cache boundary"),
        (SHARED | {"accounts": {"acme": OWN, "zenith": OWN}}, "tenant acme has the same"),
        (SHARED | OWN | {"accounts": {"acme": OWN}}, "the shared account has the same"),
        ({"relay": False, "accounts": {"acme": OWN}}, "none of the tenants'"),
        (SHARED | {"accounts": {"acme": OWN | {"key_env": "sk_pasted"}}}, "no environment var"),
    ],
)
def test_a_config_that_gives_no_boundary_is_refused(engine, tmp_path, upstream, expected):
    message = refusal(engine.url, "openai", write_config(tmp_path, TENANTS, upstream)[0])
    assert expected in message
    assert "pasted" not in message


def test_a_key_in_the_config_itself_is_refused(engine, tmp_path):
    config, _ = write_config(tmp_path, TENANTS)
    config.write_text(config.read_text().replace('key_file = "upstream.key"', 'key = "sk-pasted"'))
    message = refusal(engine.url, "openai", config)
    assert "upstream.key: unknown key" in message
    assert "pasted" not in message


def test_without_a_shared_key_only_tenants_with_an_account_are_served(
    engine, tmp_path, monkeypatch
):
    engine.answer = Engine("")
    monkeypatch.setenv("ACME_KEY", UPSTREAM_KEY)
    upstream = {"relay": False, "accounts": {"acme": OWN | {"key_env": "ACME_KEY"}}}
    config, keys = write_config(tmp_path, TENANTS, upstream, key=None)
    with gateway(engine.url, "openai", config, keys) as wall:
        assert wall.request("GET", "/v1/models", "acme").is_success
        assert code_of(wall.request("GET", "/v1/models", "zenith")) == (403, "no_upstream_account")
    # `serve` may read the same file. Its engines are sent nothing of [upstream].
    assert b"ACME_KEY" not in msgspec.json.encode(engine_settings(load_deployment(config)))

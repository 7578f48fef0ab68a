"""The processes that work on large bodies: their faults, and what they get to know."""

import asyncio
import base64
import logging
import os
from pathlib import Path

import pytest
from starlette.responses import JSONResponse

from prefixwall.config.keys import digest
from prefixwall.config.secret import SECRET_VARIABLE
from prefixwall.gateway import workers
from prefixwall.gateway.salts import salt_for
from prefixwall.http import bodies
from prefixwall.http.refusals import RefusedError
from testbed.configs import load_deployment
from testbed.gateways import UPSTREAM_KEY, code_of, gateway, mocking, write_config
from tests.gateway.test_own_sglang import UPSTREAM, OwnSglang
from tests.gateway.test_routed import ACCEPTED, ROUTED, Fleet
from tests.gateway.test_startup import TENANTS, Engine

LARGE = "x" * 300_000
SECRET = "a deployment secret of more than 32 bytes"
HOSTED = {"relay": False}
UPSTREAMS = {
    "vllm": ("vllm", lambda: Engine("0.32.0"), {}),
    "sglang": ("sglang", lambda: Engine("1.0.1"), {}),
    "own server": ("vllm", OwnSglang, UPSTREAM),
    "own replicas": ("vllm", Fleet, ROUTED),
    "stock replicas": ("vllm", lambda: Fleet((False,)), {"routing": "conversation"}),
    "openai": ("openai", lambda: None, HOSTED),
    "anthropic": ("anthropic", lambda: None, HOSTED),
}


@pytest.fixture(scope="module")
def pool():
    pool = workers.Workers()
    yield pool
    pool.close()


def test_a_busy_tenant_holds_one_worker_and_no_other_tenant_waits(pool, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")

    async def scenario():
        # Opening a pipe to read blocks until it has a writer.
        jobs = [pool.run("acme", os.open, gate, os.O_RDONLY) for _ in range(8)]
        blocked = asyncio.gather(*jobs)
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(pool.run("globex", os.getpid), 60) != os.getpid()
            assert not blocked.done()
        finally:
            with gate.open("r+b", buffering=0):
                await blocked

    asyncio.run(scenario())


@pytest.mark.parametrize("job", [(os._exit, 1), (Path, "a")], ids=["dies", "returns an object"])
def test_a_worker_that_misbehaves_fails_one_request(pool, job):
    with pytest.raises(RefusedError) as refusal:
        asyncio.run(pool.run("acme", *job))

    assert refusal.value.status == 503
    assert asyncio.run(pool.run("acme", len, "abc")) == 3


def test_a_workers_errors_are_logged_and_quote_nothing(pool, caplog):
    logger = logging.getLogger("prefixwall")
    logger.addHandler(caplog.handler)
    try:
        with pytest.raises(RefusedError) as refusal:
            asyncio.run(pool.run("acme", int, "private prompt"))
    finally:
        logger.removeHandler(caplog.handler)

    assert refusal.value.status == 500
    assert "ValueError" in caplog.text
    assert "private" not in caplog.text + refusal.value.message


def environment():
    return b"\0".join(name + b"=" + value for name, value in os.environb.items())


class Tap:
    """Stands in for a worker's input, and keeps what passes."""

    def __init__(self, pipe, seen):
        self._pipe, self._seen = pipe, seen
        self.flush = pipe.flush

    def write(self, data):
        self._seen += data
        return self._pipe.write(data)


@pytest.fixture
def tapped(pool, monkeypatch):
    """All bytes sent to the gateway's workers."""
    seen, call = bytearray(), workers._Worker.call

    def call_tapped(worker, *job):
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_jobs", Tap(worker._jobs, seen))
            return call(worker, *job)

    monkeypatch.setenv(SECRET_VARIABLE, SECRET)
    monkeypatch.setattr(workers._Worker, "call", call_tapped)
    monkeypatch.setattr(workers, "pool", pool)
    return seen


def secrets_in(data, config, keys):
    """The names of those that `data` holds. Only the sender's own salt is no secret."""
    directory = load_deployment(config).directory
    secrets = {"secret": SECRET, "upstream key": UPSTREAM_KEY, "its digest": digest(UPSTREAM_KEY)}
    for name, key in keys.items():
        tenant = directory.api_keys.holder_of(key)
        secrets |= {f"{name}'s key": key, f"{name}'s digest": digest(key)}
        secrets |= {f"{name}'s identity": tenant.identity, f"{name}'s sender": tenant.sender}
        secrets[f"{name}'s namespace"] = directory.requester(tenant).namespace
    other = directory.requester(directory.listed("zenith"))
    secrets |= {"another's salt": salt_for(directory.secret, other), "a pass": "pwp1."}

    def spellings(secret):
        raw = secret.encode() if isinstance(secret, str) else secret
        return raw, raw.hex().encode(), base64.urlsafe_b64encode(raw).rstrip(b"=")

    return {name for name, each in secrets.items() if any(s in data for s in spellings(each))}


async def accept(request, body):
    return JSONResponse({}, headers=ACCEPTED)


@pytest.mark.parametrize(("kind", "upstream", "settings"), UPSTREAMS.values(), ids=UPSTREAMS)
def test_no_secret_reaches_a_worker(tapped, tmp_path, monkeypatch, kind, upstream, settings):
    config, keys = write_config(tmp_path, TENANTS, settings)
    model = "gpt-6" if kind in ("openai", "anthropic") else "m"
    path = "/v1/messages" if kind == "anthropic" else "/v1/responses"
    with mocking(upstream()) as mock, gateway(mock.url, kind, config, keys) as wall:
        mock.answer = accept
        # Nor may the gateway itself parse a body that is long, or has many parts.
        monkeypatch.setattr(bodies, "parse_body", None)
        for content in (LARGE, [[]] * 5000):
            assert wall.post(path, "acme", model=model, input=content).is_success
            assert mock.last.sent["input"] == content
        refused = wall.post(path, "acme", model=model, cache_salt=LARGE)

    assert code_of(refused) == (400, "invalid_value")
    assert LARGE.encode() in tapped
    assert not secrets_in(tapped, config, keys)


def test_a_secret_in_a_job_would_be_found(tapped, tmp_path):
    config, keys = write_config(tmp_path, TENANTS)
    directory = load_deployment(config).directory

    asyncio.run(workers.pool.run("acme", bool, (directory.secret, directory.listed("zenith"))))

    assert {"secret", "zenith's digest", "zenith's identity"} <= secrets_in(tapped, config, keys)


def test_a_workers_environment_has_no_secret(monkeypatch):
    secrets = SECRET, "postgresql://me:hunter2@127.0.0.1/db", UPSTREAM_KEY
    for name, secret in zip((SECRET_VARIABLE, "PREFIXWALL_DATABASE", "ANY"), secrets, strict=True):
        monkeypatch.setenv(name, secret)
    pool = workers.Workers()
    try:
        theirs = asyncio.run(pool.run("acme", environment))
    finally:
        pool.close()

    assert b"PYTHONPATH=" in theirs
    assert all(secret.encode() in environment() for secret in secrets)
    assert not any(secret.encode() in theirs for secret in secrets)

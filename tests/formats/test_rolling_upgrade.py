"""The changelog's order for a rolling upgrade, with real processes of release 0.1 and this one."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import tarfile

import httpx
import pytest

from testbed.environments import ROOT
from testbed.gateways import HTTP, UPSTREAM_KEY, gateway, mocking, wait_for
from tests.commands import prefixwall
from tests.gateway.test_startup import Engine

RELEASE = "d144ac3"


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip("This copy has no git history of the last release. Use a full clone.")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


class Old:
    def __init__(self, source, config):
        self._options = {"env": os.environ | {"PYTHONPATH": str(source)}, "cwd": config.parent}

    def run(self, *arguments):
        command = [sys.executable, "-m", "prefixwall", *arguments]
        return subprocess.check_output(command, text=True, **self._options).strip()

    @contextlib.contextmanager
    def gateway(self, upstream):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        flags = ["--upstream", upstream, "--host", "127.0.0.1", "--port", str(port)]
        command = [sys.executable, "-m", "prefixwall", "gateway", *flags]
        with subprocess.Popen(command, **self._options) as process:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                process.terminate()


def status(url, key):
    with contextlib.suppress(httpx.ConnectError):
        return HTTP.get(f"{url}/prefixwall/sharing", headers={"x-api-key": key}).status_code


def test_revocations_reach_both_releases_and_what_cannot_be_checked_fails(
    old_source, database_url, tmp_path
):
    config = tmp_path / "prefixwall.toml"
    old = Old(old_source, config)
    old.run("init", "--database", database_url)
    (tmp_path / "upstream.key").write_text(UPSTREAM_KEY)
    config.write_text(f'{config.read_text()}\n[upstream]\nkey_file = "upstream.key"\n')
    first, second = (old.run("keys", "add", name) for name in ("first", "second"))

    def new(*arguments):
        return prefixwall(*arguments, "--config", config)

    with mocking(Engine("0.36.0")) as upstream, old.gateway(upstream.url) as old_url:
        wait_for(lambda: status(old_url, first) == 200)
        with gateway(upstream.url, "vllm", config, {}) as wall:
            wait_for(lambda: len(new("replicas").out.splitlines()) == 2)

            def statuses(key):
                return [status(url, key) for url in (old_url, wall.url)]

            added = new("keys", "add", "third").out.strip()
            assert statuses(first) == statuses(added) == [200, 200]
            assert "every replica of this database (2)" in new("keys", "revoke", "first").err
            old.run("keys", "revoke", "second")
            assert statuses(first) == statuses(second) == [401, 401]

            # The old process may be unable to read the file, and does not say.
            new("keys", "add", "ops", "--role", "operator")
            result = new("keys", "revoke", "ops", "--role", "operator")
            assert (result.code, "older release" in result.err) == (2, True)

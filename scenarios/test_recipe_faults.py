"""The real routers, as deploy/routers/ starts them, before a stand-in for a faulty replica."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import Response

from prefixwall.http import passes
from prefixwall.http.refusals import RefusedError
from prefixwall.lab.local_server import free_port, local_server
from testbed import environments
from testbed.fleets import RECIPES
from testbed.gateways import HTTP, code_of, gateway, mocking, wait_for, write_config
from testbed.routers import SMG_HEADER
from tests.gateway.test_credential_checks import UNAVAILABLE, problems
from tests.gateway.test_routed import ROUTED, Fleet, opened

BODY = {"model": "m", "prompt": "a"}
# Many times what a router takes to give up on a replica.
OUTAGE_SECONDS = 20


class Replica(Fleet):
    def __init__(self):
        super().__init__()
        self.health, self.spent = 200, passes.SpentPasses()

    async def __call__(self, request, body):
        if request.url.path == "/health":
            return Response(status_code=self.health)
        if request.method == "POST":
            try:
                self.spent.require_fresh(opened(request))
            except RefusedError as refusal:
                return refusal.send
        return await super().__call__(request, body)


@contextlib.contextmanager
def haproxy(url):
    address = f"127.0.0.1:{free_port()}"
    env = {f"REPLICA_{n}": url.removeprefix("http://") for n in (1, 2, 3)}
    env = os.environ | env | {"ROUTER_ADDRESS": address}

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return HTTP.get(f"http://{address}/health").is_success

    with subprocess.Popen(["haproxy", "-db", "-f", RECIPES / "haproxy.cfg"], env=env) as process:
        try:
            wait_for(answers)
            yield SimpleNamespace(url=f"http://{address}")
        finally:
            process.kill()


def recipe(name, folder, url):
    if name == "haproxy":
        return haproxy(url)
    listed = {"version": 1, "workers": [{"id": "replica", "url": url, "model_id": "m"}]}
    (workers := folder / "workers.json").write_text(json.dumps(listed))
    program = environments.smg() if name == "smg" else environments.vllm_router()
    flags = ["--discovery-file", str(workers)] if name == "smg" else ["--worker-urls", url]
    flags += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    path = {"PATH": f"{Path(program).parent}:{os.environ['PATH']}"}
    ready = "/readiness" if name == "smg" else "/health"
    command = [str(RECIPES / f"{name}.sh"), *flags]
    return local_server(command, folder / "router.log", path, health_path=ready)


@pytest.fixture(scope="module", params=["haproxy", "vllm-router", "smg"])
def fleet(request, tmp_path_factory):
    folder, replica = tmp_path_factory.mktemp("recipe"), Replica()
    settings = ROUTED | ({"routing_header": SMG_HEADER} if request.param == "smg" else {})
    with (
        mocking(replica) as mock,
        recipe(request.param, folder, mock.url) as router,
        gateway(router.url, "vllm", *write_config(folder, {"acme": {}}, settings)) as wall,
    ):
        wall.wait_for_config()
        yield replica, wall


def test_a_wrong_clock_is_reported_through_the_router(fleet, monkeypatch):
    _, wall = fleet
    with monkeypatch.context() as patch:
        clock = SimpleNamespace(time=lambda: time.time() - 3600, monotonic=time.monotonic)
        patch.setattr(passes, "time", clock)
        assert code_of(wall.post("/v1/completions", "acme", **BODY)) == UNAVAILABLE
        wait_for(lambda: "3600 s behind" in problems(wall))
    wait_for(lambda: not problems(wall))


def test_requests_fail_while_no_replica_is_ready_and_work_again_after(fleet):
    replica, wall = fleet

    def status():
        return wall.post("/v1/completions", "acme", **BODY).status_code

    replica.health = 503
    time.sleep(OUTAGE_SECONDS)
    assert status() == 503
    replica.health = 200
    wait_for(lambda: status() == 200)

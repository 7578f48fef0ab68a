"""The chart's router config on real HAProxy, before stand-ins for replicas and DNS."""

import contextlib
import subprocess
import time
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import Response

from prefixwall.lab.local_server import free_port
from testbed.charts import NAMESPACE, RELEASE, Release
from testbed.cluster_dns import running_dns
from testbed.gateways import HTTP, mocking, wait_for

DNS_CACHE_SECONDS, LEAVE_SECONDS = 4, 8
NAMES = [f"{RELEASE}-replica-{n}.{RELEASE}-replica.{NAMESPACE}.svc.cluster.local" for n in range(2)]


@contextlib.contextmanager
def running_router(folder, leave_seconds):
    """Only the first replica is in DNS."""
    router = SimpleNamespace(health=200)

    async def replica(request, body):
        return Response(status_code=router.health if request.url.path == "/health" else 200)

    port, status_port = free_port(), free_port()
    router.status = lambda: HTTP.get(f"http://127.0.0.1:{port}/v1/models").status_code
    router.is_live = lambda: HTTP.get(f"http://127.0.0.1:{status_port}/health").is_success

    def serves():
        with contextlib.suppress(httpx.TransportError):
            return router.status() == 200

    with mocking(replica) as mock, running_dns() as router.dns:
        router.dns.addresses[NAMES[0]] = "127.0.0.1"
        text = Release({"replicas": {"leaveSeconds": leave_seconds}}).files("router")["haproxy.cfg"]
        for old, new in {
            "0.0.0.0:8000": f"127.0.0.1:{port}",
            "0.0.0.0:8405": f"127.0.0.1:{status_port}",
            "local:8000": f"local:{httpx.URL(mock.url).port}",
            "parse-resolv-conf": "nameserver test {}:{}".format(*router.dns.server_address),
        }.items():
            text = text.replace(old, new)
        (config := folder / "haproxy.cfg").write_text(text)
        with subprocess.Popen(["haproxy", "-db", "-f", config]) as process:
            try:
                wait_for(serves)
                yield router
            finally:
                process.kill()


def statuses_for(router, seconds):
    found, end = set(), time.monotonic() + seconds
    while time.monotonic() < end:
        found.add(router.status())
        time.sleep(0.05)
    return found


@pytest.mark.parametrize(("leave_seconds", "expected"), [(LEAVE_SECONDS, {200}), (1, {200, 503})])
def test_an_update_that_does_not_pause_leaves_no_gap(tmp_path, leave_seconds, expected):
    """The worst case: DNS drops the stopping pod at once, and is late to show the new one."""
    with running_router(tmp_path, leave_seconds) as router:
        del router.dns.addresses[NAMES[0]]
        statuses = statuses_for(router, DNS_CACHE_SECONDS)
        router.dns.addresses[NAMES[1]] = "127.0.0.1"
        assert statuses | statuses_for(router, LEAVE_SECONDS) == expected


def test_a_stopping_replica_is_dropped_before_it_stops_taking_requests(tmp_path):
    with running_router(tmp_path, LEAVE_SECONDS) as router:
        del router.dns.addresses[NAMES[0]]
        time.sleep(2 * LEAVE_SECONDS - DNS_CACHE_SECONDS)
        assert router.status() == 503


def test_the_router_outlasts_a_time_when_no_replica_is_ready(tmp_path):
    with running_router(tmp_path, LEAVE_SECONDS) as router:
        router.health = 503
        wait_for(lambda: router.status() == 503)
        assert router.is_live()
        router.health = 200
        wait_for(lambda: router.status() == 200)

"""The chart's rendered configs and command lines, run as local processes (see testbed/pods.py).

Two gateways, two HAProxy routers, two replicas of real vLLM without kernels, and one PostgreSQL.
Each gateway has a router of its own. The tests share the fleet, and the last ones take it apart.
"""

import contextlib
import json
import re
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from huggingface_hub import constants, snapshot_download

from prefixwall import SMALL_MODEL
from prefixwall.config.keys import digest
from testbed.charts import NAMESPACE, RELEASE, Release, merged
from testbed.cluster_dns import running_dns
from testbed.fixtures import OWN
from testbed.pods import Pod
from testbed.servers import BLOCK, FLAGS, NO_KERNELS, SLOW_TOKEN, fresh_text

pytestmark = pytest.mark.engine(OWN)

REACH_SECONDS = 2
# For HAProxy to look a name up again, and then to check the replica.
ROUTER_SECONDS = 5
PUBLIC = f"You answer questions about the weather. {fresh_text(64)}"
KEYS = {role: f"pw-{secrets.token_hex(32)}" for role in ("gateway", "operator", "scraper")}
LOCAL_ENV = {
    **NO_KERNELS,
    "HF_HUB_CACHE": constants.HF_HUB_CACHE,
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}


def body_with(system, question="Why?"):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"model": SMALL_MODEL, "messages": messages}


VALUES = {
    "model": SMALL_MODEL,
    "keyDigests": {role: [digest(key)] for role, key in KEYS.items()},
    "publish": {"weather": json.dumps(body_with(PUBLIC))},
    "monitoring": {"enabled": True},
    "replicas": {
        "leaveSeconds": 1,
        "args": [*FLAGS, "--no-async-scheduling", "--disable-hybrid-kv-cache-manager"],
        "env": [{"name": name, "value": value} for name, value in LOCAL_ENV.items()],
    },
}


class Fleet:
    def __init__(self, folder, database, dns, stack):
        self._folder, self.dns, self._stack = folder, dns, stack
        self.release = Release(VALUES)
        self.secret = {"secret": secrets.token_hex(32), "database": database}
        self.secret |= {f"{role}-key": KEYS[role] for role in ("gateway", "scraper")}
        self._addresses = (f"127.77.{secrets.randbelow(256)}.{host}" for host in range(1, 255))
        self.http = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
        self.routers = [self.new_pod("router", number) for number in range(2)]
        self.gateways = [self.new_pod("gateway", number) for number in range(2)]
        self.replicas = [self.new_pod("replica", number) for number in range(2)]

    def new_pod(self, component, number, release=None):
        router = (
            {f"{RELEASE}-router": self.routers[number].address} if component == "gateway" else {}
        )
        folder, address = self._folder / f"{component}-{number}", next(self._addresses)
        pod = Pod(
            release or self.release,
            *(component, folder, address, self.secret, self.dns.server_address),
            hosts=router,
            shown=[constants.HF_HUB_CACHE],
        )
        self._stack.callback(pod.kill)
        return pod

    def install(self):
        """Everything starts at once, so the gateways are there long before a replica."""
        pool = ThreadPoolExecutor()
        self._stack.callback(pool.shutdown, wait=False)
        runs = [pool.submit(pod.run) for pod in (*self.routers, *self.gateways)]
        for pod in self.replicas:
            pod.run()
        for pod in self.replicas:
            pod.wait_until_ready()
        for number in range(2):
            self.list_in_dns(number)
        for run in runs:
            run.result(60)
        for pod in (*self.routers, *self.gateways):
            pod.wait_until_ready()

    def upgrade(self, changes):
        self.release = Release(merged(VALUES, changes))
        for pod in (*self.gateways, *self.replicas):
            pod.update_config_maps(self.release)

    def dns_name(self, number):
        """The name that Kubernetes gives a ready pod of a StatefulSet."""
        service = self.release.workload("replica")["serviceName"]
        return f"{RELEASE}-replica-{number}.{service}.{NAMESPACE}.svc.cluster.local"

    def list_in_dns(self, number):
        self.dns.addresses[self.dns_name(number)] = self.replicas[number].address

    def operate(self, pod, *arguments):
        result = pod.exec("prefixwall", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def new_tenant(self):
        """Signs one up through the gateway, which is quicker than a command."""
        response = self.http.post(
            f"{self.gateways[0].url()}/prefixwall/tenants",
            headers=bearer(KEYS["operator"]),
            json={"name": f"tenant-{secrets.token_hex(4)}"},
        )
        assert response.is_success, response.text
        return response.json()["key"]

    def new_tenants(self, count):
        keys = [self.new_tenant() for _ in range(count)]
        time.sleep(REACH_SECONDS)
        return keys

    def chat(self, key, body, gateway=0):
        url = f"{self.gateways[gateway].url()}/v1/chat/completions"
        return self.http.post(url, headers=bearer(key), json=body | {"max_tokens": 1})

    def hit(self, key, body, gateway=0):
        response = self.chat(key, body, gateway)
        assert response.is_success, response.text
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] // BLOCK

    def replica_that_serves(self, key, body, gateway=0):
        """As the usage logs show it."""
        response = self.chat(key, body, gateway)
        assert response.is_success, response.text
        name = response.json()["id"]
        (number,) = eventually(lambda: [n for n in range(2) if name in self.usage_log(n)])
        return number

    def replicas_in_use(self, key):
        bodies = (body_with("Be brief.", fresh_text(12)) for _ in range(24))
        return {self.replica_that_serves(key, body, n % 2) for n, body in enumerate(bodies)}

    def state_file(self, number, name):
        return self.replicas[number].volumes["state"] / name

    def usage_log(self, number):
        return self.state_file(number, "usage.jsonl").read_text()

    def status(self, pod, key=KEYS["operator"]):
        return self.http.get(f"{pod.url()}/prefixwall/status", headers=bearer(key))

    @contextlib.contextmanager
    def slow_stream(self, key, gateway=0, tokens=60):
        """Five tokens a second. It must arrive whole, whatever the block does once it has begun."""
        url = f"{self.gateways[gateway].url()}/v1/completions"
        body = {"model": SMALL_MODEL, "prompt": [SLOW_TOKEN], "max_tokens": tokens, "stream": True}
        with self.http.stream("POST", url, headers=bearer(key), json=body) as response:
            events = filter(None, response.iter_lines())
            yield json.loads(next(events).removeprefix("data: "))["id"]
            *_, last, done = events
        assert done == "data: [DONE]"
        assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, postgresql, servers):
    servers.stop()
    # The pods cannot write to this machine's cache of models.
    snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*")
    with running_dns() as dns, contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path_factory.mktemp("chart"), postgresql.new_database(), dns, stack)
        fleet.install()
        yield fleet


def test_on_the_first_install_the_gateways_wait_and_nothing_fails(fleet):
    for gateway in fleet.gateways:
        assert "No replica answers" in gateway.log.read_text()
    for pod in (*fleet.gateways, *fleet.replicas):
        assert fleet.status(pod).json()["problems"] == []
        assert "Read-only file system" not in pod.log.read_text()
        assert "Read-only file system" in pod.exec("touch", "/file").stderr


@pytest.mark.parametrize("component", ["gateways", "replicas"])
def test_a_tenant_is_added_and_revoked_in_any_pod(fleet, component):
    pod, name = getattr(fleet, component)[1], f"acme-{component}"

    def statuses():
        time.sleep(REACH_SECONDS)
        return [fleet.chat(key, body_with("Be brief."), n).status_code for n in range(2)]

    key = fleet.operate(pod, "keys", "add", name)
    assert statuses() == [200, 200]
    eventually(lambda: f'"tenant":"{name}"' in fleet.usage_log(0) + fleet.usage_log(1))
    fleet.operate(pod, "keys", "revoke", name)
    assert statuses() == [401, 401]


@pytest.mark.parametrize("component", ["gateways", "replicas"])
def test_a_staff_key_cannot_be_added_to_one_pod_alone(fleet, component):
    pod = getattr(fleet, component)[0]
    result = pod.exec("prefixwall", "keys", "add", "ann", "--role", "operator")
    assert (result.returncode, result.stdout) == (2, "")
    assert "ann" not in fleet.operate(pod, "keys", "list").split()


def test_a_published_file_is_shared_and_other_text_is_not(fleet):
    first, *others = fleet.new_tenants(9)
    private = body_with(fresh_text(72))

    assert [fleet.hit(first, private) for _ in range(2)] == [0, 2]
    assert [fleet.hit(key, private) for key in others] == [0] * 8
    # A gateway's proof can evict it from caches this small, and each replica then misses once.
    assert [fleet.hit(key, body_with(PUBLIC)) for key in others].count(2) >= 6


def test_both_routers_send_a_conversation_to_the_same_replica(fleet):
    (key,) = fleet.new_tenants(1)
    bodies = [body_with("Be brief.", fresh_text(12)) for _ in range(24)]
    first, second = ([fleet.replica_that_serves(key, b, n) for b in bodies] for n in range(2))
    assert first == second
    assert set(first) == {0, 1}


def test_with_a_bound_on_load_one_busy_key_spills_but_not_on_the_responses_route(fleet):
    bounded = Release(merged(VALUES, {"router": {"balanceFactor": 150}}))
    fleet.routers.append(fleet.new_pod("router", 2, bounded))
    fleet.gateways.append(fleet.new_pod("gateway", 2))
    for pod in (fleet.routers[2], fleet.gateways[2]):
        pod.run()
        pod.wait_until_ready()
    (key,) = fleet.new_tenants(1)

    def replicas_under_load(gateway):
        with contextlib.ExitStack() as streams:
            names = [streams.enter_context(fleet.slow_stream(key, gateway, 25)) for _ in range(5)]
        return {n for n in range(2) for name in names if name in fleet.usage_log(n)}

    assert [len(replicas_under_load(gateway)) for gateway in (0, 2)] == [1, 2]

    body = {"model": SMALL_MODEL, "input": "Why?", "max_output_tokens": 1}
    url = f"{fleet.gateways[2].url()}/v1/responses"

    def unbounded_requests():
        page = fleet.http.get(f"{fleet.routers[2].url('status')}/metrics").text
        return int(
            re.search(r'backend_http_requests_total{proxy="stored-responses"} (\d+)', page)[1]
        )

    before = unbounded_requests()
    assert fleet.http.post(url, headers=bearer(key), json=body).is_success
    eventually(lambda: unbounded_requests() == before + 1)
    for pod in (fleet.gateways.pop(), fleet.routers[2]):
        pod.signal(signal.SIGTERM)
        pod.wait()


def test_a_purge_in_one_pod_empties_every_replica(fleet):
    (key,) = fleet.new_tenants(1)
    bodies = [body_with(fresh_text(72)) for _ in range(16)]
    assert {fleet.replica_that_serves(key, body) for body in bodies} == {0, 1}
    assert {fleet.hit(key, body) for body in bodies} == {2}

    fleet.operate(fleet.gateways[0], "purge")
    time.sleep(REACH_SECONDS)
    assert {fleet.hit(key, body) for body in bodies} == {0}


def test_the_scraper_key_reads_the_metrics(fleet):
    for pod in (*fleet.gateways, *fleet.replicas):
        url = f"{pod.url()}/metrics"
        assert fleet.http.get(url).status_code == 401
        page = fleet.http.get(url, headers=bearer(fleet.secret["scraper-key"])).text
        assert "prefixwall_config_broken 0" in page
    page = fleet.http.get(f"{fleet.routers[0].url('status')}/metrics").text
    assert 'haproxy_backend_active_servers{proxy="replicas"} 2' in page


def test_an_upgrade_replaces_a_staff_key_and_publishes_in_running_pods(fleet):
    new_key, body = f"pw-{secrets.token_hex(32)}", body_with(fresh_text(72))
    pods = (*fleet.gateways, *fleet.replicas)
    fleet.upgrade(
        {"keyDigests": {"operator": [digest(new_key)]}, "publish": {"second": json.dumps(body)}}
    )
    eventually(lambda: all(fleet.status(pod, new_key).is_success for pod in pods))
    assert {fleet.status(pod).status_code for pod in pods} == {401}

    fleet.upgrade({"publish": {"second": json.dumps(body)}})
    eventually(lambda: all(fleet.status(pod).is_success for pod in pods))
    assert [fleet.hit(key, body) for key in fleet.new_tenants(8)].count(2) >= 6


def test_a_denial_in_one_pod_ends_sharing_on_every_replica(fleet):
    body = body_with(fresh_text(72))

    def hits_of_new_tenants():
        return {fleet.hit(key, body) for key in fleet.new_tenants(16)}

    fleet.upgrade({"publish": {"third": json.dumps(body)}})
    eventually(lambda: hits_of_new_tenants() == {2})
    fleet.state_file(0, "secret.json").write_text(json.dumps(body))

    fleet.operate(fleet.replicas[0], "prefixes", "deny", "/var/lib/prefixwall/secret.json")

    assert hits_of_new_tenants() == {0}
    fleet.upgrade({})


def test_requests_are_served_while_dns_is_down(fleet):
    (key,) = fleet.new_tenants(1)
    fleet.dns.is_failing = True
    try:
        time.sleep(2 * ROUTER_SECONDS)
        assert fleet.replicas_in_use(key) == {0, 1}
    finally:
        fleet.dns.is_failing = False


def test_no_secret_is_in_the_rendered_chart_or_a_log(fleet):
    logs = (pod.log.read_text() for pod in (*fleet.gateways, *fleet.routers, *fleet.replicas))
    password = re.search(r":([^:]+)@", fleet.secret["database"])[1]
    for text in (fleet.release.text, *logs):
        assert not any(each in text for each in (fleet.secret["secret"], password, *KEYS.values()))


def test_a_replica_is_replaced_without_a_lost_request_or_usage_line(fleet):
    (key,) = fleet.new_tenants(1)
    bodies = [body_with("Be brief.", fresh_text(12)) for _ in range(24)]
    places = [fleet.replica_that_serves(key, body) for body in bodies]

    with fleet.slow_stream(key) as name:
        (number,) = eventually(lambda: [n for n in range(2) if name in fleet.usage_log(n)])
        del fleet.dns.addresses[fleet.dns_name(number)]
        time.sleep(ROUTER_SECONDS)
        fleet.replicas[number].signal(signal.SIGTERM)
        assert fleet.replicas_in_use(key) == {1 - number}
    fleet.replicas[number].wait()
    lines = fleet.usage_log(number)

    # The new pod has another address.
    fleet.replicas[number] = fleet.new_pod("replica", number)
    fleet.replicas[number].run()
    fleet.replicas[number].wait_until_ready()
    fleet.list_in_dns(number)
    time.sleep(ROUTER_SECONDS)
    assert [fleet.replica_that_serves(key, body) for body in bodies] == places
    assert fleet.usage_log(number).startswith(lines)


def test_a_replica_that_dies_is_passed_over_while_dns_still_lists_it(fleet):
    (key,) = fleet.new_tenants(1)
    fleet.replicas[0].kill()
    eventually(lambda: not fleet.replicas[0].is_ready())
    assert fleet.replicas_in_use(key) == {1}


def test_a_router_and_a_gateway_finish_their_streams_before_they_stop(fleet):
    (key,) = fleet.new_tenants(1)
    with fleet.slow_stream(key):
        fleet.routers[0].signal(signal.SIGUSR1)
        fleet.gateways[0].signal(signal.SIGTERM)
    fleet.routers[0].wait()
    fleet.gateways[0].wait()

"""Beyond one engine: an offloading tier, data parallelism, and replicas behind vllm-router."""

import contextlib
import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import psutil
import pytest

from prefixwall import SMALL_MODEL
from prefixwall.config.database import DEFAULT_DATABASE
from prefixwall.config.editing import set_keys
from prefixwall.config.keys import Role
from prefixwall.lab.local_server import free_port, local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed.configs import add_key
from testbed.environments import ROOT, vllm_router
from testbed.gateways import wait_for
from testbed.servers import BLOCK, ENV, Server, fresh_tokens, running
from tests.commands import prefixwall

pytestmark = [pytest.mark.engine("own"), pytest.mark.timeout(1200)]

# An edit or a decision must reach every API process within this time.
REACH_SECONDS = 2
FLAGS = ["--dtype=float32", "--max-model-len=256", f"--block-size={BLOCK}", "--enforce-eager"]


def test_an_offloaded_block_comes_back_for_its_owner_alone(tmp_path):
    extra = {
        "cpu_bytes_to_use": 2**29,
        "spec_name": "CopyingSpec",
        "spec_module_path": "scenarios.copying_offload",
    }
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }
    flags = [*FLAGS, "--num-gpu-blocks-override=12", "--kv-transfer-config", json.dumps(connector)]
    admin = ManagedServer(tmp_path, 6)

    with running(
        serve_command(SMALL_MODEL, flags, admin.config), admin, env={"PYTHONPATH": str(ROOT)}
    ) as server:

        def from_the_tier(key, prompt, flooder):
            for _ in range(2):
                server.hit(flooder, fresh_tokens(6))
            before = admin.metric("vllm:external_prefix_cache_hits_total")
            hit = server.hit(key, prompt)
            assert admin.metric("vllm:external_prefix_cache_hits_total") - before == hit * BLOCK
            return hit

        for policy, leaked in (("isolate", 0), ("open", 2)):
            # Otherwise the flood would not push the owner's blocks out to the tier.
            admin.configure(policy=policy, cache_hold=0)
            (owner, prober, flooder), prompt = server.tenants(3), fresh_tokens(2)
            server.hit(owner, prompt)

            assert from_the_tier(owner, prompt, flooder) == 2
            assert from_the_tier(prober, prompt, flooder) == leaked

        admin.purge()
        assert server.hit(owner, prompt) == 0


def one_for_each_api_process(server, count, stack):
    """Copies of `server`, each with one lasting connection to a different process."""
    by_process = {}
    while len(by_process) < count:
        limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
        http = stack.enter_context(httpx.Client(timeout=300, trust_env=False, limits=limits))
        stream = http.get(f"{server.url}/health").extensions["network_stream"]
        address = stream.get_extra_info("client_addr")
        (process,) = (
            child.pid
            for child in psutil.Process().children(recursive=True)
            if child.status() != psutil.STATUS_ZOMBIE
            and any(each.raddr == address for each in child.net_connections())
        )
        by_process[process] = replace(server, http=http)
    return [*by_process.values()]


@pytest.fixture(scope="class")
def api_processes(tmp_path_factory):
    """Two API processes in front of two engines. It starts with no database."""
    admin = ManagedServer(tmp_path_factory.mktemp("data-parallel"), 40)
    publisher_key = add_key(admin.config, "docs", Role.PUBLISHER)
    set_keys(admin.config, allow_fields=["data_parallel_rank"], database=None)
    command = serve_command(
        SMALL_MODEL, [*FLAGS, "--data-parallel-size=2", "--api-server-count=2"], admin.config
    )
    env = {"VLLM_CPU_OMP_THREADS_BIND": "0|1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    env |= {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "1200"}
    with running(command, admin, env=env) as server, contextlib.ExitStack() as stack:
        server.publisher_key = publisher_key
        yield one_for_each_api_process(server, 2, stack)


def configure_all(processes, **values):
    """A status speaks only for the process that gives it."""
    processes[0].admin.configure(**values)
    time.sleep(REACH_SECONDS)


def hits_on_each_rank(process, key, prompt):
    return [process.hit(key, prompt, {"x-data-parallel-rank": rank}) for rank in "01"]


class TestDataParallelEnginesBehindSeveralApiProcesses:
    def test_pins_expiry_and_forgetting_reach_both_engines(self, api_processes, tmp_path):
        server, entry, secret = api_processes[0], fresh_tokens(2), fresh_tokens(3)
        admin, (leaving, staying, newcomer) = server.admin, server.tenants(3)
        (file := tmp_path / "pinned.json").write_text(json.dumps({"prompt": entry}))
        configure_all(api_processes, database=DEFAULT_DATABASE, publish=[str(file)])

        admin.purge()
        wait_for(lambda: admin.metric("prefixwall_pinned_blocks") == 2 * 2)
        assert hits_on_each_rank(server, newcomer, entry) == [2, 2]

        for key in (leaving, staying):
            assert hits_on_each_rank(server, key, secret) == [0, 0]
        result = prefixwall("forget", admin.name_of(leaving), "--json", "--config", admin.config)
        assert result.code == 0, result.err
        assert sum(each["blocks"] for each in json.loads(result.out)["replicas"]) == 2 * 3
        assert hits_on_each_rank(server, staying, secret) == [3, 3]

        configure_all(api_processes, cache_ttl="1s")
        wait_for(lambda: admin.metric("prefixwall_expired_blocks_total") == 2 * 3)
        assert hits_on_each_rank(server, staying, secret) == [0, 0]
        configure_all(api_processes, cache_ttl=None, publish=[])
        assert admin.metric("prefixwall_pool_failed") == 0

    @pytest.mark.parametrize("database", [None, DEFAULT_DATABASE], ids=["no database", "database"])
    def test_publish_and_unpublish_reach_every_process_and_rank(
        self, api_processes, tmp_path, database
    ):
        server, prompt = api_processes[0], fresh_tokens(2)
        configure_all(api_processes, database=database)
        (file := tmp_path / "public.json").write_text(json.dumps({"prompt": prompt}))

        def newcomers_hits():
            return [hits_on_each_rank(each, *server.tenants(1), prompt) for each in api_processes]

        assert newcomers_hits() == [[0, 0], [0, 0]]
        for command, blocks in (("publish", 2), ("unpublish", 0)):
            result = prefixwall(command, file, "--url", server.url, "--key", server.publisher_key)
            assert result.code == 0, result.err
            time.sleep(REACH_SECONDS)
            assert newcomers_hits() == [[blocks, blocks], [blocks, blocks]], command

    @pytest.mark.parametrize(("policy", "leaked"), [("isolate", 0), ("open", 2)])
    def test_a_prompt_is_its_senders_through_either_process(self, api_processes, policy, leaked):
        first, second = api_processes
        configure_all(api_processes, policy=policy)
        (victim, *probers), prompt = first.tenants(3), fresh_tokens(2)

        assert hits_on_each_rank(first, victim, prompt) == [0, 0]
        assert hits_on_each_rank(second, victim, prompt) == [2, 2]
        for process, prober in zip(api_processes, probers, strict=True):
            assert hits_on_each_rank(process, prober, prompt) == [leaked, leaked]
        assert first.admin.metric("prefixwall_policy", policy=policy) == 2


def test_two_replicas_behind_a_router(tmp_path):
    admin, published = ManagedServer(tmp_path, 8), fresh_tokens(2)
    (tmp_path / "public.json").write_text(json.dumps({"prompt": published}))
    set_keys(admin.config, publish=["public.json"])
    victim, prober, *others = admin.tenant_keys

    with contextlib.ExitStack() as stack:

        def start_replica(core):
            # Each has its own copy of the files, and no other link to the rest.
            folder = tmp_path / f"replica-{core}-{time.monotonic_ns()}"
            folder.mkdir()
            for name in ("prefixwall.toml", "prefixwall.secret", "public.json"):
                shutil.copy(tmp_path / name, folder)
            command = serve_command(SMALL_MODEL, FLAGS, folder / "prefixwall.toml")
            env = ENV | {"VLLM_CPU_OMP_THREADS_BIND": str(core)}
            return stack.enter_context(local_server(command, folder / "log", env))

        def client(local):
            return Server(local.url, SMALL_MODEL, local.log, admin)

        with ThreadPoolExecutor() as pool:
            doomed, survivor = pool.map(start_replica, range(2))
        command = [
            vllm_router(),
            "--policy=round_robin",
            "--worker-urls",
            doomed.url,
            survivor.url,
        ]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        routed = client(stack.enter_context(local_server(command, tmp_path / "router.log")))

        prompt = fresh_tokens(2)
        assert [routed.hit(victim, prompt) for _ in range(4)] == [0, 0, 2, 2]
        assert [routed.hit(prober, prompt) for _ in range(2)] == [0, 0]
        assert [client(replica).hit(prober, published) for replica in (doomed, survivor)] == [2, 2]
        # The router drops credentials on this route, and the replicas then refuse it.
        assert routed.post("/v1/responses", victim, input="Hello").status_code == 401

        def stream(key):
            body = {"prompt": "Hello", "max_tokens": 100, "ignore_eos": True, "stream": True}
            request = routed.http.build_request(
                "POST",
                f"{routed.url}/v1/completions",
                json=body | {"model": SMALL_MODEL},
                headers={"authorization": f"Bearer {key}"},
            )
            return routed.http.send(request, stream=True)

        def completes(response):
            with contextlib.closing(response), contextlib.suppress(httpx.HTTPError):
                return "[DONE]" in response.read().decode()
            return False

        streams = [stream(key) for key in others[:4]]
        os.killpg(doomed.process.pid, signal.SIGKILL)
        assert sorted(map(completes, streams)) == [False, False, True, True]
        assert [routed.hit(victim, prompt) for _ in range(4)] == [2] * 4

        restarted = client(start_replica(0))
        assert restarted.hit(others[4], published) == 2
        assert restarted.hit(victim, prompt) == 0

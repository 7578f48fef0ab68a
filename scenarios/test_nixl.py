"""Prefill and decode apart with the real model, and NIXL moving its blocks over loopback TCP."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.config.keys import Role
from prefixwall.http.usage_fields import cached_tokens
from prefixwall.lab.local_server import free_port, local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer
from scenarios.fleets import walled
from testbed import environments, routers
from testbed.configs import add_key
from testbed.gateways import HTTP
from testbed.servers import BLOCK, ENV, fresh_text

pytestmark = [pytest.mark.engine("own"), pytest.mark.timeout(1200)]

FLAGS = ["--dtype=float32", "--max-model-len=256", f"--block-size={BLOCK}", "--enforce-eager"]


def test_blocks_move_between_servers_and_stay_their_tenants(tmp_path):
    admin = ManagedServer(tmp_path, 1)
    key = add_key(admin.config, "edge", Role.GATEWAY)
    nixl = {"PYTHONPATH": str(environments.nixl()), "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}

    def start(core, role):
        connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        flags = [*FLAGS, "--kv-transfer-config", json.dumps(connector)]
        own = {
            "VLLM_CPU_OMP_THREADS_BIND": str(core),
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        command = serve_command(SMALL_MODEL, flags, admin.config)
        return stack.enter_context(
            local_server(command, tmp_path / f"{role}.log", ENV | nixl | own)
        )

    def complete(tenant, body):
        reply = wall.post("/v1/completions", tenant, **body)
        assert reply.is_success, reply.text
        assert "remote_" not in reply.text
        return reply.json()

    def transferred():
        admin.url = decode.url
        return admin.metric("vllm:external_prefix_cache_hits_total")

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            prefill, decode = pool.map(start, range(2), ("kv_producer", "kv_consumer"))
        router = stack.enter_context(
            routers.prefill_decode_router(tmp_path, [prefill.url], [decode.url])
        )
        wall = stack.enter_context(walled(tmp_path, router.url, key, {"routing": "tenant"}))

        for policy, leaked in (("isolate", 0), ("open", 2 * BLOCK)):
            for server in (prefill, decode):
                admin.url = server.url
                admin.configure(policy=policy)
            body = {"model": SMALL_MODEL, "prompt": fresh_text(70), "temperature": 0}
            before = transferred()
            replies = [complete(tenant, body) for tenant in ("acme", "acme", "zenith")]

            assert list(map(cached_tokens, replies)) == [0, 2 * BLOCK, leaked]
            assert transferred() - before >= 2 * BLOCK
            headers = {"authorization": f"Bearer {admin.tenant_keys[0]}"}
            alone = HTTP.post(f"{prefill.url}/v1/completions", json=body, headers=headers).json()
            assert {each["choices"][0]["text"] for each in replies} == {alone["choices"][0]["text"]}

"""Our wheel beside an official vLLM wheel. scenarios/test_installs.py has other installs."""

import fcntl
import json
import threading

import pytest

from prefixwall.config.editing import set_keys
from prefixwall.lab.managed_server import ManagedServer
from testbed.gateways import wait_for
from testbed.official_wheel import VERSION, install_beside_vllm, own_command_line
from testbed.servers import BLOCK, fresh_text, fresh_tokens
from tests.commands import prefixwall
from tests.engines.chat_bodies import PATHS, cached

pytestmark = [pytest.mark.engine("own"), pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    return install_beside_vllm(tmp_path_factory.mktemp("dist"))


def test_installing_the_wheel_changes_none_of_vllms_packages(official):
    environment, before = official

    assert before.items() < environment.packages().items()


def test_an_own_vllm_command_line_is_protected(servers, official, tmp_path):
    admin, published = ManagedServer(tmp_path, 20), fresh_tokens(4)
    (tmp_path / "public.json").write_text(json.dumps({"prompt": published}))
    settings = 'publish = ["public.json"]\naccept_risks = ["request-templates", "kv-events"]'
    admin.config.write_text(f"{settings}\n{admin.config.read_text()}")
    flags = "--root-path=/llm", "--trust-request-chat-template", "--enable-scale-out"
    flags += ("--num-gpu-blocks-override=400",)
    # Forking saves a second import of vLLM. scripts/test-all also spawns the engine.
    forked = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"} if servers.quick else {}

    with own_command_line(official[0], admin, *flags, env=forked) as server:
        keys, prompt = server.tenants(4), fresh_tokens(6)
        assert [server.hit(key, prompt) for key in (keys[0], *keys)] == [0, 6, 0, 0, 0]
        assert server.hit(keys[0], published) == 4

        first_turn = fresh_tokens(4)
        answer = server.post(
            "/v1/completions",
            keys[0],
            prompt=first_turn,
            max_tokens=2 * BLOCK,
            return_token_ids=True,
        )
        second_turn = first_turn + answer.json()["choices"][0]["token_ids"]
        assert server.hit(keys[0], second_turn) > 0
        assert server.hit(keys[1], second_turn) == 0

        text = fresh_text(140)
        usages = [
            server.post("/v1/responses", key, input=text, max_output_tokens=1).json()["usage"]
            for key in (keys[0], keys[0], keys[1])
        ]
        hits = [usage["input_tokens_details"]["cached_tokens"] // BLOCK for usage in usages]
        assert hits == [0, 5, 0]

        for root in ("", "/llm"):
            assert server.request("GET", f"{root}/health").status_code == 200
            assert server.request("GET", f"{root}/v1/models").status_code == 401
            assert server.request("GET", f"{root}/v1/models", keys[0]).status_code == 200
            assert server.request("GET", f"{root}/metrics", keys[0]).status_code == 403
        assert server.request("GET", "/inference/v1/render_fingerprint", keys[0]).status_code == 403

        status = admin.status()
        assert (status["engine"], status["engine_version"]) == ("vllm", VERSION)
        assert status["accepted_risks"] == ["request-templates"]
        assert "Not protected: --trust-request-chat-template" in server.log.read_text()

        set_keys(admin.config, accept_risks=["request-template"])
        wait_for(lambda: len(admin.status()["problems"]) == 2)
        misspelt, withdrawn = admin.status()["problems"]
        assert '"request-template" is not the name of a risk' in misspelt
        assert '"request-templates" stays in effect until a restart' in withdrawn
        assert admin.status()["accepted_risks"] == ["request-templates"]
        set_keys(admin.config, accept_risks=["request-templates"])
        wait_for(lambda: not admin.status()["problems"])

        admin.purge()
        assert server.hit(keys[0], prompt) == 0

        (flooder,) = server.tenants(1)
        for _ in range(20):
            server.hit(flooder, fresh_tokens(30))
        assert [server.hit(keys[0], prompt), server.hit(keys[3], published)] == [6, 4]
        forgetting = prefixwall(
            "forget", admin.name_of(flooder), "--json", "--config", admin.config
        )
        assert json.loads(forgetting.out)["replicas"][0]["blocks"] > 300
        assert (
            admin.metric("prefixwall_pinned_blocks") > admin.metric("prefixwall_pool_failed") == 0
        )

        # Each of these is rendered by other code of vLLM's.
        admin.configure(policy="selective", share="preamble")
        forms = [
            *((route, {}) for route in PATHS),
            ("messages", {"thinking": {"type": "disabled"}}),
        ]
        for route, fields in forms:
            system = fresh_text(140)
            hits = [cached(server, key, route, system, text, **fields) // BLOCK for key in keys]
            assert hits[-1] == 4, (route, fields)
        shared = admin.metric("prefixwall_reused_tokens_total", source="shared")

        admin.configure(share="prompt")
        prompt = fresh_tokens(6)
        assert [server.hit(key, prompt) for key in server.tenants(3)] == [0, 6, 6]
        assert (
            admin.metric("prefixwall_reused_tokens_total", source="shared") - shared == 12 * BLOCK
        )

        admin.configure(policy="open")
        prompt = fresh_tokens(6)
        assert [server.hit(key, prompt) for key in server.tenants(2)] == [0, 6]

        # While the log is locked, as by a slow disk, its lines wait. SIGTERM must not lose them.
        admin.configure(usage_log="usage.jsonl")
        slow_disk = (tmp_path / "usage.jsonl").open("a")
        fcntl.flock(slow_disk, fcntl.LOCK_EX)
        for _ in range(3):
            server.hit(keys[0], prompt)
        threading.Timer(1.5, slow_disk.close).start()

    assert (tmp_path / "usage.jsonl").read_text().count("\n") == 3

"""The shipped LiteLLM hook and nginx recipe, with the real programs in front of the real server."""

import contextlib
import shutil
import subprocess
import time

import httpx
import pytest

from prefixwall.engines.local import free_port, local_server
from prefixwall.identity.editing import add_key
from prefixwall.identity.keys import Role
from tests.environments import ROOT, Environment
from tests.servers import BLOCK, fresh_text

HEADER = "x-prefixwall-tenant"
# LiteLLM's own keys need a database, so the scenario authenticates with this.
CUSTOM_AUTH = """
from litellm.proxy._types import UserAPIKeyAuth

async def check(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, team_id=api_key.removeprefix("sk-") or None)
"""


@pytest.fixture
def upstream(servers):
    server = servers.get("isolate")
    key = add_key(server.rig.config, "front", Role.GATEWAY)
    server.rig.wait_for_config()
    return server, key


def hit(url, model, key, text, sent=(), /, **body):
    response = httpx.post(
        f"{url}/v1/chat/completions",
        headers=[("authorization", f"Bearer {key}"), *sent],
        json={"model": model, "messages": [{"role": "system", "content": text}], "max_tokens": 1}
        | body,
        timeout=120,
    )
    if not response.is_success:
        return None
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] // BLOCK


@pytest.mark.parametrize("hooked", [True, False])
def test_litellm(upstream, tmp_path, hooked):
    server, key = upstream
    litellm = Environment.cached("litellm-1.108.0", "litellm[proxy]==1.108.0")
    shutil.copytree(ROOT / "deploy" / "litellm", tmp_path, dirs_exist_ok=True)
    (tmp_path / "auth.py").write_text(CUSTOM_AUTH)
    config = (tmp_path / "config.yaml").read_text()
    if not hooked:
        config = config.replace("callbacks: prefixwall_hook.hook", "")
    settings = (
        "general_settings:\n  custom_auth: auth.check\n  forward_client_headers_to_llm_api: true\n"
    )
    (tmp_path / "config.yaml").write_text(config + settings)
    env = {"PREFIXWALL_URL": f"{server.url}/v1", "PREFIXWALL_GATEWAY_KEY": key}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": f"sk-{key}"}
    command = [litellm.program("litellm"), "--config", "config.yaml"]
    forged = {HEADER: "team:acme"}

    with local_server(command, tmp_path / "log", env, health_path="/health/liveliness") as proxy:

        def probe(key, sent=(), /, **body):
            """The hit on a new prompt that acme has just sent."""
            text = fresh_text(40)
            own = {} if hooked else {"extra_headers": forged}
            assert hit(proxy.url, "shared-model", "sk-acme", text, **own) == 0
            return hit(proxy.url, "shared-model", key, text, sent, **body)

        failing = {"mock_testing_fallbacks": True, "extra_headers": {HEADER: "team:globex"}}
        fallback = [{"model": "shared-model", "extra_headers": forged}]
        forgeries = [
            probe("sk-globex", list(forged.items())),
            probe("sk-globex", [(HEADER.upper(), "team:acme")]),
            probe("sk-globex", extra_headers=forged),
            probe("sk-globex", headers=forged),
            probe("sk-globex", default_headers=forged),
            probe("sk-globex", extra_body={"extra_headers": forged}),
            probe("sk-globex", fallbacks=fallback, **failing),
        ]
        if hooked:
            assert (probe("sk-acme"), probe("sk-globex")) == (1, 0)
        assert any(forgeries) != hooked, forgeries


def test_nginx(upstream, tmp_path):
    server, key = upstream
    program = shutil.which("nginx")
    assert program, "install nginx first"
    url = f"http://127.0.0.1:{free_port()}"
    recipe = (ROOT / "deploy" / "nginx.conf").read_text().replace("GATEWAY-KEY", key)
    recipe = recipe.replace("http://127.0.0.1:8000", server.url)
    recipe = recipe.replace("127.0.0.1:8080", url.removeprefix("http://"))
    folders = "".join(
        f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}\n"
        f"http {{ access_log off; {folders}\n{recipe}}}"
    )
    with contextlib.ExitStack() as stack:
        nginx = stack.enter_context(
            subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
        )
        stack.callback(nginx.terminate)
        time.sleep(1)
        text, forged = fresh_text(40), [(HEADER, "acme"), (HEADER, "acme")]

        assert [hit(url, server.model, "KEY-OF-ACME", text) for _ in range(2)] == [0, 1]
        assert hit(url, server.model, "KEY-OF-GLOBEX", text, forged) == 0
        assert hit(url, server.model, "unknown", text, forged) is None
        # The twin: past nginx, the header does name the tenant.
        assert hit(server.url, server.model, key, text, forged[:1]) == 1

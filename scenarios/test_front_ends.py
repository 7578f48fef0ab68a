"""The shipped LiteLLM hook and nginx recipe, with the real programs in front of the real server."""

import contextlib
import os
import shutil
import subprocess

import httpx
import pytest
from starlette.responses import JSONResponse

from prefixwall.config.keys import Role
from prefixwall.lab.local_server import free_port, local_server
from testbed.configs import add_key
from testbed.environments import ROOT, litellm
from testbed.gateways import HTTP, gateway, mocking, wait_for, write_config
from testbed.routers import haproxy
from testbed.servers import BLOCK, fresh_text

pytestmark = pytest.mark.engine("isolate")

LITELLM = os.environ.get("TEST_LITELLM_VERSION", "1.114.2")
HEADER = "x-prefixwall-tenant"
FORGED = {HEADER: "team:acme", "x-prefixwall-scope": "full", "x-prefixwall-yet-unknown": "1"}
GATEWAY_KEY = "pw-the-gateway-key"
# LiteLLM's own keys need a database, so the scenario authenticates with this.
CUSTOM_AUTH = """
from litellm.proxy._types import UserAPIKeyAuth

async def check(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, team_id=api_key.removeprefix("sk-") or None)
"""


@pytest.fixture
def upstream(server):
    key = add_key(server.admin.config, "front", Role.GATEWAY)
    server.admin.wait_for_config()
    return server, key


def hit(url, model, key, text, sent=(), path="/v1/chat/completions", /, **body):
    response = httpx.post(
        url + path,
        headers=[("authorization", f"Bearer {key}"), *sent],
        json={"model": model, "messages": [{"role": "system", "content": text}], "max_tokens": 1}
        | body,
        timeout=120,
    )
    if not response.is_success:
        return None
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] // BLOCK


@pytest.fixture
def recorder():
    """Stands where the server would, to show exactly which headers arrive."""

    async def answer(request, body):
        message = {"role": "assistant", "content": "a"}
        choice = {"index": 0, "text": "a", "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        reply = {"choices": [choice], "data": [{"index": 0, "embedding": [1.0]}]}
        if "/responses" in request.url.path:
            usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
            reply = {"object": "response", "created_at": 1, "status": "completed", "output": []}
        return JSONResponse({"id": "resp_1", "model": "m", "usage": usage} | reply)

    with mocking(answer) as mock:
        yield mock


def trusted_headers(request):
    return [pair for pair in request.headers.items() if "prefixwall" in pair[0]]


def running_litellm(folder, url, key, recipe, more_models=""):
    """`recipe` is "shipped", or a twin: "key in config" is the earlier recipe."""
    shutil.copytree(ROOT / "deploy" / "litellm", folder, dirs_exist_ok=True)
    (folder / "auth.py").write_text(CUSTOM_AUTH)
    config = (folder / "config.yaml").read_text()
    if recipe != "shipped":
        config = config.replace("set-by-the-hook", "os.environ/PREFIXWALL_GATEWAY_KEY")
        with (folder / "prefixwall_hook.py").open("a") as hook:
            hook.write("del NameTheTenant.async_pre_call_deployment_hook\n")
    if recipe == "no hook":
        config = config.replace("callbacks: prefixwall_hook.hook", "")
    config = config.replace("model_list:\n", f"model_list:\n{more_models}")
    settings = (
        "general_settings:\n  custom_auth: auth.check\n  forward_client_headers_to_llm_api: true\n"
    )
    (folder / "config.yaml").write_text(config + settings)
    env = {"PREFIXWALL_URL": f"{url}/v1", "PREFIXWALL_GATEWAY_KEY": key}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": "sk-master"}
    command = [litellm(LITELLM), "--config", "config.yaml", "--telemetry", "False"]
    return local_server(command, folder / "log", env, health_path="/health/liveliness")


@pytest.mark.parametrize("recipe", ["shipped", "key in config", "no hook"])
def test_litellm(upstream, tmp_path, recipe):
    server, key = upstream
    forged, hooked = {HEADER: "team:acme"}, recipe != "no hook"

    with running_litellm(tmp_path, server.url, key, recipe) as proxy:

        def probe(key, sent=(), path="/v1/chat/completions", /, **body):
            """The hit on a new prompt that acme has just sent."""
            text = fresh_text(40)
            own = {} if hooked else {"extra_headers": forged}
            assert hit(proxy.url, "shared-model", "sk-acme", text, **own) == 0
            return hit(proxy.url, "shared-model", key, text, sent, path, **body)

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
        passed = probe("sk-globex", [(f"x-pass-{HEADER}", "team:acme")], "/vllm/chat/completions")
        if hooked:
            assert (probe("sk-acme"), probe("sk-globex")) == (1, 0)
        assert any(forgeries) != hooked, forgeries
        assert passed == (None if recipe == "shipped" else 1)


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
SERVED = {
    "/v1/chat/completions": CHAT,
    "/openai/deployments/shared-model/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/v1beta/models/shared-model:generateContent": {"contents": [{"parts": [{"text": "Hi"}]}]},
}
# The second of these runs the pre-call hook, and then adds the client's headers all the same.
PASSED_THROUGH = {"/vllm/chat/completions": CHAT, "/bedrock/model/shared-model/invoke": CHAT}
WITHOUT_TENANT = {
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
    "/v1/moderations": {"input": "Hi"},
}


@pytest.mark.parametrize("recipe", ["shipped", "key in config"])
def test_litellm_sends_the_key_only_with_the_true_tenant(recorder, tmp_path, recipe):
    # Another provider in the same LiteLLM must keep its own key, and never get ours.
    other = (
        "  - model_name: other\n"
        f"    litellm_params: {{model: hosted_vllm/m, api_base: {recorder.url}/x, api_key: k}}\n"
    )
    headers = {"authorization": "Bearer sk-globex"} | FORGED
    headers |= {f"x-pass-{name}": value for name, value in FORGED.items()}
    fields = dict.fromkeys(("extra_headers", "headers", "default_headers"), FORGED)
    honest = [(f"Bearer {GATEWAY_KEY}", [(HEADER, "team:globex")])]

    with running_litellm(tmp_path, recorder.url, GATEWAY_KEY, recipe, other) as proxy:

        def arrivals(path, body, model="shared-model"):
            recorder.requests.clear()
            reply = HTTP.post(
                proxy.url + path, headers=headers, json={"model": model} | body | fields
            )
            assert GATEWAY_KEY not in f"{reply.headers} {reply.text}"
            return [(r.headers["authorization"], trusted_headers(r)) for r in recorder.requests]

        for path, body in SERVED.items():
            assert arrivals(path, body) == honest, path
        assert arrivals("/v1/chat/completions", CHAT, "other")[0][0] == "Bearer k"

        for path, body in (PASSED_THROUGH | WITHOUT_TENANT).items():
            arrived = arrivals(path, body)
            if recipe == "shipped":
                assert not arrived, path
            else:
                key, sent = arrived[0]
                assert key == f"Bearer {GATEWAY_KEY}"
                assert dict(sent) == (FORGED if path in PASSED_THROUGH else {}), path
    assert GATEWAY_KEY not in proxy.log.read_text()


@contextlib.contextmanager
def running_nginx(folder, upstream_url, key, without=""):
    program = shutil.which("nginx")
    assert program, "install nginx first"
    url = f"http://127.0.0.1:{free_port()}"
    recipe = (ROOT / "deploy" / "nginx.conf").read_text().replace("GATEWAY-KEY", key)
    recipe = recipe.replace("http://127.0.0.1:8000", upstream_url).replace(without, "")
    recipe = recipe.replace("127.0.0.1:8080", url.removeprefix("http://"))
    folders = "".join(
        f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}\n"
        f"http {{ access_log off; {folders}\n{recipe}}}"
    )
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            # nginx writes this file once it listens.
            wait_for((folder / "pid").exists)
            yield url
        finally:
            nginx.terminate()


def test_nginx(upstream, tmp_path):
    server, key = upstream
    with running_nginx(tmp_path, server.url, key) as url:
        text, forged = fresh_text(40), [(HEADER, "acme"), (HEADER, "acme")]

        assert [hit(url, server.model, "KEY-OF-ACME", text) for _ in range(2)] == [0, 1]
        assert hit(url, server.model, "KEY-OF-GLOBEX", text, forged) == 0
        assert hit(url, server.model, "unknown", text, forged) is None
        # A scope that reached the server would move acme to another cache.
        scope = [("X-PrefixWall-Scope", f"full {'a' * 43} {'b' * 43}")]
        assert hit(url, server.model, "KEY-OF-ACME", text, scope) == 1
        # The twins: past nginx, the headers do name the tenant and its scope.
        assert hit(server.url, server.model, key, text, forged[:1]) == 1
        assert hit(server.url, server.model, key, text, forged[:1] + scope) == 0


def test_nginx_before_the_gateway_and_a_router(upstream, tmp_path):
    """The hops of docs/rollout.md. Each has a key of its own, and the tenant and user arrive."""
    server, replicas_key = upstream
    config, _ = write_config(tmp_path, {}, {"routing": "conversation"}, key=replicas_key)
    proxys_key, text = add_key(config, "nginx", Role.GATEWAY), fresh_text(40)
    with (
        haproxy(tmp_path, [server.url]) as router,
        gateway(router.url, "vllm", config, {}) as edge,
        running_nginx(tmp_path, edge.url, proxys_key) as url,
    ):

        def as_user(user):
            said = [{"role": "user", "content": text}]
            return hit(url, server.model, "KEY-OF-ACME", "", messages=said, user=user)

        assert [hit(url, server.model, "KEY-OF-ACME", text) for _ in range(2)] == [0, 1]
        assert hit(url, server.model, "KEY-OF-GLOBEX", text, [(HEADER, "acme")]) == 0
        assert [as_user(user) for user in ("ann", "ann", "bob")] == [0, 2, 0]
        assert hit(edge.url, server.model, replicas_key, text, [(HEADER, "acme")]) is None
        assert hit(router.url, server.model, proxys_key, text, [(HEADER, "acme")]) is None


@pytest.mark.engine("stock")
def test_nginx_before_a_stock_replica_is_served_and_unprotected(server, tmp_path):
    """As while docs/rollout.md tries one replica, and after it has rolled back."""
    text, keys = fresh_text(40), ("KEY-OF-ACME", "KEY-OF-GLOBEX", "unknown")
    with running_nginx(tmp_path, server.url, GATEWAY_KEY) as url:
        assert [hit(url, server.model, key, text) for key in keys] == [0, 1, None]


@pytest.mark.parametrize("without", ["", "proxy_pass_request_headers off;"])
def test_nginx_forwards_none_of_a_clients_prefixwall_headers(recorder, tmp_path, without):
    headers = {"authorization": "Bearer KEY-OF-GLOBEX", "content-type": "application/json"}
    with running_nginx(tmp_path, recorder.url, GATEWAY_KEY, without) as url:
        chunked = iter([b'{"prompt":', b' "Hi"}'])
        HTTP.post(f"{url}/v1/completions", headers=headers | FORGED, content=chunked)

    assert recorder.last.sent == {"prompt": "Hi"}
    assert dict(trusted_headers(recorder.last)) == (FORGED if without else {}) | {HEADER: "globex"}

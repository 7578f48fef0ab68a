"""Adapters have owners: on each real engine with a tiny model, and through the gateway."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from prefixwall.config.editing import add_key, set_keys
from prefixwall.config.keys import Role
from prefixwall.engines.vllm.check import review
from prefixwall.http.usage_fields import cached_tokens
from prefixwall.lab.local_server import serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed import sglang
from testbed.fixtures import SGLANG_IS_SLOW
from testbed.gateways import gateway, write_config
from testbed.servers import BLOCK, SGLANG, VLLM, Server, fresh_tokens, running
from testbed.warm_start import ONE_THREAD, WarmProcess

pytestmark = pytest.mark.engine("own")

OWN, UNKNOWN, PUBLIC, ORPHAN = "tenant-0/sql", "tenant-0/xyz", "helper", "orphan"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
ROUTES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1, "store": False},
    "/invocations": CHAT,
    "/tokenize": {"prompt": "Hi"},
}
_slow = pytest.mark.skipif(os.environ.get("TEST_ALL_SGLANG") != "1", reason=SGLANG_IS_SLOW)


class Site(NamedTuple):
    server: Server
    folder: Path

    def named(self, adapter):
        return f"base:{adapter}" if self.server.engine == SGLANG else adapter

    def ways_to_ask(self, adapter):
        """Each route, with each field or spelling that can name an adapter."""
        ways = [(path, body | {"model": self.named(adapter)}) for path, body in ROUTES.items()]
        if self.server.engine == VLLM:
            return [*ways, ("/v1/chat/completions", CHAT | {"model": adapter, "stream": True})]
        native = {"sampling_params": {"max_new_tokens": 1}}
        return [
            *ways,
            ("/v1/responses", ROUTES["/v1/responses"] | {"model": adapter}),
            ("/v1/chat/completions", CHAT | {"model": f"any: {adapter} "}),
            ("/v1/chat/completions", CHAT | {"model": "base", "lora_path": adapter}),
            ("/generate", native | {"text": "Hi", "lora_path": adapter, "stream": True}),
            ("/generate", native | {"text": ["Hi", "Ho"], "lora_path": [None, adapter]}),
        ]

    def answers(self, send, adapter):
        """What a tenant sees, less the name that it sent."""
        replies = [send("POST", path, json=body) for path, body in self.ways_to_ask(adapter)]
        replies.append(send("GET", f"/v1/models/{adapter}"))
        return [
            (each.status_code, "" if _has_output(each) else _plain(each.text, adapter))
            for each in replies
        ]

    def load(self, name, seed, **fields):
        from testbed import tiny_models

        shutil.rmtree(path := self.folder / name.replace("/", "-"), ignore_errors=True)
        self.operate("load", name, lora_path=tiny_models.write_adapter(path, seed), **fields)

    def operate(self, verb, name, **fields):
        route = f"{'/v1' * (self.server.engine == VLLM)}/{verb}_lora_adapter"
        key, body = self.server.admin.operator_key, {"lora_name": name, **fields}
        self.server.request("POST", route, key, json=body).raise_for_status()

    def as_tenant(self, number):
        key = self.server.admin.tenant_keys[number]
        return lambda method, path, **options: self.server.request(method, path, key, **options)

    def hit(self, adapter, prompt):
        body = {"model": self.named(adapter), "prompt": prompt, "max_tokens": 1}
        reply = self.as_tenant(0)("POST", "/v1/completions", json=body).raise_for_status()
        return (cached_tokens(reply.json()) or 0) // BLOCK


def _has_output(reply):
    return reply.is_success and '"error":{' not in reply.text.replace(" ", "")


def _plain(text, adapter):
    return re.sub(r"[0-9a-f]{24,}", "ID", text.replace(adapter, "NAME"))


def can_use(site, send, adapter):
    body = ROUTES["/v1/completions"] | {"model": site.named(adapter)}
    return send("POST", "/v1/completions", json=body).is_success


def listed(send):
    return {card["id"]: card["root"] for card in send("GET", "/v1/models").json()["data"]}


def start(engine, folder, protected):
    # Here, so that collecting the tests does not import torch.
    from testbed import tiny_models

    model = tiny_models.write_model(folder / "model", tiny_models.full_attention())
    adapters = [
        f"{name}={tiny_models.write_adapter(folder / name.replace('/', '-'), seed)}"
        for seed, name in enumerate((OWN, PUBLIC, ORPHAN))
    ]
    admin = ManagedServer(folder, 2)
    set_keys(admin.config, public_adapters=[PUBLIC])
    config, flags = (
        admin.config if protected else None,
        ["--served-model-name=base", "--enable-lora"],
    )
    if engine == SGLANG:
        flags += ["--admin-api-key=any", "--lora-backend=torch_native", "--lora-paths", *adapters]
        env = sglang.ENV | ONE_THREAD | {"TEST_WITHOUT_PINNED_MEMORY": "1"}
        return running(
            sglang.forking(sglang.serve_command(flags, config, model)), admin, "base", env
        )
    flags += ["--dtype=float32", "--max-model-len=512", f"--block-size={BLOCK}", "--enforce-eager"]
    flags += ["--num-gpu-blocks-override=200", "--max-cpu-loras=8", "--lora-modules", *adapters]
    env = {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_LORA_RESOLVER_CACHE_DIR": str(folder),
        "VLLM_PLUGINS": "prefixwall,lora_filesystem_resolver",
    }
    command = serve_command(model, flags, config)
    return running(command, admin, "base", env, start_process=WarmProcess)


@pytest.fixture(scope="class", params=[VLLM, pytest.param(SGLANG, marks=_slow)])
def site(request, tmp_path_factory, servers):
    servers.stop()
    folder = tmp_path_factory.mktemp("adapters")
    with start(request.param, folder, request.cls is TestProtected) as server:
        server.engine = request.param
        yield Site(server, folder)


@contextlib.contextmanager
def behind_gateway(site, folder, tenants, key=None, **top):
    config, keys = write_config(folder, tenants, key=key, **top)
    with gateway(site.server.url, site.server.engine, config, keys) as wall:
        yield {
            name: lambda method, path, name=name, **kw: wall.request(method, path, name, **kw)
            for name in tenants
        }


def assert_only_its_owner_finds_it(site, owner, stranger):
    assert listed(owner) == {name: name for name in ("base", OWN, PUBLIC)}
    assert listed(stranger) == {name: name for name in ("base", PUBLIC)}
    assert [can_use(site, owner, name) for name in (OWN, PUBLIC, ORPHAN)] == [True, True, False]
    assert [can_use(site, stranger, name) for name in (OWN, PUBLIC)] == [False, True]
    seen = site.answers(stranger, OWN)
    assert seen == site.answers(stranger, UNKNOWN)
    assert not re.search(f"{ORPHAN}|{site.folder}", str([seen, site.answers(owner, UNKNOWN)]))


def test_check_names_the_adapters_that_nobody_can_use(tmp_path):
    config = ManagedServer(tmp_path, 1).config
    flags = ["--enable-lora", "--lora-modules", f"{OWN}=/a", f"{ORPHAN}=/b"]
    [text] = [each.text for each in review(config, flags, False) if "LoRA" in each.subject]
    assert f"No tenant can use '{ORPHAN}'. Name an adapter" in text


class TestStock:
    def test_anyone_lists_and_runs_an_adapter_and_sees_its_path(self, site):
        stranger = site.as_tenant(1)
        assert str(site.folder) in listed(stranger)[OWN]
        assert can_use(site, stranger, OWN)
        assert site.answers(stranger, OWN) != site.answers(stranger, UNKNOWN)

    def test_the_gateway_gives_it_an_owner(self, site, tmp_path, caplog):
        tenants = {"tenant-0": {}, "tenant-1": {}}
        with behind_gateway(site, tmp_path, tenants, public_adapters=[PUBLIC]) as send:
            assert_only_its_owner_finds_it(site, *send.values())
        assert f"No tenant can use '{ORPHAN}'." in caplog.text

    def test_a_content_part_chooses_an_adapter_unless_the_gateway_is_there(self, site, tmp_path):
        if site.server.engine != VLLM:
            pytest.skip("only vLLM reads adapters' names there")

        def model_that_answers(send):
            part = {"type": OWN, "uuid": "x", "tool_reference": "", "name": "Hi"}
            body = CHAT | {"model": "base", "messages": [{"role": "user", "content": [part]}]}
            return send("POST", "/v1/chat/completions", json=body).json().get("model")

        assert model_that_answers(site.as_tenant(1)) == OWN
        with behind_gateway(site, tmp_path, {"tenant-1": {}}) as send:
            assert model_that_answers(send["tenant-1"]) is None

    def test_new_weights_hit_the_old_blocks(self, site):
        if site.server.engine != VLLM:
            pytest.skip("SGLang has this fault only across a restart")
        assert [site.hit(OWN, prompt := fresh_tokens(2)), site.hit(OWN, prompt)] == [0, 2]
        site.load(OWN, seed=7, load_inplace=True)
        assert site.hit(OWN, prompt) == 2


class TestProtected:
    def test_only_its_owner_finds_an_adapter(self, site):
        assert_only_its_owner_finds_it(site, site.as_tenant(0), site.as_tenant(1))

    def test_start_up_names_the_adapter_that_nobody_can_use(self, site):
        assert f"No tenant can use '{ORPHAN}'. Name an adapter" in site.server.log.read_text()

    def test_a_proxys_tenants_own_adapters_too(self, site):
        key = add_key(site.server.admin.config, "proxy", Role.GATEWAY)
        site.server.admin.wait_for_config()

        def named(tenant):
            headers = {"x-prefixwall-tenant": tenant} if tenant else {}
            return lambda method, path, **kw: site.server.request(method, path, key, headers, **kw)

        assert_only_its_owner_finds_it(site, named("tenant-0"), named("unlisted"))
        assert [*listed(named(None))] == ["base", PUBLIC]

    def test_a_gateway_can_narrow_and_with_our_secret_has_the_last_word(self, site, tmp_path):
        key = add_key(site.server.admin.config, "proxy", Role.GATEWAY)
        site.server.admin.wait_for_config()
        tenants = {"member": {"group": "g", "adapters": [OWN]}, "tenant-0": {"adapters": []}}
        with behind_gateway(site, tmp_path, tenants, key) as send:
            assert [can_use(site, each, OWN) for each in send.values()] == [False, False]
        (same := tmp_path / "same").mkdir()
        shutil.copy(site.folder / "prefixwall.secret", same)
        with behind_gateway(site, same, tenants, key) as send:
            assert_only_its_owner_finds_it(site, *send.values())
        # The server would give it to the tenant of that name.
        (third := tmp_path / "third").mkdir()
        tenants = {"other": {"adapters": [OWN]}, "tenant-0": {}}
        with behind_gateway(site, third, tenants, key) as send:
            assert not can_use(site, send["tenant-0"], OWN)

    def test_an_edit_takes_an_adapter_away(self, site):
        admin, owner = site.server.admin, site.as_tenant(0)
        admin.set_tenants(admin.tenant_keys[:1], adapters=[])
        assert not can_use(site, owner, OWN)
        admin.set_tenants(admin.tenant_keys[:1], adapters=["{tenant}/*"])
        assert can_use(site, owner, OWN)

    def test_one_that_is_loaded_while_serving_has_an_owner(self, site):
        site.load("tenant-1/late", seed=5)
        assert [can_use(site, site.as_tenant(n), "tenant-1/late") for n in (0, 1)] == [False, True]
        assert "tenant-1/late" not in listed(site.as_tenant(0))
        site.operate("unload", "tenant-1/late")

    def test_a_name_cannot_lead_a_resolver_into_another_folder(self, site):
        (site.folder / "tenant-1").mkdir()
        config = site.folder / ORPHAN / "adapter_config.json"
        base = f'{{"base_model_name_or_path": "{site.folder / "model"}", '
        config.write_text(config.read_text().replace("{", base, 1))
        shutil.copytree(config.parent, site.folder / "tenant-1" / "found")
        send = site.as_tenant(1)
        assert can_use(site, send, "tenant-1/found") == (site.server.engine == VLLM)
        assert not can_use(site, send, f"tenant-1/../{ORPHAN}")

    def test_new_weights_under_an_old_name_and_path_hit_no_old_block(self, site):
        prompt = fresh_tokens(2)
        assert [site.hit(OWN, prompt), site.hit(OWN, prompt)] == [0, 2]
        if site.server.engine == VLLM:
            site.load(OWN, seed=7, load_inplace=True)
            assert [site.hit(OWN, prompt), site.hit(OWN, prompt)] == [0, 2]
        site.operate("unload", OWN)
        site.load(OWN, seed=8)
        assert [site.hit(OWN, prompt), site.hit(OWN, prompt)] == [0, 2]

    def test_files_that_vllm_may_read_again_at_any_moment_get_no_reuse(self, site):
        (site.folder / PUBLIC / "adapter_model.safetensors").touch()
        hits = [site.hit(PUBLIC, prompt := fresh_tokens(2)), site.hit(PUBLIC, prompt)]
        assert hits == [0, 0 if site.server.engine == VLLM else 2]

"""vLLM and SGLang on one database, and the gateway in front of SGLang with the plugin."""

import contextlib
import json
import os
import secrets
from copy import copy
from pathlib import Path
from typing import NamedTuple

import pytest
from sqlalchemy import func, select

from prefixwall import SMALL_MODEL
from prefixwall.config.keys import Role
from prefixwall.engines.http_probes import TEXT_BODIES
from prefixwall.errors import PrefixWallError
from prefixwall.http.usage_fields import cached_tokens
from prefixwall.lab.local_server import free_port, local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer
from prefixwall.store.tables import sightings
from testbed import environments, sglang
from testbed.configs import add_key
from testbed.fixtures import OWN
from testbed.fleets import RECIPES
from testbed.gateways import HTTP, code_of, gateway, wait_for, write_config
from testbed.routers import SMG_HEADER
from testbed.servers import BLOCK, ENV, FLAGS, NO_KERNELS, Server, fresh_text, fresh_tokens
from tests.commands import prefixwall
from tests.engines.publishing import publish

pytestmark = pytest.mark.engine(OWN)

CHAT = "/v1/chat/completions"


class Fleet(NamedTuple):
    vllm: Server
    sglang: Server
    gateway_key: str

    @property
    def replicas(self):
        return self.vllm, self.sglang

    def new_tenant(self):
        return self.vllm.tenants(1)[0]

    def operate(self, *arguments):
        result = prefixwall(*arguments, "--config", self.vllm.admin.config)
        assert result.code == 0, result.err
        return result.out

    def entries(self):
        return {each["id"]: each for each in json.loads(self.operate("prefixes", "list", "--json"))}

    def suggest(self, system):
        """Neither engine sees enough senders by itself, and vLLM counts the one that tips it."""
        before = self.entries().keys()
        with self.vllm.admin.catalogue() as catalogue:

            def counted():
                with catalogue.database.reading() as connection:
                    return connection.scalar(select(func.count()).select_from(sightings))

            for replica in (self.sglang, self.sglang, self.vllm):
                earlier = counted()
                assert chat_hit(replica, self.new_tenant(), system) == 0
                wait_for(lambda earlier=earlier: counted() > earlier)
        wait_for(lambda: self.entries().keys() - before)
        (entry,) = self.entries().keys() - before
        return entry

    def decide(self, action, entry):
        self.operate("prefixes", action, entry)
        for replica in self.replicas:
            replica.admin.wait_for_catalogue()

    def use_policy(self, policy):
        self.vllm.admin.configure(policy=policy)
        self.sglang.admin.wait_for_config()

    def newcomers_hits(self, system, earlier_senders):
        """On vLLM and on SGLang, the tokens that a tenant finds of what only others have sent."""
        return [
            [chat_hit(replica, self.new_tenant(), system) for _ in range(earlier_senders + 1)][-1]
            for replica in self.replicas
        ]


@pytest.fixture(scope="module")
def running_fleet(tmp_path_factory, postgresql):
    folder = tmp_path_factory.mktemp("mixed")
    config = folder / "prefixwall.toml"
    assert prefixwall("init", "--database", postgresql.new_database(), "--config", config).code == 0
    admin, gateway_key = ManagedServer(folder, 100), add_key(config, "edge", Role.GATEWAY)
    publisher_key = add_key(config, "docs", Role.PUBLISHER)
    vllm_flags = [*FLAGS, "--no-async-scheduling", "--disable-hybrid-kv-cache-manager"]
    engines = {
        "vllm": (serve_command(SMALL_MODEL, vllm_flags, config), ENV | NO_KERNELS),
        "sglang": (sglang.serve_command(sglang.ONE_LAYER, config), sglang.ENV),
    }
    with contextlib.ExitStack() as stack:
        replicas = []
        for name, (command, env) in engines.items():
            local = stack.enter_context(local_server(command, folder / f"{name}.log", env))
            replicas.append(Server(local.url, SMALL_MODEL, local.log, copy(admin), HTTP))
            replicas[-1].admin.url, replicas[-1].publisher_key = local.url, publisher_key
        yield Fleet(*replicas, gateway_key)
        assert [each.admin.metric("prefixwall_errors_total") for each in replicas] == [0, 0]


@pytest.fixture
def fleet(running_fleet):
    running_fleet.use_policy("isolate")
    return running_fleet


def chat_hit(replica, key, system):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}]
    response = replica.post(CHAT, key, messages=messages, max_tokens=1)
    return cached_tokens(response.raise_for_status().json()) or 0


def new_preamble(words):
    """Its first block is like no other's."""
    return f"{secrets.randbelow(10**6):06} {fresh_text(words)}"


def test_each_engine_shares_its_own_whole_blocks_of_one_entry(fleet):
    entry = fleet.suggest(system := new_preamble(72))

    fleet.decide("approve", entry)

    assert fleet.newcomers_hits(system, earlier_senders=1) == [64, 80]


def test_one_entry_is_suggested_approved_and_denied_for_both(fleet):
    before = fleet.entries().keys()
    entry = fleet.suggest(system := new_preamble(56))
    assert fleet.newcomers_hits(system, earlier_senders=1) == [0, 0]
    wait_for(lambda: fleet.entries()[entry]["tenants"] == 7)
    assert fleet.entries().keys() - before == {entry}

    fleet.decide("approve", entry)
    assert fleet.newcomers_hits(system, earlier_senders=1) == [64, 64]

    fleet.use_policy("selective")
    assert all(fleet.newcomers_hits(new_preamble(56), earlier_senders=1))
    fleet.decide("deny", entry)
    assert fleet.newcomers_hits(system, earlier_senders=1) == [0, 0]


def test_one_purge_empties_both(fleet):
    key, prompt = fleet.new_tenant(), fresh_tokens(2)

    def hits():
        return [replica.hit(key, prompt) for replica in fleet.replicas]

    assert [hits(), hits()] == [[0, 0], [2, 2]]
    fleet.operate("purge")
    assert hits() == [0, 0]


def hit_through(wall, tenant, path, text):
    bodies = TEXT_BODIES | {
        "/generate": lambda text: {"text": text, "sampling_params": {"max_new_tokens": 1}}
    }
    reply = wall.post(path, tenant, model=SMALL_MODEL, **bodies[path](text))
    assert reply.is_success, reply.text
    return cached_tokens(reply.json()) or 0


def assert_shares_only_what_is_published(server, wall, paths):
    for path in paths:
        text = fresh_text(100)
        first, repeat, guess = (hit_through(wall, who, path, text) for who in "aab")
        is_raw = path in ("/v1/completions", "/generate")
        publish(server, **TEXT_BODIES["/v1/completions" if is_raw else CHAT](text))
        newcomer = hit_through(wall, "c", path, text)
        # A chat template's first blocks may be public already.
        assert max(first, guess) <= BLOCK, path
        assert min(repeat, newcomer) >= 96, path


@pytest.mark.parametrize("kind", ["vllm", "sglang"], ids=["default-kind", "kind-sglang"])
def test_the_gateway_recognises_the_plugin_and_keeps_its_sharing(fleet, tmp_path, kind):
    config = write_config(tmp_path, {name: {} for name in "abc"}, key=fleet.gateway_key)
    with gateway(fleet.sglang.url, kind, *config) as wall:
        assert_shares_only_what_is_published(fleet.sglang, wall, [*TEXT_BODIES, "/generate"])
        assert wall.request("GET", "/prefixwall/sharing", "a").json()["policy"] == "isolate"
        for route in ("POST /flush_cache", "POST /open_session", "GET /server_info"):
            assert code_of(wall.request(*route.split(), "a")) == (403, "route_unprotected")


@pytest.mark.parametrize("kind", ["vllm", "sglang"], ids=["default-kind", "kind-sglang"])
def test_the_gateway_needs_a_gateway_key(fleet, tmp_path, kind):
    config = write_config(tmp_path, {"a": {}}, key=fleet.new_tenant())
    with pytest.raises(PrefixWallError, match="no gateway key"):
        gateway(fleet.sglang.url, kind, *config).__enter__()


def test_passes_reach_the_plugin_through_smg(fleet, tmp_path):
    upstream = {"routing": "conversation", "routing_header": SMG_HEADER}
    config = write_config(tmp_path, {name: {} for name in "abc"}, upstream, key=fleet.gateway_key)
    (no_workers := tmp_path / "workers.json").write_text('{"version": 1, "workers": []}')
    flags = [f"--discovery-file={no_workers}", f"--prometheus-port={free_port()}"]
    path = {"PATH": f"{Path(environments.smg()).parent}{os.pathsep}{os.environ['PATH']}"}
    with local_server([str(RECIPES / "smg.sh"), *flags], tmp_path / "smg.log", path) as router:
        # That file cannot name a worker's engine, and smg has no key with which to ask SGLang.
        worker = {"url": fleet.sglang.url, "models": [{"id": SMALL_MODEL}]}
        workers = f"{router.url}/workers"
        HTTP.post(workers, json=worker | {"runtime_type": "sglang"}).raise_for_status()
        wait_for(lambda: any(each["is_healthy"] for each in HTTP.get(workers).json()["workers"]))
        with gateway(router.url, "sglang", *config) as wall:
            assert_shares_only_what_is_published(fleet.sglang, wall, TEXT_BODIES)

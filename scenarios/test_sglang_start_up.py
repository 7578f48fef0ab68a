"""Real SGLang starts only with all of the protection, and outlives a fault in it."""

import json
import os
import re
import socket
import subprocess

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.config.keys import Role
from prefixwall.engines.sglang import log_text, preflight, routes
from prefixwall.lab.local_server import StartError
from prefixwall.lab.managed_server import ManagedServer
from testbed import sglang
from testbed.configs import add_key
from testbed.servers import fresh_tokens, running
from testbed.sglang_plugins import add_distribution, on_path, with_plugin
from tests.engines.publishing import publish

pytestmark = pytest.mark.engine("own")

UNKNOWN_FLAG = "unrecognized arguments: --prefixwall"


@pytest.fixture
def admin(tmp_path):
    return ManagedServer(tmp_path, 8)


def program(name):
    return sglang.environment().program(name)


def sglang_serve():
    flags = *sglang.FLAGS, *sglang.ONE_LAYER, "--prefixwall"
    return [program("sglang"), "serve", SMALL_MODEL, *flags]


def launch_server():
    return sglang.serve_command([*sglang.ONE_LAYER, "--prefixwall"], None)


def switched_on(admin):
    return sglang.ENV | {"PREFIXWALL_CONFIG": str(admin.config)}


def hit(server, key, tokens):
    body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 1}}
    response = server.request("POST", "/generate", key, json=body)
    assert response.is_success, response.text
    return response.json()["meta_info"]["cached_tokens"]


def failed_start(command, admin, env):
    """The log of a server that must end with an error, and never take a connection."""
    ports = []

    def start(command, **options):
        ports.append(int(command[-1]))
        return subprocess.Popen(command, **options)

    def knock():
        with socket.socket() as client:
            assert client.connect_ex(("127.0.0.1", ports[0])) != 0, "the port has opened"

    with (
        pytest.raises(StartError, match=r"ended with status -?[1-9]"),
        running(command, admin, env=env, start_process=start, on_wait=knock),
    ):
        pass
    return (admin.config.parent / "server.log").read_text()


@pytest.mark.parametrize("command", [sglang_serve, launch_server])
def test_an_own_command_line_is_protected(admin, command):
    (owner, other), prompt = admin.tenant_keys[:2], fresh_tokens(2)

    with running(command(), admin, env=switched_on(admin)) as server:
        assert [hit(server, key, prompt) for key in (owner, owner, other)] == [0, 64, 0]
        assert server.request("POST", "/generate", json={"text": "Hi"}).status_code == 401


def test_an_accepted_risk_is_in_the_log_and_the_status(admin):
    admin.config.write_text(f'accept_risks = ["prefix-scheduling"]\n{admin.config.read_text()}')
    command = sglang.serve_command([*sglang.ONE_LAYER, "--schedule-policy=lpm"], admin.config)

    with running(command, admin, env=sglang.ENV) as server:
        status = admin.status()

    assert (status["engine"], status["engine_version"]) == ("sglang", "1.0.1")
    assert status["accepted_risks"] == ["prefix-scheduling"]
    assert "Not protected: --schedule-policy lpm" in server.log.read_text()


# The layer looks like one whose experts have dynamic FP8, which needs a GPU to load.
FP8_EXPERTS = """
    import torch
    from sglang.srt.models.llama import LlamaMLP
    stock = LlamaMLP.__init__

    def with_experts(self, *args, **options):
        stock(self, *args, **options)
        self.w13_weight = torch.empty(4, 8, 8, dtype=torch.float8_e4m3fn)
        self.w13_weight_scale, self.w13_input_scale = torch.ones(4), None

    LlamaMLP.__init__ = with_experts
"""


def test_one_scale_for_a_batch_is_refused_as_the_model_loads(admin, tmp_path):
    command = sglang.serve_command(sglang.ONE_LAYER, admin.config)

    log = failed_start(command, admin, with_plugin(tmp_path, FP8_EXPERTS))

    assert re.search(r'model\.layers\.0\.mlp.*accept_risks = \["batch-scales"\]', log)


def test_an_own_command_line_is_checked_as_ours_is(admin):
    log = failed_start([*sglang_serve(), "--log-requests"], admin, switched_on(admin))

    assert "Refusing to start:\n  --log-requests" in log


@pytest.mark.parametrize(
    "fault", [{"SGLANG_PLUGINS": "sglang_on_cpu"}, {"PREFIXWALL_CONFIG": ""}], ids=str
)
def test_nothing_serves_with_the_plugin_off(admin, fault):
    assert UNKNOWN_FLAG in failed_start(sglang_serve(), admin, switched_on(admin) | fault)


def test_our_command_says_that_the_plugin_is_left_out(admin):
    env = sglang.ENV | {"SGLANG_PLUGINS": "sglang_on_cpu"}

    log = failed_start(sglang.serve_command([], admin.config), admin, env)

    assert "SGLANG_PLUGINS: leaves PrefixWall out" in log


@pytest.mark.parametrize(
    ("module", "reason"),
    [("plugin", UNKNOWN_FLAG), ("hooks", "prefixwall: "), ("link", "ModuleNotFoundError")],
)
def test_nothing_serves_if_the_plugin_cannot_be_imported(admin, tmp_path, module, reason):
    name = f"prefixwall.engines.sglang.{module}"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules['{name}'] = None\n")

    log = failed_start(launch_server(), admin, switched_on(admin) | on_path(tmp_path))

    assert reason in log
    assert name in log


@pytest.mark.parametrize("where", ["not IS_CHILD", "IS_CHILD"], ids=["api", "scheduler"])
def test_nothing_serves_if_one_hook_does_not_apply(admin, tmp_path, where):
    source = f"""
        from sglang.srt.managers.tokenizer_manager import ReqState
        if {where}:
            del ReqState.update_request_stats
    """

    log = failed_start(launch_server(), admin, switched_on(admin) | with_plugin(tmp_path, source))

    assert re.search(r"prefixwall: could not hook \S+update_request_stats", log)


NO_HOOKS = """
    import os
    if IS_CHILD:
        os.environ.pop("PREFIXWALL_CONFIG", None)
"""
BLIND_TREE = """
    from sglang.srt.mem_cache.radix_cache import RadixKey
    stock = RadixKey.__init__

    def without_identities(self, *args, media_identity=None, **options):
        stock(self, *args[:6], **options)

    RadixKey.__init__ = without_identities
"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [(NO_HOOKS, "does not read identities"), (BLIND_TREE, "more of the cache than it was granted")],
    ids=["no hooks", "blind tree"],
)
def test_a_scheduler_that_ignores_identities_fails_the_proof(admin, tmp_path, source, reason):
    command = sglang.serve_command(sglang.ONE_LAYER, admin.config)

    log = failed_start(command, admin, with_plugin(tmp_path, source))

    assert re.search(f"The start-up proof failed: .*{reason}", log)


STOPPED_IN_A_SLOW_PROOF = """
    import asyncio, os, signal
    from prefixwall.engines.sglang import proofs
    prove = proofs._Sender.require_identities_read

    async def prove_after_sigterm(*args):
        os.kill(os.getpid(), signal.SIGTERM)
        # Long enough for SGLang to end its scheduler.
        await asyncio.sleep(10)
        await prove(*args)

    proofs._Sender.require_identities_read = prove_after_sigterm
"""


def test_sigterm_during_the_proof_ends_the_server(admin, tmp_path):
    command = sglang.serve_command(sglang.ONE_LAYER, admin.config)

    log = failed_start(command, admin, with_plugin(tmp_path, STOPPED_IN_A_SLOW_PROOF))

    assert "prefixwall: Told to stop before the start-up had finished." in log


@pytest.mark.parametrize("is_own_command", [False, True])
def test_an_unknown_release_is_sent_to_the_gateway(admin, tmp_path, is_own_command):
    add_distribution(tmp_path, "sglang", "1.0.2")
    command = launch_server() if is_own_command else sglang.serve_command([], admin.config)

    log = failed_start(command, admin, switched_on(admin) | on_path(tmp_path))

    assert re.search(r"SGLang 1\.0\.2: is not supported.*`prefixwall gateway`", log)


def test_a_release_without_identities_is_sent_to_the_gateway(admin, tmp_path):
    add_distribution(tmp_path, "sglang", "0.5.23")
    (tmp_path / "sglang.py").touch()

    log = failed_start(sglang.serve_command([], admin.config), admin, on_path(tmp_path))

    assert re.search(r"SGLang 0\.5\.23: has no identities.*`prefixwall gateway`", log)


# Each function fails while there is a file of its name.
FAULTS = """
    from prefixwall.engines.sglang import engine_hooks, link

    def fail_on_demand(module, name):
        sound = getattr(module, name)

        def function(*args):
            if (FOLDER / name).exists():
                raise RuntimeError("words of a prompt")
            return sound(*args)

        setattr(module, name, function)

    fail_on_demand(engine_hooks, "read_identities")
    fail_on_demand(engine_hooks, "_whole_block_limit")
    fail_on_demand(link, "content_keys")
"""


def test_a_fault_in_a_hook_makes_the_request_private_and_the_server_stays_up(admin, tmp_path):
    command = sglang.serve_command(sglang.ONE_LAYER, admin.config)
    tenant, other, newcomer = admin.tenant_keys[:3]
    publisher_key = add_key(admin.config, "docs", Role.PUBLISHER)
    with running(command, admin, env=with_plugin(tmp_path, FAULTS)) as server:
        server.publisher_key = publisher_key
        for name in ("read_identities", "_whole_block_limit", "content_keys"):
            public, tail = fresh_tokens(2, 0), fresh_tokens(2)
            publish(server, prompt=public + fresh_tokens(0))
            assert hit(server, tenant, public + fresh_tokens(0)) == 64

            (tmp_path / name).touch()
            during = [hit(server, key, public + tail) for key in (tenant, other)]
            (tmp_path / name).unlink()

            assert during == [0, 0], name
            assert hit(server, newcomer, public + tail) == 64, name

    log = server.log.read_text()
    assert log.count("An error inside PrefixWall: RuntimeError") == 3
    assert "words of a prompt" not in log


def run_in_sglang(*command, env=None):
    env = os.environ | sglang.ENV | {"COLUMNS": "400"} | (env or {})
    command = [program(command[0]), *map(str, command[1:])]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def check(admin, *arguments):
    """Its exit status, and the subjects of each status."""
    result = run_in_sglang("prefixwall", "check", "--config", admin.config, *arguments)
    found = {"protected": set(), "not protected": set(), "refused": set()}
    for line in result.stdout.splitlines()[1:]:
        status, subject, _ = re.split(r"\s{2,}", line.strip(), maxsplit=2)
        found[status].add(subject)
    return result.returncode, found


@pytest.mark.parametrize(
    ("arguments", "refused"),
    [
        ("--engine sglang --tp-size 2 --schedule-policy hrrn --enable-hierarchical-cache", set()),
        ("sglang serve MODEL --prefixwall", set()),
        (
            "--engine sglang MODEL --enable-lmcache --tokenizer-worker-num 2",
            {"--enable-lmcache", "--tokenizer-worker-num"},
        ),
        ("python -m sglang.launch_server --model-path MODEL", {"The command line"}),
    ],
)
def test_check_ends_with_1_if_anything_is_refused(admin, arguments, refused):
    status, found = check(admin, *arguments.split())

    assert (status, found["refused"]) == (int(bool(refused)), refused)
    assert "SGLang 1.0.1" in found["protected"]
    assert "Quantization" in found["protected"]
    # Without our flag, nothing is promised.
    assert ("Prefix cache" in found["protected"]) is ("The command line" not in refused)


def test_check_reads_sglangs_own_config_file(admin, tmp_path):
    (tmp_path / "flags.yaml").write_text("model-path: MODEL\nlog-requests: true\n")

    status, found = check(admin, "--engine", "sglang", "--config", tmp_path / "flags.yaml")

    assert (status, found["refused"]) == (1, {"--log-requests"})


LIST_SGLANGS_NAMES = """
import argparse, dataclasses, json, pathlib
import sglang.srt
from sglang.srt.debug_utils.dumper import DumperConfig
from sglang.srt.entrypoints.request_headers import _HEADER_OVERRIDES
from sglang.srt.environ import Envs
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.srt.utils.auth import AUTH_LEVELS

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
root = pathlib.Path(*sglang.srt.__path__)
print(json.dumps({
    "flags": {action.dest: list(action.choices or ()) for action in parser._actions},
    "options": list(parser._option_string_actions),
    "algorithms": list(SpeculativeAlgorithm.__members__),
    "variables": [
        *vars(Envs), *(f"DUMPER_{f.name.upper()}" for f in dataclasses.fields(DumperConfig))
    ],
    "fields": [field.name for field in dataclasses.fields(GenerateReqInput)],
    "headers": list(_HEADER_OVERRIDES),
    "paths": list(AUTH_LEVELS),
    "modules": [
        ".".join(["sglang.srt", *file.relative_to(root).with_suffix("").parts])
        for file in root.rglob("*.py")
    ],
}))
"""


def test_every_name_that_we_look_for_is_one_of_sglangs():
    """A misspelt name would be refused, dropped or closed to no effect."""
    names = json.loads(run_in_sglang("python", "-c", LIST_SGLANGS_NAMES).stdout.splitlines()[-1])
    flags = {*preflight._REFUSED_FLAGS, *preflight._REFUSED_VALUES, *preflight._EXPOSING_FLAGS}
    choices = names["flags"] | {"speculative_algorithm": map(str.lower, names["algorithms"])}

    assert flags - names["flags"].keys() == set()
    assert {f"--{flag.replace('_', '-')}" for flag in flags} - {*names["options"]} == set()
    for flag, values in preflight._REFUSED_VALUES.items():
        # --tool-server takes any text.
        assert values.keys() <= {*(choices[flag] or ["demo"])}, flag
    assert {*preflight._REFUSED_VARIABLES, "EXA_API_KEY"} - {*names["variables"]} == set()
    assert routes.SGLANG_ROUTES.steering_fields.keys() - {*names["fields"]} == set()
    assert {*names["headers"]} - routes.SGLANG_ROUTES.steering_headers.keys() == set()
    table = routes.SGLANG_ROUTES
    opened = table.harmless | table.no_inference | table.salted_inference | table.other_inference
    paths = {*routes._CLOSED_PATHS, *(route.split()[1] for route in opened)}
    assert paths - {*names["paths"]} == set()
    for start in log_text._QUOTING:
        assert any(module.startswith(start) for module in names["modules"]), start

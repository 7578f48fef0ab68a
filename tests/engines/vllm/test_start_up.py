"""What keeps a server from starting. Flags go through vLLM's own parser."""

import asyncio
import json
import operator
import os
import re
import subprocess
import sys
from argparse import Namespace
from itertools import takewhile

import pytest

from prefixwall.config.schema import Config
from prefixwall.engines.findings import Risk
from prefixwall.engines.proof import NoCachingError, prove_isolation
from prefixwall.engines.vllm.preflight import require_safe_launch
from prefixwall.engines.vllm.proofs import prove_with_stamps
from prefixwall.errors import PrefixWallError
from tests.commands import prefixwall


def connector(name, **more):
    return [
        "--kv-transfer-config",
        json.dumps({"kv_connector": name, "kv_role": "kv_both", **more}),
    ]


NESTED = {"connectors": [{"kv_connector": "NixlConnector"}, {"kv_connector": "HF3FSKVConnector"}]}
SUFFIX = {"method": "suffix", "num_speculative_tokens": 4}
ENCODER = {"ec_connector": "ECExampleConnector", "ec_role": "ec_consumer"}
EVENTS = {"enable_kv_cache_events": True}


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "prefixwall.toml"
    prefixwall("init", "--config", path)
    path.write_text(f'trusted_connectors = ["Ours"]\n{path.read_text()}')
    monkeypatch.setenv("COLUMNS", "400")
    # Importing vLLM here sets variables that later servers must not inherit.
    monkeypatch.setattr("os.environ", os.environ.copy())
    return path


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--grpc"], "bypasses the HTTP server"),
        (["--api_key=x"], "checks keys itself"),
        (["--enable-log-requests"], "to the log"),
        (["--prefix-caching-hash-algo", "xxhash"], "not collision-resistant"),
        (connector("LMCacheConnectorV1"), "tokens alone"),
        (connector("MultiConnector", kv_connector_extra_config=NESTED), "HF3FS"),
        (connector("Theirs"), "trusted_connectors"),
        (connector("OffloadingConnector", kv_connector_module_path="theirs"), "is unknown"),
        (["--speculative-config", json.dumps(SUFFIX)], "other requests' outputs"),
        (["--speculative-config.method", "suffix"], "other requests' outputs"),
        (["--kv-events-config", json.dumps(EVENTS)], "all interfaces"),
        (["--trust-request-chat-template"], 'accept_risks = ["request-templates"]'),
        (["--trust-request-mm-kwargs"], 'accept_risks = ["media-options"]'),
        (["--tool-server", "demo"], 'accept_risks = ["demo-tools"]'),
        (["--ec-transfer-config", json.dumps(ENCODER)], 'accept_risks = ["remote-encoders"]'),
    ],
)
def test_check_names_what_would_be_refused(config, flags, reason):
    result = prefixwall("check", "--config", config, "model", *flags)

    (line,) = [line for line in result.out.splitlines() if line.startswith(" refused")]
    assert reason in line
    assert result.code == 1


@pytest.mark.parametrize(
    "flags",
    [
        connector("OffloadingConnector"),
        connector("Ours"),
        ["--speculative-config", json.dumps(SUFFIX | {"suffix_decoding_max_cached_requests": 0})],
        ["--kv-events-config", json.dumps(EVENTS | {"endpoint": "ipc:///run/events"})],
    ],
)
def test_check_accepts_the_safe_forms_and_lists_both_sides(config, flags):
    result = prefixwall("check", "--config", config, "model", *flags)

    assert result.code == 0
    lines = result.out.splitlines()
    assert next(line for line in lines if "Prefix cache" in line).split()[0] == "protected"
    assert "not protected" in next(line for line in lines if "Approved prefixes" in line)


def test_check_reads_vllms_yaml_and_a_whole_command_line(config, tmp_path):
    (tmp_path / "vllm.yaml").write_text("prefix-caching-hash-algo: xxhash\n")
    both = ["--config", config, "--config", tmp_path / "vllm.yaml"]

    result = prefixwall("check", *both, "vllm", "serve", "model")

    assert "collision-resistant" in result.out
    assert "Add --middleware" in result.out


def test_the_line_that_a_refusal_shows_overrules_it_alone(config):
    check = ("check", "--config", config, "model", "--trust-request-chat-template")
    (line,) = re.findall(r"accept_risks = \[.*\]", prefixwall(*check).out)
    config.write_text(f"{line}\n{config.read_text()}")

    accepted, with_another = prefixwall(*check), prefixwall(*check, "--enable-log-requests")

    assert accepted.code == 0
    assert re.search("not protected +--trust-request-chat-template .* Accepted", accepted.out)
    assert with_another.code == 1
    assert 'accept_risks = ["prompt-logs", "request-templates"]' in with_another.out


def test_a_misspelt_risk_is_an_error():
    config = Config(accept_risks={"prompt-log"})

    with pytest.raises(PrefixWallError, match=r'"prompt-log" is not the name.* prompt-logs'):
        require_safe_launch(Namespace(), {}, "0.36.0", config, salt_only=False)


@pytest.mark.parametrize(
    ("flags", "env", "version"),
    [
        ({"grpc": True}, {}, "0.36.0"),
        ({"kv_transfer_config": {"kv_connector": "LMCacheConnectorV1"}}, {}, "0.36.0"),
        ({"aux_output_config": {"object_key_prefix": "outputs"}}, {}, "0.36.0"),
        ({}, {"VLLM_PLUGINS": "other"}, "0.36.0"),
        ({}, {"VLLM_USE_RUST_FRONTEND": "1"}, "0.36.0"),
        ({}, {}, "0.37.0"),
    ],
)
def test_no_name_overrules_what_would_bypass_prefixwall(flags, env, version):
    with pytest.raises(PrefixWallError, match="Refusing to start") as refusal:
        require_safe_launch(Namespace(**flags), env, version, Config(accept_risks={*Risk}), False)

    assert "accept_risks" not in str(refusal.value)


def test_salt_only_mode_says_that_grammars_stay_shared(config):
    def status(*flags):
        out = prefixwall("check", "--config", config, *flags, "model").out
        return re.search(r"(?m)^ (\S.*?) +Grammar cache", out)[1]

    assert (status(), status("--salt-only")) == ("protected", "not protected")


def test_serve_refuses_before_it_loads_a_model(config):
    command = [sys.executable, "-m", "prefixwall", "serve", "no/model", "--config", config]

    result = subprocess.run([*command, *connector("Theirs")], capture_output=True, text=True)

    assert result.returncode == 2
    assert "Refusing to start:\n  KV connector Theirs" in result.stderr


@pytest.mark.parametrize(
    ("env", "version", "salt_only", "reason"),
    [
        ({"VLLM_USE_RUST_FRONTEND": "1"}, "0.35.0", False, "no middleware"),
        ({"VLLM_PLUGINS": "other"}, "0.35.0", False, "engine half"),
        ({"VLLM_V1_USE_OUTLINES_CACHE": "1"}, "0.36.0", False, "grammar-files"),
        ({"VLLM_USE_FASTOKENS": "1"}, "0.36.0", False, "tokenizer-cache"),
        ({"FASTOKENS_INPUT_CACHE": "64"}, "0.36.0", True, "tokenizer-cache"),
        ({"FASTOKENS_SEGMENT_CACHE": "256"}, "0.36.0", False, "tokenizer-cache"),
        ({}, "0.37.0rc1", False, "--salt-only"),
        ({}, "0.31.0", True, "known bugs"),
    ],
)
def test_environment_and_release(env, version, salt_only, reason):
    require_safe_launch(Namespace(), {}, "0.37.0", Config(), salt_only=True)

    with pytest.raises(PrefixWallError, match=reason):
        require_safe_launch(Namespace(), env, version, Config(), salt_only)


def faulty_engine(scope_of):
    """Caches token by token, in whatever scope it takes from the request."""
    sent = []

    async def probe(requester, tokens):
        earlier = [prompt for scope, prompt in sent if scope == scope_of(requester)]
        sent.append((scope_of(requester), tokens))
        matches = (takewhile(bool, map(operator.eq, tokens, prompt)) for prompt in earlier)
        return max(map(sum, matches), default=0)

    return probe


def test_the_proof_passes_only_an_engine_that_caches_and_isolates():
    asyncio.run(prove_isolation(faulty_engine(lambda requester: requester), 4000))

    with pytest.raises(PrefixWallError, match="hit on another's prompt"):
        asyncio.run(prove_isolation(faulty_engine(lambda _: "everyone"), 4000))
    with pytest.raises(NoCachingError):
        asyncio.run(prove_isolation(faulty_engine(lambda _: object()), 4000))
    salted = faulty_engine(lambda stamp: stamp)
    with pytest.raises(PrefixWallError, match="does not check stamps"):
        asyncio.run(prove_with_stamps(salted, salted, 4000))

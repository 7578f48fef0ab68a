"""What is said of each flag. scenarios/test_sglang_start_up.py has SGLang's own parser."""

from types import SimpleNamespace

import pytest

from prefixwall.engines.findings import Risk, Status, require_none_refused
from prefixwall.engines.sglang.check import after_own_command
from prefixwall.engines.sglang.preflight import inspect_launch, inspect_pool, inspect_release
from prefixwall.errors import PrefixWallError

DEFAULTS = {
    "decoupled_spec_role": "null",
    "disaggregation_mode": "null",
    "log_level": "info",
    "pp_size": 1,
    "schedule_policy": "fcfs",
    "tokenizer_worker_num": 1,
}


class Flags(SimpleNamespace):
    def __getattr__(self, name):
        return DEFAULTS.get(name)


def subjects(status, env=None, **flags):
    findings = inspect_launch(Flags(**flags), env or {})
    return [finding.subject for finding in findings if finding.status is status]


@pytest.mark.parametrize(
    ("flags", "subject"),
    [
        ({"api_key": "key"}, "--api-key"),
        ({"enable_lmcache": True}, "--enable-lmcache"),
        ({"grpc_port": 1}, "--grpc-port"),
        ({"kv_events_config": "{}"}, "--kv-events-config"),
        ({"disaggregation_mode": "decode"}, "--disaggregation-mode decode"),
        ({"schedule_policy": "lpm"}, "--schedule-policy lpm"),
        ({"speculative_algorithm": "NGRAM"}, "--speculative-algorithm NGRAM"),
        ({"speculative_algorithm": "ngram"}, "--speculative-algorithm ngram"),
        ({"tokenizer_backend": "fastokens"}, "--tokenizer-backend fastokens"),
        ({"tokenizer_worker_num": 2}, "--tokenizer-worker-num"),
        (
            {"hicache_host_memory_mode": "buffer_only", "page_size": 1},
            "--hicache-host-memory-mode buffer_only",
        ),
    ],
)
def test_a_flag_is_refused_by_name(flags, subject):
    assert subjects(Status.REFUSED, **flags) == [subject]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"admin_api_key": "key"},
        {"schedule_policy": "dfs-weight"},
        {"speculative_algorithm": "EAGLE3"},
        {"expert_distribution_recorder_mode": "stat"},
        {"load_publish_endpoint": "off"},
        {"detokenizer_worker_num": 2},
        {"hicache_host_memory_mode": "buffer_only", "page_size": 64},
    ],
)
def test_a_harmless_flag_adds_no_finding(flags):
    assert subjects(Status.REFUSED, **flags) == []
    assert subjects(Status.EXPOSED, **flags) == []


@pytest.mark.parametrize("value", ["1", "true", "Yes", "y", "ON"])
def test_a_variable_is_refused_in_each_spelling_of_true(value):
    assert subjects(Status.REFUSED, {"SGLANG_RUST_SERVER": value}) == ["SGLANG_RUST_SERVER"]


@pytest.mark.parametrize("value", ["", "0", "False", "no", "N", "off"])
def test_a_variable_that_is_false_is_let_through(value):
    assert subjects(Status.REFUSED, {"SGLANG_RUST_SERVER": value}) == []


@pytest.mark.parametrize(
    ("plugins", "refused"),
    [("", False), ("other, prefixwall", False), ("other", True), ("prefixwall2", True)],
)
def test_a_list_of_plugins_must_name_ours(plugins, refused):
    assert bool(subjects(Status.REFUSED, {"SGLANG_PLUGINS": plugins})) is refused


@pytest.mark.parametrize(
    ("flags", "exposed"),
    [
        ({"allowed_local_media_paths": ["/images"]}, ["--allowed-local-media-paths"]),
        ({"log_level": "DEBUG"}, ["--log-level debug"]),
        ({"tool_server": "127.0.0.1:1"}, ["--tool-server"]),
    ],
)
def test_what_stays_shared_is_listed_and_not_refused(flags, exposed):
    assert subjects(Status.EXPOSED, **flags) == exposed
    assert subjects(Status.REFUSED, **flags) == []


def test_accept_risks_overrules_only_what_it_names():
    def launch(names, **flags):
        findings = inspect_launch(Flags(**flags), {"FASTOKENS_SEGMENT_CACHE": "64"})
        return [finding.subject for finding in require_none_refused(findings, names)]

    names = {"prefix-scheduling", "tokenizer-cache", "kv-events"}
    accepted = launch(names, schedule_policy="lpm")

    assert accepted == ["FASTOKENS_SEGMENT_CACHE", "--schedule-policy lpm"]
    with pytest.raises(PrefixWallError, match="FASTOKENS_SEGMENT_CACHE"):
        launch(names - {"tokenizer-cache"})
    for bypass in ("grpc_mode", "use_ray", "enable_lmcache", "enable_custom_logit_processor"):
        with pytest.raises(PrefixWallError, match="Refusing to start"):
            launch({*Risk}, **{bypass: True})


def test_a_refusal_has_every_reason_and_no_key():
    flags = Flags(api_key="hunter2", log_requests=True)

    with pytest.raises(PrefixWallError) as refusal:
        require_none_refused(inspect_launch(flags, {"DUMPER_ENABLE": "1"}))

    for subject in ("--api-key", "--log-requests", "DUMPER_ENABLE"):
        assert subject in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("version", ["1.0.1", "1.0.1+cu130"])
def test_any_build_of_a_known_release_is_supported(version):
    assert inspect_release(version, True).status is Status.PROTECTED


@pytest.mark.parametrize(
    ("version", "has_identities"),
    [("1.0.10", True), ("1.0.1.post1", True), ("0.5.23", False), ("1.0.1", False)],
)
def test_any_other_release_is_sent_to_the_gateway(version, has_identities):
    finding = inspect_release(version, has_identities)

    assert finding.status is Status.REFUSED
    assert "prefixwall gateway" in finding.text


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sglang serve MODEL --tp 2", ["MODEL", "--tp", "2"]),
        ("/venv/bin/sglang serve MODEL", ["MODEL"]),
        ("python3 -m sglang.launch_server --model-path MODEL", ["--model-path", "MODEL"]),
        ("python -u -m sglang.launch_server --tp 2", ["--tp", "2"]),
        ("MODEL --tp 2", None),
        ("vllm serve MODEL", None),
        ("", None),
    ],
)
def test_an_own_command_line_is_told_from_our_arguments(command, flags):
    assert after_own_command(command.split()) == flags


@pytest.mark.parametrize("flags", [{"enable_hierarchical_cache": True}, {"pp_size": 2}])
@pytest.mark.parametrize(("has_ttl", "status"), [(True, Status.REFUSED), (False, Status.EXPOSED)])
def test_a_pool_that_is_left_to_sglang_is_named(flags, has_ttl, status):
    assert [each.status for each in inspect_pool(Flags(**flags), has_ttl)] == [status]
    assert not list(inspect_pool(Flags(), has_ttl))

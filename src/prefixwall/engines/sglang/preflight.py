"""What an SGLang command line and environment do to the protection."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from prefixwall.engines.batch_scales import inspect_batch_scales
from prefixwall.engines.findings import (
    DEBUG_LOG,
    FASTOKENS,
    LOGS_PROMPTS,
    NO_HTTP,
    OWN_KEYS,
    RUNS_DEMO_TOOLS,
    RUNS_TEMPLATES,
    TOKENIZER_CACHES,
    TOOL_SERVER,
    TRACES,
    Finding,
    Reason,
    Risk,
    Status,
    exposing_flags,
    flag,
    refused_flags,
    refused_variables,
)
from prefixwall.engines.sglang import switches
from prefixwall.engines.sglang.identities import BLOCK_TOKENS

_IGNORES_IDENTITIES = Reason(
    "does not read identities, so tenants would hit each other in its cache."
)
_DUMPS = Reason("writes prompts or outputs to files.", Risk.PROMPT_DUMPS)
_USE_GATEWAY = "Remove it, or use `prefixwall gateway`, which isolates with no sharing."

_REFUSED_FLAGS = {
    "api_key": OWN_KEYS,
    "enable_lmcache": _IGNORES_IDENTITIES,
    "enable_flexkv": _IGNORES_IDENTITIES,
    "enable_unified_cache_external_linker": _IGNORES_IDENTITIES,
    "radix_cache_backend": Reason("names a cache that may not read identities."),
    "grpc_mode": NO_HTTP,
    "grpc_port": NO_HTTP,
    "sidecar": NO_HTTP,
    "encoder_only": Reason("starts another server, which checks no keys."),
    "language_only": Reason(
        "sends tenants' media to any encoder that registers, with no key.", Risk.REMOTE_ENCODERS
    ),
    "use_ray": Reason("starts schedulers that load no plugin."),
    "enable_custom_logit_processor": Reason("runs tenants' Python code in the scheduler."),
    "trust_request_chat_template": RUNS_TEMPLATES,
    "trust_mm_content_hashes": Reason(
        "lets a tenant use another's image by naming its hash.", Risk.MEDIA_CACHE
    ),
    "log_requests": LOGS_PROMPTS,
    "kv_events_config": Reason("publishes every tenant's tokens, with no key.", Risk.KV_EVENTS),
    "crash_dump_folder": _DUMPS,
    "export_metrics_to_file": _DUMPS,
    "debug_tensor_dump_output_folder": _DUMPS,
    "msprobe_dump_config": _DUMPS,
}
_APART = Reason(f"moves caches between servers by their tokens alone. {_USE_GATEWAY}")
# These flags have harmless values too. Values are compared in lower case.
_REFUSED_VALUES = {
    "disaggregation_mode": {"prefill": _APART, "decode": _APART},
    "decoupled_spec_role": dict.fromkeys(
        ("verifier", "drafter"),
        Reason("passes tokens between servers, with no identities. Remove it."),
    ),
    "schedule_policy": {
        "lpm": Reason(
            "orders a long queue by comparing tenants' tokens. Use fcfs or another policy.",
            Risk.PREFIX_SCHEDULING,
        )
    },
    "speculative_algorithm": {
        "ngram": Reason("drafts from other tenants' text. Use a draft model.", Risk.SHARED_DRAFTS)
    },
    "tokenizer_backend": {"fastokens": FASTOKENS},
    "tool_server": {"demo": RUNS_DEMO_TOOLS},
    "expert_distribution_recorder_mode": {
        "per_token": Reason(f"{_DUMPS.text} Use another mode.", _DUMPS.risk)
    },
}
_REFUSED_VARIABLES = {
    "SGLANG_RUST_SERVER": Reason("runs none of the API process's hooks, and so no tenant check."),
    "SGLANG_GRPC_PORT": NO_HTTP,
    "SGLANG_TEST_SCRIPTED_RUNTIME": Reason("lets a script drive the scheduler, with no key."),
    "SGLANG_DSPARK_DEBUG_DUMP": Reason(
        "keeps records of tenants' outputs for /server_info.", Risk.PROMPT_DUMPS
    ),
    "SGLANG_DSPARK_BLOCK_ACCEPT_ESTIMATE_PATH": _DUMPS,
    "DUMPER_ENABLE": _DUMPS,
    "DUMPER_SERVER_PORT": Reason(
        "lets dumps of prompts be switched on at run time.", Risk.PROMPT_DUMPS
    ),
}
# SGLang reads these as false too.
_OFF = ("no", "n", "off")

_EXPOSING_FLAGS = {
    "allow_private_media_hosts": "lets any tenant have the server fetch from your network.",
    "allowed_local_media_paths": "lets every tenant use each file under those paths.",
    "allowed_media_domains": "lets every tenant fetch from those hosts, even private ones.",
    "load_publish_endpoint": "publishes the load, with no key. Keep tenants away from it.",
    "enable_forward_pass_metrics": "publishes each step's size. Keep tenants away from its socket.",
    "enable_trace": TRACES,
    "tool_server": TOOL_SERVER,
}


def inspect_release(version: str, has_identities: bool) -> Finding:
    subject = f"SGLang {version}"
    if has_identities and version.partition("+")[0] in switches.SUPPORTED:
        return Finding(Status.PROTECTED, subject, "is a supported release.")
    fault = "is not supported" if has_identities else "has no identities in its cache keys"
    return Finding(
        Status.REFUSED,
        subject,
        f"{fault}. Install {' or '.join(switches.SUPPORTED)}, or put `prefixwall gateway` in front "
        "of this one, to isolate tenants with no sharing.",
    )


def inspect_environment(env: Mapping[str, str]) -> Iterator[Finding]:
    values = {name: env.get(name, "") for name in _REFUSED_VARIABLES}
    switched_on = {name: value for name, value in values.items() if value.lower() not in _OFF}
    yield from refused_variables(switched_on, _REFUSED_VARIABLES)
    yield from refused_variables(env, TOKENIZER_CACHES)
    plugins = env.get("SGLANG_PLUGINS") or switches.PLUGIN
    if switches.PLUGIN not in map(str.strip, plugins.split(",")):
        yield Finding(Status.REFUSED, "SGLANG_PLUGINS", "leaves PrefixWall out. Add prefixwall.")
    if env.get("EXA_API_KEY"):
        yield Finding(Status.EXPOSED, "EXA_API_KEY", "sends tenants' web searches to Exa.")


def inspect_pool(args: Any, has_ttl: bool) -> Iterator[Finding]:
    for subject, is_on, lacks in (
        ("--enable-hierarchical-cache", args.enable_hierarchical_cache, "fair eviction"),
        ("--pp-size", args.pp_size > 1, "fair eviction, no pins"),
    ):
        if is_on and has_ttl:
            yield Finding(Status.REFUSED, subject, "keeps entries past cache_ttl. Remove either.")
        elif is_on:
            text = f"leaves the pool to SGLang: no {lacks}, and `forget` removes no blocks."
            yield Finding(Status.EXPOSED, subject, text)


def inspect_launch(
    args: Any, env: Mapping[str, str], accept_risks: Collection[str] = ()
) -> Iterator[Finding]:
    """`args` are SGLang's flags, as they were given or as it has resolved them."""
    yield from inspect_environment(env)
    yield from refused_flags(args, _REFUSED_FLAGS)
    for name, reasons in _REFUSED_VALUES.items():
        value = getattr(args, name) or ""
        if reason := reasons.get(value.lower()):
            yield Finding(Status.REFUSED, f"{flag(name)} {value}", *reason)
    if (workers := args.tokenizer_worker_num) > 1:
        text = f"gives each of {workers} workers a ledger of its own. Remove it, and add replicas."
        yield Finding(Status.REFUSED, "--tokenizer-worker-num", text)
    # Until SGLang has chosen the page size, it is None.
    if args.hicache_host_memory_mode == "buffer_only" and (args.page_size or 0) % BLOCK_TOKENS:
        text = "adds hits from storage token by token. Pass --page-size 16, or a multiple of it."
        yield Finding(Status.REFUSED, "--hicache-host-memory-mode buffer_only", text)
    yield from exposing_flags(args, _EXPOSING_FLAGS)
    if args.log_level.lower() == "debug":
        yield Finding(Status.EXPOSED, "--log-level debug", DEBUG_LOG)
    yield from inspect_batch_scales(accept_risks)

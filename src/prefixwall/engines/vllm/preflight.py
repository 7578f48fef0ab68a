"""What a vLLM command line and environment do to the protection."""

import functools
import logging
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from prefixwall.config.schema import Config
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
    parse_release,
    refused_flags,
    refused_variables,
    require_none_refused,
)
from prefixwall.engines.vllm import switches

_ISOLATING_CONNECTORS = {
    **dict.fromkeys(
        ("Offloading", "SimpleCPUOffload", "MooncakeStore", "UMBPStore"),
        "keys on block hashes, so it follows the policy",
    ),
    "LMCacheMP": "keys on tokens and salt, so it isolates and shares nothing",
}
# These move a prompt's blocks from a prefill server to a decode server, and keep no cache.
_TRANSFER_CONNECTORS = {"Nixl", "NixlPull", "NixlPush", "Mooncake", "MooncakePull", "MoRIIO"}
_TRANSFERS = "Prefill and decode apart"
_LEAKING_CONNECTORS = {"LMCacheConnectorV1", "HF3FSKVConnector", "ExampleConnector"}

_REFUSED_FLAGS = {
    "grpc": NO_HTTP,
    "api_key": OWN_KEYS,
    "enable_log_requests": LOGS_PROMPTS,
    "enable_log_outputs": LOGS_PROMPTS,
    "log_error_stack": Reason("writes rejected requests to the log.", Risk.PROMPT_LOGS),
    "trust_request_chat_template": RUNS_TEMPLATES,
    "trust_request_mm_kwargs": Reason(
        "hands tenants' options to media processors, which can open any URL or file.",
        Risk.MEDIA_OPTIONS,
    ),
    "ec_transfer_config": Reason(
        "passes tenants' encoded media to other servers or to files, with no key.",
        Risk.REMOTE_ENCODERS,
    ),
}
_REFUSED_VARIABLES = {
    "VLLM_USE_RUST_FRONTEND": Reason("runs no middleware, and so no tenant check."),
    "VLLM_API_KEY": OWN_KEYS,
    "VLLM_DEBUG_LOG_API_SERVER_RESPONSE": LOGS_PROMPTS,
    "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": Reason(
        "lets one tenant's request id collide with another's."
    ),
    "VLLM_MEDIA_CACHE": Reason("caches downloads by URL for all tenants.", Risk.MEDIA_CACHE),
    "VLLM_V1_USE_OUTLINES_CACHE": Reason(
        "writes tenants' schemas to files, and never removes them.", Risk.GRAMMAR_FILES
    ),
    "VLLM_USE_FASTOKENS": FASTOKENS,
    **TOKENIZER_CACHES,
}
_EXPOSING_FLAGS = {
    "allowed_local_media_path": "lets every tenant use each file in that folder.",
    "allowed_media_domains": "lets every tenant fetch from those hosts, even private ones.",
    "mm_tensor_refs_config": "lets whoever may call /inference/v1/generate read that store.",
    "ec_events_config": "can publish when media is cached, with no key. Keep tenants away from it.",
    "otlp_traces_endpoint": TRACES,
    "tool_server": TOOL_SERVER,
}


def require_safe_launch(
    args: Namespace, env: Mapping[str, str], version: str, config: Config, salt_only: bool
) -> list[Finding]:
    """Returns the findings whose risk is accepted."""
    findings = list(inspect_launch(args, env, version, config, salt_only))
    accepted = require_none_refused(findings, config.accept_risks)
    for finding in findings:
        if finding.subject == _TRANSFERS:
            _warn_once(f"{finding.subject} {finding.text}")
    return accepted


@functools.cache
def _warn_once(line: str) -> None:
    """`prefixwall serve` checks its launch, and so does the middleware that it starts."""
    logging.getLogger("prefixwall").warning("%s", line)


def inspect_launch(
    args: Namespace, env: Mapping[str, str], version: str, config: Config, salt_only: bool
) -> Iterator[Finding]:
    yield _release(version, salt_only)
    yield from refused_flags(args, _REFUSED_FLAGS)
    yield from refused_variables(env, _REFUSED_VARIABLES)
    if getattr(args, "tool_server", None) == "demo":
        yield Finding(Status.REFUSED, "--tool-server demo", *RUNS_DEMO_TOOLS)
    if _setting(getattr(args, "aux_output_config", None), "object_key_prefix"):
        text = "writes outputs to an object store, and replaces each request's salt. Remove it."
        yield Finding(Status.REFUSED, "--aux-output-config object_key_prefix", text)
    plugins = env.get("VLLM_PLUGINS", switches.PLUGIN).split(",")
    if switches.PLUGIN not in plugins and not salt_only:
        yield Finding(Status.REFUSED, "VLLM_PLUGINS", "leaves the engine half out. Add prefixwall.")
    if not (getattr(args, "prefix_caching_hash_algo", None) or "sha256").startswith("sha256"):
        text = "is not collision-resistant, so one prompt could pass for another. Use sha256."
        yield Finding(Status.REFUSED, "--prefix-caching-hash-algo", text)
    yield from _connectors(getattr(args, "kv_transfer_config", None), config)
    if (backend := getattr(args, "kv_offloading_backend", None)) and args.kv_offloading_size:
        known = {"native": "OffloadingConnector", "lmcache": "LMCacheMPConnector"}
        yield from _connectors({"kv_connector": known.get(backend, backend)}, config)
    yield from _speculation(args)
    yield from _events(getattr(args, "kv_events_config", None))
    yield from exposing_flags(args, _EXPOSING_FLAGS)
    if env.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG":
        yield Finding(Status.EXPOSED, "VLLM_LOGGING_LEVEL", DEBUG_LOG)
    if env.get("VLLM_MEDIA_CONNECTOR", "http") != "http":
        yield Finding(Status.EXPOSED, "VLLM_MEDIA_CONNECTOR", "may fetch media by its own rules.")
    if salt_only:
        text = "is not checked. One activation scale for a whole batch would leak tokens."
        yield Finding(Status.EXPOSED, "Quantization", text)
    else:
        yield from inspect_batch_scales(config.accept_risks)
    if salt_only and (config.publish or config.cached_tokens == "own" or config.usage_log):
        text = "publish, cached_tokens and usage_log need the engine half, and have no effect."
        yield Finding(Status.EXPOSED, "--salt-only", text)


def _release(version: str, salt_only: bool) -> Finding:
    release, subject = parse_release(version), f"vLLM {version}"
    if release < switches.OLDEST_SUPPORTED:
        return Finding(Status.REFUSED, subject, "has known bugs that lose a salt. Upgrade it.")
    if salt_only:
        return Finding(Status.PROTECTED, subject, "is isolated by a salt for each cache scope.")
    if switches.OLDEST_SUPPORTED <= release <= switches.NEWEST_SUPPORTED:
        return Finding(Status.PROTECTED, subject, "is a supported release.")
    supported = "{}.{} to {}.{}".format(*switches.OLDEST_SUPPORTED, *switches.NEWEST_SUPPORTED)
    return Finding(
        Status.REFUSED,
        subject,
        f"is not supported ({supported} are). Pass --salt-only, or set "
        f"{switches.SALT_ONLY_VARIABLE}=1, to isolate tenants with no sharing.",
    )


def _setting(settings: Any, name: str) -> Any:
    """vLLM parses some JSON flags into dataclasses and leaves others as dicts."""
    return settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)


def _connectors(settings: Any, config: Config) -> Iterator[Finding]:
    if not (name := _setting(settings, "kv_connector")):
        return
    subject, extras = f"KV connector {name}", _setting(settings, "kv_connector_extra_config")
    # A connector from a custom module can have a known name and any behaviour.
    stock = not _setting(settings, "kv_connector_module_path")
    if stock and name == "MultiConnector":
        for inner in _setting(extras, "connectors") or ():
            yield from _connectors(inner, config)
    elif name in _LEAKING_CONNECTORS:
        text = "keys on tokens alone, so tenants would hit each other in it. Use another."
        yield Finding(Status.REFUSED, subject, text)
    elif stock and (how := _ISOLATING_CONNECTORS.get(name.removesuffix("Connector"))):
        yield Finding(Status.PROTECTED, subject, f"{how}.")
    elif stock and name.removesuffix("Connector") in _TRANSFER_CONNECTORS:
        yield _transfers(name, config)
    elif name in config.trusted_connectors:
        yield Finding(Status.EXPOSED, subject, "is unknown, and runs on the operator's word.")
        if _setting(settings, "kv_role") in ("kv_producer", "kv_consumer"):
            yield _transfers(name, config)
    else:
        text = "is unknown. If it keys on block hashes or the salt, list it in trusted_connectors."
        yield Finding(Status.REFUSED, subject, text)


def _transfers(connector: str, config: Config) -> Finding:
    through = "`prefixwall gateway` with `routing` set"
    if "kv_transfer_params" in config.allow_fields:
        text = (
            f"lets any tenant have {connector} fetch any block from any host. Take "
            f"kv_transfer_params out of allow_fields, and put {through} before the router."
        )
        return Finding(Status.EXPOSED, _TRANSFERS, text)
    if not config.gateways:
        text = (
            f"is switched off: {connector} gets no transfer fields, so each prompt is computed "
            f"twice. Put {through} before the router."
        )
        return Finding(Status.EXPOSED, _TRANSFERS, text)
    text = (
        f"works only for requests that come through {through}. For any other, {connector} gets no "
        "transfer fields, and the prompt is computed twice."
    )
    return Finding(Status.PROTECTED, _TRANSFERS, text)


def _speculation(args: Namespace) -> Iterator[Finding]:
    settings = getattr(args, "speculative_config", None)
    methods = (getattr(args, "spec_method", None), _setting(settings, "method"))
    suffix = "suffix" in (*methods, _setting(settings, "model"), getattr(args, "spec_model", None))
    if suffix and _setting(settings, "suffix_decoding_max_cached_requests") != 0:
        text = "drafts from other requests' outputs. Set suffix_decoding_max_cached_requests to 0."
        yield Finding(Status.REFUSED, "Suffix decoding", text, Risk.SHARED_DRAFTS)


def _events(settings: Any) -> Iterator[Finding]:
    if not _setting(settings, "enable_kv_cache_events"):
        return
    text = "publish every tenant's tokens, with no key"
    endpoints = [_setting(settings, name) or "" for name in ("endpoint", "replay_endpoint")]
    if any(re.match(r"tcp://(\*|0\.0\.0\.0|\[?::\]?):", endpoint) for endpoint in endpoints):
        remedy = "Name an ipc:// path or one private address."
        text = f"{text}, on all interfaces. {remedy}"
        yield Finding(Status.REFUSED, "KV events", text, Risk.KV_EVENTS)
    else:
        yield Finding(Status.EXPOSED, "KV events", f"{text}. Keep tenants away from the endpoint.")

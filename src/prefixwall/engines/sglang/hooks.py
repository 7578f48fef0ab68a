"""Every place where PrefixWall hooks into SGLang. Each of its processes installs them all."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from prefixwall.engines.findings import require_none_refused
from prefixwall.engines.sglang import (
    caches,
    engine_hooks,
    fatal_input,
    grammars,
    log_text,
    pool_keeper,
    stock,
)
from prefixwall.engines.sglang.preflight import inspect_release


def _api_hook(name: str) -> Callable[..., Any]:
    """Imports a hook at its first call, so that a scheduler never loads the API half."""
    resolve = functools.cache(pkgutil.resolve_name)
    return lambda *args, **kwargs: resolve(f"{__package__}.{name}")(*args, **kwargs)


_MANAGER = "managers.tokenizer_manager.TokenizerManager"
_RESPONSES = "entrypoints.openai.serving_responses.OpenAIServingResponses"
# By their target's name under `sglang.srt`. Each is called with the stock function first.
HOOKS: dict[str, Callable[..., Any]] = {
    "server_args.ServerArgs.add_cli_args": _api_hook("adapter:add_flag"),
    "server_args.ServerArgs.from_cli_args": _api_hook("adapter:check_flags"),
    "entrypoints.http_server._setup_and_run_http_server": _api_hook("adapter:run_guarded"),
    "entrypoints.http_server._wait_and_warmup": _api_hook("own_calls:warm_up"),
    "entrypoints.server_utils.set_prometheus_multiproc_dir": _api_hook("adapter:keep_metrics"),
    f"{_MANAGER}.generate_request": _api_hook("link:drop_steering"),
    f"{_MANAGER}._validate_and_resolve_lora": _api_hook("adapters:resolve"),
    f"{_RESPONSES}._known_model_names": _api_hook("adapters:known_names"),
    f"{_MANAGER}._validate_one_request": fatal_input.refuse,
    f"{_MANAGER}._send_one_request": _api_hook("link:send_one"),
    f"{_MANAGER}._send_batch_request": _api_hook("link:send_batch"),
    "managers.tokenizer_manager.ReqState.update_request_stats": _api_hook("link:note_stats"),
    "mem_cache.kv_cache_builder._enable_media_prefix_tree": engine_hooks.use_identities,
    "managers.req.Req.bind_multimodal_cache_namespace": engine_hooks.bind,
    "mem_cache.common.match_kv_cache": engine_hooks.match,
    "managers.scheduler.Scheduler.clear_hicache_storage_wrapped": engine_hooks.clear_storage,
    "managers.scheduler.Scheduler.handle_rpc_request": pool_keeper.handle_rpc,
    **grammars.HOOKS,
    **caches.HOOKS,
    "multimodal.media_io._ip_is_public": _api_hook("media_urls:is_public"),
    "multimodal.media_io.get_mm_http_session": _api_hook("media_urls:fresh_session"),
    "multimodal.inkling2.image_processing._load_image_bytes": _api_hook("media_urls:load_image"),
    "multimodal.media_io.download_remote_media": _api_hook("media_urls:no_playlist"),
    "multimodal.media_io._decode_bare_base64": _api_hook("media_urls:no_playlist"),
    "model_executor.model_runner.ModelRunner.load_model": _api_hook("batch_scales:load_model"),
}


def install() -> None:
    require_none_refused([inspect_release(stock.version(), stock.has_identities())])
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    log_text.withhold()
    targets = {f"sglang.srt.{name}": hook for name, hook in HOOKS.items()}
    for target, hook in targets.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    stock_apply = HookRegistry.apply_hooks

    def apply_hooks() -> None:
        """SGLang calls this once all plugins have registered, and only logs a hook that fails."""
        stock_apply()
        if missing := sorted(targets.keys() - HookRegistry._patched):
            raise SystemExit(f"prefixwall: could not hook {', '.join(missing)}. See the log above.")

    HookRegistry.apply_hooks = staticmethod(apply_hooks)

"""LoRA adapters on vLLM: each caller finds only those that it may use."""

import secrets
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from prefixwall.engines.weights import Weights
from prefixwall.http.caller import may_use


class _CallersAdapters(dict[str, Any]):
    """Stands in for vLLM's table of adapters, which every route reads.

    So vLLM itself answers for another tenant's adapter as it does for one that it does not have.
    """

    def __init__(self, loaded: dict[str, Any], of_base_model: Collection[str]) -> None:
        super().__init__(loaded)
        self._of_base_model = of_base_model

    def __contains__(self, name: Any) -> bool:
        is_allowed = isinstance(name, str) and (name in self._of_base_model or may_use(name))
        return is_allowed and super().__contains__(name)

    def values(self) -> Any:
        return [adapter for name, adapter in self.items() if name in self]


def protect_adapters(state: Any) -> list[str]:
    """`state` is that of vLLM's application. Returns the adapters that need an owner."""
    if state.vllm_config.lora_config is None:
        return []
    models, stock_resolve = state.openai_serving_models, state.openai_serving_models.resolve_lora
    # vLLM applies these to every prompt with an image or audio.
    of_base_model = state.vllm_config.lora_config.default_mm_loras or ()

    async def resolve_lora(name: str) -> Any:
        """vLLM's resolvers load an adapter from disk or a hub when a request first names it."""
        return await stock_resolve(name) if may_use(name) else None

    loaded = models.lora_requests
    models.lora_requests = _CallersAdapters(loaded, of_base_model)
    models.resolve_lora = resolve_lora
    _name_each_version(state.engine_client, loaded.values())
    return [name for name in loaded if name not in of_base_model]


def _name_each_version(client: Any, at_start_up: Iterable[Any]) -> None:
    """vLLM keys blocks on an adapter's name and path, so each version gets a name of its own."""
    stock_load, stock_add = client.add_lora, client.engine_core.add_request_async
    loads = {each.lora_int_id: Weights(each.lora_path, True) for each in at_start_up}

    async def add_lora(adapter: Any) -> Any:
        # What runs during a load may see either weights, so it has a version of its own.
        during, after = (Weights(adapter.lora_path, False) for _ in range(2))
        loads[adapter.lora_int_id] = during
        try:
            return await stock_load(adapter)
        finally:
            loads[adapter.lora_int_id] = after

    async def add_request_async(request: Any) -> None:
        if adapter := request.lora_request:
            weights = loads[adapter.lora_int_id]
            # vLLM may drop an adapter from memory at any moment, and then reads its files again.
            version = secrets.token_hex(16) if weights.is_overwritten else await weights.version()
            name = f"{adapter.lora_name}@{version}"
            request.lora_request = msgspec.structs.replace(adapter, lora_name=name)
            for feature in request.mm_features or ():
                # These differ only if adapters also change the encoder.
                if feature.identifier != feature.mm_hash:
                    feature.identifier = f"{version}:{feature.identifier}"
        await stock_add(request)

    client.add_lora, client.engine_core.add_request_async = add_lora, add_request_async

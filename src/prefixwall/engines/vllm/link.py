"""An API process's link to its engine cores: stamps go down it, totals come back."""

import asyncio
import copy
import uuid
from collections.abc import Callable, Collection
from typing import Any

from prefixwall.asgi.guard import Caller, current_caller
from prefixwall.engines.orders import Orders
from prefixwall.engines.totals import Snapshot
from prefixwall.engines.vllm.engine_hooks import SALTED_LABEL, TENANT_LABEL
from prefixwall.engines.vllm.media import scope_media
from prefixwall.errors import PrefixWallError

_TRANSFER_FIELDS = frozenset({"kv_transfer_params", "ec_transfer_params"})


class EngineLink:
    def __init__(self, client: Any, allowed_fields: Callable[[], Collection[str]]) -> None:
        self._client = client
        self._cores = client.engine_core
        self._allowed_fields = allowed_fields

    @property
    def ranks(self) -> int:
        return len(self._cores.core_engines)

    def attach(self) -> None:
        """Every route's requests pass this one method, in the task that serves the route."""
        stock_add = self._cores.add_request_async

        async def add_request_async(request: Any) -> None:
            await stock_add(self._stamped(request))

        self._cores.add_request_async = add_request_async
        scope_media(self._client.renderer)

    def _stamped(self, request: Any) -> Any:
        caller = current_caller.get()
        request.cache_salt = caller.stamp if caller else uuid.uuid4().hex
        if caller:
            labels = {TENANT_LABEL: caller.name, SALTED_LABEL: "1" * caller.client_salted}
            request.trace_headers = {**(request.trace_headers or {}), **labels}
        # Uploads and WebSockets have no JSON body for the guard to drop these from.
        params = request.sampling_params
        extras = params.extra_args if params else None
        if extras and (dropped := _TRANSFER_FIELDS.difference(self._allowed_fields())):
            request.sampling_params = copy.copy(params)
            request.sampling_params.extra_args = {
                key: value for key, value in extras.items() if key not in dropped
            }
        return request

    async def configure(self, orders: Orders) -> None:
        try:
            await self._cores.call_utility_all_async("prefixwall_configure", orders.encode())
        except Exception as error:
            raise PrefixWallError(
                f"The engine half is not active ({error}). Install PrefixWall and set "
                "PREFIXWALL_CONFIG wherever an engine core runs, and look in the log above for "
                '"Failed to load plugin".'
            ) from None

    async def snapshots(self) -> list[Snapshot]:
        snapshots = await self._cores.call_utility_all_async("prefixwall_snapshot")
        return [snapshot for snapshot in snapshots if snapshot]

    async def purge(self) -> bool:
        """Running requests are preempted and recomputed, so that they hold no block back."""
        resets = await self._cores.call_utility_all_async("reset_prefix_cache", True, True)
        await self._client.reset_mm_cache()
        await self._client.reset_encoder_cache()
        return all(resets)

    async def cached_tokens(self, caller: Caller, tokens: list[int], rank: int) -> int:
        """Runs a prompt on one engine, past the HTTP layer, and returns its hit."""
        from vllm import PoolingParams, SamplingParams
        from vllm.inputs import tokens_input

        params = SamplingParams(max_tokens=1, detokenize=False)
        if self._client.model_config.runner_type == "pooling":
            tasks = await self._client.get_supported_tasks()
            params = PoolingParams(
                task=next((t for t in ("embed", "classify") if t in tasks), tasks[0])
            )

        async def run() -> int:
            current_caller.set(caller)
            outputs = await self._client.add_request(
                f"prefixwall-{uuid.uuid4().hex}",
                tokens_input(tokens),
                params,
                data_parallel_rank=self._rank_id(rank),
            )
            while not (output := await outputs.get()).finished:
                pass
            return int(output.num_cached_tokens or 0)

        return await asyncio.create_task(run())

    def _rank_id(self, rank: int) -> int | None:
        return rank if self.ranks > 1 else None

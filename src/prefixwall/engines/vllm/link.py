"""An API process's link to its engine cores: it stamps each request, and asks for totals."""

import asyncio
import contextlib
import copy
import functools
import uuid
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any

import msgspec

from prefixwall.core.settings import EngineSettings
from prefixwall.core.stamps import Stamper
from prefixwall.engines.catalogue_link import Prompt
from prefixwall.engines.counting import Counting
from prefixwall.engines.stamping import Stamping
from prefixwall.engines.vllm.beam_search import is_follow_up, track_beam_searches
from prefixwall.engines.vllm.media import scope_media
from prefixwall.errors import PrefixWallError
from prefixwall.http.caller import Caller, current_caller
from prefixwall.http.steering import TRANSFER_FIELDS, Leg
from prefixwall.pool.tending import Chores, Report
from prefixwall.reporting.accounts import Stats

_FINISH_SECONDS = 10

# The start-up proof sends this in place of a stamp.
_forged_stamp: ContextVar[str] = ContextVar("prefixwall_forged_stamp", default="")


class EngineLink:
    def __init__(self, client: Any, allowed_fields: Callable[[], Collection[str]]) -> None:
        self._client = client
        self._cores = client.engine_core
        self._allowed_fields = allowed_fields

    def attach(self, stamping: Stamping, counting: Counting) -> None:
        """Every route's requests pass `add_request_async`, in the task that serves the route."""
        stock_add, stock_shutdown = self._cores.add_request_async, self._client.shutdown
        states = self._client.output_processor.request_states
        loop = asyncio.get_running_loop()

        async def add_request_async(request: Any) -> None:
            if caller := current_caller.get():
                prompt, shown_id = prompt_of(request), request.external_req_id or request.request_id
                # The prefill leg has been billed and counted. Here nearly all would be a hit.
                follow_up = is_follow_up() or caller.leg is Leg.DECODE
                stamp = await stamping.stamp(caller, prompt, shown_id, follow_up)
                if not follow_up and (state := states.get(request.request_id)):
                    counting.watch(caller, prompt, stamp, functools.partial(_hit_of, state))
                request.cache_salt = self._stamper.sign(stamp, request.request_id)
            else:
                request.cache_salt = _forged_stamp.get() or uuid.uuid4().hex
            self._drop_steering(request, caller)
            await stock_add(request)

        def shutdown(*args: Any, **kwargs: Any) -> None:
            self._let_engines_finish_writing(loop)
            stock_shutdown(*args, **kwargs)

        self._cores.add_request_async = add_request_async
        self._client.shutdown = shutdown
        scope_media(self._client.renderer)
        track_beam_searches()

    def _let_engines_finish_writing(self, loop: asyncio.AbstractEventLoop) -> None:
        """On SIGTERM, vLLM kills its engines from a helper thread, with no time to clean up."""
        with contextlib.suppress(RuntimeError):
            if asyncio.get_running_loop() is loop:
                return
        if loop.is_running():
            call = self._cores.call_utility_all_async("prefixwall_finish_writing")
            with contextlib.suppress(Exception):
                asyncio.run_coroutine_threadsafe(call, loop).result(_FINISH_SECONDS)

    def _drop_steering(self, request: Any, caller: Caller | None) -> None:
        params = request.sampling_params
        if params and (extras := params.extra_args):
            allowed = self._allowed_fields()
            dropped: Collection[str] = TRANSFER_FIELDS.difference(allowed)
            if caller and caller.leg:
                dropped = ()
            # Uploads and WebSockets have no JSON body for the guard to drop `vllm_xargs` from.
            if "vllm_xargs" not in allowed and not (caller and caller.body_checked):
                dropped = extras
            request.sampling_params = copy.copy(params)
            request.sampling_params.extra_args = {
                key: value for key, value in extras.items() if key not in dropped
            }

    async def configure(self, settings: EngineSettings) -> None:
        self._stamper = Stamper(settings.stamp_key)
        encoded = msgspec.json.encode(settings).decode()
        try:
            await self._cores.call_utility_all_async("prefixwall_configure", encoded)
        except Exception as error:
            raise PrefixWallError(
                f"The engine half is not active ({error}). Install PrefixWall and set "
                "PREFIXWALL_CONFIG wherever an engine core runs, and look in the log above for "
                '"Failed to load plugin".'
            ) from None

    async def stats(self) -> list[Stats]:
        return list(await self._cores.call_utility_all_async("prefixwall_stats"))

    async def purge(self) -> bool:
        """Running requests are stopped and computed again, since their blocks cannot be freed."""
        resets = await self._cores.call_utility_all_async("reset_prefix_cache", True, True)
        await self._client.reset_mm_cache()
        await self._client.reset_encoder_cache()
        return all(resets)

    async def tend(self, chores: Chores) -> list[Report]:
        encoded = msgspec.json.encode(chores).decode()
        reports = await self._cores.call_utility_all_async("prefixwall_tend", encoded)
        return [msgspec.json.decode(each, type=Report) for each in reports]

    async def compute(self, caller: Caller, tokens: list[int]) -> None:
        for rank in range(len(self._cores.core_engines)):
            await self.cached_tokens(caller, tokens, rank)

    async def cached_tokens(self, sender: Caller | str, tokens: list[int], rank: int) -> int:
        """Runs a prompt on one engine, past the HTTP layer. A string is sent as a forged stamp."""
        from vllm import PoolingParams, SamplingParams
        from vllm.inputs import tokens_input

        params = SamplingParams(max_tokens=1, detokenize=False)
        if self._client.model_config.runner_type == "pooling":
            tasks = await self._client.get_supported_tasks()
            params = PoolingParams(
                task=next((t for t in ("embed", "classify") if t in tasks), tasks[0])
            )

        async def run() -> int:
            current_caller.set(None if isinstance(sender, str) else sender)
            _forged_stamp.set(sender if isinstance(sender, str) else "")
            outputs = await self._client.add_request(
                f"prefixwall-{uuid.uuid4().hex}",
                tokens_input(tokens),
                params,
                data_parallel_rank=rank if len(self._cores.core_engines) > 1 else None,
            )
            while not (output := await outputs.get()).finished:
                pass
            return int(output.num_cached_tokens or 0)

        return await asyncio.create_task(run())


def prompt_of(request: Any) -> Prompt:
    tokens = request.prompt_token_ids or []
    if request.prompt_embeds is not None:
        tokens = []
    elif request.mm_features:
        tokens = tokens[: min(feature.mm_position.offset for feature in request.mm_features)]
    return Prompt(tokens, request.lora_request.lora_name if request.lora_request else "")


def _hit_of(state: Any) -> int | None:
    """`state` is the API process's own record of a request."""
    return None if state.is_prefilling else int(state.num_cached_tokens)

"""Admits each prompt as it leaves SGLang's API process, and accounts for its hit.

The one engine half is here and not in a scheduler, so all ranks get the same decision, and a stamp
needs no signature.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from prefixwall.core.settings import EngineSettings
from prefixwall.engines.catalogue_link import Prompt
from prefixwall.engines.counting import Counting
from prefixwall.engines.engine_half import Admission, EngineHalf
from prefixwall.engines.sglang.adapters import of_these_weights
from prefixwall.engines.sglang.calls import Call, Prefill, current_call
from prefixwall.engines.sglang.identities import (
    BLOCK_TOKENS,
    Identities,
    content_keys,
    identities_of,
    owner_of,
    put_identities,
    unshared,
)
from prefixwall.engines.sglang.pools import Pools
from prefixwall.engines.sglang.purging import purge
from prefixwall.engines.sglang.routes import SGLANG_ROUTES, current_route
from prefixwall.engines.stamping import Stamping
from prefixwall.engines.weights import Weights
from prefixwall.http.caller import Caller, current_caller
from prefixwall.http.stored_responses import CREATE_RESPONSE
from prefixwall.logs import log_error
from prefixwall.pool.tending import Chores, Report
from prefixwall.reporting.accounts import Stats

# With any of these, the cached values follow from more than the tokens before them.
_OTHER_INPUTS = (
    "mm_inputs",
    "input_embeds",
    "positional_embed_overrides",
    "token_type_ids",
    "multi_item_delimiter_indices",
    "decision_layout",
)
# Unlimited-OCR shifts positions, and splices in other values, by the `custom_params` that start so.
_DOCUMENT_PARAMETERS = "uocr_doc_"


@dataclass
class Trial:
    """One request of the start-up proof."""

    # If set, it has these in place of the policy's.
    identities: Identities | None
    cached_tokens: int = 0


current_trial: ContextVar[Trial | None] = ContextVar("prefixwall_trial", default=None)


@dataclass
class _Sent:
    admission: Admission
    # Is given the admission, and the tokens that were cached.
    note_hit: Callable[[Admission, int], None]
    trial: Trial | None
    cached_tokens: int | None = None


class EngineLink:
    """`manager` is SGLang's `TokenizerManager`."""

    def __init__(
        self,
        manager: Any,
        flags: Any,
        cache_tokens: int,
        allowed_fields: Callable[[], Collection[str]],
    ) -> None:
        self._manager, self._flags, self._cache_tokens = manager, flags, cache_tokens
        self.allowed_fields = allowed_fields
        self._half: EngineHalf | None = None
        self.pools = Pools(manager, flags)

    def attach(self, stamping: Stamping, counting: Counting) -> None:
        self._stamping, self._counting = stamping, counting
        loaded = self._manager.lora_ref_cache.values()
        self._weights = {each.lora_id: Weights(each.lora_path, True) for each in loaded}
        self._manager.prefixwall = self

    async def place(self, request: Any) -> Identities:
        # A health check. Clients cannot choose such an id.
        if self._half is None or request.rid.startswith("HEALTH_CHECK"):
            return unshared()
        half, call = self._half, current_call.get() or Call()
        if prefill := call.prefills.get(id(request.input_ids)):
            call.bill(half, prefill, request.rid)
            self._await_hit(request, _Sent(prefill.admission, lambda *_: None, None))
            return prefill.identities
        # A diffusion model's tokens also attend to those after them.
        is_text = is_plain_text(request) and not self._flags.dllm_algorithm
        prompt = prompt_of(request, self._manager.max_req_input_len) if is_text else Prompt(())
        caller = current_caller.get()
        stamp = await self._stamping.stamp(caller, prompt, request.rid) if caller else None
        inputs = request.input_ids or getattr(request, "input_embeds", None) or ()
        tokens = min(len(inputs), self._manager.max_req_input_len)
        # Under `isolate`, these serve only the probing alert, the trace and `cached_tokens`.
        admission = half.admit(stamp, content_keys(prompt.tokens, prompt.adapter), tokens)
        identities, trial = identities_of(half.cipher, admission, is_text), current_trial.get()
        if request.lora_name and (weights := self._weights.get(request.lora_id)):
            identities = await of_these_weights(identities, weights)
        identities = identities._replace(owner=owner_of(admission.stamp))

        note_hit: Callable[[Admission, int], None]
        if call.has_choices and request.input_ids is not None:
            prefill = Prefill(request.input_ids, identities, admission)
            call.prefills[id(request.input_ids)] = prefill
            note_hit = functools.partial(_bill_later, prefill)
        else:
            # A scheduler holds back the first tokens of a request that does not stream.
            most_tokens = request.sampling_params.max_new_tokens
            is_timely = getattr(request, "stream", False) or most_tokens in (0, 1)
            admission = call.with_line_id(admission, request.rid)
            note_hit = functools.partial(half.first_output, is_timely=is_timely)
        self._await_hit(request, sent := _Sent(admission, note_hit, trial))
        if caller and stamp:
            self._counting.watch(caller, prompt, stamp, lambda: sent.cached_tokens)
        return trial.identities if trial and trial.identities else identities

    def _await_hit(self, request: Any, sent: _Sent) -> None:
        if state := self._manager.rid_to_state.get(request.rid):
            state.prefixwall = sent

    async def configure(self, settings: EngineSettings) -> None:
        if self._half is None:
            self._half = EngineHalf(settings, BLOCK_TOKENS, self._cache_tokens // BLOCK_TOKENS)
        else:
            self._half.configure(settings)
        await self.pools.configure(settings.pool)

    async def stats(self) -> list[Stats]:
        return [self._half.stats() | self.pools.stats() if self._half else {}]

    async def purge(self) -> bool:
        # A client that hangs up must not leave the server paused.
        is_empty = await asyncio.shield(purge(self._manager))
        if is_empty and self._half:
            self._half.comparison.clear()
        return is_empty

    async def tend(self, chores: Chores) -> list[Report]:
        return await self.pools.tend(chores)

    async def compute(self, caller: Caller, tokens: list[int]) -> None:
        for rank in cache_ranks(self._manager, self._flags):
            await run_prompt(self._manager, rank, caller, tokens)

    def close(self) -> None:
        if self._half:
            self._half.accounts.lines.close()


def cache_ranks(manager: Any, flags: Any) -> Sequence[int | None]:
    """SGLang lets only a request for generation choose its data-parallel cache."""
    return range(flags.dp_size) if flags.dp_size > 1 and manager.is_generation else [None]


async def run_prompt(
    manager: Any, rank: int | None, caller: Caller, tokens: list[int], trial: Trial | None = None
) -> None:
    """It skips the HTTP layer."""
    from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput

    fields = {"input_ids": list(tokens), "log_metrics": False}
    if manager.is_generation:
        params = {"max_new_tokens": 1, "temperature": 0}
        request = GenerateReqInput(**fields, sampling_params=params, routed_dp_rank=rank)
    else:
        request = EmbeddingReqInput(**fields)

    async def run() -> None:
        current_caller.set(caller)
        current_trial.set(trial)
        async for _ in manager.generate_request(request):
            pass

    await asyncio.create_task(run())


def is_plain_text(request: Any) -> bool:
    parameters = request.sampling_params.custom_params or ()
    if any(name.startswith(_DOCUMENT_PARAMETERS) for name in parameters):
        return False
    is_causal = getattr(request, "bidir_prefix_len", -1) < 0
    return is_causal and all(getattr(request, name, None) is None for name in _OTHER_INPUTS)


def prompt_of(request: Any, longest: int) -> Prompt:
    """A scheduler may cut a prompt to `longest`, and change the last token that it keeps."""
    tokens = request.input_ids
    return Prompt(
        tokens[: longest - 1] if len(tokens) > longest else tokens, request.lora_name or ""
    )


def _bill_later(prefill: Prefill, admission: Admission, hit_tokens: int) -> None:
    prefill.admission = admission
    prefill.note_hit(hit_tokens)


def drop_steering(stock: Callable[..., Any], manager: Any, obj: Any, *more: Any, **kw: Any) -> Any:
    """The guard has done this for a body's top level. Some routes read them from deeper in."""
    caller, link = current_caller.get(), getattr(manager, "prefixwall", None)
    if caller and link and not caller.self_test:
        forbidden = SGLANG_ROUTES.forbidden_fields(link.allowed_fields())
        if current_route.get() == CREATE_RESPONSE:
            # The guard has made this id, and cancelling the response needs it.
            forbidden.discard("rid")
        for name in forbidden:
            if getattr(obj, name, None) is not None:
                setattr(obj, name, None)
    current_call.set(Call(obj))
    return stock(manager, obj, *more, **kw)


async def send_one(stock: Callable[..., Awaitable[None]], manager: Any, request: Any) -> None:
    await _give_identities(manager, request)
    await stock(manager, request)


async def send_batch(
    stock: Callable[..., Awaitable[None]], manager: Any, requests: Sequence[Any]
) -> None:
    for request in requests:
        await _give_identities(manager, request)
    await stock(manager, requests)


async def _give_identities(manager: Any, request: Any) -> None:
    try:
        link: EngineLink | None = getattr(manager, "prefixwall", None)
        identities = await link.place(request) if link else unshared()
    except Exception as error:
        log_error(error)
        identities = unshared()
    put_identities(request, identities)


def note_stats(stock: Callable[..., Any], state: Any, *args: Any) -> Any:
    """Called for each output. Every usage field of every route derives from what it returns."""
    is_first = state.request_stats is None
    stats = stock(state, *args)
    sent: _Sent | None = getattr(state, "prefixwall", None)
    if stats is None or sent is None:
        return stats
    if is_first:
        try:
            _account(sent, stats)
        except Exception as error:
            # SGLang would end the server.
            log_error(error)
    if (shown := sent.admission.shown_tokens) is None:
        return stats
    return replace(stats, cached_tokens=shown, cached_tokens_details=None)


def _account(sent: _Sent, stats: Any) -> None:
    # A scheduler answers a request that it rejects by running one token in the prompt's place.
    # That must not be billed, nor timed as a quick miss.
    if stats.prompt_tokens == 1 < sent.admission.tokens:
        return
    # For some models it is the scheduler that expands an image into tokens.
    sent.note_hit(replace(sent.admission, tokens=stats.prompt_tokens), stats.cached_tokens)
    sent.cached_tokens = stats.cached_tokens
    if sent.trial:
        sent.trial.cached_tokens = stats.cached_tokens

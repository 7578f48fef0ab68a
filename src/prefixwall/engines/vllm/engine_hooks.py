"""Hooks into vLLM's engine core: block hashes become stored keys, and grammars get a scope."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from prefixwall.core.rule import Stamp, one_off
from prefixwall.core.settings import EngineSettings
from prefixwall.engines.engine_half import Admission, EngineHalf
from prefixwall.engines.grammars import call_in, scope_of
from prefixwall.engines.vllm import grammars
from prefixwall.engines.vllm.pool_keeper import PoolKeeper
from prefixwall.logs import show_logs
from prefixwall.pool.tending import Chores, Report
from prefixwall.reporting.accounts import Stats


class StoredKeyHasher(msgspec.Struct, eq=False):
    """Stands in for a request's block hasher, for the blocks that come after admission."""

    half: EngineHalf
    admission: Admission
    # vLLM's own hashes, which `request.block_hashes` no longer holds, and its own hasher.
    content: list[bytes]
    stock: Callable[[Any], list[bytes]] | None
    salt: str

    def __repr__(self) -> str:
        """The fields must not reach a log."""
        return "StoredKeyHasher()"

    def __call__(self, request: Any) -> Sequence[bytes]:
        stored = request.block_hashes
        if (len(stored) + 1) * self.half.block_tokens > request.num_tokens or self.stock is None:
            return ()
        salt, content = request.cache_salt, self.content
        # The scheduler may have shortened the list of hashes. The blocks that replace the lost ones
        # need not be those that the rule saw, so they are private, like generated blocks.
        del content[len(stored) :]
        # vLLM chains each hash from the last one, so it must see content keys here, and no salt.
        # If the scheduler has replaced our salt, its own affects the KV values and must stay.
        request.block_hashes, request.cache_salt = content, None if salt == self.salt else salt
        try:
            fresh = self.stock(request)
        finally:
            request.block_hashes, request.cache_salt = stored, salt
        content += fresh
        return self.half.cipher.seal(self.admission.placement.rest, fresh)


def admit(half: EngineHalf, incoming: Any, build: Callable[[Any], Any]) -> Any:
    """Verifies the stamp, lets vLLM build its request and hash it with no salt, and seals that."""
    stamp = half.stamper.verify(incoming.cache_salt, incoming.request_id)
    incoming.cache_salt = None
    # This also starts to compile any grammar.
    scope = scope_of(stamp.holder, stamp.requester.salt) if stamp else os.urandom(16).hex()
    built = call_in(scope, build, incoming)
    request = built[0]
    content = request.block_hashes
    admission = half.admit(stamp, content, request.num_prompt_tokens)
    # Some KV connectors ignore block hashes and key on tokens and salt, so put a salt back.
    request.cache_salt = salt = admission.stamp.requester.salt
    request._block_hasher = StoredKeyHasher(half, admission, content, request._block_hasher, salt)
    request.block_hashes = half.cipher.seal_prompt(admission.placement, content)
    return built


def stamp_of(request: Any) -> Stamp:
    hasher = request._block_hasher
    return hasher.admission.stamp if isinstance(hasher, StoredKeyHasher) else Stamp(one_off())


def report_first_output(request: Any, stats: Any) -> None:
    hasher = request._block_hasher
    if isinstance(hasher, StoredKeyHasher):
        hasher.half.first_output(hasher.admission, stats.num_cached_tokens)
        # Every usage field of every route derives from this number.
        if hasher.admission.shown_tokens is not None:
            stats.num_cached_tokens = hasher.admission.shown_tokens


@functools.cache
def install() -> None:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.request import Request

    grammars.install()
    stock_preprocess = EngineCore.preprocess_add_request
    stock_shutdown, stock_reset = EngineCore.shutdown, EngineCore.reset_prefix_cache
    stock_take_stats = Request.take_prefill_stats

    def preprocess_add_request(engine: Any, request: Any) -> Any:
        if getattr(request, "block_hashes", None) is not None:
            # Newer releases can hash in the API process. Those hashes have the stamp as a salt.
            request.block_hashes = None
        if (half := engine.prefixwall) is None:
            # No API process has sent settings, so no stamp can be checked.
            request.cache_salt = os.urandom(16).hex()
            return call_in(request.cache_salt, stock_preprocess, engine, request)
        built = admit(half, request, functools.partial(stock_preprocess, engine))
        if (stamp := stamp_of(built[0])).pin:
            engine.prefixwall_keeper.offer(stamp, built[0].block_hashes)
        return built

    def take_prefill_stats(request: Any) -> Any:
        stats = stock_take_stats(request)
        if stats is not None:
            report_first_output(request, stats)
        return stats

    def reset_prefix_cache(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if (is_reset := stock_reset(engine, *args, **kwargs)) and engine.prefixwall:
            engine.prefixwall.comparison.clear()
        return is_reset

    def shutdown(engine: Any, *args: Any, **kwargs: Any) -> None:
        _finish_writing(engine)
        stock_shutdown(engine, *args, **kwargs)

    EngineCore.prefixwall = EngineCore.prefixwall_keeper = None
    EngineCore.shutdown = shutdown
    # vLLM reads the signature of a method that is called by name.
    EngineCore.reset_prefix_cache = functools.wraps(stock_reset)(reset_prefix_cache)
    EngineCore.preprocess_add_request = preprocess_add_request
    Request.take_prefill_stats = take_prefill_stats
    # The API process calls these by name. They come last, so that an engine which answers them is
    # sure to have every hook above.
    EngineCore.prefixwall_configure = _configure
    EngineCore.prefixwall_stats = _stats
    EngineCore.prefixwall_tend = _tend
    EngineCore.prefixwall_finish_writing = _finish_writing


def _configure(engine: Any, encoded_settings: str) -> None:
    show_logs()
    settings = msgspec.json.decode(encoded_settings, type=EngineSettings)
    if engine.prefixwall is None:
        scheduler = engine.scheduler
        # Not the config's block size. On a hybrid model, `--prefix-match-unit` makes hashes finer
        # than blocks, and context parallelism makes them coarser.
        hash_size = scheduler.hash_block_size
        cache_blocks = scheduler.kv_cache_config.num_blocks * scheduler.block_size // hash_size
        engine.prefixwall_keeper = PoolKeeper(engine, stamp_of)
        engine.prefixwall = EngineHalf(settings, hash_size, cache_blocks)
    else:
        engine.prefixwall.configure(settings)
    engine.prefixwall_keeper.configure(settings.pool)


def _stats(engine: Any) -> Stats:
    half: EngineHalf | None = engine.prefixwall
    return half.stats() | engine.prefixwall_keeper.stats() if half else {}


def _tend(engine: Any, encoded_chores: str) -> str:
    keeper: PoolKeeper | None = engine.prefixwall_keeper
    chores = msgspec.json.decode(encoded_chores, type=Chores)
    report = keeper.tend(chores) if keeper else Report(fault="one of its engines is starting")
    return msgspec.json.encode(report).decode()


def _finish_writing(engine: Any) -> None:
    if engine.prefixwall:
        engine.prefixwall.accounts.lines.close()

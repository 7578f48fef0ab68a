"""Hooks into SGLang's schedulers. They apply the identities that the API process has chosen.

An exception here would end the server, so any fault of ours makes the request private instead.
"""

from collections.abc import Callable
from typing import Any

from prefixwall.engines.sglang.identities import (
    BLOCK_TOKENS,
    Identities,
    read_identities,
    unshared,
)
from prefixwall.logs import log_error, show_logs

# Requests with identities all have this salt, or they could share nothing.
COMMON_SALT = "prefixwall"


def use_identities(stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Stock SGLang builds a tree that reads identities only for a few vision models."""
    show_logs()
    return True


def bind(stock: Callable[..., None], request: Any, **options: Any) -> None:
    """SGLang calls this as it creates a request, and again once it has attached any media."""
    identities: Identities | None = getattr(request, "prefixwall", None)
    if identities is None:
        try:
            identities = read_identities(request)
        except Exception as error:
            log_error(error)
            identities = unshared()
    request.prefixwall, request._user_cache_salt = identities, identities.salt
    stock(request, **options)
    # SGLang changes the salt if more than the tokens goes into the cached values.
    is_text = request.cache_salt == identities.salt and request.multimodal_inputs is None
    if identities.starts and is_text:
        try:
            request.media_prefix_identity = type(request.media_prefix_identity)(identities.starts)
            request.cache_salt = request._user_cache_salt = COMMON_SALT
        except Exception as error:
            log_error(error)


def match(
    stock: Callable[..., Any], req: Any, tree_cache: Any, token_ids: Any = None, **options: Any
) -> Any:
    if req.cache_salt == COMMON_SALT:
        try:
            if not tree_cache.supports_media_prefix:
                _isolate_by_salt(req)
            elif req.prefixwall.borrowed_tokens and tree_cache.page_size % BLOCK_TOKENS:
                limit = options.get("max_prefix_len")
                options["max_prefix_len"] = _whole_block_limit(req, tree_cache, token_ids, limit)
        except Exception as error:
            log_error(error)
            options["max_prefix_len"] = 0
            req.skip_radix_cache_insert = True
    return stock(req, tree_cache, token_ids, **options)


def _whole_block_limit(req: Any, tree_cache: Any, token_ids: Any, limit: int | None) -> int | None:
    """Keeps a hit from ending inside a borrowed block.

    The lender's namespace also holds its other prompts. If the shared one has been evicted, a hit
    that ended at any token would show how many tokens those have in common with it.
    """
    from sglang.srt.mem_cache import common

    tokens = req.origin_input_ids + req.output_ids if token_ids is None else token_ids
    # Under EAGLE each cached position also depends on the token after it.
    look_ahead = int(getattr(tree_cache, "tree_core", tree_cache).is_eagle)
    while True:
        key = common._req_radix_key(tree_cache, req, tokens, limit)
        found = tree_cache.match_prefix(common.MatchPrefixParams(key=key))
        hit = found.device_prefix_len + found.host_hit_length
        matched: int = hit + look_ahead if hit else 0
        if matched % BLOCK_TOKENS == 0 or matched >= req.prefixwall.borrowed_tokens:
            return limit
        limit = matched - matched % BLOCK_TOKENS
        # A sliding window or a recurrent state may be missing there, and the hit then ends earlier.
        # Larger pages can have no boundary at a block's, so they would be cut down to nothing.
        if tree_cache.page_size > 1:
            return limit


def _isolate_by_salt(req: Any) -> None:
    req.prefixwall = Identities(req.prefixwall.salt, owner=req.prefixwall.owner)
    req.bind_multimodal_cache_namespace()


def clear_storage(stock: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    """SGLang answers with success whatever its backend says, so this asks the backend again."""
    reply = stock(scheduler, request)
    try:
        # Only some backends return anything.
        reply.success &= scheduler.tree_cache.cache_controller.storage_backend.clear() is not False
    except Exception as error:
        log_error(error)
        reply.success = False
    return reply

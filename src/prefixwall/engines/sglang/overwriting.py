"""Zeroes free pages, in the pools that keep all of a token's values in one row of each layer."""

import math
from typing import Any

# It keeps one call to a few milliseconds.
_MOST_TOKENS = 4096
_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")


def overwrite_some(scheduler: Any, first_page: int) -> float | None:
    """Returns the page to go on from, which is infinite at the end. None if it cannot."""
    import torch

    allocator = scheduler.token_to_kv_pool_allocator
    # A draft model has a pool of its own, and with the memory saver a pool may be unmapped.
    if scheduler.draft_worker or scheduler.server_args.enable_memory_saver:
        return None
    if type(allocator).__name__ not in _ALLOCATORS:
        return None
    pool, size = allocator.get_kvcache(), allocator.page_size
    if type(pool).__name__ != "MHATokenToKVPool" or pool.kv_cache_layout != "nhd":
        return None
    buffers = [*pool.k_buffer, *pool.v_buffer]
    if any(len(each) < allocator.size + size for each in buffers):
        return None
    end, free = first_page + math.ceil(_MOST_TOKENS / size), allocator.get_all_free_pages()
    pages = free[(free >= first_page) & (free < end)]
    rows = (pages[:, None] * size + torch.arange(size, device=pages.device)).flatten()
    # A step that is under way may still write for a request that has ended.
    torch.get_device_module(pages.device).synchronize()
    for each in buffers:
        each[rows] = 0
    return end if end * size <= allocator.size else math.inf

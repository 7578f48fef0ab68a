"""With TEST_POOL_PROBE naming a folder, a test can look into a scheduler's pool, or break ours.

/server_info gives the rows that hold values, and checks the tree. A file `break` makes our next
look at the tree fail.
"""

import functools
import os
from pathlib import Path


@functools.cache
def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.managers.scheduler.Scheduler.get_internal_state"
    HookRegistry.register(target, _with_pool, HookType.AROUND)


def _with_pool(stock, scheduler, request):
    reply, tree = stock(scheduler, request), scheduler.tree_cache
    tree.sanity_check()
    if buffers := getattr(scheduler.token_to_kv_pool_allocator.get_kvcache(), "k_buffer", None):
        written = sum(each[tree.page_size :].flatten(1).any(1) for each in buffers)
        reply.internal_state["written_rows"] = int(written.count_nonzero())
    core = tree.tree_core
    reply.internal_state["cached_rows"] = core.full_evictable_size() + core.full_protected_size()
    reply.internal_state["tree_core"] = type(core).__name__
    if Path(os.environ["TEST_POOL_PROBE"], "break").exists():
        scheduler.prefixwall._fair._path = None
    return reply

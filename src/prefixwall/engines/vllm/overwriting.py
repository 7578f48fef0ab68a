"""Zeroes freed blocks, on the workers whose own code can do that for all of a model's layers."""

from typing import Any

from prefixwall.logs import log_error


def overwrite(engine: Any, block_ids: list[int]) -> bool:
    # A connector may still be reading a block that the pool counts as free.
    if engine.scheduler.connector or engine.model_executor.is_sleeping:
        return False
    return all(engine.collective_rpc(_zero, args=(block_ids,)))


def _zero(worker: Any, block_ids: list[int]) -> bool:
    """An exception here would end a worker that has a process of its own."""
    try:
        runner: Any = getattr(worker, "model_runner", None)
        groups = runner.kv_cache_config.kv_cache_groups if runner else ()
        if {type(group.kv_cache_spec).__name__ for group in groups} != {"FullAttentionSpec"}:
            return False
        # An accelerator's runner has one only for the models that need it.
        if zeroer := getattr(runner, "kv_block_zeroer", getattr(runner, "_kv_block_zeroer", None)):
            zeroer.zero_block_ids(block_ids)
        elif type(runner).__name__ == "CPUModelRunner" and hasattr(runner, "_zero_block_ids"):
            runner._zero_block_ids(block_ids)
        else:
            return False
    except Exception as error:
        log_error(error)
        return False
    return True

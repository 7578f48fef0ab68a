"""What `forget` leaves in the memory of a real model's cache."""

import random

import pytest

from testbed.engine_core import BLOCK, Engine, stamp

pytestmark = pytest.mark.engine("own")


def test_forgotten_blocks_are_zeroed_and_no_others(tmp_path):
    # Here, so that collecting the scenarios does not import torch.
    from testbed import tiny_models

    model = tiny_models.write_model(tmp_path, tiny_models.full_attention())
    engine = Engine(300, 64 * BLOCK, model=model, worker_cls="auto", block_size=32)
    layers = engine.core.vllm_config.compilation_config.static_forward_context.values()
    caches = [layer.kv_cache for layer in layers]
    for cache in caches:
        cache.zero_()

    def written():
        return {id for cache in caches for id in range(1, 301) if cache[id].any()}

    def answer(tenant, tokens):
        request = engine.add(stamp(tenant), tokens, reply_tokens=8)
        return engine.run()[request.request_id], [*request.output_token_ids]

    own, *secrets = (random.Random(n).choices(range(100, 9000), k=40 * BLOCK + 3) for n in range(4))
    _, reply = answer("stays", own)
    kept = {block.block_id for block in engine.pool.blocks if block.block_hash}
    for secret in secrets:
        answer("leaves", secret)
    assert len(written() - kept) > 60

    report = engine.tend("leaves")

    assert (report.forgotten, report.is_overwritten, written()) == (60, True, kept)
    assert answer("stays", own) == (40, reply)

"""vLLM's own engine core in this process, with no kernels and a clock that the caller sets.

It is stepped by hand, so a test can look at the pool between any two steps.
"""

import itertools
import os
from unittest import mock

from prefixwall import SMALL_MODEL
from prefixwall.core.rule import ID_BYTES, Namespace, Requester, Sharing, Stamp
from prefixwall.core.settings import EngineSettings, PoolSettings
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.engines.vllm.engine_hooks import admit, stamp_of
from prefixwall.engines.vllm.pool_keeper import PoolKeeper
from prefixwall.pool.tending import Chores

BLOCK = 16
LAYOUTS = ("full", "sliding-window", "hybrid")
_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_SETTINGS = EngineSettings(bytes(32), bytes(32))


def stamp(tenant, public_blocks=0, is_guest=False, pin=""):
    name = tenant.encode().ljust(ID_BYTES)
    requester = Requester(Namespace(name), name, Sharing.FULL)
    return Stamp(requester, public_blocks * BLOCK, holder=name, is_guest=is_guest, pin=pin)


@mock.patch.dict(os.environ, _ENV)
def _new_core(blocks, longest, layout, flags):
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    worker = "WindowOnlyWorker" if layout == "sliding-window" else "NoKernelsWorker"
    arguments = {
        "model": SMALL_MODEL,
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "enforce_eager": True,
        "async_scheduling": False,
        "worker_cls": f"tests.no_kernels.no_kernels_worker.{worker}",
        "disable_hybrid_kv_cache_manager": layout == "full",
        "block_size": BLOCK,
        # vLLM keeps one for itself.
        "num_gpu_blocks_override": blocks + 1,
        "max_model_len": longest,
        "max_num_batched_tokens": longest,
        "max_num_seqs": min(longest, 256),
        "hf_overrides": {"max_position_embeddings": longest},
    }
    config = EngineArgs(**arguments | flags).create_engine_config()
    core = EngineCore(config, UniProcExecutor, log_stats=False)
    # Other tests in this process set vLLM's variables.
    envs.disable_envs_cache()
    return core


class Engine:
    """It is stock unless `sealed`. With `pool` settings it has all that PrefixWall adds."""

    def __init__(self, blocks, longest, layout="full", sealed=True, pool=PoolSettings(), **flags):  # noqa: B008
        self.core, self.now = _new_core(blocks, longest, layout, flags), 0.0
        self.scheduler = self.core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.half = EngineHalf(_SETTINGS, self.scheduler.block_size, blocks) if sealed else None
        self.keeper, self.pins, self._ids = None, (), itertools.count()
        if sealed and pool:
            self.keeper = PoolKeeper(self.core, stamp_of, lambda: self.now)
            self.keeper.configure(pool)

    def add(self, stamp, tokens, reply_tokens=1):
        from vllm import SamplingParams
        from vllm.v1.engine import EngineCoreRequest

        id = str(next(self._ids))
        incoming = EngineCoreRequest(
            request_id=id,
            prompt_token_ids=tokens,
            mm_features=None,
            sampling_params=SamplingParams(max_tokens=reply_tokens, ignore_eos=True, temperature=0),
            pooling_params=None,
            arrival_time=0.0,
            lora_request=None,
            cache_salt=self.half.stamper.sign(stamp, id) if self.half else None,
            data_parallel_rank=None,
        )
        build = self.core.preprocess_add_request
        request, wave = admit(self.half, incoming, build) if self.half else build(incoming)
        if stamp.pin:
            self.keeper.offer(stamp, request.block_hashes)
        self.core.add_request(request, wave)
        return request

    def run(self):
        """Steps until all requests have ended. Returns the blocks that each one hit, by id."""
        hits = {}
        while self.scheduler.has_requests():
            hits |= self.step()
        return hits

    def step(self):
        outputs = [each for batch in self.core.step()[0].values() for each in batch.outputs]
        firsts = (each for each in outputs if each.prefill_stats)
        return {each.request_id: each.prefill_stats.num_cached_tokens // BLOCK for each in firsts}

    def hit(self, stamp, tokens, reply_tokens=1):
        id = self.add(stamp, tokens, reply_tokens).request_id
        return self.run()[id]

    def tend(self, *forget):
        chores, forgotten = Chores(self.pins, tuple(stamp(each).holder for each in forget)), 0
        while (report := self.keeper.tend(chores)).has_more:
            forgotten += report.forgotten
        report.forgotten += forgotten
        return report

"""With this folder on the path, SGLang's wheel for GPUs serves on a CPU. It changes no caching."""

import functools
import os

import compile_log
import pool_probe


def register():
    from sglang.srt.layers.rotary_embedding import base

    # The compiled rotary embedding is in a package for GPUs.
    base._is_cpu = True
    base.RotaryEmbedding.forward_cuda = base.RotaryEmbedding.forward_native
    _reduce_without_nccl()
    compile_log.register()
    if os.environ.get("TEST_POOL_PROBE"):
        pool_probe.register()
        _read_windows_where_they_are_written()
    if os.environ.get("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"):
        _copy_between_tiers_without_cuda()
    if os.environ.get("TEST_WITHOUT_PINNED_MEMORY"):
        _never_pin_memory()


def _reduce_without_nccl():
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    stock_init = GroupCoordinator.__init__

    def init(self, **options):
        stock_init(self, **options | {"use_pynccl": False, "use_custom_allreduce": False})

    GroupCoordinator.__init__ = init


@functools.cache
def _read_windows_where_they_are_written():
    """torch_native reads a window by the full pool's slots, which differ once any is reused."""
    import torch
    from sglang.srt.layers.attention import torch_native_backend as native

    def translating(stock):
        def run(self, query, out, keys, values, table, rows, *more, **options):
            if options["sliding_window_size"] and self.use_sliding_window_kv_pool:
                table = self.runner_ids.ids_in(
                    native.IdSpaceKind.SLIDING_WINDOW, table[rows].long()
                )
                rows = torch.arange(len(rows))
            return stock(self, query, out, keys, values, table, rows, *more, **options)

        return run

    backend = native.TorchNativeAttnBackend
    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(backend, name, translating(getattr(backend, name)))


def _copy_between_tiers_without_cuda():
    """For --hicache-io-backend=direct with --hicache-mem-layout=layer_first."""
    from sglang.srt.mem_cache.pool_host import common, mha

    def copy(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, destination in zip(src_layers, dst_layers, strict=True):
            destination[dst_indices] = source[src_indices]

    mha.transfer_kv_direct = copy
    common._cuda_host_register = lambda *_: None
    _never_pin_memory()


def _never_pin_memory():
    """HiCache and the LoRA backend ask for pinned memory, which takes a GPU's driver."""
    import torch

    def unpinned(create):
        return lambda *args, pin_memory=False, **options: create(*args, **options)

    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)

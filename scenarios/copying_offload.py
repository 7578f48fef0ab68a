"""vLLM's offloading tier with plain tensor copies, since its own worker needs a GPU."""

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class CopyingWorker(OffloadingWorker):
    def __init__(self, caches):
        self._tensors = [cache.tensor for cache in caches.tensors]
        self._stored, self._finished = {}, []

    def submit_store(self, job_id, source, target):
        for block, chunk in zip(source.block_ids, target.block_ids, strict=True):
            self._stored[chunk] = [tensor[block].clone() for tensor in self._tensors]
        return self._finish(job_id)

    def submit_load(self, job_id, source, target):
        for chunk, block in zip(source.block_ids, target.block_ids, strict=True):
            for tensor, page in zip(self._tensors, self._stored[chunk], strict=True):
                tensor[block] = page
        return self._finish(job_id)

    def _finish(self, job_id):
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass


class CopyingSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        self._worker = self._worker or CopyingWorker(kv_caches)
        return self._worker

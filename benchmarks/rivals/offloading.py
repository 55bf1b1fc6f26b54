"""vLLM's offloading on a CPU. Its scheduler, RAM tier and file tier are its own; only its CUDA copies are replaced."""

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import REGION_SEGMENTS, SharedOffloadRegion
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from kvkeep.devices.banks import stack


class CpuSpec(TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        assert self.blocks_per_chunk == 1
        sizes = self.kv_bytes_per_chunk, self.cpu_page_size_per_worker
        region = SharedOffloadRegion(self._engine_id, self.num_chunks, 0, *sizes, num_segments=REGION_SEGMENTS)
        return _Worker(kv_caches, region)


class _Worker(OffloadingWorker):
    """Copies at once, on all of torch's threads, with one call for a block's layers, so a load ends in its step."""

    def __init__(self, kv_caches, region):
        (bank,) = stack([layer.tensor for layer in kv_caches.tensors])
        self._region = region
        self._blocks = bank.data.transpose(0, 1)
        rows = region.create_next_worker_view(bank.size).view(bank.data.dtype)
        self._chunks = rows.unflatten(1, self._blocks.shape[1:])
        self._finished = []

    def submit_store(self, job_id, device_ptrs, dst_spec):
        return self._copy(job_id, self._blocks, self._numbers(device_ptrs), self._chunks, dst_spec.block_ids)

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        return self._copy(job_id, self._chunks, src_spec.block_ids, self._blocks, self._numbers(device_ptrs))

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Every copy has ended already."""

    make_compute_wait = wait

    def shutdown(self):
        del self._chunks
        self._region.cleanup()

    def _numbers(self, pointers):
        """The blocks that a job names, from their addresses in the first layer."""
        (count,) = pointers.group_block_counts
        return (pointers.ptrs[:count] - self._blocks.data_ptr()) // self._blocks.stride(0)

    def _copy(self, job, sources, source_numbers, targets, target_numbers):
        for source, target in zip(source_numbers.tolist(), target_numbers.tolist(), strict=True):
            targets[target].copy_(sources[source])
        self._finished.append(TransferResult(job, success=True))
        return True

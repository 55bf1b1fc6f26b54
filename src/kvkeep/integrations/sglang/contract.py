"""Check that this SGLang has each name that kvkeep relies on, and runs in a mode that it understands."""

import inspect
import logging
from typing import Any

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.name_check import changed_names

log = logging.getLogger("kvkeep")

TESTED = "1.0"

ORDINARY = {
    "pp_size": 1,
    "attn_dp_size": 1,
    "attn_cp_size": 1,
    "dcp_size": 1,
    "disaggregation_mode": "null",
    "speculative_algorithm": None,
    "dllm_algorithm": None,
    "enable_hisparse": False,
    "enable_streaming_session": False,
    "forward_hooks": None,
}
"""Arguments with the only value that kvkeep understands. Others split, share or change KV in ways of their own."""

_CACHE = "sglang.srt.mem_cache"
_LINKER = f"{_CACHE}.unified_cache.unified_cache_linker"
NAMES = {
    f"{_LINKER}.UnifiedCacheLinker": (
        "load_mode supported_load_modes prefetch_async_lookup submit_lookup(self,rid,transfers) "
        "select_prefetch_path(self,result,num_pages,prefetch_size,reduce) offload(self,transfers,session_id) "
        "num_completed_offloads(self) pop_completed_offload(self) reset(self) close(self)"
    ),
    f"{_LINKER}.UnifiedCacheLinkerWrapper": (
        "prefetch(self,req) _offload_node(self,node_id,transfers) prefetch_size(self,pool)"
    ),
    f"{_CACHE}.unified_cache.linker_attachment.LinkerAttachment": "_cache",
    f"{_CACHE}.unified_radix_cache.UnifiedRadixCache": (
        "linker tree_core components window_slots(self) init_cache_linker(self,cache_linker) full_evictable_size(self) "
        "path_device_indices(self,node) _checkpoint_into_tree _all_reduce_attn_groups"
    ),
    f"{_CACHE}.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface": (
        "get_prefix_hash_values(self,node_id) get_hash_values(self,node_id)"
    ),
    f"{_CACHE}.unified_cache.components.swa.SWAComponent": "sliding_window_size",
    f"{_CACHE}.allocator.base.BaseTokenToKVPoolAllocator": "state available_size(self) get_kvcache(self)",
    f"{_CACHE}.allocator.swa.SWATokenToKVPoolAllocator": "full_available_size(self)",
    f"{_CACHE}.hicache_storage.PoolName": "KV SWA MAMBA",
    f"{_CACHE}.hicache_storage.PoolTransfer": "name keys device_indices",
    f"{_CACHE}.cache_init_params.CacheInitParams": "page_size token_to_kv_pool_allocator tp_cache_group enable_metrics",
    f"{_CACHE}.hybrid_cache.linker_pool_assembler": "_mamba_device_pool_entry(state,start_layer)",
    f"{_CACHE}.memory_pool.MHATokenToKVPool": (
        "k_buffer v_buffer k_scale_buffer kv_cache_layout dtype layer_num start_layer"
    ),
    f"{_CACHE}.memory_pool.MLATokenToKVPool": "kv_buffer kv_scale_buffer",
    f"{_CACHE}.memory_pool.HybridLinearKVPool": "full_kv_pool",
    f"{_CACHE}.swa_memory_pool.SWAKVPool": "full_kv_pool swa_kv_pool",
    "sglang.srt.managers.req.Req": (
        "rid last_node prefix_len lora_id multimodal_inputs input_embeds positional_embed_overrides bidir_prefix_len "
        "_user_cache_salt sampling_params cached_tokens_host cached_tokens_storage"
    ),
    "sglang.srt.managers.scheduler.Scheduler": (
        "process_input_requests(self,recv_reqs) _process_input_request(self,recv_req) is_fully_idle(self) "
        "last_batch running_batch waiting_queue enable_priority_scheduling tree_cache token_to_kv_pool_allocator "
        "tp_worker"
    ),
    "sglang.srt.managers.io_struct": (  # `namespace.py` knows by these names that the weights may change.
        "UpdateWeightFromDiskReqInput UpdateWeightsFromDistributedReqInput UpdateWeightsFromTensorReqInput "
        "UpdateWeightsFromIPCReqInput BeginWeightUpdateReqInput EndWeightUpdateReqInput PluginWeightUpdateReqInput "
        "ReleaseMemoryOccupationReqInput ResumeMemoryOccupationReqInput CheckWeightsReqInput"
    ),
    "sglang.srt.managers.schedule_batch.ScheduleBatch": "is_empty(self)",
    "sglang.srt.managers.tp_worker.TpModelWorker": "model_runner",
    "sglang.srt.model_executor.model_runner.ModelRunner": (
        "model model_config prefill_attention_backend_str decode_attention_backend_str"
    ),
    "sglang.srt.configs.model_config.ModelConfig": (
        "model_path revision hf_config hf_text_config dtype quantization context_len"
    ),
    "sglang.srt.layers.radix_attention.RadixAttention": "k_scale v_scale k_scale_float",
    "sglang.srt.sampling.sampling_params.SamplingParams": "custom_params",
    "sglang.srt.runtime_context": "get_context() get_parallel()",
    "sglang.srt.runtime_context.RuntimeContext": "resolved_server_args_dict(self)",
    "sglang.srt.server_args.ServerArgs": (
        f"{' '.join(ORDINARY)} served_model_name tp_size dp_size nnodes device model_impl disable_hybrid_swa_memory "
        "load_format download_dir weight_cache_mode custom_weight_loader checkpoint_engine_wait_weights_before_ready "
        "kt_weight_path"
    ),
}
"""Each module or class with its members, as `name_check.py` reads them."""


def load_linker() -> Any:
    """The linker's class, unless SGLang has changed what kvkeep relies on. Then the first such thing is named."""
    import sglang

    if change := next(changed_names(NAMES), None):
        raise _refusal(sglang.__version__, change)
    from kvkeep.integrations.sglang.linker import KVKeepLinker

    if inspect.isabstract(KVKeepLinker):
        raise _refusal(sglang.__version__, f"the method {min(KVKeepLinker.__abstractmethods__)} is new, and required")
    if not sglang.__version__.startswith(f"{TESTED}."):
        message = "kvkeep is tested with SGLang %s, and this is SGLang %s. All that it relies on is there, so it runs."
        log.warning(message, TESTED, sglang.__version__)
    return KVKeepLinker


def check_mode(arguments: dict[str, Any]) -> None:
    """Refuse a parallel mode or a feature by the name of its flag."""
    for name, ordinary in ORDINARY.items():
        if arguments[name] != ordinary:
            raise UnsupportedError(f"kvkeep does not support SGLang's --{name.replace('_', '-')} {arguments[name]}")


def _refusal(version: str, change: str) -> UnsupportedError:
    return UnsupportedError(f"kvkeep cannot run with SGLang {version}: {change}. It is tested with SGLang {TESTED}")

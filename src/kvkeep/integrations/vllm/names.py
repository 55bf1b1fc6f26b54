"""The names in vLLM that kvkeep reads or calls, for `contract.py` to check. The connector's hooks need no entry.

Each module or class has its members, as `name_check.py` reads them.
"""

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
_CACHE = "vllm.v1.kv_cache_interface"
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"

NAMES = {
    # The connector.
    f"{_CONNECTORS}.base": "KVConnectorHandshakeMetadata KVConnectorMetadata SupportsHMA",
    f"{_CONNECTORS}.base.KVConnectorBase_V1": "_vllm_config _kv_cache_config _kv_cache_manager",
    f"{_CONNECTORS}.multi_connector.MultiConnector": (
        "get_handshake_metadata(self) set_xfer_handshake_metadata_pp_aware(self,metadata)"
    ),
    "vllm.distributed.kv_transfer.kv_connector.factory.KVConnectorFactory": (
        "register_connector(name,module_path,class_name)"
    ),
    f"{_CONNECTORS}.base.KVConnectorRole": "WORKER",
    f"{_CONNECTORS}.base.KVConnectorTransferResults": "finished_recving failed_recving",
    f"{_CONNECTORS}.base.KVConnectorWorkerMetadata": "aggregate(self,other)",
    f"{_CONNECTORS}.metrics.KVConnectorStats": "data aggregate(self,other) reduce(self) reset(self) is_empty(self)",
    f"{_CONNECTORS}.metrics.KVConnectorPromMetrics": (
        "per_engine_labelvalues _counter_cls _gauge_cls _histogram_cls observe(self,transfer_stats_data,engine_idx)"
    ),
    "vllm.v1.metrics.cache_hit_source.CacheHitSource": "HOST DISK EXTERNAL_UNSPECIFIED",
    "vllm.v1.outputs.KVConnectorOutput": "kv_connector_worker_meta",
    # Weights.
    "vllm.v1.engine.core.EngineCore": (
        "model_executor collective_rpc(self,method) is_sleeping(self) get_weight_version(self) "
        "set_weight_version(self,weight_version)"
    ),
    "vllm.v1.core.sched.interface.SchedulerInterface": "set_pause_state(self,pause_state) reset_encoder_cache(self)",
    "vllm.v1.executor.abstract.Executor": "collective_rpc(self,method)",
    "vllm.v1.worker.worker_base.WorkerBase": "get_model(self)",
    "vllm.device_allocator": "get_mem_allocator_instance()",
    "vllm.device_allocator.AllocationData": "tag is_asleep",
    "vllm.model_executor.model_loader": "_LOAD_FORMAT_TO_MODEL_LOADER",
    # Requests and steps.
    "vllm.v1.request.Request": (
        "request_id status all_token_ids num_tokens num_prompt_tokens num_computed_tokens num_preemptions cache_salt "
        "lora_request mm_features prompt_embeds resumable kv_transfer_params block_hashes "
        "num_in_flight_tokens num_nans_in_logits "
        "skip_reading_external_kv|skip_reading_prefix_cache"
    ),
    "vllm.v1.request.RequestStatus": "RUNNING WAITING_FOR_REMOTE_KVS",
    "vllm.multimodal.inputs.MultiModalFeatureSpec": "identifier mm_position",
    "vllm.multimodal.inputs.PlaceholderRange": "offset length",
    "vllm.lora.request.LoRARequest": "lora_name lora_int_id lora_path is_3d_lora_weight adapter_id name",
    "vllm.lora.worker_manager.WorkerLoRAManager": "_load_adapter(self,lora_request)",
    "vllm.v1.core.sched.output.SchedulerOutput": "num_scheduled_tokens kv_connector_block_state has_sync_kv_loads",
    "vllm.v1.core.sched.output.KVConnectorBlockState": "boundary_state_offloads",
    # Blocks.
    "vllm.v1.core.kv_cache_manager.KVCacheManager": (
        "block_pool coordinator enable_caching get_blocks(self,request_id) reset_prefix_cache(self)"
    ),
    "vllm.v1.core.kv_cache_manager.KVCacheBlocks": "blocks",
    "vllm.v1.core.kv_cache_coordinator.KVCacheCoordinator": (
        "single_type_managers find_longest_cache_hit(self,block_hashes,max_cache_hit_length)"
    ),
    "vllm.v1.core.kv_cache_utils.KVCacheBlock": "block_id ref_cnt",
    "vllm.v1.core.block_pool.BlockPool": (
        "blocks num_gpu_blocks hash_block_size num_hash_lookahead_tokens "
        "touch(self,blocks) free_blocks(self,ordered_blocks) reset_prefix_cache(self)"
    ),
    # Kinds of cache.
    f"{_CACHE}.AttentionSpec": (
        "num_kv_heads num_heads head_size head_size_v dtype kv_quant_mode state_content_size_bytes "
        "num_head_slots max_tp_shards"
    ),
    f"{_CACHE}.KVCacheConfig": "num_blocks kv_cache_groups kv_tp_replicas",
    f"{_CACHE}.KVCacheGroup|{_CACHE}.KVCacheGroupSpec": (
        "layer_names host_resident enable_kv_transfer manager_config|kv_cache_spec manager_cls|kv_cache_spec "
        "kv_cache_specs|kv_cache_spec block_size|kv_cache_spec prefix_cacheable|kv_cache_spec"
    ),
    f"{_MANAGERS}.SingleTypeKVCacheManager": "get_num_skipped_tokens(self,num_computed_tokens)",
    f"{_MANAGERS}.FullAttentionManager|{_CACHE}.FullAttentionSpec": "",
    f"{_MANAGERS}.SlidingWindowManager.Params|{_CACHE}.SlidingWindowSpec": "sliding_window extra_retained_tokens",
    f"{_MANAGERS}.ChunkedLocalAttentionManager.Params|{_CACHE}.ChunkedLocalAttentionSpec": "attention_chunk_size",
    f"{_MANAGERS}.MambaManager.Params|{_CACHE}.MambaSpec": "enable_prefix_caching|mamba_cache_mode",
    "vllm.v1.attention.backend.AttentionBackend": "get_name() get_impl_cls()",
    # Events.
    "vllm.distributed.kv_events": "MEDIUM_CPU",
    "vllm.distributed.kv_events.BlockRemoved": "block_hashes medium group_idx",
    "vllm.distributed.kv_events.BlockStored": (
        "block_hashes parent_block_hash token_ids block_size lora_id lora_name medium extra_keys group_idx "
        "lookahead_token_ids"
    ),
    "vllm.v1.core.kv_cache_utils": (
        "maybe_convert_block_hash(hash_bytes) to_event_extra_keys(extra_keys) "
        "generate_block_hash_extra_keys(request,start_token_idx,end_token_idx,start_mm_idx) "
        "generate_lookahead_block_hash_extra_keys(request,start_token_idx,end_token_idx,hash_end_token_idx,start_mm_idx)"
    ),
    # The configuration.
    "vllm.envs": "VLLM_SSM_CONV_STATE_LAYOUT VLLM_COMPUTE_NANS_IN_LOGITS VLLM_USE_MODELSCOPE",
    "vllm.platforms": "current_platform",
    "vllm.platforms.interface.Platform": "is_fp8_fnuz()",
    "vllm.config.VllmConfig": (
        "model_config cache_config parallel_config scheduler_config device_config load_config lora_config "
        "speculative_config compilation_config kv_transfer_config kv_events_config instance_id "
        "max_concurrent_batches max_in_flight_tokens num_speculative_tokens"
    ),
    "vllm.config.ModelConfig": (
        "model model_weights revision architecture dtype quantization quantization_config model_impl hf_config "
        "hf_text_config model_class_overrides disable_sliding_window max_model_len multimodal_config "
        "is_prefix_caching_supported enable_sleep_mode use_mla get_total_num_kv_heads(self)"
    ),
    "vllm.config.CacheConfig": (
        "enable_prefix_caching cache_dtype kv_cache_dtype_skip_layers kv_cache_layout mamba_cache_dtype "
        "mamba_ssm_cache_dtype"
    ),
    "vllm.config.ParallelConfig": (
        "rank world_size local_world_size tensor_parallel_size pipeline_parallel_size data_parallel_size_local "
        "decode_context_parallel_size prefill_context_parallel_size distributed_executor_backend data_parallel_size"
    ),
    "vllm.config.MultiModalConfig": (
        "mm_processor_cache_gb mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method "
        "mm_encoder_attn_dtype"
    ),
    "vllm.config.SchedulerConfig": "scheduler_cls",
    "vllm.config.DeviceConfig": "device_type",
    "vllm.config.LoadConfig": "load_format ignore_patterns download_dir model_loader_extra_config",
    "vllm.config.LoRAConfig": "target_modules enable_tower_connector_lora",
    "vllm.config.SpeculativeConfig": "method draft_model_config target_model_config",
    "vllm.config.CompilationConfig": "static_forward_context",
    "vllm.config.KVTransferConfig": "kv_role kv_connector_extra_config kv_load_failure_policy is_kv_consumer",
    "vllm.config.KVEventsConfig": "enable_kv_cache_events",
}

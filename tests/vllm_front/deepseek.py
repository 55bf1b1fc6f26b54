"""The cache layers of DeepSeek's sparse models, a few of each kind, at their real sizes and from their own classes."""

from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v4 import compressor as v4_compressor
from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4IndexerCache
from vllm.models.deepseek_v41 import compressor as v41_compressor
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

from tests.vllm_front import dialect
from tests.vllm_front.planned import Layer

WINDOW, INDEX_BYTES = 128, 132


def v32(config):
    config.cache_config.block_size = 64
    latent = {"num_kv_heads": 1, "head_size": 576, "dtype": torch.uint8, "state_content_bytes": 656}
    layers = {}
    for number in range(2):
        layers[f"{number}.attn"] = Layer(dialect.layer("FullAttention", "MLAAttentionSpec", block_size=64, **latent))
        layers[f"{number}.index"] = Layer(
            _cache(config, DeepseekV32IndexerCache, INDEX_BYTES, torch.uint8, cache_config=config.cache_config)
        )
    return layers


def v4(config):
    config.cache_config.block_size, config.cache_config.cache_dtype = 256, "fp8_ds_mla"
    layers = {}
    for number, ratio in enumerate((4, 128, 4)):
        layers |= _compressed(config, number, ratio)
        reach = 2 * ratio if ratio == 4 else ratio
        for name, width in {"state": 2048, "index_state": 512}.items() if ratio == 4 else {"state": 1024}.items():
            state = _cache(config, v4_compressor.CompressorStateCache, width, torch.float32, ratio)
            layers[f"{number}.{name}"] = Layer(state, lambda start, reach=reach: start - reach + 1)
    return layers


def v41(config, bounded_replay=True):
    """A ring holds the token whose pair is still to come. vLLM rebuilds the windows after a hit, unless told not to."""
    config.cache_config.block_size, config.cache_config.cache_dtype = 128, "fp8_ds_mla"
    layers = {}
    for number in range(2):
        ring = _cache(config, v41_compressor.CompressorStateCache, 1024, torch.float32)
        layers[f"{number}.ring"] = Layer(ring, lambda start: start - start % 2, is_ring=True)
        layers |= _compressed(config, number, 2, bounded_replay=bounded_replay)
    return layers


def _compressed(config, number, ratio, **options):
    cache_config = config.cache_config
    attention = mock.Mock(compress_ratio=ratio, head_dim=512, kv_cache_dtype=cache_config.cache_dtype)
    window = _cache(config, DeepseekV4SWACache, 512, WINDOW, torch.uint8, cache_config=cache_config, **options)
    layers = {
        f"{number}.window": Layer(window, lambda start: start - WINDOW + 1),
        f"{number}.attn": Layer(getattr(DeepseekV4Attention, dialect.DESCRIBE)(attention, config)),
    }
    if ratio < 128:
        index = {"cache_config": cache_config, "compress_ratio": ratio}
        layers[f"{number}.index"] = Layer(_cache(config, DeepseekV4IndexerCache, INDEX_BYTES, torch.uint8, **index))
    return layers


def _cache(config, kind, *arguments, **options):
    with set_current_vllm_config(config), mock.patch.dict(config.compilation_config.static_forward_context):
        return getattr(kind(*arguments, prefix="layer", **options), dialect.DESCRIBE)(config)

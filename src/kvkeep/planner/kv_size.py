"""The size of a model's KV, from its configuration alone."""

import logging
from typing import Any

from kvkeep.errors import UnsupportedError, explaining_extras

log = logging.getLogger("kvkeep")

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}

_ATTENTION = ("attention", "full_attention", "sliding_attention", "chunked_attention", "hybrid")
_STATELESS = ("mlp", "moe")


def token_bytes(model: str, dtype: str | None = None) -> int:
    """Bytes of KV for each token. `model` is a name on the Hugging Face Hub, a folder or a config.json.

    `dtype` is that of the KV; by default the model's. Windows count in full, since a branch needs their past.
    """
    if dtype is not None and dtype not in DTYPE_BYTES:
        raise UnsupportedError(f"the dtype {dtype!r} is not one of {', '.join(DTYPE_BYTES)}")
    with explaining_extras():
        from transformers import AutoConfig
    try:
        whole = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # The hub's client, the JSON reader and each family's checks raise their own kinds.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UnsupportedError(f"cannot read the configuration of {model}: {cause}") from None
    config = whole.get_text_config(decoder=True)
    own = str(getattr(config, "dtype", None) or whole.dtype).removeprefix("torch.")
    try:
        values = _attention_layers(config) * _layer_values(config)
    except (AttributeError, TypeError, ZeroDivisionError):
        values = 0
    if values < 1:
        raise UnsupportedError(f"the configuration of {model} describes no attention layers, so give sizes in blocks")
    return values * DTYPE_BYTES.get(dtype or own, 2)


def _attention_layers(config: Any) -> int:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    kinds = list(kinds or ["attention"] * config.num_hidden_layers)
    kinds = kinds[: len(kinds) - (getattr(config, "num_kv_shared_layers", 0) or 0)]
    if others := sorted(set(kinds) - {*_ATTENTION, *_STATELESS}):
        log.warning("The sizes leave out the states of the model's %s layers.", " and ".join(others))
    return sum(kind in _ATTENTION for kind in kinds)


def _layer_values(config: Any) -> int:
    if rank := getattr(config, "kv_lora_rank", None):  # Latent attention.
        return int(rank + config.qk_rope_head_dim)
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None)
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        heads = 1
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int((heads or config.num_attention_heads) * (width + (getattr(config, "v_head_dim", None) or width)))

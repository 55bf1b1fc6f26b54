"""The size of a model's cache, measured by running the model's own code on tensors that have shapes but no data."""

import os
from typing import NamedTuple

from kvkeep.core.retention import MARK_TOKENS
from kvkeep.errors import UnsupportedError, explaining_extras

DTYPES = "float32", "bfloat16", "float16", "fp8"


class KvSize(NamedTuple):
    """The bytes by which a cache grows for each token, and those of its recurrent states, which do not grow."""

    token_bytes: int
    state_bytes: int

    def room(self, tokens: int) -> int:
        """What a store needs for so many tokens, with their share of a snapshot of the states."""
        return self.token_bytes * tokens + self.state_bytes * tokens // MARK_TOKENS


def token_bytes(model: str, dtype: str | None = None) -> int:
    """Bytes of KV for each token. `model` is a name on the Hugging Face Hub, a folder or a config.json.

    `dtype` is that of the KV; by default the model's. Windows count in full, since a branch needs their past.
    """
    return kv_size(model, dtype).token_bytes


def kv_size(model: str, dtype: str | None = None) -> KvSize:
    """As `token_bytes`, with the states."""
    if dtype is not None and dtype not in DTYPES:
        raise UnsupportedError(f"the dtype {dtype!r} is not one of {', '.join(DTYPES)}")
    with explaining_extras():
        from transformers import AutoConfig

        from kvkeep.planner.dry_run import cache_bytes
    # The hub's client, the JSON reader and each family's code raise their own kinds of error.
    try:
        config = AutoConfig.from_pretrained(os.path.expanduser(model), trust_remote_code=False)
    except Exception as error:
        raise UnsupportedError(f"cannot read the configuration of {model}: {_first_line(error)}") from None
    try:
        growth, states = cache_bytes(config, None if dtype == "fp8" else dtype, is_fp8=dtype == "fp8")
    except Exception as error:
        raise UnsupportedError(
            f"cannot measure the cache of {model} ({_first_line(error)}). Give sizes in blocks, or record a trace"
        ) from None
    return KvSize(growth, states)


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

"""All that decides an engine's KV besides the tokens, kept true through flushes and updates of the weights."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import psutil
import sglang
import torch
from sglang.srt.runtime_context import get_parallel

from kvkeep.core.keys import digest
from kvkeep.core.spelling import spell
from kvkeep.integrations import weight_files
from kvkeep.integrations.callers import precede
from kvkeep.integrations.model_config import IDLE_FIELDS, length_matters
from kvkeep.integrations.sglang.pools import Pools
from kvkeep.store.housekeeping.descriptions import READERS
from kvkeep.store.store import Store

log = logging.getLogger("kvkeep")

_FOLDER_FORMATS = {"auto", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "gguf", "layered"}
_OTHER_SOURCES = "custom_weight_loader", "checkpoint_engine_wait_weights_before_ready", "kt_weight_path"
"""With any of these arguments, the model's folder may not be what was loaded."""
_ARGUMENTS = "device", "model_impl", "disable_hybrid_swa_memory"
_UPDATE = re.compile(r"UpdateWeight(?!Version)|WeightUpdate|MemoryOccupation|CheckWeights")
"""In the names of the requests that may change weights. `CheckWeights` can scramble them."""


class Namespace:
    """`value` is the present namespace, or None while SGLang's own cache may hold the KV of earlier weights.

    After a flush or an update it is private to this process: nobody has identified the new weights.
    """

    def __init__(self, scheduler: Any, value: bytes, fields: dict[str, Any]) -> None:
        self._scheduler, self._first, self._fields = scheduler, value, fields
        self.value: bytes | None = value
        self.is_in_use = False
        """Whether SGLang has put KV into its own cache since the last flush."""
        precede(scheduler, "_process_input_request", self._before_request)

    @property
    def fields(self) -> dict[str, Any]:
        """What `value` is made of, for people."""
        return self._fields | ({} if self.value == self._first else {"weights": "private since a flush or an update"})

    def reset(self) -> None:
        """SGLang has been asked to flush its cache."""
        self.value, self.is_in_use = os.urandom(32), False
        log.warning("The cache was flushed: until it restarts, this instance shares no KV with any other.")

    def _before_request(self, request: Any) -> None:
        if _UPDATE.search(type(request).__name__):
            is_empty = not self.is_in_use and self._scheduler.is_fully_idle()
            self.value = os.urandom(32) if is_empty else None
            log.info("The weights may change, so no KV from before is used. Caching goes on from an empty cache.")


def fingerprint(
    runner: Any, arguments: dict[str, Any], pools: Pools, store: Store, group: Any
) -> tuple[bytes, dict[str, Any]]:
    """The namespace at the start, and its fields. All ranks of the process `group` call this, and get the same."""
    model, ranks = runner.model_config, get_parallel().tp_size
    fields = {
        "SGLang": ".".join(sglang.__version__.split(".")[:2]),
        "config": model.hf_config.to_dict(),
        "architecture": type(runner.model).__qualname__,
        "dtype": model.dtype,
        "KV dtype": pools.shapes[0][0][0],
        "quantization": model.quantization,
        "context length": model.context_len if length_matters(model.hf_text_config) else None,
        "attention backend": [runner.prefill_attention_backend_str, runner.decode_attention_backend_str],
        "tensor-parallel size": ranks,
        READERS: _readers(arguments),
        **{f"--{name.replace('_', '-')}": arguments[name] for name in _ARGUMENTS},
    }
    scales = [_scales(layer) for layer in runner.model.modules() if hasattr(layer, "k_scale_float")]
    own = store.settings.weights_id or _weights(runner, arguments, store), spell(scales), spell(pools.shapes)
    shares = [own] * ranks
    if ranks > 1:
        torch.distributed.all_gather_object(shares, own, group)
    for name, parts in zip(("weights", "KV scales", "page shapes"), zip(*shares, strict=True), strict=True):
        fields[name] = digest(*parts).hex()
    return digest("sglang 1", spell(fields, IDLE_FIELDS)), fields


def _scales(layer: Any) -> list[float | None]:
    """Those of an 8-bit cache, which may come from a file beside the weights."""
    return [None if scale is None else float(scale) for scale in (layer.k_scale, layer.v_scale)]


def _readers(arguments: dict[str, Any]) -> int:
    """The ranks of one node, which split the weight files between them."""
    return max(int(get_parallel().tp_size // arguments["nnodes"]), 1)


def _weights(runner: Any, arguments: dict[str, Any], store: Store) -> bytes:
    """A digest of this rank's share of the weight files. If they may not be what was loaded, it is random."""
    model, parallel = runner.model_config, get_parallel()
    shares = _readers(arguments)
    try:
        if (form := arguments["load_format"]) not in _FOLDER_FORMATS:
            raise ValueError(f"kvkeep does not know which files the load format {form} reads")
        if name := next(filter(arguments.get, _OTHER_SOURCES), None):
            raise ValueError(f"with --{name.replace('_', '-')}, they may come from elsewhere")
        if arguments["weight_cache_mode"] != "off" or getattr(runner.model, "secondary_weights", None):
            raise ValueError("some come from another process or folder")
        if (source := Path(model.model_path)).exists():
            started = int(psutil.Process().create_time() * 1e9)
        else:
            revision = model.revision or getattr(model.hf_config, "_commit_hash", None)
            source, started = weight_files.in_hub_cache(model.model_path, arguments["download_dir"], revision), None
        return digest(form, weight_files.identify(source, parallel.tp_rank % shares, shares, store.metadata, started))
    except (OSError, ValueError) as error:
        weight_files.warn_of_unknown(error)
        return os.urandom(32)

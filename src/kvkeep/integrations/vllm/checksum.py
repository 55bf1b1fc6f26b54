"""A checksum of the weights in one rank's memory. Their own device sums them, so this takes about one read of them."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from vllm import device_allocator

log = logging.getLogger("kvkeep")

_ROW_BYTES = 32 << 10


class Checksum(NamedTuple):
    """Stands for a rank's parameters and persistent buffers."""

    value: bytes
    is_partial: bool
    """Whether a backend has repacked some weights and dropped the originals. Only vLLM's own calls can change those."""


def weights_are_mapped(worker: Any) -> bool:
    """Trainers also put workers to sleep without the engine's knowledge. Reading unmapped memory would end them."""
    if not worker.vllm_config.model_config.enable_sleep_mode:
        return True
    try:
        allocations = device_allocator.get_mem_allocator_instance().pointer_to_data.values()
        return not any(data.is_asleep and data.tag == "weights" for data in allocations)
    except (RuntimeError, AttributeError):  # This platform sleeps in a way of its own.
        return False


def weights_checksum(worker: Any) -> Checksum | None:
    """The engine runs this on each of vLLM's workers. None, with a warning, if their weights cannot be read."""
    state, is_partial = xxhash.xxh3_128(), False
    try:
        for model in (worker.get_model(), getattr(worker, "get_draft_model", lambda: None)()):
            for name, tensor in _tensors(model) if model is not None else ():
                is_partial |= name.endswith(".weight") and not tensor.numel()
                state.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
                for part in _sums(tensor):
                    state.update(part.cpu().numpy().data)
    except Exception as error:  # An error in a call of all ranks would stop the engine.
        log.warning("The weights in memory cannot be read, so they count as changed: %r", error)
        return None
    return Checksum(state.digest(), is_partial)


def _tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """`state_dict` would run hooks, and leaves out the tensors inside a quantized one."""
    for path, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield from _plain(f"{path}.{name}", tensor)


def _plain(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if hasattr(tensor, "__tensor_flatten__"):
        inner = {part: getattr(tensor, part) for part in tensor.__tensor_flatten__()[0]}
    else:
        inner = getattr(tensor, "partitions", None) or {}
    for part, member in inner.items():
        yield from _plain(f"{name}.{part}", member)
    if not inner:
        yield name, tensor.detach()


def _sums(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A tensor's bytes as rows of 64-bit words: the sum of each row and of each column, and the bytes left over.

    Integer sums do not depend on their order, so equal weights give equal sums on every device.
    """
    if not tensor.numel():
        return
    flat = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
    if whole := len(data) - len(data) % _ROW_BYTES:
        rows = data[:whole].clone() if data.storage_offset() % 8 else data[:whole]
        words = rows.view(torch.int64).view(-1, _ROW_BYTES // 8)
        yield words.sum(0)
        yield words.sum(1)
    yield data[whole:]

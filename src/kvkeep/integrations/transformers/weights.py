"""Digests of tensors' contents that stay current without reading all of them on every call."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy.typing as npt
import torch
import xxhash

_WHOLE = 4096
"""Tensors of up to this many elements are compared in full."""
_MAX_SAMPLES = 1 << 18
_SLICE_BYTES = 32 << 20
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightDigests:
    """Reads a tensor in full when it is new, or when its storage, version or sample has changed.

    A write through `.data` leaves no version mark, so each call samples one element of every row and every column.
    It holds no tensor, so it keeps no model alive.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], bytes] = {}
        self._positions: dict[tuple[torch.Size, torch.device], torch.Tensor] = {}

    def digests(self, tensors: Sequence[torch.Tensor]) -> list[bytes]:
        distinct = {id(tensor): tensor for tensor in tensors}
        known: dict[tuple[object, ...], bytes] = {}
        found = {}
        for _, members in groupby(distinct.values(), lambda tensor: tensor.device):
            alike = list(members)
            for tensor, sample in zip(alike, self._sample_digests(alike), strict=True):
                version = None if tensor.is_inference() else tensor._version
                storage = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
                signature = id(tensor), storage, version, sample
                known[signature] = found[id(tensor)] = self._known.get(signature) or _read_all(tensor)
        self._known = known
        return [found[id(tensor)] for tensor in tensors]

    def _sample_digests(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """The tensors are on one device. From an accelerator, one transfer brings all their samples to the host."""
        if tensors[0].is_cpu:
            return [xxhash.xxh3_64_intdigest(self._sample_on_cpu(_as_words(tensor)).data) for tensor in tensors]
        samples = [self._sample(_as_words(tensor)).view(torch.uint8) for tensor in tensors]
        on_host = torch.cat(samples).cpu().split([len(sample) for sample in samples])
        return [xxhash.xxh3_64_intdigest(sample.numpy().data) for sample in on_host]

    def _sample(self, words: torch.Tensor) -> torch.Tensor:
        if words.numel() <= _WHOLE:
            return words.clone(memory_format=torch.contiguous_format).view(-1)  # Even one element has a stride.
        return words.take(self._sample_positions(words))

    def _sample_on_cpu(self, words: torch.Tensor) -> npt.NDArray[Any]:
        """numpy takes the same sample over twice as fast, but would copy all of a strided tensor to do so."""
        if not words.is_contiguous():
            return self._sample(words).numpy()
        flat = words.numpy().ravel()
        return flat if len(flat) <= _WHOLE else flat.take(self._sample_positions(words).numpy())

    def _sample_positions(self, words: torch.Tensor) -> torch.Tensor:
        if (positions := self._positions.get((words.shape, words.device))) is None:
            width = words.shape[-1]
            height = words.numel() // width
            count = min(max(height, width), _MAX_SAMPLES)
            steps = torch.arange(count, device="cpu")
            positions = steps * height // count * width + steps % width
            positions = self._positions[words.shape, words.device] = positions.to(words.device)
        return positions


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits as integers, which numpy and every torch operation accept."""
    plain = tensor.detach()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    return plain.view(_WORDS[plain.element_size()])


def _read_all(tensor: torch.Tensor) -> bytes:
    state = xxhash.xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if tensor.numel():
        words = torch.atleast_1d(_as_words(tensor))
        for part in words.split(max(_SLICE_BYTES * len(words) // words.nbytes, 1)):
            state.update(part.contiguous().cpu().numpy().data)
    return state.digest()

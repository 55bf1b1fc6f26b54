"""The images of a call: where they lie, what they add to the keys, and their features, computed only when needed."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from transformers import GenerationMixin

from kvkeep.core.hits import holes
from kvkeep.core.keys import digest
from kvkeep.errors import UnsupportedError

FEATURES = "mm_encoder_outputs"
"""The keyword under which a model takes what its vision tower has computed."""
ENCODING_STEP = "_prepare_multimodal_encoder_kwargs_for_generation"
"""The method in which `generate` runs the vision tower, before the prefill."""

_PIXELS = ("pixel_values", "pixel_values_images", "image_patches")
_Indices = npt.NDArray[np.int64]


@dataclass(eq=False)
class _Image:
    """The inputs of one run of the vision tower: one image, or all of a call's if they cannot be told apart."""

    content: bytes
    tokens: int
    encode: Callable[[], Any]

    @cached_property
    def output(self) -> Any:
        return self.encode()

    @cached_property
    def features(self) -> list[torch.Tensor]:
        """One row for each token: the embeddings, and then what deeper layers add, as in Qwen3-VL."""
        levels = [self.output.pooler_output, *(self.output.get("deepstack_features") or ())]
        features = [torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels]
        if any(len(level) != self.tokens for level in features):
            raise UnsupportedError("the image tokens do not match the images one by one")
        return features


@dataclass(frozen=True)
class Images:
    """For each row and column, which of `images` it shows, or -1 for text, and which of that image's features."""

    images: list[_Image]
    which: _Indices
    feature: _Indices

    def row(self, index: int, pad: int) -> "Images":
        return Images(self.images, self.which[index : index + 1, pad:], self.feature[index : index + 1, pad:])

    def runs(self, row: int) -> list[tuple[range, bytes]]:
        """Each run of image tokens in a row, with a digest of what it shows."""
        which, feature = self.which[row], self.feature[row]
        return [
            (run, digest(self.images[which[run.start]].content, str((int(feature[run.start]), len(run)))))
            for run in holes(which < 0)
        ]

    def spans(self, column: int) -> bool:
        """Whether an image lies on both sides of the start of this column."""
        return 0 < column < self.which.shape[1] and bool((self.which[:, column - 1 : column + 1] >= 0).all(1).any())

    def features(self, start: int, stop: int) -> dict[str, Any]:
        """The model's `FEATURES` for these columns. The vision tower runs for the images that they show."""
        which, feature = self.which[:, start:stop], self.feature[:, start:stop]
        shown = zip(which[which >= 0].tolist(), feature[which >= 0].tolist(), strict=True)
        parts, output = [], None
        for index, pairs in groupby(shown, lambda pair: pair[0]):
            wanted, output = [at for _, at in pairs], self.images[index].output
            parts.append([level[wanted] for level in self.images[index].features])
        if output is None:
            return {}
        embeddings, *deeper = (torch.cat(level) for level in zip(*parts, strict=True))
        fields = {"pooler_output": _like(output.pooler_output, embeddings)}
        if deeper:
            fields["deepstack_features"] = list(map(_like, output.deepstack_features, deeper))
        return {"image": type(output)(last_hidden_state=None, **fields)}


def take_image_inputs(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Move the vision tower's inputs out of a call's keywords, if they are all its media and the model is usual."""
    given = {name for name, value in arguments.items() if value is not None}
    encoder = getattr(model.base_model, "get_image_features", None)
    if encoder is None or given.isdisjoint(_PIXELS) or arguments.get(FEATURES) or any("video" in n for n in given):
        return {}
    is_usual = getattr(type(model), ENCODING_STEP, None) is getattr(GenerationMixin, ENCODING_STEP, False)
    if not is_usual or not model._supports_mm_encoder_outputs():
        return {}
    names = given & inspect.signature(encoder).parameters.keys()
    return {} if names.isdisjoint(_PIXELS) else {name: arguments.pop(name) for name in sorted(names)}


def encode_all(model: Any, inputs: dict[str, Any], ids: torch.Tensor, repeats: int) -> dict[str, Any]:
    """The `FEATURES` that `generate` would have computed from these inputs. `ids` has each prompt `repeats` times."""
    features = {"image": _encode(model, inputs)}
    return model._expand_multimodal_outputs(ids[::repeats], features, repeats) if repeats > 1 else features


def place_images(model: Any, inputs: dict[str, Any], ids: torch.Tensor, repeats: int) -> Images:
    """Pair the images with the tokens that stand for them. `ids` has each prompt `repeats` times."""
    is_image = ids[::repeats].cpu().numpy() == getattr(model.config, "image_token_id", -1)
    lengths = [len(run) for row in is_image for run in holes(~row)]
    if not lengths:
        raise UnsupportedError("the call has images, but no tokens that stand for them")
    if (pieces := _split(inputs, len(lengths))) is None:
        pieces, lengths = [inputs], [sum(lengths)]
    backend = getattr(getattr(model.config, "vision_config", None), "_attn_implementation", None)
    numbers: dict[bytes, int] = {}
    images: list[_Image] = []
    order = []
    for piece, length in zip(pieces, lengths, strict=True):
        content = content_digest([backend, length, piece])
        if numbers.setdefault(content, len(images)) == len(images):
            images.append(_Image(content, length, partial(_encode, model, piece)))
        order.append(numbers[content])
    which, feature = np.full(is_image.shape, -1), np.zeros(is_image.shape, np.int64)
    which[is_image], feature[is_image] = np.repeat(order, lengths), np.concatenate([np.arange(n) for n in lengths])
    return Images(images, which.repeat(repeats, 0), feature.repeat(repeats, 0))


def content_digest(value: object) -> bytes:
    """A digest of tensors and plain values, in any lists and mappings."""
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.as_tensor(value).detach().cpu()
        data = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().tobytes()
        return digest(f"{tensor.dtype} {tuple(tensor.shape)}", data)
    if isinstance(value, Mapping | list | tuple):
        items: Iterable[object] = chain(*value.items()) if isinstance(value, Mapping) else value
        return digest("items", *map(content_digest, items))
    if not isinstance(value, str | bytes | int | float | np.generic | None):
        raise UnsupportedError(f"the call's images come with a {type(value).__name__}, which is not part of the key")
    return digest(repr(value))


def _encode(model: Any, inputs: dict[str, Any]) -> Any:
    return model.base_model.get_image_features(**inputs, return_dict=True)


def _split(inputs: dict[str, Any], count: int) -> list[dict[str, Any]] | None:
    """The inputs of each of `count` images, if every tensor has one entry for each image, or for each patch."""
    grid, columns = inputs.get("image_grid_thw"), {}
    patches = grid.prod(-1).tolist() if isinstance(grid, torch.Tensor) and len(grid) == count else None
    for name, value in inputs.items():
        if isinstance(value, str | int | float):
            columns[name] = [value] * count
        elif isinstance(value, torch.Tensor) and value.shape[:1] == (count,):
            columns[name] = list(value.split(1))
        elif isinstance(value, torch.Tensor) and patches and value.shape[:1] == (sum(patches),):
            columns[name] = list(value.split(patches))
        else:
            return None
    return [{name: values[index] for name, values in columns.items()} for index in range(count)]


def _like(original: object, features: torch.Tensor) -> object:
    """Features as those of one image, in the form in which the vision tower gives them."""
    if isinstance(original, torch.Tensor):
        return features if original.ndim == 2 else features[None]
    return [features]

"""What the probe reads from a run of a model, and how it compares two runs."""

from typing import Any

import torch

from kvkeep.integrations.transformers.cache_spec import CacheSpec

Readings = dict[str, torch.Tensor]


def read_attention(spec: CacheSpec, cache: Any, tokens: slice) -> Readings:
    """The first row's keys and values for some tokens."""
    return {
        f"the {name} of layer {layer.layer}": getattr(cache.layers[layer.layer], name)[0, :, tokens]
        for layer in spec.attention
        for name in ("keys", "values")
    }


def difference(expected: Readings, actual: Readings, tolerance: float) -> str:
    """The first reading that is off by more than `tolerance`, relative to its size."""
    for name, wanted in expected.items():
        finite = wanted.isfinite()  # Some models forbid tokens with infinite logits.
        size, error = wanted[finite].float().norm(), (wanted.float() - actual[name].float())[finite].norm()
        underflow = torch.finfo(torch.float16).tiny / 256 * wanted.numel() ** 0.5 * (wanted.dtype == torch.float16)
        if wanted.isnan().any() or not error <= tolerance * size + underflow:
            return f"{name} (by {error / size:.1%})"
    return ""

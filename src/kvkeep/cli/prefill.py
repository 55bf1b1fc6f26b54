"""Show how far a long prefill has come, without slowing it by cutting it into steps."""

from collections.abc import Callable

import torch

from kvkeep.cli.progress import Meter


class PrefillProgress:
    """Counts tokens as they leave each decoder layer. `total` gives the number of tokens to compute."""

    def __init__(self, model: torch.nn.Module, total: Callable[[], int]) -> None:
        stacks = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]  # type: ignore[operator]
        self._layers = list(stacks[0]) if stacks else []
        self._hooks = [layer.register_forward_hook(self._advance) for layer in self._layers]
        self._hooks.append(model.get_input_embeddings().register_forward_pre_hook(self._begin))  # type: ignore[operator]
        self._tokens = 0
        self._total = total
        self._done = 0.0
        self._meter = Meter("Reading tokens")

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._meter.close()

    def _begin(self, embedding: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        """Families disagree on the axes of a layer's output, so a pass is measured by its token ids."""
        self._tokens = inputs[0].numel() if inputs else 0

    def _advance(self, *_: object) -> None:
        self._done += self._tokens / len(self._layers)
        total = max(self._total(), 1)
        self._meter(min(round(self._done), total), total)

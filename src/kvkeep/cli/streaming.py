"""Generate one greedy answer, showing the progress of the prefill and then the text as it comes."""

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from kvkeep.cli.console import ProgressMeter, write


def stream_answer(
    model: Any, tokenizer: Any, ids: list[int], max_new_tokens: int, *, reused: Callable[[], int], quiet: bool
) -> tuple[str, float]:
    """Return the answer, and the seconds to its first token. `reused` gives the prompt's tokens that were cached."""
    inputs = torch.tensor([ids], device=model.device)
    progress = _PrefillProgress(model, lambda: len(ids) - reused())
    streamer = _Streamer(tokenizer, progress, quiet)
    start = time.perf_counter()
    try:
        config = _greedy(model, max_new_tokens)
        output = model.generate(
            inputs, attention_mask=torch.ones_like(inputs), generation_config=config, streamer=streamer
        )
    finally:
        progress.close()
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True), streamer.first_token_at - start


def _greedy(model: Any, max_new_tokens: int) -> GenerationConfig:
    """Keep the model's stop tokens, and drop its preferences for sampling, penalties and kinds of cache."""
    stop, pad = model.generation_config.eos_token_id, model.generation_config.pad_token_id
    if pad is None:
        pad = stop[0] if isinstance(stop, list) else stop
    model.generation_config = GenerationConfig(eos_token_id=stop, pad_token_id=pad)
    return GenerationConfig(max_new_tokens=max_new_tokens, do_sample=False, use_cache=True)


class _PrefillProgress:
    """Shows a prefill's progress by counting tokens as they leave each layer, so it need not be cut into steps."""

    def __init__(self, model: torch.nn.Module, total: Callable[[], int]) -> None:
        stacks = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]  # type: ignore[operator]
        self._layers = list(stacks[0]) if stacks else []
        self._hooks = [layer.register_forward_hook(self._advance) for layer in self._layers]
        self._hooks.append(model.get_input_embeddings().register_forward_pre_hook(self._begin))  # type: ignore[operator]
        self._tokens = 0
        self._total = total
        self._done = 0.0
        self._meter = ProgressMeter("Reading tokens")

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


class _Streamer(TextStreamer):
    """Notes when the first token comes, and prints the answer unless `quiet`."""

    def __init__(self, tokenizer: Any, progress: _PrefillProgress, quiet: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.first_token_at = 0.0
        self._progress = progress
        self._quiet = quiet

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt and not self.first_token_at:
            self.first_token_at = time.perf_counter()
            self._progress.close()
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if not self._quiet:
            write(f"{text}\n" if stream_end else text)

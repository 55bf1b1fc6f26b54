"""Generate one greedy answer, showing the progress of the prefill and then the text as it comes."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from kvkeep.cli.console import ProgressMeter, write


def stream_answer(
    model: Any, tokenizer: Any, ids: list[int], max_new_tokens: int, *, reused: Callable[[], int], quiet: bool
) -> tuple[str, float]:
    """Return the answer, and the seconds to its first token. `reused` gives the prompt's tokens that were cached."""
    inputs = torch.tensor([ids], device=model.device)
    options = {"attention_mask": torch.ones_like(inputs), "generation_config": greedy(model, max_new_tokens)}
    with ExitStack() as prefill:
        _show_progress(model, lambda: len(ids) - reused(), prefill)
        streamer, start = _Streamer(tokenizer, prefill.close, quiet), time.perf_counter()
        output = model.generate(inputs, streamer=streamer, **options)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True), streamer.first_token_at - start


def greedy(model: Any, max_new_tokens: int) -> GenerationConfig:
    """Keep the model's stop tokens, and drop its preferences for sampling, penalties and kinds of cache."""
    stop, pad = model.generation_config.eos_token_id, model.generation_config.pad_token_id
    if pad is None:
        pad = stop[0] if isinstance(stop, list) else stop
    model.generation_config = GenerationConfig(eos_token_id=stop, pad_token_id=pad)
    return GenerationConfig(max_new_tokens=max_new_tokens, do_sample=False, use_cache=True)


@contextmanager
def counting_tokens(model: Any, advance: Callable[[float], None]) -> Iterator[None]:
    """Call `advance` with a layer's share of the tokens that leave it. So a prefill need not be cut into steps."""
    layers = next((each for each in model.get_decoder().modules() if isinstance(each, torch.nn.ModuleList)), ())
    tokens = 0

    def begin(_: object, inputs: tuple[torch.Tensor, ...]) -> None:
        """Families disagree on the axes of a layer's output, so a pass is measured by its token ids."""
        nonlocal tokens
        tokens = inputs[0].numel() if inputs else 0

    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(begin))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *_: advance(tokens / len(layers))))
        yield


def _show_progress(model: Any, total: Callable[[], int], prefill: ExitStack) -> None:
    """Show the tokens that the model has read, until `prefill` closes."""
    meter, done = prefill.enter_context(ProgressMeter("Reading tokens")), 0.0

    def advance(tokens: float) -> None:
        nonlocal done
        done += tokens
        end = max(total(), 1)
        meter(min(round(done), end), end)

    prefill.enter_context(counting_tokens(model, advance))


class _Streamer(TextStreamer):
    """Notes when the first token comes, and prints the answer unless `quiet`."""

    def __init__(self, tokenizer: Any, on_first_token: Callable[[], None], quiet: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.first_token_at = 0.0
        self._on_first_token = on_first_token
        self._quiet = quiet

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt and not self.first_token_at:
            self.first_token_at = time.perf_counter()
            self._on_first_token()
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if not self._quiet:
            write(f"{text}\n" if stream_end else text)

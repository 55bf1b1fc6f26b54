"""`kvkeep run`: answer one prompt."""

import json
import os
import sys
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TextStreamer

from kvkeep.cli.console import MistakeError, stderr, write
from kvkeep.cli.models import choose_device, choose_dtype, load, tokenize
from kvkeep.cli.prefill import PrefillProgress
from kvkeep.integrations.transformers.attachment import attach
from kvkeep.integrations.transformers.call import Report
from kvkeep.integrations.transformers.identity import context_length


class _Streamer(TextStreamer):
    """Metadata when the first token comes, and prints the answer unless `quiet`."""

    def __init__(self, tokenizer: Any, progress: PrefillProgress, quiet: bool) -> None:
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


def answer(
    name: str, text: str, *, max_new_tokens: int, dtype: str, device: str, as_json: bool, settings: dict[str, Any]
) -> None:
    place = choose_device(device)
    if place.type == "cpu":
        # Otherwise a resumed prefill copies all of its KV for each query head, which takes longer than the rest of it.
        os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
    precision = choose_dtype(dtype, place)
    config = load(AutoConfig, name).get_text_config(decoder=True)
    tokenizer = load(AutoTokenizer, name)
    try:
        ids = tokenize(tokenizer, [{"role": "user", "content": text}] if tokenizer.chat_template else text)
    except ValueError as error:
        raise MistakeError(str(error)) from None
    if not ids:
        raise MistakeError(f"the tokenizer of {name} makes no tokens of the prompt; are its files missing?")
    if max(ids) >= (getattr(config, "vocab_size", None) or sys.maxsize):
        raise MistakeError(f"the prompt has the token {tokenizer.decode(max(ids))!r}, which the model of {name} lacks")
    context = context_length(config)
    if len(ids) >= context:
        raise MistakeError(
            f"the prompt has {len(ids):,} tokens, and the context of {name} holds {context:,}, the answer included"
        )
    model = load(AutoModelForCausalLM, name, dtype=precision).to(place)
    inputs = torch.tensor([ids], device=place)

    with attach(model, **settings) as kept:
        progress = PrefillProgress(model, lambda: len(ids) - kept.last.cached_tokens)
        streamer = _Streamer(tokenizer, progress, quiet=as_json)
        start = time.perf_counter()
        try:
            output = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                generation_config=_greedy(model, min(max_new_tokens, context - len(ids))),
                streamer=streamer,
            )
        finally:
            progress.close()
    report, ttft = kept.last, streamer.first_token_at - start
    if as_json:
        reply = tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
        write(json.dumps({"text": reply, **vars(report), "ttft_s": ttft}) + "\n")
    stderr.print(_summary(report, ttft))


def _greedy(model: Any, max_new_tokens: int) -> GenerationConfig:
    """Keep the model's stop tokens, and drop its preferences for sampling, penalties and kinds of cache."""
    stop, pad = model.generation_config.eos_token_id, model.generation_config.pad_token_id
    if pad is None:
        pad = stop[0] if isinstance(stop, list) else stop
    model.generation_config = GenerationConfig(eos_token_id=stop, pad_token_id=pad)
    return GenerationConfig(max_new_tokens=max_new_tokens, do_sample=False, use_cache=True)


def _summary(report: Report, ttft: float) -> str:
    source = f" from {report.tier.replace('ram', 'RAM').replace('+', ' and ')}" if report.tier else ""
    return f"Reused {report.cached_tokens:,} of {report.prompt_tokens:,} tokens{source}; first token in {ttft:.2f} s."

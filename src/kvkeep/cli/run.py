"""`kvkeep run`: answer one prompt."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kvkeep.cli.console import MistakeError, stderr, write
from kvkeep.cli.flags import Device, Dtype, Model, with_settings
from kvkeep.cli.inputs import join_prompt
from kvkeep.cli.tokenizing import as_question, check_length_early, tokenize
from kvkeep.errors import explaining_extras


@with_settings()
def run(
    settings: dict[str, Any],
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    file: Annotated[list[Path] | None, typer.Option(help="A text file to put before the prompt. Repeatable.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    dtype: Dtype = "auto",
    device: Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the answer.")] = False,
) -> None:
    """Stream a model's greedy answer, reusing the KV of any earlier run that started the same way."""
    text = join_prompt(file or [], prompt)
    check_length_early(model, text)
    with explaining_extras():
        from kvkeep.cli.pretrained import Pretrained
        from kvkeep.cli.streaming import stream_answer
        from kvkeep.integrations.transformers.attachment import attach
        from kvkeep.integrations.transformers.identity import context_length

    pretrained = Pretrained(model, device, dtype)
    if pretrained.device.type == "cpu":
        # Otherwise a resumed prefill copies all of its KV for each query head, which takes longer than the rest of it.
        os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
    config, tokenizer = pretrained.config(), pretrained.tokenizer()
    context = context_length(config)
    try:
        ids = tokenize(tokenizer, as_question(tokenizer, text), context)
    except ValueError as error:
        raise MistakeError(str(error)) from None
    if not ids:
        raise MistakeError(f"the tokenizer of {model} makes no tokens of the prompt; are its files missing?")
    if max(ids) >= (getattr(config, "vocab_size", None) or sys.maxsize):
        raise MistakeError(f"the prompt has the token {tokenizer.decode(max(ids))!r}, which the model of {model} lacks")
    if len(ids) >= context:
        raise MistakeError(
            f"the prompt has {len(ids):,} tokens, and the context of {model} holds {context:,}, the answer included"
        )

    loaded, longest = pretrained.model(), min(max_new_tokens, context - len(ids))
    with attach(loaded, **settings) as kept:
        answer, ttft = stream_answer(
            loaded, tokenizer, ids, longest, reused=lambda: kept.last.cached_tokens, quiet=as_json
        )
    report = kept.last
    if as_json:
        write(json.dumps({"text": answer, **vars(report), "ttft_s": ttft}) + "\n")
    tiers = f" from {report.tier.replace('ram', 'RAM').replace('+', ' and ')}" if report.tier else ""
    reused = f"{report.cached_tokens:,} of {report.prompt_tokens:,} tokens{tiers}"
    stderr.print(f"Reused {reused}; first token in {ttft:.2f} s.")

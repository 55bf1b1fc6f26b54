"""Turn prompts into tokens, and refuse quickly those that are far too long.

A tokenizer takes over 100 bytes of memory for each character, so a long text is first counted in pieces.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kvkeep.cli.batch.requests import BatchRequest, Message, PromptInput
from kvkeep.cli.console import MistakeError

MAX_TOKENS = 4 << 20
"""The context of a model that names none, or a longer one."""
_PIECE = 1 << 16
"""Characters."""
_SEAM_TOKENS = 64
"""More than cutting a text adds to its tokens."""


def tokenize(
    tokenizer: Any,
    prompt: str | list[dict[str, Any]],
    context: int = MAX_TOKENS,
    template_options: Mapping[str, Any] = {},
) -> list[int]:
    """Tokenize text as it is, or messages through the model's chat template.

    Raises ValueError if that fails, or if the prompt is far beyond the `context`.
    """
    text = prompt if isinstance(prompt, str) else _render(tokenizer, prompt, template_options)
    _check_length(text, context, lambda piece: len(tokenizer.encode(piece, add_special_tokens=False, verbose=False)))
    ids: list[int] = tokenizer(text, add_special_tokens=isinstance(prompt, str), verbose=False)["input_ids"]
    return ids


def as_question(tokenizer: Any, text: str) -> str | list[dict[str, Any]]:
    """A text as a user's message, if the model has a chat template."""
    return [{"role": "user", "content": text}] if tokenizer.chat_template else text


def tokenize_request(tokenizer: Any, request: BatchRequest, prompt: PromptInput, context: int) -> list[int]:
    """The tokens of one of a request's prompts."""
    if isinstance(prompt, str):
        return tokenize(tokenizer, prompt, context)
    if messages := [part.model_dump() for part in prompt if isinstance(part, Message)]:
        return tokenize(tokenizer, messages, context, request.template_options)
    return [part for part in prompt if isinstance(part, int)]


def check_length_early(model: str, text: str) -> None:
    """Refuse a text as `tokenize` would, but in a fraction of the seconds that importing torch takes.

    It reads the model's own files, if they are on this host and of the usual kind. If not, `tokenize` will tell.
    """
    if len(text) <= _PIECE:
        return
    try:
        from tokenizers import Tokenizer

        config = json.loads(_local_file(model, "config.json").read_bytes())
        context = int((config.get("text_config") or config)["max_position_embeddings"])
        if not 0 < context < len(text.encode()):
            return
        tokenizer = Tokenizer.from_file(str(_local_file(model, "tokenizer.json")))
    except Exception:  # The tokenizers library raises this very type. Loading the model names any real fault.
        return
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # transformers may build a tokenizer that differs a little from the file, so only a clear case is refused here.
    try:
        _check_length(text, context, lambda piece: len(tokenizer.encode(piece, add_special_tokens=False)) // 2)
    except ValueError as error:
        raise MistakeError(str(error)) from None


def _render(tokenizer: Any, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template, so give a prompt in place of messages")
    try:
        text: str = tokenizer.apply_chat_template(
            messages, **{"add_generation_prompt": True, **options}, tokenize=False
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(f"the model's chat template fails on these messages: {error}") from None
    return text


def _check_length(text: str, context: int, count: Callable[[str], int]) -> None:
    tokens, context = 0, min(context, MAX_TOKENS)
    for start in range(0, len(text) - _PIECE, _PIECE):
        tokens += count(text[start : start + _PIECE]) - _SEAM_TOKENS
        if tokens > context:
            raise ValueError(
                f"the prompt's {len(text):,} characters make more tokens than the model's context holds, "
                f"which is {context:,}"
            )


def _local_file(model: str, name: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder / name
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name, local_files_only=True))

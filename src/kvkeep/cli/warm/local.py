"""Warm the tiers with a model in this process. `attach` and `Engine` share no records, so each has a pass."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from kvkeep.cli.batch.requests import BatchRequest
from kvkeep.cli.console import MistakeError, ProgressMeter
from kvkeep.cli.streaming import counting_tokens, greedy
from kvkeep.cli.tokenizing import as_question, tokenize, tokenize_request
from kvkeep.cli.warm.prompts import Placed
from kvkeep.cli.warm.tally import Tally
from kvkeep.core.hints import NO_HINTS, Hints
from kvkeep.engine.engine import Engine
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.attachment import Attachment, attach
from kvkeep.integrations.transformers.identity import context_length
from kvkeep.store.metrics.stats import Stats


class Tokenized(NamedTuple):
    """A prompt that the model can take."""

    place: str
    tokens: "array[int]"
    salt: str = ""
    hints: Hints = NO_HINTS


_Kept = tuple[Tokenized, int]
"""A prompt, and how many of its tokens every front so far had already."""


class Front(NamedTuple):
    """An open `Engine` or attachment. `compute` returns a prompt's tokens that were cached, or raises ValueError."""

    name: str
    keeper: Engine | Attachment
    compute: Callable[[Tokenized], int]


def tokenize_all(
    tokenizer: Any, config: Any, text: str | None, requests: Iterable[Placed[BatchRequest]], tally: Tally
) -> list[Tokenized]:
    """The prompts of a text and of the requests. Those that the model cannot take fail here, before any is computed."""
    context, prompts = context_length(config), []

    def checked(tokens: list[int]) -> "array[int]":
        if not 0 < len(tokens) < context:
            raise ValueError(f"the prompt has {len(tokens):,} tokens, and the model takes 1 to {context - 1:,}")
        if outside := [token for token in (min(tokens), max(tokens)) if not 0 <= token < config.vocab_size]:
            raise ValueError(f"token {outside[0]} is not in the model's vocabulary of {config.vocab_size:,}")
        return array("I", tokens)

    if text is not None:
        try:
            prompts.append(Tokenized("--file", checked(tokenize(tokenizer, as_question(tokenizer, text), context))))
        except ValueError as error:
            raise MistakeError(str(error)) from None
    for place, request in requests:
        if isinstance(request, str):
            tally.fail(place, request)
            continue
        for prompt in request.prompts:
            try:
                tokens = checked(tokenize_request(tokenizer, request, prompt, context))
                prompts.append(Tokenized(place, tokens, request.salt, request.hints))
            except ValueError as error:
                tally.fail(place, str(error))
    return prompts


@contextmanager
def engine_front(model: Any, **options: Any) -> Iterator[Front]:
    def compute(prompt: Tokenized) -> int:
        completion = engine.submit(prompt.tokens, 1, salt=prompt.salt, hints=prompt.hints)
        while engine.pending:
            engine.step()
        if completion.error:
            raise ValueError(completion.error)
        return completion.cached_tokens

    with Engine(model, max_batch_size=1, **options) as engine:
        yield Front("Engine", engine, compute)


@contextmanager
def attach_front(model: Any, **settings: Any) -> Iterator[Front]:
    def compute(prompt: Tokenized) -> int:
        ids = torch.tensor([prompt.tokens], device=model.device)
        options = {"attention_mask": torch.ones_like(ids), "generation_config": greedy(model, 1)}
        model.generate(ids, salt=prompt.salt, hints=prompt.hints, **options)
        if kept.last.reason:
            raise ValueError(kept.last.reason)
        return kept.last.cached_tokens

    with attach(model, **settings) as kept:
        if kept.last.reason:
            raise UnsupportedError(kept.last.reason)
        yield Front("attach", kept, compute)


def warm_model(
    model: Any, fronts: Iterable[AbstractContextManager[Front]], prompts: list[Tokenized], tally: Tally
) -> None:
    """Keep the prompts under each front. One that fails under the first is left out under the next."""
    outcomes = [(prompt, len(prompt.tokens)) for prompt in prompts]
    for opening in fronts:
        with opening as front:
            outcomes = list(_keep(model, front, outcomes, tally))
            tally.evicted_chunks += front.keeper.stats().evictions["disk"]
    for prompt, cached in outcomes:
        tally.add(len(prompt.tokens), cached)


def _keep(model: Any, front: Front, outcomes: list[_Kept], tally: Tally) -> Iterator[_Kept]:
    total, done, end = sum(len(prompt.tokens) for prompt, _ in outcomes), 0.0, 0

    def advance(tokens: float) -> None:
        nonlocal done
        done = min(done + tokens, end)
        meter(round(done), total)

    with ProgressMeter(f"Tokens for {front.name}") as meter, counting_tokens(model, advance):
        for prompt, cached in outcomes:
            end += len(prompt.tokens)
            before = front.keeper.stats()
            try:
                cached = min(cached, front.compute(prompt))
                # Saves that pile up are dropped, as they must be under traffic. Here there is time to wait.
                _check_saved(front.keeper.flush(), before, front.keeper.stats())
            except ValueError as error:
                tally.fail(prompt.place, str(error))
            else:
                yield prompt, cached
            advance(len(prompt.tokens))


def _check_saved(has_ended: bool, before: Stats, after: Stats) -> None:
    causes = [*after.dropped_saves - before.dropped_saves, *([] if has_ended else ["timeout"])]
    if causes:
        raise ValueError(f"it was computed, but not all of it was kept ({', '.join(causes)})")

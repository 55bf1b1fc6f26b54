"""One answer to a request of a batch: its sampling, its stop strings and its text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from kvkeep.cli.batch.requests import BatchRequest
from kvkeep.engine.engine import Completion, Engine
from kvkeep.engine.sampling import Processor

_TAIL_TOKENS = 8
"""How many more tokens than a stop string has bytes are searched for it after each step."""


class Served(NamedTuple):
    """The engine that answers a batch, and what requests need to know of its model."""

    engine: Engine
    tokenizer: Any
    vocabulary: int
    context: int
    stop_tokens: list[int]
    max_new_tokens: int


class Choice:
    """Submits one prompt. `sample` numbers the answers to it, each of which has a seed of its own."""

    def __init__(self, served: Served, request: BatchRequest, tokens: list[int], sample: int) -> None:
        if (highest := max(request.logit_bias, default=0)) >= served.vocabulary:
            raise ValueError(f"logit_bias: token {highest} is not in the model's vocabulary of {served.vocabulary:,}")
        self._engine, self._tokenizer, self._request = served.engine, served.tokenizer, request
        self._tail = max((len(stop.encode()) + _TAIL_TOKENS for stop in request.stop), default=0)
        self.alternatives: list[list[tuple[int, float]]] = []
        """For each new token: the likeliest ones in its place, and their log-probabilities, if they were asked for."""
        self.completion: Completion = served.engine.submit(
            tokens,
            request.max_new_tokens or served.max_new_tokens,
            temperature=request.temperature,
            top_k=request.top_k if request.top_k > 0 else None,
            top_p=request.top_p,
            seed=None if request.seed is None else (request.seed + sample) % (1 << 64),
            logits_processor=self._processors(),
            stop_token_ids=request.stop_token_ids + ([] if request.ignore_eos else served.stop_tokens),
            salt=request.salt,
            hints=request.hints,
        )

    def stop_if_due(self) -> None:
        """Call this after each new token. The tail alone may decode differently, so the whole text decides."""
        ids = self.completion.token_ids
        if self._tail and self._find_stop(self._decode(ids[-self._tail :])) and self._find_stop(self._decode(ids)):
            self._engine.cancel(self.completion)

    def ending(self) -> tuple[str, str | None]:
        """The text, which ends before any stop string, and the finish reason."""
        ids, includes_stop = self.completion.token_ids, self._request.include_stop_str_in_output
        ends_in_stop = bool(ids) and ids[-1] in self._request.stop_token_ids
        text = self._decode(ids[:-1] if ends_in_stop and not includes_stop else ids)
        if found := self._find_stop(text):
            return text[: found[1] if includes_stop else found[0]], "stop"
        return text, self.completion.finish_reason

    def spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token]))

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=self._request.skip_special_tokens))

    def _find_stop(self, text: str) -> tuple[int, int] | None:
        """Where the first stop string starts and ends."""
        return min(((at, at + len(stop)) for stop in self._request.stop if (at := text.find(stop)) >= 0), default=None)

    def _processors(self) -> Iterator[Processor]:
        request = self._request
        if request.alternatives:
            yield self._note_alternatives
        if request.logit_bias:
            yield self._bias
        if request.repetition_penalty != 1:
            yield RepetitionPenaltyLogitsProcessor(float(request.repetition_penalty))
        if request.presence_penalty or request.frequency_penalty:
            yield self._penalise
        if request.min_p and request.temperature:  # It applies after the temperature, and processors come before.
            yield MinPLogitsWarper(request.min_p**request.temperature)  # type: ignore[misc]

    def _note_alternatives(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logprobs, tokens = scores[0].log_softmax(-1).topk(min(self._request.alternatives or 0, scores.shape[1]))
        self.alternatives.append(list(zip(tokens.tolist(), logprobs.tolist(), strict=True)))
        return scores

    def _bias(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, list(self._request.logit_bias)] += torch.tensor(list(self._request.logit_bias.values()))
        return scores

    def _penalise(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """OpenAI's penalties, which count the tokens of the answer and not those of the prompt."""
        tokens, counts = ids[0, self.completion.prompt_tokens :].unique(return_counts=True)
        scores[0, tokens] -= counts * self._request.frequency_penalty + self._request.presence_penalty
        return scores

"""The line of output for each request of a batch, in the format in which it came."""

import time
import uuid
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import Any

from kvkeep.cli.batch.choice import Choice
from kvkeep.cli.batch.lines import Line
from kvkeep.cli.batch.requests import BatchRequest, ChatBody

_LEAST_LOGPROB = -9999.0
"""What OpenAI writes for minus infinity, which JSON lacks."""


@dataclass(eq=False)
class Answer:
    """A line and its choices, by prompt and then by sample, or else why it was refused."""

    line: Line[BatchRequest]
    choices: list[Choice] = field(default_factory=list)
    refusal: str | None = None

    @property
    def is_done(self) -> bool:
        return all(choice.completion.finish_reason for choice in self.choices)

    @property
    def error(self) -> str | None:
        return self.refusal or next(filter(None, (choice.completion.error for choice in self.choices)), None)

    def tokens(self) -> dict[str, int]:
        """A prompt counts once, however many samples it has."""
        step = self.line.request.samples if isinstance(self.line.request, BatchRequest) else 1
        completions = [choice.completion for choice in self.choices]
        return {
            "prompt_tokens": sum(completion.prompt_tokens for completion in completions[::step]),
            "cached_tokens": sum(completion.cached_tokens for completion in completions[::step]),
            "new_tokens": sum(len(completion.token_ids) for completion in completions),
        }


def result(answer: Answer, model: str) -> dict[str, Any]:
    return _openai_result(answer, model) if answer.line.is_openai else _own_result(answer)


def _own_result(answer: Answer) -> dict[str, Any]:
    head = {"line": answer.line.number, "id": answer.line.id}
    if answer.error:
        return head | {"error": answer.error}
    (choice,), tokens = answer.choices, answer.tokens()
    text, reason = choice.ending()
    new = {"new_tokens": tokens.pop("new_tokens"), "finish_reason": reason}
    return head | {"text": text, **tokens, "miss": choice.completion.miss, **new}


def _openai_result(answer: Answer, model: str) -> dict[str, Any]:
    name, body, error = uuid.uuid4().hex, None, None
    if answer.error:
        status, code = (400, "invalid_request") if answer.refusal else (500, "model_error")
        error = {"code": code, "message": answer.error, "line": answer.line.number}
    else:
        status, body = 200, _body(answer, name, model)
    response = {"status_code": status, "request_id": f"req_{name}", "body": body}
    return {"id": f"batch_req_{name}", "custom_id": answer.line.id, "response": response, "error": error}


def _body(answer: Answer, name: str, model: str) -> dict[str, Any]:
    request, tokens, choices = answer.line.request, answer.tokens(), []
    assert isinstance(request, BatchRequest)
    is_chat = isinstance(request, ChatBody)
    for index, choice in enumerate(answer.choices):
        text, reason = choice.ending()
        content = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
        logprobs = None if request.alternatives is None else (_chat_logprobs if is_chat else _text_logprobs)(choice)
        choices.append({"index": index, **content, "logprobs": logprobs, "finish_reason": reason})
    return {
        "id": f"chatcmpl-{name}" if is_chat else f"cmpl-{name}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {
            "prompt_tokens": tokens["prompt_tokens"],
            "completion_tokens": tokens["new_tokens"],
            "total_tokens": tokens["prompt_tokens"] + tokens["new_tokens"],
            "prompt_tokens_details": {"cached_tokens": tokens["cached_tokens"]},
        },
        "kv_transfer_params": {"kvkeep_miss": answer.choices[0].completion.miss},
    }


def _chat_logprobs(choice: Choice) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = choice.spell(token)
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(text.encode())}

    places = zip_longest(choice.completion.token_ids, choice.completion.logprobs, choice.alternatives)
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in others or ()]}
        for token, logprob, others in places
    ]
    return {"content": content}


def _text_logprobs(choice: Choice) -> dict[str, Any]:
    texts = [choice.spell(token) for token in choice.completion.token_ids]
    tops = [{choice.spell(token): max(p, _LEAST_LOGPROB) for token, p in others} for others in choice.alternatives]
    return {
        "tokens": texts,
        "token_logprobs": [max(logprob, _LEAST_LOGPROB) for logprob in choice.completion.logprobs],
        "top_logprobs": tops or [None] * len(texts),
        "text_offset": list(accumulate(map(len, texts[:-1]), initial=0)),
    }

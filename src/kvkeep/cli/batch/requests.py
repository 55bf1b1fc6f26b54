"""What one line of a batch asks for, in kvkeep's own format or in OpenAI's."""

import unicodedata
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)

from kvkeep.core.hints import NO_HINTS, Hints, read_hints

EXAMPLE = '{"prompt": "Once upon a time"}'
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 128
_MAX_STOPS = 256

_UNSUPPORTED = (
    *("stream", "echo", "suffix", "use_beam_search", "min_tokens", "bad_words", "allowed_token_ids", "prompt_embeds"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "truncate_prompt_tokens"),
    *("chat_template", "documents", "functions"),
)
"""Fields of a body that would change the answer, so that ignoring them would give a wrong one."""
_ONLY: dict[str, list[object]] = {
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
    "best_of": [1],
}
"""The same, but for these values."""


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("input should be a valid integer or number, not true or false")
    return value


_Whole = Annotated[int, BeforeValidator(_not_bool)]
_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
_Token = Annotated[_Whole, Field(ge=0, lt=1 << 32)]
_Text = Annotated[str, Field(min_length=1)]

M = TypeVar("M", bound=BaseModel)

PromptInput = str | list[int] | list["Message"]
"""Text to continue as it is, token ids, or a chat."""


class Message(BaseModel, defer_build=True):
    """One turn of a chat. Other fields go to the model's chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | None = None

    @field_validator("role")
    @classmethod
    def _plain_role(cls, role: str) -> str:
        """Normalise the role. Templates accept any, and would silently treat `User` as an unknown one."""
        plain = unicodedata.normalize("NFKC", role).strip().lower()
        if not plain.isidentifier():
            raise ValueError(f"{role!r} is not a role. Example: user")
        return plain

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts with text are supported")
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and "tool_calls" not in (self.model_extra or {}):
            raise ValueError("a message needs content")
        return self


class CacheFields(BaseModel, defer_build=True):
    """What a request says to the cache, in kvkeep's words or in vLLM's."""

    salt: str = Field("", validation_alias=AliasChoices("salt", "cache_salt"))
    hints: Annotated[Hints, PlainValidator(read_hints)] = Field(
        NO_HINTS, validation_alias=AliasChoices("hints", AliasPath("kv_transfer_params", "kvkeep"))
    )


class BatchRequest(CacheFields):
    """The fields that all kinds of request share. One that is null counts as absent."""

    other_names: ClassVar[set[str]] = {"max_tokens", "max_completion_tokens", "cache_salt", "kv_transfer_params"}
    """Names that need no warning, though no field has them."""

    max_new_tokens: Annotated[_Whole, Field(gt=0)] | None = Field(
        None, validation_alias=AliasChoices("max_new_tokens", "max_completion_tokens", "max_tokens")
    )
    temperature: _Number = Field(0, ge=0)
    top_p: _Number = Field(1, gt=0, le=1)
    top_k: _Whole = Field(0, ge=-1)
    min_p: _Number = Field(0, ge=0, le=1)
    seed: _Whole | None = None
    repetition_penalty: _Number = Field(1, gt=0)
    presence_penalty: _Number = Field(0, ge=-2, le=2)
    frequency_penalty: _Number = Field(0, ge=-2, le=2)
    logit_bias: dict[_Token, Annotated[_Number, Field(ge=-100, le=100)]] = {}
    stop: list[_Text] = Field([], max_length=_MAX_STOPS)
    stop_token_ids: list[_Token] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_more(cls, stop: object) -> object:
        return list(filter(None, [stop])) if isinstance(stop, str) else stop

    @property
    @abstractmethod
    def prompts(self) -> list[PromptInput]: ...

    @property
    def samples(self) -> int:
        """Answers to each prompt."""
        return 1

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list beside each chosen one. None for no log-probabilities at all."""
        return None

    @property
    def template_options(self) -> dict[str, Any]:
        return {}


class NativeRequest(BatchRequest):
    """A request in kvkeep's own format."""

    other_names = {*BatchRequest.other_names, "id"}

    prompt: _Text | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError(f"give either prompt or messages. Example: {EXAMPLE}")
        return self

    @property
    def prompts(self) -> list[PromptInput]:
        return [self.prompt or self.messages or ""]


class Body(BatchRequest):
    """The body of a request in OpenAI's format."""

    other_names = {
        *(*BatchRequest.other_names, *_UNSUPPORTED, *_ONLY),
        *("model", "user", "store", "metadata", "stream_options", "service_tier", "parallel_tool_calls"),
    }

    temperature: _Number = Field(1, ge=0)
    n: _Whole = Field(1, ge=1, le=MAX_CHOICES)

    @property
    def samples(self) -> int:
        return self.n


class ChatBody(Body):
    """For /v1/chat/completions."""

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: _Whole = Field(0, ge=0, le=20)
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def prompts(self) -> list[PromptInput]:
        return [self.messages]

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def template_options(self) -> dict[str, Any]:
        return {
            "tools": self.tools or None,
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
        } | self.chat_template_kwargs

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if names := sorted(variables.keys() & {"chat_template", "tokenize", "return_assistant_tokens_mask"}):
            raise ValueError(f"{names[0]} is not a variable of a template")
        return variables


class CompletionBody(Body):
    """For /v1/completions."""

    prompt: list[str | list[int]]
    logprobs: Annotated[_Whole, Field(ge=0, le=20)] | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_list(cls, prompt: object) -> object:
        def is_one(value: object) -> bool:
            return bool(value) and (type(value) is str or (type(value) is list and set(map(type, value)) == {int}))

        prompts = [prompt] if is_one(prompt) else prompt
        if not (isinstance(prompts, list) and prompts and all(map(is_one, prompts))):
            raise ValueError("give a text, a list of token ids, or a list of either, none of them empty")
        return prompts

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"its prompts times n make more than {MAX_CHOICES} choices")
        return self

    @property
    def prompts(self) -> list[PromptInput]:
        return [*self.prompt]

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


_BODIES: dict[str, type[Body]] = {CHAT: ChatBody, COMPLETIONS: CompletionBody}


def is_openai(fields: dict[str, Any]) -> bool:
    return fields.keys().isdisjoint(("prompt", "messages")) and not fields.keys().isdisjoint(("custom_id", "body"))


def unwrap(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The endpoint and the body of a line in OpenAI's format."""
    method, url, body = fields.get("method") or "POST", fields.get("url"), fields.get("body")
    endpoint = "/v1/" + str(url).lower().strip().strip("/").removeprefix("v1/")
    if fields.get("custom_id") is None:
        raise ValueError("custom_id: field required")
    if str(method).strip().upper() != "POST":
        raise ValueError(f"method: {method!r:.80} is not POST")
    if endpoint not in _BODIES:
        raise ValueError(f"url: {url!r:.80} is not one of {', '.join(_BODIES)}")
    if not isinstance(body, dict):
        raise ValueError("body: it must be an object")
    extra = body.get("extra_body")  # OpenAI's client takes vLLM's fields under this name.
    body = _given(body) | _given(extra if isinstance(extra, dict) else {})
    return endpoint, {name: value for name, value in body.items() if name != "extra_body"}


def parse_request(fields: dict[str, Any]) -> tuple[BatchRequest, list[str]]:
    """A request that is to be answered, and the names that mean nothing in it. Raises ValueError."""
    for name, value in unwrap(fields)[1].items() if is_openai(fields) else ():
        if (name in _UNSUPPORTED and value) or (name in _ONLY and value not in _ONLY[name]):
            raise ValueError(f"{name}: {value!r:.80} is not supported in a batch")
    return parse_prompts(fields)


def parse_prompts(fields: dict[str, Any]) -> tuple[BatchRequest, list[str]]:
    """The same for a request whose answer does not matter, so that it may ask for what a batch cannot do."""
    endpoint, given = unwrap(fields) if is_openai(fields) else ("", _given(fields))
    kind: type[BatchRequest] = _BODIES.get(endpoint, NativeRequest)
    ignored = [name for name in given if name not in kind.model_fields and name not in kind.other_names]
    return validate(kind, given), ignored


def validate(kind: type[M], fields: dict[str, Any]) -> M:
    """Raises a ValueError that names the first bad field."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = str(problem.get("ctx", {}).get("error") or problem["msg"].lower())
        place = ".".join(map(str, problem["loc"]))
        raise ValueError(f"{place:.80}: {cause.removeprefix(f'{place}: ')}" if place else cause) from None


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}

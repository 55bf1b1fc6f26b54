"""Warm an OpenAI-compatible server's cache, by asking it for one token of each prompt."""

import dataclasses
import json
import queue
import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import AliasPath, BaseModel, Field, ValidationError

from kvkeep.cli.batch.requests import CHAT, COMPLETIONS, CacheFields, is_openai, unwrap, validate
from kvkeep.cli.console import MistakeError, ProgressMeter
from kvkeep.cli.warm.prompts import Placed, parse_to_keep, refuse_unsaved
from kvkeep.cli.warm.tally import Tally
from kvkeep.core.hints import NO_HINTS

_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_CONNECT_SECONDS, _REPLY_SECONDS = 10, 1800
_MAX_REPLY_BYTES = 16 << 20
_LEFT_OUT = {
    *("max_completion_tokens", "max_new_tokens", "min_tokens", "n", "best_of", "use_beam_search", "stream"),
    *("stream_options", "echo", "logprobs", "top_logprobs", "prompt_logprobs", "salt", "hints", "kv_transfer_params"),
}
"""Fields that would make an answer more than one token or keep a cache from being used, and kvkeep's own names."""
_ADVICE: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "Give its key with --api-key or OPENAI_API_KEY",
    HTTPStatus.FORBIDDEN: "Give its key with --api-key or OPENAI_API_KEY",
    HTTPStatus.NOT_FOUND: "Check the URL, and the name under which it serves the model",
    HTTPStatus.METHOD_NOT_ALLOWED: "Check the URL",
    **dict.fromkeys(range(300, 400), "Redirects are not followed, so give the final URL"),
}
"""For the refusals that every other prompt would meet too."""


class Post(NamedTuple):
    """One request to a server."""

    endpoint: str
    body: dict[str, Any]


class Usage(BaseModel):
    """What a server's reply says of the prompt."""

    prompt_tokens: int = Field(validation_alias=AliasPath("usage", "prompt_tokens"))
    cached_tokens: int | None = Field(
        None, validation_alias=AliasPath("usage", "prompt_tokens_details", "cached_tokens")
    )


def parse_post(fields: dict[str, Any]) -> tuple[Post, list[str]]:
    """A line as a server is to get it. A body is for the server to check, so it may hold images. Raises ValueError."""
    cache: CacheFields
    if is_openai(fields):
        (endpoint, body), ignored = unwrap(fields), list[str]()
        cache = refuse_unsaved(validate(CacheFields, body))
    else:
        cache, ignored = parse_to_keep(fields)
        body = cache.model_dump(include={"prompt", "messages"}, exclude_none=True)
        endpoint = CHAT if "messages" in body else COMPLETIONS
    body = {name: value for name, value in body.items() if name not in _LEFT_OUT} | {"max_tokens": 1}
    if cache.salt:
        body["cache_salt"] = cache.salt
    if cache.hints != NO_HINTS:
        body["kv_transfer_params"] = {"kvkeep": dataclasses.asdict(cache.hints)}
    return Post(endpoint, body), ignored


class ServerClient:
    """Talks to the one server that it is given: through no proxy, and after no redirect."""

    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._url, self._model = url.strip(), model
        try:
            parts = urlsplit(self._url)
            kind = _CONNECTIONS[parts.scheme]
            if not parts.hostname or "@" in parts.netloc or parts.query or not _is_plain(parts.netloc + parts.path):
                raise ValueError
            self._kind, self._host, self._port = kind, parts.hostname, parts.port or kind.default_port
        except (KeyError, ValueError):
            raise MistakeError(f"--server: {url!r:.200} is not a server's URL. Example: http://HOST:8000") from None
        self._root = parts.path.rstrip("/").removesuffix(CHAT).removesuffix(COMPLETIONS).removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if key := (api_key or "").strip():
            if not _is_plain(key):
                raise MistakeError("--api-key: it has a space, or a character that is not ASCII")
            self._headers["Authorization"] = f"Bearer {key}"

    def send(self, post: Post) -> Usage | str:
        """The reply's usage, or why the server refused this prompt. Raises MistakeError if none could succeed."""
        body = json.dumps(post.body | {"model": self._model})
        try:
            with closing(self._kind(self._host, self._port, timeout=_CONNECT_SECONDS)) as connection:
                connection.request("POST", self._root + post.endpoint, body, self._headers)
                connection.sock.settimeout(_REPLY_SECONDS)
                response = connection.getresponse()
                reply = response.read(_MAX_REPLY_BYTES)
        except (OSError, UnicodeError, HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise MistakeError(f"no reply from {self._url}: {cause:.200}") from None
        if response.status in _ADVICE:
            raise MistakeError(f"{self._url} answers {response.status}: {_cause(reply)}. {_ADVICE[response.status]}")
        if response.status != HTTPStatus.OK:
            return f"the server answers {response.status}: {_cause(reply)}"
        try:
            return Usage.model_validate_json(reply)
        except ValidationError:
            raise MistakeError(f"{self._url} does not answer as OpenAI's API does: {_cause(reply)}") from None


def warm_server(client: ServerClient, posts: Iterable[Placed[Post]], total: int | None, concurrency: int) -> Tally:
    """Send the posts, `concurrency` at a time. The threads are daemons, so that Ctrl-C waits for no reply."""
    tally, replies, taken = Tally(), queue.SimpleQueue[tuple[str, Usage | str | Exception]](), 0

    def send(place: str, post: Post | str) -> None:
        try:
            replies.put((place, post if isinstance(post, str) else client.send(post)))
        except Exception as error:
            replies.put((place, error))

    def wait_until(in_flight: int) -> None:
        while taken - tally.done > in_flight:
            place, reply = replies.get()
            if isinstance(reply, Exception):
                raise reply
            if isinstance(reply, str):
                tally.fail(place, reply)
            else:
                tally.add(reply.prompt_tokens, reply.cached_tokens)
            meter(tally.done, total or taken)

    with ProgressMeter("Prompts") as meter:
        for placed in posts:
            threading.Thread(target=send, args=placed, name="kvkeep-warm", daemon=True).start()
            taken += 1
            # The first goes alone: a wrong URL then costs one request, and the others find a shared prefix computed.
            wait_until(concurrency - 1 if tally.warmed else 0)
        wait_until(0)
    return tally


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


def _cause(reply: bytes) -> str:
    """The message of an error in OpenAI's format, or else the start of the reply."""
    text = reply.decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(json.loads(reply)["error"]["message"])
    return text[:300].strip().removesuffix(".") or "(nothing)"

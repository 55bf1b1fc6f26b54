"""The prompts to warm: lines in the formats of `kvkeep batch`, whose answers do not matter."""

from collections.abc import Iterator
from typing import Any, TypeVar

from kvkeep.cli.batch.lines import Parser, read_requests
from kvkeep.cli.batch.requests import BatchRequest, CacheFields, parse_prompts

T = TypeVar("T")
C = TypeVar("C", bound=CacheFields)
Placed = tuple[str, T | str]
"""Where a request stands, such as `line 3`, and that request or what is wrong with it."""


def read_prompts(path: str | None, parse: Parser[T]) -> Iterator[Placed[T]]:
    lines = () if path is None else read_requests(path, parse)
    return ((f"line {line.number}", line.request) for line in lines)


def parse_to_keep(fields: dict[str, Any]) -> tuple[BatchRequest, list[str]]:
    request, ignored = parse_prompts(fields)
    return refuse_unsaved(request), ignored


def refuse_unsaved(request: C) -> C:
    if not request.hints.stores:
        raise ValueError("hints: they say that this prompt is not to be kept")
    return request

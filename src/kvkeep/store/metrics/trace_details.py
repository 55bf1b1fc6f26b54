"""The `store` field of a recorded trace's line: what a replay needs beyond the prompt. See docs/planning.md."""

import dataclasses
import functools
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from kvkeep.core.hints import DEFAULT_PRIORITY, MAX_PRIORITY
from kvkeep.core.layout import Group, Layout
from kvkeep.core.retention import Full, Local, State, Window

_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Size = Annotated[int, Field(gt=0, lt=1 << 48)]
_Tokens = Annotated[int, Field(gt=0, le=1 << 24)]
_RETENTIONS = {"full": Full, "window": Window, "local": Local, "state": State}


class GroupDetails(BaseModel):
    """A layer group. `page_bytes` is summed over the ranks."""

    model_config = ConfigDict(frozen=True)

    retention: Literal["full", "window", "local", "state"]
    page_tokens: _Tokens
    page_bytes: _Size
    size: _Size = 1
    sinks: _Count = 0


class Details(BaseModel):
    """Fields that have their defaults are left out of a line."""

    groups: tuple[GroupDetails, ...] = Field(min_length=1)
    chunk_tokens: _Tokens
    held: _Count = 0
    """The tokens that the engine had on its device."""
    reply_ids: list[_Count] = []
    """The blocks that were saved beyond the prompt's whole ones."""
    states: list[_Count] = []
    """The lengths at which recurrent states were saved."""
    delays: tuple[_Count, _Count] = (0, 0)
    """How many later lines had begun by its first save, and by its last."""
    save: bool = True
    last_turn: bool = False
    priority: int = Field(DEFAULT_PRIORITY, ge=0, le=MAX_PRIORITY)


@functools.lru_cache(64)
def describe_groups(layout: Layout, ranks: int) -> tuple[GroupDetails, ...]:
    return tuple(
        GroupDetails(
            retention=type(group.retention).__name__.lower(),  # type: ignore[arg-type]
            page_tokens=group.page_tokens,
            page_bytes=group.page_bytes * ranks,
            **dataclasses.asdict(group.retention),
        )
        for group in layout.groups
    )


@functools.lru_cache(64)
def layout_of(groups: tuple[GroupDetails, ...]) -> Layout:
    def read(group: GroupDetails) -> Group:
        kind = _RETENTIONS[group.retention]
        retention = kind(**{field.name: getattr(group, field.name) for field in dataclasses.fields(kind)})
        return Group(retention, group.page_tokens, (group.page_bytes,))

    return Layout(tuple(map(read, groups)))

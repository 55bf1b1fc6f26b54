"""PEFT's adapters: which of them a layer uses, and the choice by row that `adapter_names=` makes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvkeep.errors import UnsupportedError

_NAMES = "adapter_names"
_NO_ADAPTER = "__base__"


@dataclass(frozen=True)
class RowAdapters:
    """The adapter of each row. For the length of a call, PEFT hands them to its layers through `hooks`."""

    names: Sequence[str] | None
    """None stands for the active adapters, as in a call that chooses none."""
    hooks: Sequence[partial[Any]]

    def choose(self, names: Sequence[str] | None) -> "RowAdapters":
        return replace(self, names=names)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Make the hooks pass these names for a while."""
        before = [hook.keywords[_NAMES] for hook in self.hooks]
        try:
            for hook in self.hooks:
                hook.keywords[_NAMES] = self.names
            yield
        finally:
            for hook, names in zip(self.hooks, before, strict=True):
                hook.keywords[_NAMES] = names


def read_row_adapters(model: Any, rows: int) -> RowAdapters | None:
    """The adapters that the running call has chosen for its rows, if it has."""
    modules = model.modules() if hasattr(model, "peft_config") else ()
    hooks = [hook for module in modules for hook in module._forward_pre_hooks.values() if _passes_names(hook)]
    if not hooks:
        return None
    names = hooks[0].keywords[_NAMES]
    if len(names) != rows or any(hook.keywords[_NAMES] != names for hook in hooks):
        raise UnsupportedError("adapter_names does not name one adapter for each row")
    return RowAdapters(names, hooks)


def is_adapter_layer(module: Any) -> bool:
    return hasattr(type(module), "disable_adapters") and hasattr(type(module), "adapter_layer_names")


def describe_adapters(path: str, layer: Any) -> tuple[set[str], str]:
    """The adapters that a layer uses, and its switches and plain per-adapter settings, such as the scaling.

    A layer whose rows all choose one adapter is described as if that one were active.
    """
    is_disabled, active, merged = layer.disable_adapters, layer.active_adapters, getattr(layer, "merged_adapters", ())
    if (chosen := _chosen_adapter(path, layer)) is not None:
        if not hasattr(layer, "merged_adapters"):  # A wrapper of `modules_to_save` heeds both.
            active = [*active, chosen]
        elif chosen == _NO_ADAPTER:
            is_disabled = True
        else:
            active = [chosen]
    in_use = {*(() if is_disabled else active), *merged}
    settings = {
        field: [value.get(name) for name in sorted(in_use)]
        for field, value in sorted(vars(layer).items())
        if type(value) is dict
        and not field.startswith("_")
        and all(isinstance(v, int | float | str) for v in value.values())
    }
    return in_use, repr((is_disabled, active, merged, settings))


def _chosen_adapter(path: str, layer: Any) -> str | None:
    hooks = layer._forward_pre_hooks.values()
    if all(map(_passes_names, hooks)):
        names = {name for hook in hooks for name in hook.keywords[_NAMES] or ()}
        if len(names) <= 1:
            return next(iter(names), None)
    raise UnsupportedError(f"the adapter of {path[1:]} is chosen for each row or token, by a hook")


def _passes_names(hook: object) -> bool:
    return isinstance(hook, partial) and hook.keywords.keys() == {_NAMES}

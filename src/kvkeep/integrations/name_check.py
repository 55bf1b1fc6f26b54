"""Check that an engine still has the names and signatures that a front relies on."""

import dis
import functools
import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any


def changed_names(names: Mapping[str, str]) -> Iterator[str]:
    """Describe each difference. `names` has each module or class with its members.

    `a|b` is either of two. A call lists its arguments.
    """
    for path, members in names.items():
        owners = {name: owner for name in path.split("|") if (owner := _find(name)) is not None}
        if not owners:
            yield f"{path.split('|')[0]} is gone"
            continue
        name, owner = next(iter(owners.items()))
        for member in members.split():
            if "(" in member:
                yield from _changed_call(name, owner, member)
            elif not any(_has(owner, choice) for choice in member.split("|")):
                yield f"{name}.{member.split('|')[0]} is gone"


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _has(owner: Any, name: str) -> bool:
    """Whether a module or class has a member, or a class declares it as a field or sets it in a method."""
    return hasattr(owner, name) or any(name in _fields(cls) for cls in getattr(owner, "__mro__", ()))


def _fields(cls: Any) -> Iterator[str]:
    yield from vars(cls).get("__annotations__", ())
    for method in filter(inspect.isfunction, vars(cls).values()):
        if code := getattr(inspect.unwrap(method), "__code__", None):
            yield from _assigned(code)


@functools.cache
def _assigned(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}


def _changed_call(path: str, owner: Any, call: str) -> Iterator[str]:
    """A parameter may be renamed, and optional ones may follow. None may be moved, removed or newly required."""
    name, _, listed = call.removesuffix(")").partition("(")
    if not hasattr(owner, name):
        yield f"{path}.{name} is gone"
        return
    arguments, signature = listed.split(",") if listed else [], inspect.signature(getattr(owner, name))
    try:
        bound = signature.bind(*arguments).arguments
        fits = all(bound.get(argument) == argument for argument in arguments if argument in signature.parameters)
    except TypeError:
        fits = False
    if not fits:
        yield f"{path}.{name} takes ({', '.join(signature.parameters)}), not ({', '.join(arguments)})"

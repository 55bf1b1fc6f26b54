"""Check that this vLLM has each name and signature that kvkeep relies on. Importing this needs no vLLM.

Run as a program, it says what has changed and fails. The kinds of cache are checked in `kinds.py` and `groups.py`.
"""

import dis
import functools
import inspect
import logging
import pkgutil
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.vllm import versions
from kvkeep.integrations.vllm.names import NAMES

log = logging.getLogger("kvkeep")

_OWN_HOOKS = {"request_finished"}
"""Its base class takes the blocks of one group. It passes for `request_finished_all_groups`, which is checked."""


def check() -> None:
    """Refuse a vLLM that has changed what kvkeep relies on, and name the first such thing."""
    hooks = _changed_hooks(load_connector())
    if change := next(_changed_names(), None) or next(hooks, None):
        raise _refusal(change)


def load_connector() -> Any:
    """The connector's class. Its modules import vLLM's names, so it may be the first to miss one."""
    import vllm

    if (versions.minor(vllm.__version__) or versions.OLDEST) < versions.OLDEST:
        raise _refusal("it is too old")
    try:
        from kvkeep.integrations.vllm.connector import KVKeepConnector
    except (ImportError, AttributeError) as error:
        raise _refusal(next(_changed_names(), str(error))) from error
    return KVKeepConnector


def warn_if_untested() -> None:
    import vllm

    if not versions.is_tested(vllm.__version__):
        log.warning(
            "kvkeep is tested with vLLM %s, and this is vLLM %s. All that it relies on is there, so it runs.",
            versions.TESTED,
            vllm.__version__,
        )


def _refusal(change: str) -> UnsupportedError:
    import vllm

    return UnsupportedError(
        f"kvkeep cannot run with vLLM {vllm.__version__}: {change}. It is tested with vLLM {versions.TESTED}"
    )


def _changed_names() -> Iterator[str]:
    for path, members in NAMES.items():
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
    """Whether a module or class has a member, or a class declares it as a field or sets it in `__init__`."""
    return hasattr(owner, name) or any(name in _fields(cls) for cls in getattr(owner, "__mro__", ()))


def _fields(cls: Any) -> set[str]:
    code = getattr(inspect.unwrap(cls.__init__), "__code__", None)
    return {*vars(cls).get("__annotations__", ()), *(_assigned(code) if code else ())}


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


def _changed_hooks(connector: Any) -> Iterator[str]:
    """vLLM would never call a hook that it has renamed, and would pass other things to one whose parameters differ."""
    for name in vars(connector).keys() - _OWN_HOOKS:
        if name.startswith("_") and name != "__init__":
            continue
        base = next((base for base in connector.__mro__[1:] if name in vars(base)), None)
        if base is None:
            if name not in versions.LATER_HOOKS:
                yield f"the hook KVConnectorBase_V1.{name} is gone"
        elif (theirs := _parameters(base, name)) != (ours := _parameters(connector, name)):
            yield f"the hook {base.__name__}.{name} takes {theirs}, not {ours}"
    for name in dir(connector):
        if getattr(getattr(connector, name, None), "__isabstractmethod__", False):
            yield f"the hook {name} is new, and required"


def _parameters(cls: type, name: str) -> str:
    member = getattr(cls, name)
    return f"({', '.join(inspect.signature(member).parameters)})" if callable(member) else "no call"


if __name__ == "__main__":
    try:
        check()
    except UnsupportedError as error:
        sys.exit(str(error))

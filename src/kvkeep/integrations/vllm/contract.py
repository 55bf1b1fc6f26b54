"""Check that this vLLM has each name and signature that kvkeep relies on. Importing this needs no vLLM.

Run as a program, it says what has changed and fails. The kinds of cache are checked in `kinds.py` and `groups.py`.
"""

import inspect
import logging
import sys
from collections.abc import Iterator
from typing import Any

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.name_check import changed_names
from kvkeep.integrations.vllm import versions
from kvkeep.integrations.vllm.names import NAMES

log = logging.getLogger("kvkeep")

_OWN_HOOKS = {"request_finished"}
"""Its base class takes the blocks of one group. It passes for `request_finished_all_groups`, which is checked."""


def check() -> None:
    """Refuse a vLLM that has changed what kvkeep relies on, and name the first such thing."""
    hooks = _changed_hooks(load_connector())
    if change := next(changed_names(NAMES), None) or next(hooks, None):
        raise _refusal(change)


def load_connector() -> Any:
    """The connector's class. Its modules import vLLM's names, so it may be the first to miss one."""
    import vllm

    if (versions.minor(vllm.__version__) or versions.OLDEST) < versions.OLDEST:
        raise _refusal("it is too old")
    try:
        from kvkeep.integrations.vllm.connector import KVKeepConnector
    except (ImportError, AttributeError) as error:
        raise _refusal(next(changed_names(NAMES), str(error))) from error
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

"""kvkeep: a KV cache for LLM inference. A hit is exactly the bytes that the model wrote; anything else is a miss.

Names are imported when they are first used, so that `import kvkeep` loads no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvkeep.errors import (
    OutOfPagesError,
    PagesLostError,
    RequestTooLargeError,
    SettingsError,
    UnsupportedError,
    explaining_extras,
)

if TYPE_CHECKING:
    from kvkeep.core.hints import Hints
    from kvkeep.core.keys import Keys
    from kvkeep.core.layout import Group, Layout
    from kvkeep.core.lease import Lease
    from kvkeep.core.placement import Span
    from kvkeep.core.retention import Full, State, Window
    from kvkeep.devices.jax.device import JaxDevice
    from kvkeep.devices.torch import TorchDevice
    from kvkeep.engine.engine import Engine
    from kvkeep.integrations.transformers.attachment import attach
    from kvkeep.paged.cache import PagedCache
    from kvkeep.paged.jax_arena import JaxPages
    from kvkeep.paged.scheduler import Scheduler
    from kvkeep.store.metrics.prometheus import Metrics
    from kvkeep.store.store import Store

__all__ = [
    "Engine",
    "Full",
    "Group",
    "Hints",
    "JaxDevice",
    "JaxPages",
    "Keys",
    "Layout",
    "Lease",
    "Metrics",
    "OutOfPagesError",
    "PagedCache",
    "PagesLostError",
    "RequestTooLargeError",
    "Scheduler",
    "SettingsError",
    "Span",
    "State",
    "Store",
    "TorchDevice",
    "UnsupportedError",
    "Window",
    "attach",
]

_MODULES = {
    "Engine": "engine.engine",
    "Full": "core.retention",
    "Group": "core.layout",
    "Hints": "core.hints",
    "JaxDevice": "devices.jax.device",
    "JaxPages": "paged.jax_arena",
    "KVKeepConnector": "integrations.vllm.entry",  # vLLM asks for it by name; `import *` must not need vLLM.
    "KVKeepLinker": "integrations.sglang.entry",  # So does SGLang.
    "Keys": "core.keys",
    "Layout": "core.layout",
    "Lease": "core.lease",
    "Metrics": "store.metrics.prometheus",
    "PagedCache": "paged.cache",
    "Scheduler": "paged.scheduler",
    "Span": "core.placement",
    "State": "core.retention",
    "Store": "store.store",
    "TorchDevice": "devices.torch",
    "Window": "core.retention",
    "attach": "integrations.transformers.attachment",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kvkeep' has no attribute {name!r}")
    with explaining_extras():
        return getattr(import_module(f"kvkeep.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

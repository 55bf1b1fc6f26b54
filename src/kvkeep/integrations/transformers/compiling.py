"""Keep kvkeep's own passes out of `torch.compile`, where their many shapes would use up a model's recompilations."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_lock = threading.Lock()
_stance = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code eagerly. That holds for the whole process, so the last thread to leave ends it."""
    global _users
    with _lock:
        if not _users:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _stance.close()


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether a module has been compiled in place, or its `forward` has, as it is in `torch.compile`'s wrapper."""
    forward = module.__dict__.get("forward")
    return module._compiled_call_impl is not None or hasattr(forward, "_torchdynamo_orig_callable")

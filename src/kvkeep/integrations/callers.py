"""Reach, and listen to, the parts of an engine that it hands to no plug-in, such as its scheduler.

They are among the callers of the plug-in's constructor.
"""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any


def caller(class_name: str) -> Any:
    """The outermost caller that is an instance of a class of this name, or None."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe())]
    matches = (owner for owner in reversed(owners) if any(kind.__name__ == class_name for kind in type(owner).__mro__))
    return next(matches, None)


def is_called_by(function_name: str) -> bool:
    return any(frame.f_code.co_name == function_name for frame, _ in traceback.walk_stack(inspect.currentframe()))


def precede(owner: Any, method: str, listener: Callable[..., object]) -> None:
    """Before each call of one object's method, give `listener` its arguments."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def preceded(*args: Any, **kwargs: Any) -> Any:
        listener(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, preceded)


def follow(owner: Any, method: str, listener: Callable[..., None]) -> None:
    """After each call of one object's method, give `listener` its result, or None if it raised, and its arguments."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = None
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            listener(result, *args, **kwargs)

    setattr(owner, method, followed)

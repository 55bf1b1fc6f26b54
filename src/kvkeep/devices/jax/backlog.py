"""The programs of ours that a device has yet to finish."""

import functools
import threading

import jax
from jax.sharding import Sharding

MOST = 20
"""JAX blocks a thread that dispatches to a device with 32 unfinished programs. The rest are for the engine's steps,
and for models that find the last place at the same moment."""


class Backlog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokens: list[jax.Array] = []

    def has_room(self) -> bool:
        with self._lock:
            self._tokens = [token for token in self._tokens if not token.is_ready()]
            return len(self._tokens) < MOST

    def add(self, token: jax.Array) -> None:
        """`token` is ready when its program has ended, and is never donated."""
        with self._lock:
            self._tokens.append(token)


def backlog_of(sharding: Sharding) -> Backlog:
    """Two models on the same devices share one."""
    return _backlog(min(sharding.device_set, key=lambda device: device.id))


@functools.cache
def _backlog(_device: object) -> Backlog:
    return Backlog()

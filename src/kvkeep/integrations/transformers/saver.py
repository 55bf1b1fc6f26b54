"""Hand a call's KV to the store, and bound the memory that its unfinished saves keep alive."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvkeep.core.keys import Keys
from kvkeep.core.lease import Lease
from kvkeep.integrations.transformers.cache import KeptCache, Mark
from kvkeep.store.store import Store
from kvkeep.store.tickets import Save

_MAX_LINGERING = 128 << 20
"""While calls that have returned keep more KV than this alive for their saves, new saves are dropped."""
_COPY_RATE = 2e9
"""Bytes a second at which a cache can be copied into fresh memory, roughly."""


@contextlib.contextmanager
def unless_closed(store: Store) -> Iterator[None]:
    """Another thread may close the attachment at any moment, as when a stream has ended. The call goes on without."""
    try:
        yield
    except RuntimeError:
        if store.is_open:
            raise


@dataclass(eq=False)
class Saver:
    """The saves of one call. `lingering` is shared by all calls, and holds those that have returned."""

    store: Store
    lingering: set["Saver"]
    _saves: list[Save] = field(default_factory=list)
    _size: int = 0

    def save(self, cache: KeptCache, row: int, pad: int, keys: Keys, mark: Mark, *, windows_only: bool = False) -> None:
        device, spans = cache.pages(row, pad, mark, windows_only=windows_only)
        if not spans or not self.store.is_open:
            return
        self._forget_finished()
        if sum(saver._size for saver in list(self.lingering)) > _MAX_LINGERING:
            self.store.drop_save(keys)
            return
        # The lease has nothing to do: tapes are never overwritten, and the job's fence keeps them alive.
        with unless_closed(self.store):
            self._saves.append(self.store.save(keys, spans, fence=device.fence(), lease=Lease()))
        self._size = max(self._size, cache.size())

    def let_go_soon(self) -> bool:
        """Wait for the saves to let go of the cache, but no longer than it would take to copy the cache instead."""
        deadline = time.monotonic() + self._size / _COPY_RATE
        return all(self.store.wait(save, deadline - time.monotonic()) for save in self._saves)

    def finish(self) -> None:
        self.lingering.add(self)
        self._forget_finished()

    def _forget_finished(self) -> None:
        self.lingering.difference_update([s for s in list(self.lingering) if all(save.done for save in s._saves)])

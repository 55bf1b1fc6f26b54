"""A folder's cap: the setting, else the one that the folder remembers, else a tenth of the free space."""

import logging

from kvkeep.host.filesystems import free_space, is_nearly_full
from kvkeep.host.sizes import format_size
from kvkeep.settings import MIN_DISK_SIZE
from kvkeep.tiers.disk.folder import Folder

log = logging.getLogger("kvkeep")


class Cap:
    """On a file system that is nearly full, an automatic cap is not fixed. It then follows the free space."""

    def __init__(self, folder: Folder, explicit: int | None, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout
        self._fixed = explicit
        self._is_news = explicit is not None
        """Whether the setting has yet to replace what the folder remembers."""
        self._has_warned = False

    def settle(self) -> None:
        """Record the cap in the folder, if it has none or the setting replaces it."""
        root = self._folder.root
        try:
            with self._folder.locked(self._timeout):
                old = self._folder.read_cap()
                self._fixed = self._fixed if self._is_news or old is None else old
                if self._fixed is None and not is_nearly_full(root):
                    self._fixed = max(free_space(root) // 10, MIN_DISK_SIZE)
                if self._fixed is not None and self._fixed != old:
                    self._folder.write_cap(self._fixed)
                    if old is not None:
                        log.warning("The cap on %s is now %s; it was %s.", root, *map(format_size, (self._fixed, old)))
                self._is_news = False
        except OSError as error:
            if not self._has_warned:
                log.warning("Could not record the cap on %s: %s", root, error)
            self._has_warned = True

    def current(self, held: int = 0) -> int:
        """The cap now, since another process may change it. One that is not fixed allows the `held` bytes to stay."""
        if not self._is_news:
            self._fixed = self._folder.read_cap() or self._fixed
        return self._fixed or max((free_space(self._folder.root) + held) // 10, held, MIN_DISK_SIZE)

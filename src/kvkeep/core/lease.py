"""A claim that keeps device pages from being reused while a copy may touch them (guarantee 2)."""

from collections.abc import Callable


class Lease:
    """Calls `on_release` when the pages are free again. It is released explicitly, and once."""

    def __init__(self, on_release: Callable[[], object] | None = None) -> None:
        self._on_release = on_release
        self.released = False

    def release(self) -> None:
        if self.released:
            raise RuntimeError("this lease was already released")
        self.released = True
        on_release, self._on_release = self._on_release, None
        if on_release is not None:
            on_release()

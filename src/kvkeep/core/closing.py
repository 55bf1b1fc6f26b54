"""The base of objects that a `with` block closes."""

from typing import Self


class Closing:
    """Makes a class with a `close` method a context manager."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

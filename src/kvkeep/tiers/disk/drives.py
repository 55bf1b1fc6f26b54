"""Look at several folders at once, so that a drive that does not answer holds up no other.

Each folder of a list keeps a roster of them all, with their mount points. That tells a drive that has failed from a
mistake in the list, and an empty mount point from a new drive.
"""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from kvkeep.host.filesystems import mount_point
from kvkeep.host.threads import ThreadPool
from kvkeep.tiers.disk.folder import Folder

T = TypeVar("T")
R = TypeVar("R")


class Drive(NamedTuple):
    """One folder of a list. `fault` is why it cannot be reached, and `is_known` whether a roster lists it."""

    folder: Folder
    fault: OSError | None = None
    is_known: bool = False


class _Sighting(NamedTuple):
    identity: object
    mount: Path
    roster: dict[str, str]


def survey(roots: Sequence[Path], seconds: float) -> list[Drive]:
    """The distinct folders among these, in their order. It changes nothing, and gives each drive `seconds`."""
    if len(roots) <= 1:
        return [Drive(Folder(root)) for root in roots]
    sightings = on_each(_look_at, roots, seconds)
    mounts = {path: Path(at) for seen in sightings if isinstance(seen, _Sighting) for path, at in seen.roster.items()}
    drives: dict[object, Drive] = {}
    for root, seen in zip(roots, sightings, strict=True):
        folder, is_known = Folder(root, mounts.get(str(root))), str(root) in mounts
        if isinstance(seen, OSError):
            drives[root] = Drive(folder, seen, is_known)
        elif fault := folder.mount_fault():
            drives[root] = Drive(folder, fault, is_known)
        else:
            drives.setdefault(seen.identity, Drive(Folder(root, seen.mount), None, is_known))
    return list(drives.values())


def on_each(work: Callable[[T], R], items: Sequence[T], seconds: float) -> list[R | OSError]:
    """Do `work` for all items at once. Any that has not ended in time gives a TimeoutError, and goes on unobserved."""
    threads = ThreadPool("disk-drives", len(items))
    futures = [start(threads, partial(work, item)) for item in items]
    threads.close(time.monotonic() + seconds)
    return list(map(_outcome, futures))


def start(threads: ThreadPool, work: Callable[[], R]) -> Future[R]:
    """Run `work` in the background; or at once, if no thread can be had, as when the program ends."""
    future, first = Future[R](), threading.Lock()

    def run() -> None:
        if first.acquire(blocking=False):
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    if not threads.submit(run):
        run()
    return future


def _outcome(future: Future[R]) -> R | OSError:
    try:
        return future.result() if future.done() else TimeoutError(errno.ETIMEDOUT, "it does not answer")
    except OSError as error:
        return error


def _look_at(root: Path) -> _Sighting:
    identity: object = os.path.realpath(root)
    with contextlib.suppress(FileNotFoundError):
        status = root.stat()
        identity = status.st_dev, status.st_ino
    return _Sighting(identity, mount_point(root), Folder(root).read_roster())

"""Remove what a folder keeps, and nothing else in it."""

import contextlib
import difflib
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvkeep.errors import SettingsError
from kvkeep.operations.removal import forget, remove_files, remove_index
from kvkeep.operations.scanning import Progress, chosen_folder, record_names, scan
from kvkeep.tiers.disk.folder import Folder, remove
from kvkeep.tiers.record import Header


@dataclass
class Cleared:
    folder: str
    bytes: int = 0
    chunks: int = 0


def clear(
    model: str | None = None,
    *,
    confirm: Callable[[str, int], bool] | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Cleared:
    """Remove one model's records from the disk tier, or all records and the index. The folder keeps its cap.

    `model` is a name that `status` gives. `confirm` is asked first, with the folder and the number of records.
    """
    with chosen_folder(settings) as folder:
        names = record_names(folder) if model is None else _records_of(folder, model, progress)
        if names and confirm is not None and not confirm(str(folder.root), len(names)):
            return Cleared(str(folder.root))
        sizes = remove_files(folder, names, progress)
        if model is None:
            _remove_abandoned(folder)
            remove_index(folder)
        else:
            forget(folder, names)
    return Cleared(str(folder.root), sum(sizes), len(sizes))


def _records_of(folder: Folder, model: str, progress: Progress | None) -> list[bytes]:
    by_model: defaultdict[str, list[bytes]] = defaultdict(list)
    for record in scan(folder, progress):
        if isinstance(record.found, Header):
            by_model[record.found.model].append(record.name)
    names = [name for label, own in by_model.items() if _same_model(label, model) for name in own]
    if by_model and not names:
        nearest = difflib.get_close_matches(model, by_model, n=1, cutoff=0)[0]
        raise SettingsError(f"model: {folder.root} holds nothing of {model!r}. The nearest is {nearest!r}")
    return names


def _same_model(label: str, model: str) -> bool:
    """A model's folder may be typed with a slash at its end, or from the current folder."""
    if not label or not model:
        return label == model
    return os.path.normpath(label) in (os.path.normpath(model), os.path.abspath(os.path.expanduser(model)))


def _remove_abandoned(folder: Folder) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in folder.partial_names():
            if not folder.has_writer(name):
                remove(folder.partial(name))

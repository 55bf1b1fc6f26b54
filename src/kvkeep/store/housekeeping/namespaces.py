"""Keep a store's folders told of its namespaces, and say why it starts cold."""

import contextlib
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from kvkeep.core.keys import Keys
from kvkeep.core.layout import Layout
from kvkeep.core.stamps import Stamp
from kvkeep.settings import Settings
from kvkeep.store.housekeeping.descriptions import (
    Description,
    differences,
    flatten,
    note_use,
    read_descriptions,
    remove_drafts,
    show,
)
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.sealed.key import load_secret

log = logging.getLogger("kvkeep")

_FIELDS_IN_A_LINE = 4
_MOST_KEPT = 1024
"""Namespaces. A store that has met more starts its lists again."""


class Namespaces:
    """`describe` and `use` do no I/O, and any thread may call them. They leave that to `write`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._roots, self._secret = settings, settings.roots, load_secret(settings)
        self._described: dict[Stamp, Description] = {}
        self._unexplained: list[Description] = []
        self._used: dict[Stamp, Layout] = {}
        self._written: set[Stamp] = set()
        self._models: set[str] = set()
        """Those whose first namespace has been compared with the folders'."""

    @property
    def has_news(self) -> bool:
        """Whether `write` has more to do than to set times."""
        return bool(self._unexplained) or not self._written.issuperset(self._used.copy())

    def describe(self, keys: Keys, fields: Mapping[str, object], ignored: Collection[str]) -> None:
        if self._roots and (stamp := _of_namespace(keys)) not in self._described:
            self._add(stamp, keys.layout, flatten(fields, ignored))

    def use(self, keys: Keys) -> None:
        if self._roots:
            self._used[_of_namespace(keys)] = keys.layout

    def write(self) -> None:
        if len(self._written) > _MOST_KEPT:
            self._written, self._described = set(), {}
        used = self._used.copy()
        fresh = (used.keys() & self._described.keys()) - self._written  # Others leave a front's description as it is.
        descriptions = [self._described.get(stamp) or self._add(stamp, layout, {}) for stamp, layout in used.items()]
        while self._unexplained:
            self._explain(self._unexplained[0])
            del self._unexplained[0]
        for stamp, description in zip(used, descriptions, strict=True):
            for root in self._roots:
                with contextlib.suppress(OSError):
                    if is_in_use(root, self._settings):
                        note_use(root, description, replaces=stamp in fresh)
                        if not self._written:
                            remove_drafts(root)
            self._written.add(stamp)
            del self._used[stamp]

    def _add(self, stamp: Stamp, layout: Layout, fields: dict[str, object]) -> Description:
        secret = self._secret
        fields |= {
            "key": secret and secret.id,
            "page tokens": layout.hit_tokens,
            "page bytes": sum(group.page_bytes for group in layout.groups),
        }
        id_ = stamp.under(secret.stamping if secret else b"").namespace
        self._described[stamp] = description = Description(id_, stamp.model, fields)
        if stamp.model and stamp.model not in self._models:
            self._models.add(stamp.model)
            self._unexplained.append(description)
        return description

    def _explain(self, ours: Description) -> None:
        """If the folders know the model, but not this namespace of it, compare that with the most similar one."""
        known = read_descriptions(self._roots)
        siblings = [each for each in known.values() if each.model == ours.model]
        if ours.id in known or not siblings:
            return
        nearest = min(siblings, key=lambda each: (len(differences(each.fields, ours.fields)), -each.used))
        changes = differences(nearest.fields, ours.fields)
        parts = [f"{name} was {show(was)}, is {show(now)}" for name, (was, now) in changes.items()]
        if len(parts) > _FIELDS_IN_A_LINE + 1:
            parts[_FIELDS_IN_A_LINE:] = [f"and {len(parts) - _FIELDS_IN_A_LINE} more, which `kvkeep status` lists"]
        if parts:
            text = f"{ours.model} starts cold: {'; '.join(parts)}."
            log.warning("%s", text if text.isprintable() else ascii(text)[1:-1])


def is_in_use(root: Path, settings: Settings) -> bool:
    """Whether a tier has taken a folder. One that has not may be the mount point of a drive that is away."""
    return root == settings.ram_folder or Folder(root).records.is_dir()


def _of_namespace(keys: Keys) -> Stamp:
    return Stamp(*keys.stamp[:2])

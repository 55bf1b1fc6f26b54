"""The RAM tier's events under shared RAM, where any process may store or evict a page."""

from collections import defaultdict
from collections.abc import Iterable

from kvkeep.core.keys import Key
from kvkeep.store.planning.ram_index import RamEvent
from kvkeep.store.planning.shared_index import SharedIndex


class SharedEvents:
    """Adds to `events` the pages that this engine has saved or hit, and later their loss, whoever has caused that.

    The first rank's chunks stand for those of all. They have the same uses, and so are evicted together.
    """

    def __init__(self, shared: SharedIndex, events: list[RamEvent]) -> None:
        self._shared, self._events = shared, events
        self._watch = shared.tier.watch()
        self._groups: dict[str, int] = {}
        self._stored: defaultdict[int, dict[Key, None]] = defaultdict(dict)
        """By group. The garbage collector skips a dictionary of bytes."""

    def report(self, jobs: Iterable[Iterable[tuple[int, Key]]]) -> None:
        """Report what has been lost, and what is new among the pages of jobs that have ended."""
        for part, keys, _ in self._watch.lost():
            for key in keys:
                del self._stored[self._groups[part]][key]
            self._events.append(RamEvent(False, self._groups[part], list(keys)))
        for pages in jobs:
            new: defaultdict[int, list[Key]] = defaultdict(list)
            for group, key in pages:
                if key not in self._stored[group]:
                    new[group].append(key)
            for group, keys in new.items():
                self._add(group, keys)

    def forget(self) -> None:
        """Report every page as lost."""
        self._events += [RamEvent(False, group, list(keys)) for group, keys in self._stored.items() if keys]
        self._watch, self._stored = self._shared.tier.watch(), defaultdict(dict)

    def _add(self, group: int, keys: list[Key]) -> None:
        for part in self._shared.parts(group)[:1]:
            self._groups[part] = group
            if found := self._watch.add(part, keys):
                self._stored[group].update(dict.fromkeys(found))
                self._events.append(RamEvent(True, group, found))

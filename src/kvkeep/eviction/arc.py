"""The adaptive replacement cache of Megiddo and Modha, changed in one way: a block goes only after those behind it.

Its order is no fixed score, so it keeps a directory of its own and tells the tier which blocks have left that.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from kvkeep.eviction.lru import Lru
from kvkeep.eviction.policy import Forecast


class _Blocks:
    """Names and sizes, the least recently used first."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[Hashable, int] = OrderedDict()
        self.total = 0

    def add(self, name: Hashable, size: int) -> None:
        self.sizes[name] = size
        self.total += size

    def take(self, name: Hashable) -> int:
        size = self.sizes.pop(name, 0)
        self.total -= size
        return size

    def take_oldest(self) -> None:
        self.total -= self.sizes.popitem(last=False)[1]


class Arc(Lru):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._once, self._often, self._once_ghosts, self._often_ghosts = _Blocks(), _Blocks(), _Blocks(), _Blocks()
        self._target = 0.0
        """The bytes that blocks used only once should have."""
        self._parents: dict[Hashable, Hashable] = {}
        self._children: dict[Hashable, dict[Hashable, None]] = {}

    def forecast(self, chain: Sequence[Hashable], size: int, clock: int) -> Forecast:
        for name in reversed(chain):
            self._use(name, size)
        self._link(chain)
        dropped: list[Hashable] = []
        once, often = self._once, self._often
        while once.total + often.total > self._capacity:
            source = once if once.total > self._target or not often.total else often
            self._drop_from(next(iter(source.sizes)), dropped)
        while self._once_ghosts.total and once.total + self._once_ghosts.total > self._capacity:
            self._once_ghosts.take_oldest()
        while self._often_ghosts.total and self._once_ghosts.total + self._often_ghosts.total > self._capacity:
            self._often_ghosts.take_oldest()
        return Forecast((len(chain) + 1) * size, dropped=dropped)

    def _use(self, name: Hashable, size: int) -> None:
        recent, frequent = self._once_ghosts, self._often_ghosts
        if name in recent.sizes:
            self._target = min(self._target + size * max(frequent.total / recent.total, 1), self._capacity)
            recent.take(name)
        elif name in frequent.sizes:
            self._target = max(self._target - size * max(recent.total / frequent.total, 1), 0)
            frequent.take(name)
        elif not (self._often.take(name) or self._once.take(name)):
            self._once.add(name, size)
            return
        self._often.add(name, size)

    def _link(self, chain: Sequence[Hashable]) -> None:
        parent: Hashable = None
        for name in chain:
            if name not in self._parents:
                self._parents[name] = parent
                self._children.setdefault(parent, {})[name] = None
            parent = name

    def _drop_from(self, root: Hashable, dropped: list[Hashable]) -> None:
        """Drop a block, after all that hangs on it."""
        family = [root]
        for name in family:
            family += self._children.pop(name, ())
        del self._children[self._parents[root]][root]
        for name in reversed(family):
            del self._parents[name]
            if size := self._once.take(name):
                self._once_ghosts.add(name, size)
            else:
                self._often_ghosts.add(name, self._often.take(name))
            dropped.append(name)

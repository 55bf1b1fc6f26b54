"""The adaptive replacement cache of Megiddo and Modha, changed in one way: a block goes only after those behind it.

Its order is no fixed score, so it keeps a directory of its own and tells the tier which blocks have left that.
"""

from collections.abc import Hashable, Sequence

from kvkeep.eviction.columns import Names, Rows
from kvkeep.eviction.policy import Forecast, Policy

_ONCE, _OFTEN, _ONCE_GHOSTS, _OFTEN_GHOSTS = _LISTS = range(1, 5)


class _Lists:
    """Doubly linked lists of rows. Each belongs to a row, its owner, and row 0 stands for none."""

    def __init__(self, rows: Rows) -> None:
        self.owner, self.first, self.next, self._last, self._previous = (rows.column("i") for _ in range(5))

    def append(self, owner: int, row: int) -> None:
        last = self._last[owner]
        self.owner[row], self._previous[row], self.next[row], self._last[owner] = owner, last, 0, row
        if last:
            self.next[last] = row
        else:
            self.first[owner] = row

    def remove(self, row: int) -> None:
        owner, before, after = self.owner[row], self._previous[row], self.next[row]
        (self.next if before else self.first)[before or owner] = after
        (self._previous if after else self._last)[after or owner] = before
        self.owner[row] = 0


class Arc(Policy):
    """The adaptive replacement cache, which balances blocks seen once against blocks seen again."""

    drops = True

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._names: Names[Hashable] = Names(reserved=_LISTS.stop)  # The first rows own the lists.
        rows = self._names.rows
        self._lists, self._children, self._sizes = _Lists(rows), _Lists(rows), rows.column()
        """The four lists have their least recently used block first."""
        self._totals = [0] * _LISTS.stop
        self._target = 0.0
        """The bytes that blocks used only once should have."""

    def forecast(self, chain: Sequence[Hashable], size: int, clock: int) -> Forecast:
        rows, totals, oldest = self._names.add(chain), self._totals, self._lists.first
        for row in reversed(rows):
            self._use(row, size)
        for parent, row in zip([0, *rows], rows, strict=False):
            if parent and not self._children.owner[row] and not self._children.first[row] and parent != row:
                self._children.append(parent, row)
        dropped: list[Hashable] = []
        while totals[_ONCE] + totals[_OFTEN] > self._capacity:
            self._drop_from(oldest[_ONCE if totals[_ONCE] > self._target or not totals[_OFTEN] else _OFTEN], dropped)
        for ghosts, others in (_ONCE_GHOSTS, _ONCE), (_OFTEN_GHOSTS, _ONCE_GHOSTS):
            while totals[ghosts] and totals[ghosts] + totals[others] > self._capacity:
                self._move(row := oldest[ghosts], 0, 0)
                self._names.drop([row])
        return Forecast((len(chain) + 1) * size, dropped=dropped)

    def _use(self, row: int, size: int) -> None:
        recent, frequent, source = self._totals[_ONCE_GHOSTS], self._totals[_OFTEN_GHOSTS], self._lists.owner[row]
        if source == _ONCE_GHOSTS:
            self._target = min(self._target + size * max(frequent / recent, 1), self._capacity)
        elif source == _OFTEN_GHOSTS:
            self._target = max(self._target - size * max(recent / frequent, 1), 0)
        self._move(row, _OFTEN if source else _ONCE, size)

    def _move(self, row: int, target: int, size: int) -> None:
        if source := self._lists.owner[row]:
            self._totals[source] -= self._sizes[row]
            self._lists.remove(row)
        if target:
            self._totals[target] += size
            self._sizes[row] = size
            self._lists.append(target, row)

    def _drop_from(self, root: int, dropped: list[Hashable]) -> None:
        """Drop a block, after all that follow it in any prompt."""
        children, family = self._children, [root]
        if children.owner[root]:
            children.remove(root)
        for row in family:
            while child := children.first[row]:
                children.remove(child)
                family.append(child)
        for row in reversed(family):
            self._move(row, _ONCE_GHOSTS if self._lists.owner[row] == _ONCE else _OFTEN_GHOSTS, self._sizes[row])
            dropped.append(self._names.name(row))

"""A folder that cannot be written to, such as a cache shipped in an image. It serves hits, and takes no saves."""

from collections.abc import Callable, Sequence

from kvkeep.core.tier_stats import TierStats
from kvkeep.eviction.policy import Policy, Use
from kvkeep.settings import MIN_DISK_SIZE
from kvkeep.tiers.disk.database import Database, StandIn
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.disk.folder_manager import FolderManager
from kvkeep.tiers.disk.index import Index, Standing
from kvkeep.tiers.disk.spread import Space
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.record import Header


class _ReadOnlyFolder(Folder):
    def delete(self, name: bytes) -> None:
        """A damaged or expired record only leaves the index."""

    def partial_names(self) -> set[bytes]:
        return set()


class _ReadOnlyManager(FolderManager):
    def __init__(self, folder: Folder, cap: int | None, policy: Callable[[int], Policy], timeout: float) -> None:
        super().__init__(folder, cap, policy, timeout)
        self.database = StandIn(folder, MIN_DISK_SIZE, timeout)

    def space(self) -> Space:
        return Space(0, 0)

    def excess(self, index: Index) -> int:
        self._stats = TierStats(used=index.used(), cap=index.used())
        return 0

    def _set_up(self, database: Database) -> None:
        pass


class ReadOnlyTier(DiskTier):
    """Its index is in memory, and no cap applies."""

    is_writable = False
    _manager_class = _ReadOnlyManager

    def __init__(self, folder: Folder, policy: Callable[[int], Policy], timeout: float) -> None:
        super().__init__(_ReadOnlyFolder(folder.root), None, policy, timeout)

    def refresh(self, chunks: Sequence[Header], use: Use | None = None, branch: int = -1) -> list[Standing | None]:
        self.recover()
        return [None] * len(chunks)

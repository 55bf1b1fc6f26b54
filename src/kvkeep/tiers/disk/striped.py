"""The disk tier over several drives.

Each drive is a whole `DiskTier`, with its own index and cap, and a record is on one of them. Where it is, only their
indexes say, so drives can come, go and change places. Every step asks all that answer in time, and goes on without the
others.
"""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from kvkeep.core.cover import Piece
from kvkeep.core.keys import Key
from kvkeep.core.tier_stats import TierState, TierStats
from kvkeep.eviction.policy import Use
from kvkeep.host.memory import Bytes
from kvkeep.tiers.base import Pages, Ref, Written
from kvkeep.tiers.disk.drives import on_each
from kvkeep.tiers.disk.index import Standing, covering
from kvkeep.tiers.disk.lane import Lane, StalledError, ask
from kvkeep.tiers.disk.spread import Space, Spread
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.disk.victims import room_for
from kvkeep.tiers.health import RestingError
from kvkeep.tiers.record import NAME_BYTES, Decoder, Header, MissingRecordError, decode

R = TypeVar("R")

_MOST_THREADS = 64
_KEYS_AT_ONCE = 2048
"""So few that a drive that is sound answers long before it would be given up on."""
_READ_PATIENCE, _WRITE_PATIENCE = 0.2, 0.4
"""The share of `timeout` in which an index must answer. A lookup may have no more than a quarter left."""


@dataclass(eq=False)
class _Member:
    """One drive. `tag` follows a record's name in a `Ref`, and leads a read back here."""

    tier: DiskTier
    tag: bytes
    reads: Lane
    writes: Lane

    @property
    def takes_saves(self) -> bool:
        return self.tier.is_writable and self.writes.is_open


_Pointers = dict[Key, list[tuple[_Member, Ref, int]]]
"""For each page, the drives that hold it, each with the record and the page's slot in that."""


class _Plan(NamedTuple):
    """Where a chunk should go. With no `standing` that drive has failed meanwhile, and `use` ranks it on another."""

    member: _Member
    standing: Standing | None
    use: Use | None
    planned: list[bytes]
    unwritten: set[bytes]
    """The names of all chunks that were planned together, and of those that are still to come."""


class StripedTier:
    """Records spread over several folders. All processes must give the `tiers` in one order."""

    name = "disk"
    is_shared = False
    keeps_metadata = True

    def __init__(self, tiers: Sequence[DiskTier], timeout: float) -> None:
        self._timeout = timeout
        threads = min(DiskTier.threads[0] * len(tiers), _MOST_THREADS)
        self.threads = threads, threads
        self._members = [
            _Member(
                tier,
                str(number).encode(),
                Lane("Reads from", tier.root, 2 * threads, timeout),  # The store's writers ask questions here too.
                Lane("Writes to", tier.root, 2 * threads, timeout),
            )
            for number, tier in enumerate(tiers)
        ]

    @property
    def is_degraded(self) -> bool:
        return not all(member.reads.is_open for member in self._members)

    def stats(self) -> TierStats:
        """The sums over the drives that can be read, as they were last seen."""
        each = [member.tier.stats() for member in self._members if member.reads.is_open]
        is_sound = all(lane.is_sound for member in self._members for lane in (member.reads, member.writes))
        state = max([TierState.OK if is_sound else TierState.DEGRADED, *(own.state for own in each)])
        used, cap = sum(own.used or 0 for own in each), sum(own.cap or 0 for own in each)
        return TierStats(state, used, cap) if each else TierStats(TierState.DOWN)

    def expire(self, before: float) -> None:
        chores = {member.writes: partial(member.tier.expire, before) for member in self._members}
        ask(chores, self._timeout)

    def locate(self, runs: Sequence[Pages]) -> list[list[Piece[Ref]]]:
        return [covering(self, run.part, run.keys) for run in runs]

    def find(self, part: str, keys: Sequence[Key]) -> dict[Key, tuple[Ref, int]]:
        """As `Index.find`, over all drives."""
        found = {}
        for key, pointers in self._pointers(part, keys).items():
            member, ref, slot = max(pointers, key=lambda pointer: pointer[2])
            found[key] = Ref(ref.name + member.tag, ref.size), slot
        return found

    def read(self, ref: Ref, buffer: Bytes, decode: Decoder = decode) -> tuple[Header, Bytes]:
        member, own = self._members[int(ref.name[NAME_BYTES:])], Ref(ref.name[:NAME_BYTES], ref.size)
        if member.reads.is_stuck:
            raise MissingRecordError("its drive does not answer")
        try:
            return member.reads.transfer(partial(member.tier.read, own, buffer, decode), ref.size)
        except StalledError:
            raise
        except OSError as error:  # It counts against the drive, and must not rest the others.
            raise MissingRecordError(f"its drive is failing ({error})") from None

    def refresh(self, chunks: Sequence[Header], use: Use | None = None) -> list[_Plan | None]:
        if not any(member.tier.is_writable for member in self._members):
            return [None] * len(chunks)
        spaces = self._ask(lambda tier: tier.space())
        homes, split = self._homes(chunks, {member: space for member, space in spaces.items() if member.takes_saves})
        shares: dict[_Member, list[int]] = {member: [] for member in spaces}
        for at, members in enumerate(homes):
            for member in members:
                shares.setdefault(member, []).append(at)
        branch = self._last_branch(chunks, use) if use and use.is_over else -1
        total = sum(space.cap for space in spaces.values()) or 1

        def note(member: _Member) -> dict[int, Standing | None]:
            """Every drive's policy sees every request, at the size that it has on that drive."""
            share = _narrowed(use, shares[member], spaces.get(member, Space(0, 0)).cap / total)
            standings = member.tier.refresh([chunks[at] for at in shares[member]], share, branch)
            return dict(zip(shares[member], standings, strict=True))

        noted = ask({member.writes: partial(note, member) for member in shares}, self._timeout * _WRITE_PATIENCE)
        plans: list[_Plan | None] = []
        planned: list[bytes] = []
        unwritten: set[bytes] = set()
        for at, (chunk, (member, *_)) in enumerate(zip(chunks, homes, strict=True)):
            standings = noted.get(member.writes)
            if at in split or (standings is not None and standings[at] is None) or (use and not use.stores):
                plans.append(None)
            else:
                plans.append(
                    _Plan(member, standings[at] if standings else None, _narrowed(use, [at]), planned, unwritten)
                )
                planned.append(chunk.name)
        unwritten.update(planned)
        return plans

    def write(self, header: Header, payload: Bytes, score: _Plan) -> Written:
        """If the planned drive fails, the next one takes the record: all that follows it would be of no use."""
        first = self._members.index(score.member)
        fault: OSError = RestingError("all drives are resting")
        for member in self._members[first:] + self._members[:first]:
            if member.takes_saves:
                abandoned = threading.Event()
                try:
                    written = member.writes.transfer(
                        partial(_write, member, header, payload, score, abandoned), header.size
                    )
                    break
                except OSError as error:
                    abandoned.set()
                    fault = error
        else:
            raise fault
        score.unwritten.discard(header.name)
        if not score.unwritten:
            self._keep_one_copy(score.planned)
        return written

    def recall(self, name: str) -> str | None:
        return next(filter(None, self._ask(lambda tier: tier.recall(name)).values()), None)

    def remember(self, name: str, text: str) -> None:
        """Every drive keeps the note, so that it is not lost with one."""
        notes = {member.writes: partial(member.tier.remember, name, text) for member in self._members}
        ask(notes, self._timeout * _WRITE_PATIENCE)

    def close(self) -> None:
        deadline = time.monotonic() + self._timeout
        for member in self._members:
            member.reads.close(deadline)
            member.writes.close(deadline)
        on_each(DiskTier.close, [member.tier for member in self._members], self._timeout)

    def _ask(self, question: Callable[[DiskTier], R]) -> dict[_Member, R]:
        questions = {member.reads: partial(question, member.tier) for member in self._members}
        answers = ask(questions, self._timeout * _READ_PATIENCE)
        return {member: answers[member.reads] for member in self._members if member.reads in answers}

    def _pointers(self, part: str, keys: Sequence[Key]) -> _Pointers:
        pointers: _Pointers = {}
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            answers = self._ask(partial(DiskTier.find, part=part, keys=keys[start : start + _KEYS_AT_ONCE]))
            for member, found in answers.items():
                for key, (ref, slot) in found.items():
                    pointers.setdefault(key, []).append((member, ref, slot))
        return pointers

    def _homes(self, chunks: Sequence[Header], spaces: dict[_Member, Space]) -> tuple[list[list[_Member]], set[int]]:
        """For each chunk, the drives that hold it or the one that should; and the chunks that several hold together."""
        if not spaces:
            raise RestingError("all drives are resting")
        ends = self._by_part(chunks, lambda chunk: chunk.keys[-1:])
        whole = [
            [member for member, _, slot in ends[chunk.part].get(chunk.keys[-1], ()) if slot >= len(chunk.keys) - 1]
            for chunk in chunks
        ]
        self._keep_one_copy([chunk.name for chunk, members in zip(chunks, whole, strict=True) if len(members) > 1])
        others = [chunk for chunk, members in zip(chunks, whole, strict=True) if not members]
        pages, spread = self._by_part(others, lambda chunk: chunk.keys), Spread(spaces)
        homes, split = [], set()
        for at, (chunk, members) in enumerate(zip(chunks, whole, strict=True)):
            holders = [] if members else [pages[chunk.part].get(key) for key in chunk.keys]
            partly = list(dict.fromkeys(pointers[0][0] for pointers in holders if pointers))
            if members or (all(holders) and len(partly) == 1):
                homes.append(members[:1] or partly)
            elif all(holders):
                homes.append(partly)
            else:  # A longer tail goes where it replaces the shorter one.
                homes.append([m for m in partly if m in spaces][:1] or [spread.choose(chunk, room_for(chunk))])
            if all(holders) and (len(homes[-1]) > 1 or homes[-1][0] not in spaces):
                split.add(at)
        return homes, split

    def _by_part(self, chunks: Iterable[Header], keys: Callable[[Header], Sequence[Key]]) -> dict[str, _Pointers]:
        wanted = defaultdict[str, list[Key]](list)
        for chunk in chunks:
            wanted[chunk.part] += keys(chunk)
        return {part: self._pointers(part, own) for part, own in wanted.items()}

    def _last_branch(self, chunks: Sequence[Header], use: Use) -> int:
        """The last place at which another sequence goes on from this one. Its next record may be on any drive."""
        own = {chunk.name for chunk in chunks}
        answers = self._ask(lambda tier: tier.query(lambda index: [index.followers_of(chunk) for chunk in chunks]))
        places = (
            place
            for followers in answers.values()
            for place, names in zip(use.places, followers, strict=True)
            if not own.issuperset(names)
        )
        return max(places, default=-1)

    def _keep_one_copy(self, names: Sequence[bytes]) -> None:
        """A record gets a second copy if two processes save it at once, or one saves it while its drive is away."""
        with contextlib.suppress(OSError):
            kept: dict[bytes, object] = {}
            for member, files in self._ask(lambda tier: tier.files(names)).items() if names else ():
                if spare := [name for name, file in files.items() if kept.setdefault(name, file) != file]:
                    ask({member.writes: partial(member.tier.discard, spare)}, self._timeout * _WRITE_PATIENCE)


def _write(member: _Member, header: Header, payload: Bytes, plan: _Plan, abandoned: threading.Event) -> Written:
    standing = plan.standing if member is plan.member else None
    if (standing := standing or member.tier.refresh([header], plan.use)[0]) is None:
        return Written(True, 0)
    return member.tier.write(header, payload, standing, abandoned)


def _narrowed(use: Use | None, chunks: Sequence[int], share: float = 1.0) -> Use | None:
    """A use of only these chunks, on a drive that takes this share of all bytes."""
    if use is None:
        return None
    places, parents = [use.places[at] for at in chunks], [use.parents[at] for at in chunks]
    return use._replace(size=max(int(use.size * share), 1), places=places, parents=parents)

"""The tables of a folder's index: quota, eviction order, and pointers from pages to records."""

import contextlib
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from kvkeep.core.cover import Piece, cover
from kvkeep.core.keys import Key, digest
from kvkeep.tiers.base import Ref
from kvkeep.tiers.disk import labels
from kvkeep.tiers.record import Header

SCHEMA = f"""
CREATE TABLE records (id INTEGER PRIMARY KEY, name BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, pages INTEGER NOT NULL,
                      until REAL NOT NULL, score INTEGER, owner INTEGER, parent INTEGER, last INTEGER);
CREATE INDEX by_score ON records (until, score) WHERE score IS NOT NULL;
CREATE INDEX by_parent ON records (parent) WHERE parent IS NOT NULL;
CREATE TABLE pointers (page INTEGER, record INTEGER, slot INTEGER NOT NULL, seal INTEGER NOT NULL,
                       PRIMARY KEY (page, record)) WITHOUT ROWID;
CREATE INDEX by_record ON pointers (record);
CREATE TABLE claims (name BLOB PRIMARY KEY, size INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE notes (name TEXT NOT NULL UNIQUE, text TEXT NOT NULL);
CREATE TABLE totals (used INTEGER NOT NULL, clock INTEGER NOT NULL);
INSERT INTO totals VALUES (0, 0);
CREATE TRIGGER added AFTER INSERT ON records BEGIN
    UPDATE totals SET used = used + new.size;
END;
CREATE TRIGGER removed AFTER DELETE ON records BEGIN
    UPDATE totals SET used = used - old.size;
    DELETE FROM pointers WHERE record = old.id;
END;
{labels.SCHEMA}"""

UNLISTED = b"unlisted"
"""The name of the claim for the files that a rebuild has yet to list."""

INDEX_BYTES_A_PAGE = 128
"""The most that one page's pointer adds to the size of the index."""

_BATCH = 512
_MAX_NOTES = 256
_IS_SOUND = (
    "seal = (record + slot) % 127 AND typeof(slot) = 'integer' AND slot BETWEEN 0 AND pages - 1 "
    "AND typeof(name) = 'blob' AND typeof(size) = 'integer' AND size BETWEEN 1 AND 1 << 40"
)
"""SQLite has no checksums. A pointer that is damaged counts as absent, so the next save replaces it."""
_FIRST_BATCH = 32


class Standing(NamedTuple):
    """Where a record stands in the order of eviction that all processes share."""

    until: float
    """When its `keep_for` ends, or 0."""
    score: int
    owner: int | None = None
    """The process whose own eviction policy ranks it, if any."""
    parent: bytes | None = None
    """The key of the page before it, if it is useless without that."""


class Pointers(Protocol):
    """Leads from pages to records."""

    def find(self, part: str, keys: Sequence[Key]) -> dict[Key, tuple[Ref, int]]: ...


class Index:
    """The queries of one transaction. A record with no score has a newer format: it is counted, never evicted."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection
        self.labels = labels.Labels(connection)

    def find(self, part: str, keys: Sequence[Key]) -> dict[Key, tuple[Ref, int]]:
        """For each key that has one, the record that holds its page, and the page's slot in that record."""
        return {key: (Ref(name, size), slot) for key, name, size, slot, _ in self._pointers(part, keys)}

    def within(self, header: Header) -> set[bytes]:
        """The records whose pages all lie in this one."""
        slots = {key: slot for slot, key in enumerate(header.keys)}
        found = self._pointers(header.part, header.keys)
        return {name for key, name, _, slot, pages in found if slot == pages - 1 and slot <= slots[key]}

    def has(self, name: bytes) -> bool:
        return self._sql.execute("SELECT 1 FROM records WHERE name = ?", (name,)).fetchone() is not None

    def is_foreign(self, name: bytes) -> bool:
        """Whether a record is listed as having a newer format. Two columns say so, since one may be damaged."""
        query = "SELECT 1 FROM records WHERE name = ? AND pages = 0 AND score IS NULL"
        return self._sql.execute(query, (name,)).fetchone() is not None

    def add(self, header: Header, size: int, standing: Standing, saved: float | None = None) -> None:
        pages = _page_ids(header.part, header.keys)
        parent = _page_ids(header.part, [Key(standing.parent)])[0] if standing.parent else None
        record = self._add(Ref(header.name, size), len(pages), *standing[:3], parent, pages[-1])
        rows = ((page, record, slot) for slot, page in enumerate(pages))
        self._sql.executemany("INSERT OR REPLACE INTO pointers VALUES (?1, ?2, ?3, (?2 + ?3) % 127)", rows)
        self.labels.add([labels.Label(header.name, labels.origin(header), header.saved_by(saved or time.time()))])

    def repair(self, header: Header, size: int, standing: Standing) -> None:
        """List a record anew whose pointers are damaged. If they still cannot be found, so is the whole index."""
        self.add(header, size, standing)
        if any(piece.record is None for piece in covering(self, header.part, header.keys)):
            raise sqlite3.DatabaseError("its pointers are out of order")

    def add_foreign(self, ref: Ref) -> None:
        self._add(ref, 0, 0, None, None, None, None)

    def remove(self, name: bytes) -> None:
        self._sql.execute("DELETE FROM records WHERE name = ?", (name,))

    def raise_standings(self, standings: Mapping[bytes, Standing]) -> None:
        """Raise standings. A record that another process has ranked higher keeps its standing, and has no owner."""
        self._sql.executemany(
            "UPDATE records SET until = max(until, ?1), score = max(score, ?2), "
            "owner = iif(owner = ?3 OR (until <= ?1 AND score <= ?2), ?3, NULL) WHERE name = ?4",
            ((*standing[:3], name) for name, standing in standings.items()),
        )

    def set_scores(self, scores: Iterable[tuple[int, bytes]]) -> None:
        self._sql.executemany("UPDATE records SET score = ? WHERE name = ? AND score IS NOT NULL", scores)

    def expire(self, now: float) -> None:
        """End the `keep_for` protection of records whose time has passed."""
        self._sql.execute("UPDATE records SET until = 0 WHERE until > 0 AND until <= ? AND score IS NOT NULL", (now,))

    def clock(self) -> int:
        """The logical clock that scores are measured on, which all processes share."""
        return self._number("SELECT clock FROM totals")

    def set_clock(self, clock: int) -> None:
        self._sql.execute("UPDATE totals SET clock = ?", (clock,))

    def lowest(self, size: int, most: int = -1) -> list[tuple[Ref, Standing]]:
        """The records with the lowest standing that make up `size` bytes, as far as there are any, up to `most`."""
        found: list[tuple[Ref, Standing]] = []
        query = "SELECT name, size, until, score, owner FROM records WHERE score IS NOT NULL ORDER BY until, score"
        with contextlib.closing(self._sql.execute(query)) as rows:  # An open cursor would keep a lost index open.
            while size > 0 and len(found) != most and (row := rows.fetchone()):
                found.append((Ref(*row[:2]), Standing(*row[2:])))
                size -= row[1]
        return found

    def standing(self, name: bytes) -> Standing:
        query = "SELECT total(until), CAST(coalesce(max(score), 0) AS INTEGER) FROM records WHERE name = ?"
        return Standing(*self._sql.execute(query, (name,)).fetchone())

    def size_if_owned(self, name: bytes, owner: int) -> int | None:
        row = self._sql.execute("SELECT size FROM records WHERE name = ? AND owner = ?", (name, owner)).fetchone()
        return None if row is None else int(row[0])

    def followers(self, name: bytes) -> list[bytes]:
        """The records that are useless without this one."""
        query = "SELECT name FROM records WHERE parent = (SELECT last FROM records WHERE name = ?)"
        return [follower for (follower,) in self._sql.execute(query, (name,))]

    def followers_of(self, chunk: Header) -> list[bytes]:
        """The records that are useless without a chunk, which may be in another folder."""
        query = "SELECT name FROM records WHERE parent = ?"
        return [follower for (follower,) in self._sql.execute(query, _page_ids(chunk.part, chunk.keys[-1:]))]

    def ends_in(self, name: bytes, chunk: Header) -> bool:
        """Whether a record's last page is one of the chunk's."""
        row = self._sql.execute("SELECT last FROM records WHERE name = ?", (name,)).fetchone()
        return row is not None and row[0] in _page_ids(chunk.part, chunk.keys)

    def used(self) -> int:
        """The bytes in all records, with those that are claimed for records being written."""
        return self._number("SELECT used + (SELECT total(size) FROM claims) FROM totals")

    def unlisted(self) -> int:
        """The part of `used` that is claimed for files that a rebuild has yet to list."""
        return self._number(f"SELECT total(size) FROM claims WHERE name = x'{UNLISTED.hex()}'")

    def recount(self) -> None:
        self._sql.execute("UPDATE totals SET used = (SELECT coalesce(sum(size), 0) FROM records)")

    def check(self) -> None:
        """Find damage at the root of the pointers now, rather than in a request. A full check would take too long."""
        self._sql.execute("SELECT slot FROM pointers WHERE page >= 0 LIMIT 1").fetchall()

    def page_count(self) -> int:
        return self._number("PRAGMA page_count")

    def claims(self) -> set[bytes]:
        """The names of the records that are being written, whose room is reserved."""
        return {name for (name,) in self._sql.execute("SELECT name FROM claims")}

    def claim(self, ref: Ref) -> None:
        self._sql.execute("INSERT INTO claims VALUES (?, ?)", ref)

    def unclaim(self, name: bytes) -> None:
        self._sql.execute("DELETE FROM claims WHERE name = ?", (name,))

    def note(self, name: str) -> str | None:
        row = self._sql.execute("SELECT text FROM notes WHERE name = ?", (name,)).fetchone()
        return None if row is None else str(row[0])

    def add_note(self, name: str, text: str) -> None:
        newest = self._sql.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, text)).lastrowid
        self._sql.execute("DELETE FROM notes WHERE rowid <= ? - ?", (newest, _MAX_NOTES))

    def _add(self, ref: Ref, *columns: float | None) -> int | None:
        self.remove(ref.name)
        query = "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"
        record = self._sql.execute(query, (*ref, *columns)).lastrowid
        if self._sql.execute("SELECT 1 FROM pointers WHERE record = ?", (record,)).fetchone():
            raise sqlite3.DatabaseError("it has pointers to a record that it lacks")  # They would lead to this one.
        return record

    def _number(self, query: str) -> int:
        row = self._sql.execute(query).fetchone()
        if row is None or not isinstance(row[0], int | float):
            raise sqlite3.DatabaseError("its totals are missing")
        return int(row[0])

    def _pointers(self, part: str, keys: Sequence[Key]) -> Iterable[tuple[Key, bytes, int, int, int]]:
        """Rows of key, record name, size, slot and page count. For each key, higher slots come later."""
        key_of = dict(zip(_page_ids(part, keys), keys, strict=True))
        pages = list(key_of)
        for start in range(0, len(pages), _BATCH):
            batch = pages[start : start + _BATCH]
            query = (
                "SELECT page, name, size, slot, pages FROM pointers JOIN records ON id = record "
                f"WHERE page IN ({','.join('?' * len(batch))}) AND {_IS_SOUND} ORDER BY slot"
            )
            for page, name, size, slot, count in self._sql.execute(query, batch).fetchall():
                yield key_of[page], name, size, slot, count


def _page_ids(part: str, keys: Sequence[Key]) -> list[int]:
    """64 bits keep the index small. A collision is only a miss, since a read compares the whole keys."""
    mask = int.from_bytes(digest(part)[:8], "little", signed=True)
    return [int.from_bytes(key[:8], "little", signed=True) ^ mask for key in keys]


def covering(index: Pointers, part: str, keys: Sequence[Key]) -> list[Piece[Ref]]:
    """Split a run of pages into pieces, each with the record that holds it, or with None for a hole.

    `cover` walks backwards and asks for one page of each record. To read those ahead in few queries, this assumes that
    the next records are as long as the last, and doubles its batch for as long as that holds.
    """
    ahead: dict[int, tuple[Ref, int] | None] = {}
    step, batch = 1, _FIRST_BATCH

    def find(page: int) -> tuple[Ref, int] | None:
        nonlocal ahead, step, batch
        if page not in ahead:
            pages = range(page, -1, -step)[:batch]
            pointers = index.find(part, [keys[at] for at in pages])
            ahead, batch = {at: pointers.get(keys[at]) for at in pages}, 2 * batch
        found = ahead[page]
        if (length := found[1] + 1 if found else 1) != step:
            step, batch = length, _FIRST_BATCH
        return found

    return cover(range(len(keys)), find)

"""The tables of a folder's index: quota, eviction order, and pointers from pages to records."""

import sqlite3
from collections.abc import Iterable, Sequence

from kvkeep.core.keys import Key, digest
from kvkeep.tiers.base import Ref
from kvkeep.tiers.record import Header

SCHEMA = """
CREATE TABLE records (id INTEGER PRIMARY KEY, name BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, pages INTEGER NOT NULL,
                      score REAL);
CREATE INDEX by_score ON records (score);
CREATE TABLE pointers (page INTEGER, record INTEGER, slot INTEGER NOT NULL, PRIMARY KEY (page, record)) WITHOUT ROWID;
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
"""

_BATCH = 512
_MAX_NOTES = 256


class Index:
    """One transaction. A record with no score is one of a newer format: it is counted, and never evicted."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection

    def find(self, part: str, keys: Sequence[Key]) -> dict[Key, tuple[Ref, int]]:
        return {key: (Ref(name, size), slot) for key, name, size, slot, _ in self._pointers(part, keys)}

    def within(self, header: Header) -> set[bytes]:
        """The records whose pages all lie in this one."""
        slots = {key: slot for slot, key in enumerate(header.keys)}
        found = self._pointers(header.part, header.keys)
        return {name for key, name, _, slot, pages in found if slot == pages - 1 and slot <= slots[key]}

    def has(self, name: bytes) -> bool:
        return self._sql.execute("SELECT 1 FROM records WHERE name = ?", (name,)).fetchone() is not None

    def names(self) -> set[bytes]:
        return {name for (name,) in self._sql.execute("SELECT name FROM records")}

    def add(self, header: Header, size: int, score: float) -> None:
        record = self._add(Ref(header.name, size), len(header.keys), score)
        pages = _page_ids(header.part, header.keys)
        rows = ((page, record, slot) for slot, page in enumerate(pages))
        self._sql.executemany("INSERT OR REPLACE INTO pointers VALUES (?, ?, ?)", rows)

    def add_foreign(self, ref: Ref) -> None:
        self._add(ref, 0, None)

    def remove(self, name: bytes) -> None:
        self._sql.execute("DELETE FROM records WHERE name = ?", (name,))

    def rescore(self, scores: Iterable[tuple[float, bytes]]) -> None:
        self._sql.executemany("UPDATE records SET score = ? WHERE name = ? AND score IS NOT NULL", scores)

    def tick(self, count: int) -> int:
        """Advance the clock, and return its old value."""
        self._sql.execute("UPDATE totals SET clock = clock + ?", (count,))
        return self._number("SELECT clock FROM totals") - count

    def lowest(self, below: float, size: int) -> list[Ref]:
        """The records to evict to gain `size` bytes, or all of those that score `below`, if they are fewer."""
        victims = []
        rows = self._sql.execute("SELECT name, size FROM records WHERE score < ? ORDER BY score", (below,))
        while size > 0 and (row := rows.fetchone()):
            victims.append(Ref(*row))
            size -= victims[-1].size
        rows.close()
        return victims

    def used(self) -> int:
        """Bytes in records, and promised to those being written."""
        return self._number("SELECT used + (SELECT total(size) FROM claims) FROM totals")

    def recount(self) -> None:
        self._sql.execute("UPDATE totals SET used = (SELECT coalesce(sum(size), 0) FROM records)")

    def check(self) -> None:
        """Find damage at the root of the pointers now, rather than in a request. A full check would take too long."""
        self._sql.execute("SELECT slot FROM pointers WHERE page >= 0 LIMIT 1").fetchall()

    def page_count(self) -> int:
        return self._number("PRAGMA page_count")

    def claims(self) -> set[bytes]:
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

    def _add(self, ref: Ref, pages: int, score: float | None) -> int | None:
        self.remove(ref.name)
        return self._sql.execute("INSERT INTO records VALUES (NULL, ?, ?, ?, ?)", (*ref, pages, score)).lastrowid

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
                f"WHERE page IN ({','.join('?' * len(batch))}) ORDER BY slot"
            )
            for page, name, size, slot, count in self._sql.execute(query, batch).fetchall():
                yield key_of[page], name, size, slot, count


def _page_ids(part: str, keys: Sequence[Key]) -> list[int]:
    """64 bits keep the index small. A collision is only a miss, since a read compares the whole keys."""
    mask = int.from_bytes(digest(part)[:8], "little", signed=True)
    return [int.from_bytes(key[:8], "little", signed=True) ^ mask for key in keys]

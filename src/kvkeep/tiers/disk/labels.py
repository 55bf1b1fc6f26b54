"""The index's table of labels, which spares `status` reading every record's header.

Records whose headers describe them alike have one `origin`, so the header of any one tells of them all. An older kvkeep
shares the index without knowing this table: what it writes has no label until `upkeep` adds one.
"""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from kvkeep.core.digests import digest
from kvkeep.tiers.record import NAME_BYTES, Header

SCHEMA = """
CREATE TABLE IF NOT EXISTS labels (record INTEGER PRIMARY KEY, origin INTEGER NOT NULL, saved REAL NOT NULL,
                                   bytes INTEGER NOT NULL);
CREATE INDEX IF NOT EXISTS by_origin ON labels (origin, saved, bytes);
CREATE INDEX IF NOT EXISTS by_saved ON labels (saved);
CREATE TRIGGER IF NOT EXISTS unlabelled AFTER DELETE ON records BEGIN
    DELETE FROM labels WHERE record = old.id;
END;
"""
_LABELLED = "labels JOIN records ON id = record"


class Label(NamedTuple):
    """A record's name, its `origin`, and when it was saved, in seconds since 1970."""

    name: bytes
    origin: int
    saved: float


class Origin(NamedTuple):
    """The records of one origin. `newest` is the name of the one that was saved last."""

    origin: int
    chunks: int
    size: int
    saved: float
    newest: bytes


def origin(header: Header) -> int:
    """A digest of all that `status` tells records apart by."""
    return int.from_bytes(digest(header.stamp.model, header.namespace)[:6])


class Labels:
    """The queries of one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection

    def add(self, labels: Iterable[Label]) -> None:
        query = "INSERT OR REPLACE INTO labels SELECT id, ?2, ?3, size FROM records WHERE name = ?1"
        self._sql.executemany(query, labels)

    def count(self) -> int:
        return int(self._sql.execute("SELECT count(*) FROM labels").fetchone()[0])

    def count_missing(self) -> int:
        return int(self._sql.execute("SELECT (SELECT count(*) FROM records) - count(*) FROM labels").fetchone()[0])

    def missing(self) -> list[bytes]:
        """The records that have no label. Those of a newer format never get one."""
        query = "SELECT CAST(name AS BLOB) FROM records WHERE id NOT IN (SELECT record FROM labels)"
        return [name for (name,) in self._sql.execute(query)] if self.count_missing() else []

    def all_names(self) -> bytes:
        """The names of all records, labelled or not, joined. One row is several times as fast as a row for each."""
        joined, count = self._sql.execute(
            "SELECT CAST(coalesce(group_concat(name, ''), '') AS BLOB), (SELECT count(*) FROM records) FROM records "
            f"WHERE typeof(name) = 'blob' AND length(name) = {NAME_BYTES}"
        ).fetchone()
        if len(joined) != count * NAME_BYTES:
            raise sqlite3.DatabaseError("a record's name is malformed")
        return bytes(joined)

    def names(self, origin: int) -> set[bytes]:
        query = f"SELECT CAST(name AS BLOB) FROM {_LABELLED} WHERE origin = ?"
        return {name for (name,) in self._sql.execute(query, (origin,))}

    def saved_before(self, time: float, most: int) -> list[bytes]:
        query = f"SELECT name FROM {_LABELLED} WHERE saved < ? LIMIT ?"
        return [name for (name,) in self._sql.execute(query, (time, most))]

    def origins(self, without: Iterable[bytes]) -> list[Origin]:
        """The totals of each origin, leaving out the records with these names."""
        self._sql.execute("CREATE TEMP TABLE left_out (record INTEGER PRIMARY KEY)")
        self._sql.executemany("INSERT INTO left_out SELECT id FROM records WHERE name = ?", zip(without))
        rows = self._sql.execute(
            "SELECT origin, chunks, total, newest, name FROM records JOIN "
            "(SELECT origin, count(*) AS chunks, sum(bytes) AS total, max(saved) AS newest, record FROM labels "
            "WHERE record NOT IN left_out GROUP BY origin) ON id = record"
        )
        return list(map(Origin._make, rows))

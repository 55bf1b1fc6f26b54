"""Reading ahead finds the same records as reading every pointer, with far fewer reads."""

import sqlite3

from hypothesis import given
from hypothesis import strategies as st

from kvkeep.core.cover import cover
from kvkeep.core.digests import digest
from kvkeep.tiers.disk.index import SCHEMA, Index, Standing, covering
from kvkeep.tiers.record import Header

KEYS = [digest(str(page)) for page in range(4000)]


class CountingIndex(Index):
    asked = queries = 0

    def find(self, part, keys):
        self.asked += len(keys)
        self.queries += 1
        return super().find(part, keys)


def holding(runs):
    connection = sqlite3.connect(":memory:")
    connection.executescript(SCHEMA)
    index = CountingIndex(connection)
    for start, count in runs:
        index.add(Header("0", tuple(KEYS[start : start + count]), 1), 1, Standing(0, 0))
    return index


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 50)), max_size=40), st.integers(0, 350))
def test_holes_and_overlaps_are_found_as_if_every_pointer_were_read(runs, length):
    index, keys = holding(runs), KEYS[:length]
    found = index.find("0", keys)
    assert covering(index, "0", keys) == cover(range(length), lambda page: found.get(keys[page]))


def test_a_long_hit_reads_about_one_pointer_for_each_record():
    index = holding((start, 16) for start in range(0, 4000, 16))
    assert sum(piece.record is not None for piece in covering(index, "0", KEYS[:3995])) == 250
    assert index.asked < 300
    assert index.queries < 8


def test_a_long_miss_takes_few_queries():
    index = holding([])
    assert covering(index, "0", KEYS) == [(range(4000), None, 0)]
    assert (index.asked, index.queries) == (4000, 7)

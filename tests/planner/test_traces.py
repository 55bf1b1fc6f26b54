import contextlib
import gzip
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.planner import Trace, TraceError, replay
from kvkeep.planner.traces import MAX_LINE

LINES = '{"input_length": 1100, "hash_ids": [1, 2, 3]}\n{"input_length": 1024.0, "hash_ids": [1, 4], "other": null}\n'


def read(folder, data, *arguments):
    (folder / "trace").write_bytes(data.encode() if isinstance(data, str) else data)
    with Trace(folder / "trace", *arguments) as trace:
        return list(trace)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n \n\n"])
def test_files_as_people_save_them(tmp_path, pack, encoding, ending):
    assert read(tmp_path, pack((ending + LINES.strip().replace("\n", ending)).encode(encoding))) == [[1, 2], [1, 4]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[1]", "not an object"),
        ('{"hash_ids": []}', "input_length must be"),
        ('{"input_length": -1, "hash_ids": []}', "input_length must be"),
        ('{"input_length": 512, "hash_ids": [[1]]}', "list of integers"),
        ('{"input_length": 2048, "hash_ids": [1]}', "Check the block size"),
        ('{"input_length": 48, "hash_ids": [1, 2, 3]}', "Check the block size"),
        ('{"input_length": 48, "hash_ids": [1], "block_tokens": 48}', "a multiple of that"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(TraceError, match=f"trace, line 4: .*{cause}"):
        read(tmp_path, f"{LINES}\n{line}\n{LINES}")


def test_empty_missing_and_cut_files(tmp_path):
    for data, cause in (("\n\n", "has no requests"), (gzip.compress(LINES.encode())[:-12], "cut short")):
        with pytest.raises(TraceError, match=cause):
            read(tmp_path, data)
    with pytest.raises(TraceError, match=r"cannot read .*No such file"):
        Trace(tmp_path / "absent")


def test_an_endless_line_is_refused_in_bounded_memory(tmp_path):
    data = gzip.compress(b"1" * (1 << 20)) * 4096
    tracemalloc.start()
    try:
        with pytest.raises(TraceError, match="line 1: it is longer than"):
            read(tmp_path, data)
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_LINE
    finally:
        tracemalloc.stop()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=4
)
ODD = st.dictionaries(st.sampled_from(["input_length", "output_length", "hash_ids", "block_tokens"]), VALUES)
UNCHAINED = st.lists(st.integers(0, 5), max_size=6).map(lambda ids: {"input_length": 512 * len(ids), "hash_ids": ids})


@settings(max_examples=30)
@given(
    st.lists(UNCHAINED, max_size=12), ODD.map(lambda odd: json.dumps(odd).encode()) | st.binary(max_size=8), st.data()
)
def test_any_file_is_replayed_or_refused(tmp_path, rows, odd, data):
    good = "".join(json.dumps(row) + "\n" for row in rows).encode()
    packed = gzip.compress(good + odd)
    cut = data.draw(st.integers(0, len(packed)))
    for content in (good, good + odd, odd + good, packed[:cut] + odd + packed[cut:]):
        with contextlib.suppress(TraceError):
            assert all(0 <= outcome.hit_rate <= 1 for outcome in replay(read(tmp_path, content), [3]))
    assert not rows or read(tmp_path, good) == [row["hash_ids"] for row in rows]

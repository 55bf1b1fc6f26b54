import contextlib
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvkeep.planner.traces import Trace, TraceError
from tests.fuzz.effort import edits, fuzz, json_values

LINES = b'{"input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]}\n{"input_length": 512, "hash_ids": [0]}\n'
SAMPLES = [LINES, LINES.decode().encode("utf-16"), gzip.compress(LINES, mtime=0)]
PIECES = st.binary(max_size=6) | st.sampled_from([b"[", b"{", b'"', b"-", b"NaN", b"1e999", b"9" * 30, b"\r", b"\n"])

numbers = st.sampled_from([0, 1, 16, 512, 1024]) | json_values
requests = st.fixed_dictionaries(
    {"input_length": numbers, "hash_ids": st.lists(st.integers(), max_size=3) | json_values},
    optional={"output_length": numbers, "block_tokens": numbers},
)
files = st.lists(requests, max_size=3).map(lambda lines: "\n".join(map(json.dumps, lines)).encode())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "trace"


@fuzz
@given(edits(SAMPLES, PIECES) | files, st.sampled_from([None, 16, 512]))
def test_any_file_gives_blocks_that_its_tokens_fill_or_a_trace_error(path, data, block_tokens):
    path.write_bytes(data)
    with contextlib.suppress(TraceError), Trace(path, block_tokens) as trace:
        blocks = [block for request in trace for block in request]
        assert {int} >= set(map(type, blocks))
        assert len(blocks) * trace.block_tokens <= trace.tokens

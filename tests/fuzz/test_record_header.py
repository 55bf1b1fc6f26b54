import contextlib
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvkeep.core.extents import aligned
from kvkeep.tiers.record import Header, RecordError, decode, encode, parse
from tests.fuzz.effort import any_text, edits, fuzz, json_values

PAYLOAD = np.arange(4096).astype(np.uint8)
HEAD = encode(Header("0", (b"a" * 32, b"b" * 32), 4000, "model"), PAYLOAD)
TEXT = HEAD[8:].rstrip()
PLACES = [("__metadata__", name) for name in ("checksum", "format", "model", "part", "keys")] + [("kv", "shape")]


def framed(text):
    text = text.ljust(aligned(8 + len(text)) - 8)
    return len(text).to_bytes(8, "little") + text


def check(head):
    """Only the original may be accepted. A header that is read unverified must at least be usable."""
    with contextlib.suppress(RecordError):
        header = parse(head)
        assert (len(header.name), header.size > 0, {len(key) for key in header.keys}) == (16, True, {32})
    with contextlib.suppress(RecordError):
        decode(np.frombuffer(head + PAYLOAD.tobytes(), np.uint8))
        assert head == HEAD


@fuzz
@given(edits([HEAD[: 8 + len(TEXT)]], st.binary(max_size=8) | st.sampled_from([b"[", b"{", b'"', b"\\", b"9e999"])))
def test_edited_bytes(start):
    check(start.ljust(len(HEAD)))
    check(framed(start[8:]))


@fuzz
@given(st.sampled_from(PLACES), json_values, st.booleans())
def test_any_value_in_any_field(place, value, whole):
    fields = json.loads(TEXT)
    fields[place[0]] = value if whole else {**fields[place[0]], place[1]: value}
    check(framed(json.dumps(fields, separators=(",", ":")).encode()))


@fuzz
@given(any_text, st.lists(st.binary(min_size=32, max_size=32), min_size=1), st.integers(1, 4096), any_text)
def test_what_is_written_reads_back(part, keys, size, model):
    """JSON joins two halves of a character that happen to be neighbours."""
    header = Header(json.loads(json.dumps(part)), tuple(keys), size, json.loads(json.dumps(model)))
    assert decode(np.frombuffer(encode(header, PAYLOAD) + PAYLOAD.tobytes(), np.uint8))[0] == header

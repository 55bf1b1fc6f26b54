import tracemalloc

import numpy as np
import pytest
import safetensors
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.tiers.record import MAX_HEADER_BYTES, Header, NewerFormatError, RecordError, decode, encode

HEADER = Header("0/rank 1", (b"a" * 32, b"b" * 32), 5000, 'a "model" \u2603')
PAYLOAD = np.pad(np.arange(5000).astype(np.uint8), (0, 3192))
RECORD = encode(HEADER, PAYLOAD) + PAYLOAD.tobytes()


def read(data):
    return decode(np.frombuffer(data, np.uint8))


def test_a_record_reads_back():
    header, chunk = read(RECORD)
    assert (header, chunk.tobytes()) == (HEADER, PAYLOAD[:5000].tobytes())


def test_a_record_is_a_safetensors_file_as_documented(tmp_path):
    (tmp_path / "record").write_bytes(RECORD)
    with safetensors.safe_open(tmp_path / "record", "np") as file:
        metadata = file.metadata()
        assert file.get_tensor("kv").tobytes() == PAYLOAD[:5000].tobytes()
    assert len(RECORD) == 3 * 4096
    checksum = metadata.pop("checksum")
    assert RECORD[37:69].decode() == checksum == xxhash.xxh3_128_hexdigest(RECORD[:37] + b"0" * 32 + RECORD[69:])
    assert metadata == {"format": "1", "model": HEADER.model, "part": "0/rank 1", "keys": "61" * 32 + "62" * 32}


def test_every_flipped_bit_of_the_header_and_some_of_the_rest_is_found():
    for at in [*range(480), *range(480, len(RECORD), 97), len(RECORD) - 1]:
        for bit in range(8):
            with pytest.raises(RecordError) as caught:
                read(RECORD[:at] + bytes([RECORD[at] ^ 1 << bit]) + RECORD[at + 1 :])
            assert caught.value.kind == "damaged"


@settings(max_examples=300)
@given(st.integers(0, len(RECORD) - 1), st.binary(max_size=20))
def test_a_record_that_is_cut_or_spliced_is_refused(at, junk):
    with pytest.raises(RecordError):
        read(RECORD[:at] + junk + b"\xff")


@pytest.mark.parametrize("text", [b"[]", b"[" * 100_000, b'{"__metadata__":{"format":1e999}}', b'{"__metadata__":1}'])
def test_odd_json_is_damage(text):
    with pytest.raises(RecordError, match="unreadable"):
        read(len(text).to_bytes(8, "little") + text)


def test_a_newer_format_is_told_from_damage_whatever_else_it_holds():
    text = b'{"__metadata__":{"format":"2"}}'
    with pytest.raises(NewerFormatError):
        read(len(text).to_bytes(8, "little") + text)


def test_a_header_beyond_the_limit_is_refused_from_its_length():
    with pytest.raises(RecordError, match="longer than"):
        read(MAX_HEADER_BYTES.to_bytes(8, "little"))


def test_a_header_of_countless_values_is_refused_in_bounded_memory():
    text = b"[" + b"[]," * 1_000_000 + b"[]]"
    record = len(text).to_bytes(8, "little") + text
    tracemalloc.start()
    try:
        with pytest.raises(RecordError, match="too many values"):
            read(record)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(record)
    finally:
        tracemalloc.stop()


def test_the_largest_chunk_and_any_label_stay_within_the_limits():
    keys = tuple(index.to_bytes(32) for index in range(1 << 16))
    header, _ = read(encode(Header("0", keys, 5000, "[," * 100_000), PAYLOAD) + PAYLOAD.tobytes())
    assert (header.keys, header.model) == (keys, "[," * 512)

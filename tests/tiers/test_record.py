import numpy as np
import pytest
import safetensors
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.tiers.record import Header, NewerFormatError, RecordError, decode, encode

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
            with pytest.raises(RecordError):
                read(RECORD[:at] + bytes([RECORD[at] ^ 1 << bit]) + RECORD[at + 1 :])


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

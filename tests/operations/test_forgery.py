"""`verify` with a key."""

import json

import numpy as np
import pytest

from kvkeep import Store
from kvkeep.tiers.record import decode, encode, head_size
from kvkeep.tiers.sealed.key import write_key
from tests.support.engine import LARGE, Engine, sequence
from tests.support.faults import flip, records


@pytest.fixture
def key(tmp_path):
    write_key(tmp_path / "key")
    return tmp_path / "key"


def forge(path):
    """Change a record's first byte of KV, and make its checksum right."""
    record = np.frombuffer(bytearray(path.read_bytes()), np.uint8)
    header, payload = decode(record)[0], record[head_size(record[:8].tobytes()) :]
    payload[0] ^= 1
    path.write_bytes(encode(header, payload) + payload.tobytes())


def test_verify_finds_damage_without_the_key_and_forgery_with_it(kvkeep, disk, key, tmp_path):
    def save(key_file):
        before = set(records(disk))
        with Store(disk=disk, ram=0, chunk_tokens=80, key_file=key_file, timeout=30) as store:
            Engine(LARGE).save(store, sequence(170))  # Two records take several blocks of a scan.
        return sorted(set(records(disk)) - before, key=lambda path: -path.stat().st_size)

    def verify(*flags):
        status, out, _ = kvkeep("verify", "--json", *flags)
        found = json.loads(out)
        return status, found["sealed"], found["authentic"], {each["path"] for each in found["damage"]}

    write_key(tmp_path / "other")
    (forged, _, damaged), others = save(key), save(tmp_path / "other") + save("off")
    assert (verify(), verify("--key-file", key)) == ((0, 6, 0, set()), (0, 6, 3, set()))
    forge(forged)
    flip(damaged, -1)
    assert verify() == (*verify("--key-file", tmp_path / "other")[:2], 0, {str(damaged)})
    assert verify("--key-file", key) == (1, 4, 1, {str(forged), str(damaged)})
    assert "it is forged" in kvkeep("verify", "--key-file", key, "--repair")[1]
    assert (len(records(disk)), set(others) <= set(records(disk))) == (7, True)
    assert kvkeep("verify", "--key-file", tmp_path / "none")[0] == 2

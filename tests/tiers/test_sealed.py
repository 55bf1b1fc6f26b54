"""With a key, storage shows nothing of the KV or the prompt, and nothing that the key did not write is loaded."""

import contextlib
import hmac
import json
import sqlite3
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import safetensors
import torch
import xxhash
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import kvkeep
from kvkeep import Store
from kvkeep.core.keys import digest
from kvkeep.tiers.disk.index import _page_ids
from kvkeep.tiers.record import Header, RecordError, decode, encode, head_size
from kvkeep.tiers.sealed.cipher import Cipher
from kvkeep.tiers.sealed.key import Secret, write_key
from tests.support.engine import FULL, HYBRID, LARGE, Engine, page_bytes, sequence
from tests.support.faults import records, run_python
from tests.support.models import text, tiny

TOKENS = sequence(65)


class Storage(NamedTuple):
    """A tier's settings, and the means to read all its records by name and to set one, as an intruder would."""

    settings: dict
    records: object
    set: object

    def open(self, **settings):
        return open_store(**self.settings, **settings)


def open_store(**settings):
    return Store(**{"ram": 0, "disk": "off", "chunk_tokens": 16, "timeout": 30, **settings})


@pytest.fixture
def key(tmp_path):
    write_key(tmp_path / "key")
    return tmp_path / "key"


@pytest.fixture(params=["disk", "valkey"])
def storage(request):
    place = request.getfixturevalue(request.param)
    if request.param == "valkey":
        return Storage(
            {"pool": place.url},
            lambda: {name: place.ask("GET", name) for name in place.ask("KEYS", "*:r:*")},
            lambda name, data: place.ask("SET", name, data),
        )
    return Storage(
        {"disk": place},
        lambda: {path: path.read_bytes() for path in records(place)},
        lambda path, data: path.write_bytes(data),
    )


def split(record):
    header, _ = decode(np.frombuffer(record, np.uint8))
    return header, np.frombuffer(record, np.uint8)[head_size(record) :]


def join(header, payload):
    return encode(header, payload) + payload.tobytes()


def with_checksum(record):
    return record[:37] + xxhash.xxh3_128_hexdigest(record[:37] + b"0" * 32 + record[69:]).encode() + record[69:]


def flipped(payload):
    return np.concatenate([payload[:1] ^ 1, payload[1:]])


FORGERIES = {
    "payload": lambda header, payload, _: join(header, flipped(payload)),
    "label": lambda header, payload, _: join(replace(header, model="another"), payload),
    "middle key": lambda h, payload, _: join(replace(h, keys=(h.keys[0], h.keys[2], *h.keys[2:])), payload),
    "size": lambda header, payload, _: join(replace(header, size=header.size - 1), payload),
    "new field": lambda h, payload, _: with_checksum(
        join(h, payload).replace(b'"model"', b'"a":"b","model"', 1).replace(b"}}" + b" " * 8, b"}}", 1)
    ),
    "plain": lambda header, payload, _: join(replace(header, nonce=b"", tag=b""), payload),
    "short tag": lambda header, payload, _: join(replace(header, tag=header.tag[:4]), payload),
    "another record": lambda _, __, other: join(*other),
    "another's payload": lambda h, _, other: join(replace(h, nonce=other[0].nonce, tag=other[0].tag), other[1]),
}


@pytest.mark.parametrize("layout", [HYBRID, LARGE])
def test_a_hit_is_exact_through_ram_or_staging_and_is_not_written_again(storage, key, layout):
    engine = Engine(layout)
    with storage.open(key_file=key, ram="2MiB") as first, storage.open(key_file=key) as second:
        engine.save(first, TOKENS[:41])
        assert engine.fetch(first, TOKENS) == 40, "the RAM tier's own bytes stay plain"
        engine.save(second, TOKENS)
        before = storage.records()
    with storage.open(key_file=key, chunk_tokens=32) as third:
        assert engine.fetch(third, TOKENS) == 64
        engine.save(third, TOKENS)
        assert (storage.records(), third.stats().faults) == (before, {})


def test_each_key_and_no_key_miss_the_others_records_and_leave_them(storage, key, tmp_path):
    write_key(other := tmp_path / "other")
    engine, keys = Engine(FULL), [key, other, "off"]
    for number, each in enumerate(keys):
        before = storage.records()
        with storage.open(key_file=each) as store:
            assert engine.fetch(store, TOKENS) == 0
            engine.save(store, TOKENS)
            assert not store.stats().faults
        assert before.items() <= storage.records().items()
        assert len(storage.records()) == 4 * (number + 1)
    for each in keys:
        with storage.open(key_file=each) as store:
            assert engine.fetch(store, TOKENS) == 64


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_record_is_never_loaded_and_the_next_save_replaces_it(storage, key, forgery):
    engine = Engine(FULL)
    with storage.open(key_file=key) as store:
        engine.save(store, TOKENS[:33])
        (name, record), (_, other) = storage.records().items()
        storage.set(name, forged := FORGERIES[forgery](*split(record), split(other)))
        split(forged)  # Its checksum is right.
        load = engine.load(store, TOKENS, 32)
        assert (load.present[0].sum(), store.stats().faults) == (4, {"damaged": 1})
        engine.save(store, TOKENS[:33])
        assert engine.fetch(store, TOKENS) == 32


def test_without_the_tag_a_forged_record_would_be_loaded(disk, key, monkeypatch):
    monkeypatch.setattr("kvkeep.tiers.sealed.cipher._authenticate", lambda *_: None)
    with open_store(disk=disk, key_file=key) as store:
        Engine(FULL).save(store, TOKENS)
        for path in records(disk):
            path.write_bytes(FORGERIES["payload"](*split(path.read_bytes()), None))
        with pytest.raises(AssertionError, match="wrong bytes"):
            Engine(FULL).fetch(store, TOKENS)


@pytest.mark.parametrize("is_sealed", [True, False])
def test_nothing_that_is_stored_confirms_a_guessed_prompt(disk, valkey, key, tmp_path, is_sealed):
    engine, trace = Engine(FULL), tmp_path / "trace" / "lines"
    with open_store(disk=disk, pool=valkey.url, trace=trace, key_file=key if is_sealed else "off") as store:
        engine.save(store, TOKENS)
        assert engine.fetch(store, TOKENS) == 64
    chain = engine.keys(TOKENS).chain
    names = [Header("0", chain[at : at + 4], 1).name for at in range(0, 16, 4)]
    clues = [*(page[:8] for page in chain), *(page[-8:] for page in chain), *names]
    clues += [page.to_bytes(8, "big", signed=True) for page in _page_ids("0", chain)]
    clues += [page_bytes(FULL, TOKENS, 0, page)[:16].tobytes() for page in range(16)]
    clues += [bytes.fromhex(key.read_text())[:8]]
    places = {
        folder.name: b"".join(bytes(path) + path.read_bytes() for path in folder.rglob("*") if path.is_file())
        for folder in (disk, trace.parent)
    }
    places["pool"] = b"".join(name + valkey.ask("GET", name) for name in valkey.ask("KEYS", "*"))
    leaks = {name for name, data in places.items() for clue in clues if clue in data or clue.hex().encode() in data}
    assert leaks == (set() if is_sealed else set(places))


def test_a_record_is_what_the_format_says(disk, key):
    """This opens one with nothing of kvkeep's."""
    with open_store(disk=disk, key_file=key) as store:
        Engine(FULL).save(store, TOKENS[:5])
    (path,) = records(disk)
    record = path.read_bytes()
    head = record[: 8 + int.from_bytes(record[:8], "little")]
    fields = json.loads(head[8:])["__metadata__"]
    nonce, sealed = bytes.fromhex(fields["nonce"]), dict(safetensors.deserialize(record))["kv"]["data"]
    sealing = hmac.digest(bytes.fromhex(key.read_text()), b"kvkeep 1 seal", "sha256")
    aes = AESGCM(hmac.digest(sealing, nonce[:20] + bytes.fromhex(path.stem), "sha256"))
    head = head.replace(fields["checksum"].encode(), b"0" * 32).replace(fields["tag"].encode(), b"0" * 32)
    plain = aes.decrypt(nonce[20:], bytes(sealed) + bytes.fromhex(fields["tag"]), head)
    assert (fields["format"], plain) == ("1", page_bytes(FULL, TOKENS, 0, 0).tobytes())


def test_no_flipped_bit_in_a_header_passes_even_with_the_checksum_made_right():
    cipher, payload, into = Cipher(Secret(bytes(32))), np.ones(4096, np.uint8), np.zeros(8192, np.uint8)
    header = Header("0", (digest("a"), digest("b")), 100, "model")
    record = join(cipher.seal(header, payload, into[:4096]), into[:4096])
    assert cipher.unblind(cipher.decode(np.frombuffer(record, np.uint8), into)[0]) == header
    for at in [*range(37), *range(69, record.index(b"}} ") + 5)]:
        for bit in (1, 32):
            forged = with_checksum(record[:at] + bytes([record[at] ^ bit]) + record[at + 1 :])
            with pytest.raises(RecordError):
                cipher.decode(np.frombuffer(forged, np.uint8), into)


@pytest.mark.slow
def test_forked_processes_never_share_a_nonce():
    code = """
        import os, numpy as np
        from kvkeep.tiers.record import Header
        from kvkeep.tiers.sealed.cipher import Cipher
        from kvkeep.tiers.sealed.key import Secret
        cipher, payload = Cipher(Secret(bytes(32))), np.zeros(4096, np.uint8)
        for _ in range(3):
            nonce = cipher.seal(Header("0", (bytes(32),), 16), payload, payload.copy()).nonce
            os.write(1, f"{nonce[:20].hex()} {nonce[20:].hex()} ".encode())
            os.fork()
    """
    halves = run_python(code)[0].split()
    assert len(set(halves)) == len(halves) == 14


def test_metadata_is_sealed_and_cannot_be_planted_or_swapped(disk, key):
    with open_store(disk=disk, key_file=key) as store, open_store(disk=disk) as keyless:
        keyless.metadata.remember("planted", "by anybody")
        for name in ("weights a", "weights b"):
            store.metadata.remember(name, f"digest of {name}")
        assert store.metadata.recall("weights a") == "digest of weights a"
        assert store.metadata.recall("planted") is keyless.metadata.recall("weights a") is None
        (index,) = disk.glob("*.sqlite")
        with contextlib.closing(sqlite3.connect(index, isolation_level=None)) as sql:
            _, (name, own), (_, others) = notes = sql.execute("SELECT name, text FROM notes ORDER BY rowid").fetchall()
            assert "weights" not in repr(notes)
            for planted in (others, own[:-8], "", "é", f"{digest('weights a', 'forged').hex()} forged"):
                sql.execute("UPDATE notes SET text = ? WHERE name = ?", (planted, name))
                assert store.metadata.recall("weights a") is None


def test_a_full_disk_evicts_as_it_does_without_a_key(tmp_path, key):
    hits = []
    for each in (key, "off"):
        engine, prompts = Engine(LARGE), [TOKENS[:16] + sequence(33, seed) for seed in range(1, 7)]
        with open_store(disk=tmp_path / f"disk{len(hits)}", disk_size="2MiB", policy="lru", key_file=each) as store:
            for tokens in prompts:
                engine.save(store, tokens, hints={"last_turn": tokens is prompts[4]})
            hits.append([store.lookup(engine.keys(tokens)) for tokens in prompts])
    assert hits[0] == hits[1]
    assert (hits[0][0], hits[0][-1]) == (16, 48)


@pytest.mark.slow
def test_a_model_continues_from_sealed_records_as_cold(disk, key):
    model, prompt, results = tiny("falcon_h1"), text(100, 1), []
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for each in (key, key, "off"):
        with kvkeep.attach(model, disk=disk, key_file=each, timeout=30) as kept:
            results.append((torch.cat(model.generate(prompt, **options).logits), kept.last.cached_tokens))
            kept.flush()
    assert [cached for _, cached in results] == [0, 96, 0]
    torch.testing.assert_close(results[1][0], results[0][0], atol=1e-4, rtol=0)

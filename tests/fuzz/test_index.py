"""The index is SQLite's to parse, but it is ours to survive what SQLite makes of a damaged one."""

import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvkeep import Store
from kvkeep.tiers.disk.folder import Folder
from tests.fuzz.effort import fuzz
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import eventually

TOKENS = sequence(33)


def opened(folder):
    return Store(disk=folder, disk_size="4MiB", ram=0, chunk_tokens=16, timeout=60)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz") / "original"
    with opened(folder) as store:
        Engine(FULL).save(store, TOKENS)
    return folder


@pytest.mark.slow
@fuzz
@given(st.randoms(use_true_random=True), st.integers(1, 4))
def test_hits_return_after_any_flips(original, random, flips):
    folder = original.with_name("damaged")
    shutil.rmtree(folder, ignore_errors=True)
    index = Folder(shutil.copytree(original, folder)).index
    data = bytearray(index.read_bytes())
    in_use = [match.start() for match in re.finditer(rb"[^\0 a-zA-Z]|(?<=[^\0])\0", data)]
    for at in random.sample(in_use, flips):
        data[at] ^= 1 << random.randrange(8)
    index.write_bytes(data)
    engine = Engine(FULL)
    with opened(folder) as store:
        for tokens in (TOKENS, sequence(33, 1)):
            eventually(lambda tokens=tokens: engine.fetch(store, tokens) == 32 or engine.save(store, tokens), 10)
        assert "error" not in store.stats().faults

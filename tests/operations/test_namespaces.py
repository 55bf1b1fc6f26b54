"""The namespaces in `status`."""

import fcntl
import json
import os
import shutil

import pytest

from kvkeep import Store, operations
from kvkeep.store.housekeeping import descriptions
from tests.support.engine import FULL, sequence

CONFIG = {"layers": 2, "rope": {"theta": 10000}, "heads": 4, "width": 8, "bias": False, "norm": "rms"}


@pytest.fixture
def deploy(disk, engine):
    def run(namespace, length, model="org/big", **fields):
        with Store(disk=disk, chunk_tokens=16, timeout=30) as store:
            store.describe(FULL, namespace, model, {"KV dtype": "bfloat16", "config": CONFIG} | fields)
            engine.save(store, sequence(length), namespace=namespace, model=model)

    return run


@pytest.mark.parametrize("few_records", [2000, 0])
def test_it_lists_them_with_their_fields_and_differences(kvkeep, deploy, monkeypatch, few_records):
    monkeypatch.setattr("kvkeep.operations.inventory._FEW_RECORDS", few_records)
    deploy("old", 33)
    deploy("new", 49, config=CONFIG | {"rope": {"theta": 5e5}})
    deploy("other", 17, "org/small")
    found = json.loads(kvkeep("status", "--json")[1])["namespaces"]
    new, old, other = sorted(found, key=lambda each: -each["chunks"])
    assert [(each["model"], each["bytes"], each["differs_in"]) for each in (new, old, other)] == [
        ("org/big", 3 * 8192, {"config.rope.theta": 5e5}),
        ("org/big", 2 * 8192, {"config.rope.theta": 10000}),
        ("org/small", 8192, {}),
    ]
    assert (old["fields"]["KV dtype"], old["fields"]["config.layers"]) == ("bfloat16", 2)
    out = kvkeep("status")[1]
    assert f"  {old['id']}  2 chunks (16 KiB) on disk; last used " in out
    assert "    differs in config.rope.theta: 10000\n" in out
    assert "  In common: KV dtype: bfloat16; config: 5 keys; page tokens: 4; page bytes: 160.\n" in out


def test_digests_of_weights_are_compared_only_if_the_files_were_split_alike(deploy, disk):
    def differing(weights, readers):
        deploy(weights, 17, weights=weights, **{descriptions.READERS: readers})
        return "weights" in operations.status(disk=disk).namespaces[0].differs_in

    assert [differing("a", 1), differing("b", 2), differing("c", 2)] == [False, False, True]


def test_a_hit_is_a_use(deploy, engine, disk):
    deploy("old", 33)
    for path in disk.rglob("*"):
        os.utime(path, (1000, 1000))
    assert operations.status(disk=disk).namespaces[0].last_used == 1000
    with Store(disk=disk, timeout=30) as store:
        assert engine.fetch(store, sequence(33), namespace="old", model="org/big") == 32
    (kept,) = operations.status(disk=disk).namespaces
    assert (kept.last_used > 1000, kept.fields["KV dtype"]) == (True, "bfloat16")


def test_records_that_came_without_a_description_are_listed(kvkeep, deploy, disk):
    deploy("old", 33)
    shutil.rmtree(disk / "kvkeep-namespaces")
    deploy("new", 17)
    found = {kept.chunks: (bool(kept.fields), kept.differs_in) for kept in operations.status(disk=disk).namespaces}
    assert (found, kvkeep("status")[0]) == ({2: (False, {}), 1: (True, {})}, 0)


def test_a_folder_keeps_only_so_many_descriptions(deploy, disk, monkeypatch):
    monkeypatch.setattr(descriptions, "_MOST_FILES", 2)
    for namespace in "abcd":
        deploy(namespace, 17)
    assert len(list((disk / "kvkeep-namespaces").iterdir())) == 2


def test_a_field_stays_text(kvkeep, deploy):
    deploy("old", 17, note=float("nan"))
    deploy("new", 17, note="\x1b[2J\n\udc80")
    assert "differs in note: \\x1b[2J\\n\\udc80\n" in kvkeep("status")[1]
    assert json.loads(kvkeep("status", "--json")[1], parse_constant=pytest.fail)


def test_the_next_store_removes_a_killed_writers_draft_and_leaves_a_live_ones(disk, deploy):
    deploy("one", 33)
    dead, live = (disk / "kvkeep-namespaces" / f"{name}.part" for name in ("dead", "live"))
    dead.write_text("{")
    with live.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        deploy("one", 33)
    assert (dead.exists(), live.exists()) == (False, True)

"""`kvkeep prune` and `kvkeep bench` on S3 and on a shared folder."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvkeep import operations
from tests.support.commands import command
from tests.support.engine import FULL, Engine, sequence
from tests.support.object_pools import open_store

RECORD = 8192
PROMPTS = [sequence(33, seed) for seed in range(3)]


@pytest.fixture
def kvkeep(monkeypatch, capsys):
    return command(monkeypatch, capsys)


@pytest.fixture
def aged(folder):
    """Three prompts of two records each, which were saved three days, two days and one day ago."""
    with open_store(folder.url) as store:
        for days, tokens in zip((3, 2, 1), PROMPTS, strict=True):
            before = folder.paths()
            Engine(FULL).save(store, tokens)
            for path in set(folder.paths()) - set(before):
                os.utime(folder.root / path, (time.time() - days * 86400,) * 2)
    return folder


def hits(pool):
    with open_store(pool.url) as store:
        return [Engine(FULL).fetch(store, tokens) for tokens in PROMPTS]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (["--max-age", "60h"], [0, 32, 32]),
        (["--older-than", "1w"], [32, 32, 32]),
        (["--max-size", "16KiB"], [0, 0, 32]),
        (["--max-size", "48KiB"], [32, 32, 32]),
        (["--max-size", "32KiB", "--max-age", "36h"], [0, 0, 32]),
        (["--max-size", "0"], [0, 0, 0]),
    ],
)
def test_the_oldest_go_until_both_limits_hold(aged, kvkeep, flags, left):
    kept = left.count(32) * 2
    counts = {"chunks": 6 - kept, "bytes": (6 - kept) * RECORD, "kept_chunks": kept, "kept_bytes": kept * RECORD}
    for more, expected in (["--dry-run"], [32] * 3), ([], left):
        status, out, _ = kvkeep("prune", "--pool", aged.url, "--json", *flags, *more)
        assert (status, json.loads(out)) == (0, {"pool": aged.url, "abandoned": 0, **counts})
        assert hits(aged) == expected


def test_the_setting_max_age_is_the_default_age(aged, kvkeep, monkeypatch):
    monkeypatch.setenv("KVKEEP_MAX_AGE", "60h")
    assert kvkeep("prune", "--pool", aged.url)[0] == 0
    assert len(aged.paths()) == 4


def test_an_unfinished_file_goes_only_once_its_writer_must_be_dead(aged, kvkeep):
    fresh, dead = (f"{aged.paths()[0]}.{digit * 16}.tmp" for digit in "01")
    aged.set(fresh, b"x")
    aged.set(dead, b"x")
    os.utime(aged.root / dead, (0, 0))
    line = f"Removed 6 of 6 chunks (48 KiB) from {aged.url}, leaving 0 B. Unfinished files that go with them: 1.\n"
    assert kvkeep("prune", "--pool", aged.url, "--max-age", "0s") == (0, line, "")
    assert aged.paths() == [fresh]


def test_only_the_pools_own_records_go(object_pool):
    inner = object_pool.url.replace("?", "/inner?") if "?" in object_pool.url else f"{object_pool.url}/inner"
    for url in (object_pool.url, inner):
        with open_store(url) as store:
            Engine(FULL).save(store, PROMPTS[0])
    object_pool.set("1/notes.safetensors", b"mine")
    assert operations.prune(pool=object_pool.url, max_age="1h", max_size="1MiB").chunks == 0
    assert operations.prune(pool=object_pool.url, max_size=f"{RECORD}B").chunks == 1
    assert operations.prune(pool=object_pool.url, max_size=0).chunks == 1
    assert object_pool.paths() == ["1/notes.safetensors"]
    assert operations.prune(pool=inner, max_size=0).chunks == 2


@pytest.mark.slow
def test_an_engine_beside_it_only_misses_and_then_hits_again(object_pool):
    engine = Engine(FULL)
    with open_store(object_pool.url) as store, ThreadPoolExecutor(2) as threads:
        for tokens in PROMPTS * 2:
            engine.save(store, tokens)
            prunes = [threads.submit(operations.prune, pool=object_pool.url, max_size=0) for _ in range(2)]
            while not all(prune.done() for prune in prunes):
                engine.fetch(store, tokens)  # It checks the bytes.
            assert sum(prune.result().chunks for prune in prunes) >= 2
        engine.save(store, tokens)
        assert engine.fetch(store, tokens) == 32
        assert set(store.stats().faults) <= {"missing"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs an age or a size"),
        (["--max-age", "soon"], "not a duration"),
        (["--max-age", "-1"], "zero or more"),
        (["--max-age", "nan"], "zero or more"),
        (["--max-size", "500"], "needs a unit"),
        (["--max-size", "0", "--pool", "off"], "prune needs one"),
        (["--max-size", "0", "--pool", "valkey://:hush@127.0.0.1"], "evicts by itself"),
    ],
)
def test_a_mistake_is_one_line_and_removes_nothing(aged, kvkeep, flags, cause):
    status, out, err = kvkeep("prune", "--pool", aged.url, *flags)
    assert (status, out, err.count("\n"), cause in err, "hush" in err) == (2, "", 1, True, False)
    assert len(aged.paths()) == 6


@pytest.mark.slow
def test_a_refusal_of_the_service_is_one_line(s3, kvkeep):
    s3.fault = lambda method, head: "denied" if b"list-type" in head else None
    status, _, err = kvkeep("prune", "--pool", s3.url, "--max-age", "1d")
    assert (status, err.count("\n"), "s3:ListBucket" in err) == (2, 1, True)


@pytest.mark.slow
def test_bench_measures_the_pool_and_leaves_nothing(object_pool, kvkeep, monkeypatch, tmp_path):
    monkeypatch.setattr("kvkeep.bench.hop._MOST_ROUNDS", 2)
    flags = "--size", "3MiB", "--geometry", "smollm2-135m", "--disk", "off", "--json"
    status, out, err = kvkeep("bench", "--pool", object_pool.url, *flags)
    assert status == 0, err
    hops = {hop["name"]: hop for hop in json.loads(out)["results"]}
    assert all(hops[name]["share"] > 0 and hops[name]["target"] == 0.8 for name in ("pool_write", "pool_read"))
    if object_pool.url.startswith("s3"):
        written, deleted = ({at for sent, at in object_pool.requests if sent == method} for method in ("PUT", "DELETE"))
        assert written == deleted != set()
    else:
        assert not list(tmp_path.iterdir())

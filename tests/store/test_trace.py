"""The `trace` setting."""

import gzip
import json
import stat
import subprocess
import sys

import pytest

from kvkeep import Lease, SettingsError, Span, Store
from kvkeep.planner import Trace, replay
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import eventually

LINE = b'{"timestamp": 0, "input_length": 512, "output_length": %d, "hash_ids": [0]}\n'
SETTINGS = {"ram": "1MiB", "disk": "off", "chunk_tokens": 16}


def read(path, *arguments):
    with Trace(path, *arguments) as trace:
        return list(trace)


def look_up(path, *prompts):
    with Store(trace=path, **SETTINGS) as store:
        for tokens in prompts:
            store.lookup(Engine(FULL).keys(tokens))


def test_a_request_is_one_line_however_many_calls_it_makes(tmp_path):
    engine, first, path = Engine(FULL), sequence(40), tmp_path / "new" / "trace.jsonl"
    with Store(trace=path, **SETTINGS) as store:
        keys = engine.keys(first)
        for _ in range(2):  # The same keys go on to the next turn.
            store.lookup(keys)
            store.lookup(keys)
            keys.extend(sequence(12, 1))
            store.save(keys.fork(), [Span(0, 0, range(len(keys) // 4))], fence=engine.device.fence(), lease=Lease())
        store.lookup(engine.keys(first, salt="another tenant"))
        assert store.flush()
        lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(line["input_length"], line["hash_ids"], line["store"].get("reply_ids")) for line in lines] == [
        (40, [*range(10)], [10, 11, 12]),
        (52, [*range(13)], [13, 14, 15]),
        (40, [*range(16, 26)], None),
    ]
    assert list(lines[0]) == ["timestamp", "input_length", "output_length", "hash_ids", "block_tokens", "store"]
    assert replay(read(path), [1000], ["lru"])[0].hits == 12
    assert read(path, 16) == [[3, 7], [3, 7, 11], [19, 23]]
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}


def test_a_line_is_written_once_its_keys_are_dropped_and_a_later_save_makes_its_own(tmp_path):
    engine, path = Engine(FULL), tmp_path / "trace"
    with Store(trace=path, **SETTINGS) as store:
        store.lookup(engine.keys(sequence(8)))
        eventually(lambda: path.read_text().endswith("}\n"))
        store.lookup(keys := engine.keys(sequence(8, 1)))
        store.flush()
        keys.extend(sequence(4))
        store.save(keys, [Span(0, 0, range(3))], fence=engine.device.fence(), lease=Lease())
    with Trace(path) as trace:
        assert [(request, request.details.reply_ids) for request in trace][1:] == [([2, 3], []), ([], [2, 3, 4])]
        assert trace.requests == 2


@pytest.mark.parametrize("name", ["trace.jsonl", "trace.jsonl.gz"])
def test_a_later_run_keeps_the_numbers_and_a_new_trace_starts_afresh(tmp_path, name):
    path = tmp_path / name
    look_up(path, sequence(8))
    look_up(path, sequence(8, 1), sequence(8))
    assert read(path) == [[0, 1], [2, 3], [0, 1]]
    (tmp_path / f"{name}.ids").unlink()
    look_up(path, sequence(8, 2))
    assert min(read(path)[-1]) > 3
    path.unlink()
    look_up(path, sequence(8, 1))
    assert read(path) == [[0, 1]]


@pytest.mark.slow
def test_processes_share_one_trace(tmp_path):
    code = (
        "import sys; from tests.store.test_trace import *;"
        "look_up(sys.argv[1], *(sequence(16, seed) for seed in range(300)))"
    )
    runs = [subprocess.Popen([sys.executable, "-c", code, tmp_path / "trace"]) for _ in range(3)]
    assert [run.wait() for run in runs] == [0] * 3
    (outcome,) = replay(read(tmp_path / "trace"), [100_000], ["lru"])
    assert (outcome.requested, outcome.hits) == (3 * 1200, 2 * 900)


def test_a_file_that_is_no_trace_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path, cause in ((tmp_path / "notes", "not a trace"), (tmp_path, "directory")):
        with pytest.raises(SettingsError, match=f"trace: .*{cause}"):
            Store(trace=path, **SETTINGS)
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("backup.tar.gz", gzip.compress(b"mine")),
        ("plain.gz", LINE % 0),
        ("packed.jsonl", gzip.compress(LINE % 0)),
        ("public.jsonl", LINE % 500),
    ],
    ids=["archive", "not gzipped", "gzipped", "from elsewhere"],
)
def test_nothing_is_added_to_a_file_that_it_would_spoil(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SettingsError, match="not a trace"):
        Store(trace=tmp_path / name, **SETTINGS)


def test_a_trace_that_cannot_be_written_costs_one_warning_and_no_hit(tmp_path, caplog):
    engine, path = Engine(FULL), tmp_path / "trace"
    with Store(trace=path, **SETTINGS) as store:
        path.unlink()
        path.mkdir()
        engine.save(store, sequence(33))
        assert engine.fetch(store, sequence(33)) == 32
    assert caplog.text.count("is missing requests") == 1

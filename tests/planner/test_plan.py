import itertools
import json

import pytest

from benchmarks import traffic
from kvkeep.planner import replay
from tests.support.commands import command

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def kvkeep(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    rows = [{"input_length": 1030, "hash_ids": [first, first + 1, 99]} for first in (0, 2, 4, 0, 2, 4)]
    (tmp_path / "[red] $x$.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    run = command(monkeypatch, capsys)
    return lambda *arguments: run("plan", "[red] $x$.jsonl", *arguments)


def test_optimal_matches_a_search_of_the_future():
    requests, cache, hits = traffic.shifting(160), {}, 0
    for now, chain in enumerate(requests):
        hits += len(list(itertools.takewhile(cache.__contains__, chain)))
        for depth, block in enumerate(chain):
            cache[block] = next((at for at in range(now + 1, 160) if block in requests[at]), 160), depth
        cache = dict(sorted(cache.items(), key=lambda item: item[1])[:60])
    assert replay(requests, [60], ["optimal"])[0].hits == hits > 0


def test_json_and_table(kvkeep):
    status, out, err = kvkeep("--blocks", "2, 6", "--policy", "LRU,optimal", "--json")
    results = [(row["policy"], row["blocks"], row["tokens_saved"]) for row in json.loads(out)["results"]]
    assert (status, err) == (0, "")
    assert results == [("lru", 2, 0), ("lru", 6, 3072), ("optimal", 2, 1024), ("optimal", 6, 3072)]
    assert kvkeep("--blocks", "6", "--policy", "adaptive")[1].split()[-4:] == ["6", "adaptive", "50.00%", "3,072"]


@pytest.mark.slow
def test_sizes_in_bytes_and_a_plot(kvkeep, tmp_path):
    status, out, _ = kvkeep("--model", ".", "--sizes", "1GiB", "--policy", "lru", "--json", "--plot", "rates.png")
    (result,) = json.loads(out)["results"]
    assert (status, result["blocks"], result["bytes"], result["hit_rate"]) == (0, 16, 1 << 30, 0.5)
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")
    assert "one block of this model takes 64" in kvkeep("--model", ".", "--sizes", "2MiB")[2]


@pytest.mark.slow
def test_recurrent_states_take_their_share_of_the_room(kvkeep, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_next", "num_hidden_layers": 4}))
    report = json.loads(kvkeep("--model", ".", "--sizes", "1GiB", "--policy", "lru", "--json")[1])
    assert report["block_bytes"] == 1 << 20 < report["state_bytes"]
    assert report["results"][0]["blocks"] == (1 << 30) // (report["block_bytes"] + report["state_bytes"])


def test_a_block_hits_only_after_the_same_prefix():
    unchained = [["a", "b", "c"], ["d", "c", "b"], ["a", "c", "b"], ["a", "c", "c"]]
    assert {outcome.hits for outcome in replay(unchained, [100])} == {3}


def test_blocks_that_leave_much_of_the_prompts_out_are_warned_of(kvkeep, tmp_path):
    (tmp_path / "[red] $x$.jsonl").write_text('{"input_length": 1000, "hash_ids": [0, 1]}')
    assert "for the 51% of the prompts' tokens that fill whole blocks" in kvkeep()[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--blocks", "0"], "is not a count"),
        (["--blocks", "8GiB"], "use --sizes"),
        (["--sizes", "8GiB"], "needs --model"),
        (["--policy", "fifo"], "not one of lru, arc, adaptive, optimal"),
        (["--block-tokens", "16"], "line 1: 1,030 tokens in blocks of 16"),
        (["--plot", "a.doc"], "must end in"),
        (["--plot", "absent/a.png"], "no folder"),
    ],
)
def test_a_mistake_is_one_line(kvkeep, arguments, cause):
    status, out, err = kvkeep(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err

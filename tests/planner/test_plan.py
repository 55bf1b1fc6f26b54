import itertools
import json

import pytest

from benchmarks import traffic
from kvkeep.planner import replay, token_bytes
from tests.support.commands import command

LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def kvkeep(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    rows = [{"input_length": 1030, "hash_ids": [first, first + 1, 99]} for first in (0, 2, 4, 0, 2, 4)]
    (tmp_path / "[red] $x$.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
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
@pytest.mark.parametrize(
    ("config", "dtype", "size"),
    [
        (LLAMA_8B, "fp8", 64 << 10),
        ({"model_type": "gpt2", "torch_dtype": "float32"}, None, 12 * 2 * 768 * 4),
        ({"model_type": "deepseek_v3"}, None, 61 * (512 + 64) * 2),
        ({"model_type": "qwen3_next"}, None, 12 * 2 * 2 * 256 * 2),
    ],
)
def test_the_bytes_of_a_token(tmp_path, config, dtype, size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert token_bytes(str(tmp_path / "config.json"), dtype) == size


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

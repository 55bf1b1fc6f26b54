import io
import json
import re
import subprocess
import sys
from unittest import mock

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, MptConfig

from kvkeep.cli.tokenizing import tokenize
from tests.support.faults import ROOT
from tests.support.models import WORDS, generate, tiny


def test_it_streams_a_greedy_answer_and_the_next_run_reuses_the_file(kvkeep, folder):
    tokenizer, model = AutoTokenizer.from_pretrained("model"), AutoModelForCausalLM.from_pretrained("model")
    ids = tokenizer(f"{WORDS} w9", return_tensors="pt").input_ids
    expected = tokenizer.decode(generate(model, ids, new=5, repetition_penalty=1.0).sequences[0, 71:])
    options = ["--file", "text", "--max-new-tokens", "5", "--device", "cpu"]

    code, out, err = kvkeep("run", "model", "w9", *options)
    assert (code, out) == (0, f"{expected}\n")
    assert re.fullmatch(r"Reused 0 of 71 tokens; first token in \d+\.\d\d s\.", err.splitlines()[-1])

    code, out, err = kvkeep("run", "model", "w9", *options, "--json")
    result = json.loads(out)
    assert result.pop("ttft_s") > 0
    assert result == {
        "text": expected,
        "prompt_tokens": 71,
        "cached_tokens": 64,
        "tier": "disk",
        "reason": None,
        "miss": None,
    }
    assert err.splitlines()[-1].startswith("Reused 64 of 71 tokens from disk;")


def test_the_chat_template_is_used(kvkeep, folder):
    template = "w5 w6 {{ messages[0]['content'] }}{% if add_generation_prompt %} w7{% endif %}"
    (folder / "model" / "chat_template.jinja").write_text(template)
    assert json.loads(kvkeep("run", "model", "w9", "--json", "--max-new-tokens", "1")[1])["prompt_tokens"] == 4


def test_the_answer_stops_at_the_end_of_the_context(kvkeep):
    assert len(kvkeep("run", "model", "w9 " * 125)[1].split()) == 3


def test_a_long_prefill_shows_progress_on_standard_error(kvkeep, monkeypatch):
    monkeypatch.setattr("kvkeep.cli.console._QUIET_SECONDS", 0)
    monkeypatch.setattr("kvkeep.cli.console._LINE_SECONDS", 0)
    _, out, err = kvkeep("run", "model", WORDS, "--max-new-tokens", "3")
    assert re.findall(r"Reading tokens: (\d+) of 70", err) == ["23", "47", "70"]
    assert "Reading" not in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["model", "w9", "--file", "[bold]gone.txt"], "cannot read [bold]gone.txt: No such file"),
        (["model", "w9", "--file", "model"], "Is a directory"),
        (["./gone", "w9"], "there is no model folder"),
        ([".", "w9"], "cannot load the model"),
        (["not a name!", "w9"], "cannot load the model not a name!"),
        (
            ["model", "w9", "--file", "text", "--file", "text"],
            "the prompt has 141 tokens, and the context of model holds 128",
        ),
        (["model", " "], "the prompt is empty"),
        (["model"], "Missing argument"),
        (["model", "w9", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["model", "w9", "--dtype", "int3"], "--dtype"),
        (["model", "w9", "--device", "abacus"], "--device"),
        (["model", "w9", "--ram", "8"], "ram: '8' needs a unit"),
        (["model", "w9", "--disk", "text"], "is not a folder"),
        (["model", "w9", "--chunk-tokens", "20"], "chunk_tokens"),
        (["model", "w9", "--disksize", "1G"], "--disk-size"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(kvkeep, arguments, cause):
    code, out, err = kvkeep("run", *arguments)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("chat template fails", lambda model: (model / "chat_template.jinja").write_text("{{ raise_exception('x') }}")),
        ("token 'w72', which the model", lambda model: tiny(vocab_size=50).save_pretrained(model)),
        ("context of model holds 64", lambda model: MptConfig(max_seq_len=64).save_pretrained(model)),
    ],
)
def test_a_model_that_cannot_take_the_prompt_gets_one_line(kvkeep, folder, cause, spoil):
    spoil(folder / "model")
    code, out, err = kvkeep("run", "model", WORDS)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_an_answer_that_cannot_be_written_gets_one_line(kvkeep, monkeypatch, options):
    with io.TextIOWrapper(io.FileIO("/dev/full", "w"), write_through=True) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        code, _, err = kvkeep("run", "model", "w9", "--max-new-tokens", "3", *options)
    assert (code, err) == (2, "kvkeep: cannot write the answer: No space left on device\n")


@pytest.mark.slow
def test_a_model_that_the_hub_does_not_have(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run(
        [sys.executable, "-m", "kvkeep", "run", "no/such-model", "Hi"], capture_output=True, text=True
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "cannot load the model no/such-model" in done.stderr


@pytest.mark.slow
def test_the_demo_skips_the_prefill():
    out = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], text=True)
    reused, total = (int(n.replace(",", "")) for n in re.search(r"reused ([\d,]+) of ([\d,]+) tokens", out).groups())
    assert total - 48 < reused < total
    assert total > 3000


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ([1 << 20], "more tokens than the model's context holds, which is 128"),
        ([9 << 20, 9 << 20], "over 16,777,216 characters"),
    ],
)
@pytest.mark.slow
def test_files_far_beyond_the_context_are_refused_before_torch_is_imported(folder, sizes, cause):
    arguments = ["kvkeep", "run", str(folder / "model"), "w9"]
    for index, size in enumerate(sizes):
        (folder / f"{index}").write_text("w10 " * (size // 4))
        arguments += ["--file", str(folder / f"{index}")]
    code = f"import sys; sys.modules['torch'] = None; sys.argv = {arguments}; from kvkeep.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


def test_a_long_text_is_tokenised_whole_only_if_it_may_fit(folder):
    tokenizer, text = AutoTokenizer.from_pretrained(folder / "model"), "w100 w7 " * 20_000
    assert tokenize(tokenizer, text, context=40_000) == [100, 7] * 20_000
    spy = mock.Mock(wraps=tokenizer)
    with pytest.raises(ValueError, match="context holds, which is 128"):
        tokenize(spy, text, context=128)
    assert [len(call.args[0]) for call in spy.mock_calls] == [1 << 16]

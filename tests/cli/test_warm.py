"""`kvkeep warm` with a local model."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvkeep import attach
from tests.support.commands import openai_line, results, standard_input, write_lines
from tests.support.models import WORDS, assert_as_cold, generate, tiny

TOKENS = list(range(3, 73))
"""Those of `WORDS`."""


def reused_by_batch(kvkeep, folder, *lines, options=()):
    code, out, _ = kvkeep("batch", "model", write_lines(folder, *lines), "--max-new-tokens", "1", *options)
    assert code == 0
    return [result["cached_tokens"] for result in results(out)]


def reused_by_run(kvkeep, *arguments):
    return json.loads(kvkeep("run", "model", *arguments, "--max-new-tokens", "1", "--json")[1])["cached_tokens"]


def test_run_and_batch_hit_what_was_warmed_and_a_second_time_reuses_it(kvkeep, folder, monkeypatch):
    monkeypatch.setattr("kvkeep.cli.console._QUIET_SECONDS", 0)
    monkeypatch.setattr("kvkeep.cli.console._LINE_SECONDS", 0)
    salted = openai_line("a", prompt=TOKENS[:40], cache_salt="a", response_format={"type": "json_object"})
    name = write_lines(folder, {"prompt": WORDS}, salted)
    for cached in (0, 64 + 32):
        code, out, err = kvkeep("warm", "model", name, "--json")
        counts = {"warmed": 2, "failed": 0, "prompt_tokens": 110, "cached_tokens": cached, "evicted_chunks": 0}
        assert (code, json.loads(out)) == (0, counts)
        assert re.search(rf"Warmed 2 of 2 prompts in .* 110 tokens, of which {cached} were reused", err)
        assert cached or "Tokens for attach: 23 of 110" in err
        assert "Tokens for Engine: 110 of 110" in err
    asks = [{"prompt": f"{WORDS} w9", "salt": salt} for salt in ("", "a", "b")]
    assert reused_by_batch(kvkeep, folder, *asks) == [64, 32, 0]
    assert reused_by_run(kvkeep, f"{WORDS} w9") == 64


@pytest.mark.parametrize(("reader", "reused"), [("attach", (64, [0])), ("Engine", (0, [64]))])
def test_a_text_file_is_warmed_as_run_puts_it_for_one_front(kvkeep, folder, reader, reused):
    (folder / "model" / "chat_template.jinja").write_text("w5 {{ messages[0].content }} w7")
    assert kvkeep("warm", "model", "--file", "text", "--for", reader)[0] == 0
    chat = {"messages": [{"role": "user", "content": f"{WORDS} w9"}]}
    assert (reused_by_run(kvkeep, "w9", "--file", "text"), reused_by_batch(kvkeep, folder, chat)) == reused


def test_a_warmed_folder_hits_exactly_after_it_is_copied(kvkeep, folder):
    with standard_input(lambda pipe: [pipe.write(json.dumps({"prompt": WORDS}))]):
        assert kvkeep("warm", "model", "-", "--disk", "built", "--for", "attach")[0] == 0
    shutil.copytree("built", "shipped", copy_function=shutil.copyfile)
    shutil.copytree("model", "elsewhere")
    shutil.rmtree("built")
    model, ids = AutoModelForCausalLM.from_pretrained("elsewhere"), torch.tensor([[*TOKENS, 9]])
    cold = generate(model, ids)
    with attach(model, disk="shipped", ram="16MiB"):
        assert_as_cold(out := generate(model, ids), cold)
    assert out.prefilled == 71 - 64


@pytest.mark.parametrize("reader", ["all", "attach"])
def test_a_prompt_that_is_not_kept_is_named_and_loses_no_other(kvkeep, folder, reader):
    model = AutoModelForCausalLM.from_pretrained("model")
    model.model.embed_tokens.weight.data[1] = torch.nan
    model.save_pretrained("model")
    bad = {
        "not JSON": "{",
        "128 tokens": {"prompt": "w3 " * 128},
        "token -1": openai_line("a", prompt=[5, -1]),
        "not to be kept": {"prompt": "w3", "hints": {"save": False}},
        "(NaN|not_finite)": {"prompt": f"w1 {WORDS}"},
    }
    code, _, err = kvkeep("warm", "model", write_lines(folder, *bad.values(), {"prompt": WORDS}), "--for", reader)
    assert (code, "Warmed 1 of 6 prompts" in err) == (2, True)
    for number, cause in enumerate(bad, 1):
        assert len(re.findall(f"line {number}: .*{cause}", err)) == 1
    assert reused_by_run(kvkeep, WORDS) == 64


def test_a_disk_that_is_too_small_is_warned_of(kvkeep, folder):
    tiny(max_position_embeddings=128, head_dim=256).save_pretrained("model")
    name = write_lines(folder, *({"prompt": WORDS, "salt": salt} for salt in "abc"))
    _, _, err = kvkeep("warm", "model", name, "--disk-size", "2MiB", "--for", "attach")
    assert re.search(r"evicted \d+ chunks.* raise --disk-size", err)


def test_a_pool_that_is_down_fails_the_prompt(kvkeep, folder, closed_port):
    options = "--disk", "off", "--pool", f"valkey://127.0.0.1:{closed_port}"
    code, _, err = kvkeep("warm", "model", "--file", "text", *options)
    assert (code, "not all of it was kept" in err) == (2, True)


@pytest.mark.parametrize("reader", ["attach", "engine"])
def test_a_model_that_cannot_be_cached_is_a_mistake(kvkeep, reader):
    tiny("gemma3_text", use_bidirectional_attention=True).save_pretrained("model")
    code, _, err = kvkeep("warm", "model", "--file", "text", "--for", reader)
    assert code == 2
    assert re.match("kvkeep: cannot cache model: .*not causal", err.splitlines()[-1])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a file of prompts"),
        (["gone"], "cannot read gone"),
        (["text"], "text has no usable request; line 1: it is not JSON"),
        (["--file", "text", "--file", "text"], "the prompt has 140 tokens"),
        (["--file", "text", "--disk", "off"], "nothing would outlive this command"),
        (["--file", "text", "--for", "vllm"], "--for"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(kvkeep, arguments, cause):
    code, out, err = kvkeep("warm", "model", *arguments)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err

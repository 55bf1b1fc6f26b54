import json
import queue
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvkeep.cli.batch.requests import parse_request
from tests.support.commands import openai_line, results, standard_input, write_lines
from tests.support.models import WORDS
from tests.support.serving import alone


def test_it_answers_prompts_and_messages_in_order_and_the_next_run_reuses_them(kvkeep, folder, monkeypatch):
    monkeypatch.setattr("kvkeep.cli.console._QUIET_SECONDS", 0)
    monkeypatch.setattr("kvkeep.cli.console._LINE_SECONDS", 0)
    template = "w5 {{ messages[0]['content'] }}{% if add_generation_prompt %} w7{% endif %}"
    (folder / "model" / "chat_template.jinja").write_text(template)
    chat = {"messages": [{"role": "user", "content": "w9"}], "max_new_tokens": 1}
    name = write_lines(folder, {"id": "long", "prompt": WORDS}, "", chat)
    arguments = "batch", "model", name, "--max-new-tokens", "3"
    model = AutoModelForCausalLM.from_pretrained("model")
    model.generation_config.repetition_penalty = 1.0
    texts = [" ".join(f"w{t}" for t in alone(model, *ask)[0]) for ask in ((list(range(3, 73)), 3), ([5, 9, 7], 1))]
    for cached in (0, 64):
        code, out, err = kvkeep(*arguments)
        assert code == 0
        assert [list(result.values()) for result in results(out)] == [
            [1, "long", texts[0], 70, cached, None if cached else "new", 3, "length"],
            [3, None, texts[1], 3, 0, None, 1, "length"],
        ]
        assert "Requests: 1 of 2" in err
        assert re.search(rf"Answered 2 of 2 requests in .* reused {cached} of 73 prompt tokens", err)


def test_a_bad_line_is_reported_by_number_and_loses_no_other(kvkeep, folder):
    name = write_lines(
        folder,
        {"prompt": "w3"},
        '{"prompt": [bold]',
        {"id": 7, "prompt": "w3 " * 128},
        {"prompt": WORDS},
        {"messages": [{"role": "user", "content": "w9"}]},
        {"prompt": " "},
        {"prompt": "w4", "[red]": 1},
    )
    code, out, err = kvkeep("batch", "model", name, "--max-new-tokens", "2", "--device-size", "12KiB")
    assert (code, ["text" in result for result in results(out)]) == (2, [True] + [False] * 5 + [True])
    assert results(out)[2]["id"] == 7
    causes = {2: "not JSON", 3: "context holds 128", 4: "raise device_size to 30KiB", 5: "no chat template", 6: "token"}
    for number, cause in causes.items():
        assert cause in results(out)[number - 1]["error"]
        assert re.search(f"line {number}: .*{cause}", err)
    assert "line 7: ignoring '[red]'" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["model", "[bold]gone"], "cannot read [bold]gone: No such file"),
        (["model", "text"], "text has no usable request; line 1: it is not JSON"),
        (["./gone", "requests.jsonl"], "there is no model folder"),
        (["model", "requests.jsonl", "--device-size", "8"], "device_size: '8' needs a unit"),
        (["model", "requests.jsonl", "--kv-dtype", "int3"], "kv_dtype: 'int3'"),
        (["model", "requests.jsonl", "--ram", "8"], "ram: '8' needs a unit"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(kvkeep, folder, arguments, cause):
    write_lines(folder, {"prompt": "w3"})
    code, out, err = kvkeep("batch", *arguments)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_each_line_has_its_own_sampling_stop_strings_salt_and_hints(kvkeep, folder):
    def run(*lines):
        code, out, _ = kvkeep("batch", "model", write_lines(folder, *lines), "--max-new-tokens", "6")
        assert code == 0
        return results(out)

    hot, other = {"prompt": "w3 w4", "temperature": 2}, WORDS.replace("w3 ", "w99 ")
    greedy, seven, again, eight, narrow, *_ = run(
        {"prompt": "w3 w4"},
        *(hot | {"seed": seed} for seed in (7, 7, 8)),
        hot | {"top_k": 1},
        {"prompt": WORDS, "salt": "a"},
        {"prompt": other, "hints": {"save": False}},
    )
    assert (again["text"], narrow["text"]) == (seven["text"], greedy["text"])
    assert len({greedy["text"], seven["text"], eight["text"]}) == 3

    words = seven["text"].split()
    across_tokens = f"{words[2][1:]} {words[3][:2]}"
    stopped, *others = run(
        hot | {"seed": 7, "stop": ["never", across_tokens]},
        *({"prompt": WORDS, "salt": salt} for salt in ("a", "b", "")),
        {"prompt": other},
    )
    assert (stopped["text"], stopped["new_tokens"], stopped["finish_reason"]) == (f"{words[0]} {words[1]} w", 4, "stop")
    assert [result["cached_tokens"] for result in others] == [64, 0, 0, 0]


def test_a_pipe_gets_each_answer_before_it_sends_the_next_line(kvkeep, monkeypatch):
    answers = queue.Queue()
    monkeypatch.setattr("kvkeep.cli.batch.command.write", answers.put)

    def talk(pipe):
        for line in ({"id": "a", "prompt": "w3"}, openai_line("b", prompt="w4")):
            print(json.dumps(line), file=pipe, flush=True)
            yield json.loads(answers.get(timeout=120))

    with standard_input(talk) as heard:
        code, _, err = kvkeep("batch", "model", "-", "--max-new-tokens", "2")
    assert (code, heard[0]["id"], heard[1]["custom_id"]) == (0, "a", "b")
    assert "Answered 2 of 2" in err


@pytest.mark.parametrize("behind", [{"prompt": "w3", "max_new_tokens": 1}, {"prompt": 5}])
def test_few_lines_are_held_behind_a_slow_one(kvkeep, folder, monkeypatch, behind):
    parsed, held = [], []
    monkeypatch.setattr("kvkeep.cli.batch.loop._MAX_HELD", 4)
    monkeypatch.setattr("kvkeep.cli.batch.command.parse_request", lambda line: parsed.append(0) or parse_request(line))
    monkeypatch.setattr("kvkeep.cli.batch.command.write", lambda _: held.append(len(parsed) - len(held)))
    name = write_lines(folder, {"prompt": "w4", "max_new_tokens": 20, "ignore_eos": True}, *[behind] * 20)
    kvkeep("batch", "model", name, "--max-batch-size", "2")
    assert (len(held), max(held)) == (21, 8)


def test_a_request_that_meets_nan_fails_alone(kvkeep, folder):
    model = AutoModelForCausalLM.from_pretrained("model")
    model.model.embed_tokens.weight.data[1] = torch.nan
    model.save_pretrained("model")
    name = write_lines(folder, {"prompt": "w5 w1"}, {"prompt": "w5 w6"}, openai_line("a", prompt="w1 w7"))
    code, out, err = kvkeep("batch", "model", name, "--max-new-tokens", "2")
    lines = {result.get("line"): result for result in results(out)}
    assert (code, lines[2]["new_tokens"], lines[None]["response"]["status_code"]) == (2, 2, 500)
    assert "NaN" in lines[1]["error"]
    assert re.search("line 3: .*NaN", err)

"""`kvkeep batch` in OpenAI's format."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.commands import openai_line, results, write_lines
from tests.support.models import WORDS, generate
from tests.support.serving import alone

CHAT = [{"role": "user", "content": "w9"}]


@pytest.fixture
def model(kvkeep):
    model = AutoModelForCausalLM.from_pretrained("model")
    model.generation_config.repetition_penalty = 1.0
    return model


@pytest.fixture
def ask(kvkeep, folder):
    """From bodies by their ids to the lines of output by theirs. The bodies are greedy and short unless they differ."""
    template = "w5 {% if tools %}w6 {% endif %}{{ messages[0].content }}{% if add_generation_prompt %} w7{% endif %}"
    (folder / "model" / "chat_template.jinja").write_text(template)

    def run(status=0, **bodies):
        lines = [openai_line(name, **{"temperature": 0, "max_tokens": 4, **body}) for name, body in bodies.items()]
        code, out, err = kvkeep("batch", "model", write_lines(folder, *lines))
        assert (code, "ignoring" in err) == (status, False)
        return {line["custom_id"]: line for line in results(out)}

    return run


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def body(line):
    return line["response"]["body"]


def texts(line):
    return [choice["text"] for choice in body(line)["choices"]]


def test_chats_and_completions_are_answered_as_they_end(ask, model):
    tools = [{"type": "function", "function": {"name": "f"}}]
    lines = ask(
        chat={"messages": CHAT, "max_completion_tokens": 6, "stream": False, "stop": None, "user": "u"},
        text={"prompt": "w3 w4"},
        tools={"messages": CHAT, "tools": tools, "add_generation_prompt": False},
        several={"prompt": [[3, 4], "w8"], "n": 2},
    )
    assert list(lines) == ["text", "tools", "several", "chat"]
    chat = lines["chat"]
    assert (chat["error"], chat["response"]["status_code"], body(chat)["object"]) == (None, 200, "chat.completion")
    message = {"role": "assistant", "content": words(alone(model, [5, 9, 7], 6)[0])}
    assert body(chat)["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}]
    assert body(lines["tools"])["choices"][0]["message"]["content"] == words(alone(model, [5, 6, 9], 4)[0])
    first, second = (words(alone(model, prompt, 4)[0]) for prompt in ([3, 4], [8]))
    assert (texts(lines["text"]), texts(lines["several"])) == ([first], [first, first, second, second])
    usage = {"prompt_tokens": 3, "completion_tokens": 16, "total_tokens": 19}
    assert body(lines["several"])["usage"] == usage | {"prompt_tokens_details": {"cached_tokens": 0}}


def test_log_probabilities_are_the_models_own(ask, model):
    lines = ask(
        chat={"messages": CHAT, "logprobs": True, "top_logprobs": 2},
        text={"prompt": "w5 w9 w7", "logprobs": 2, "logit_bias": {"0": -100}},
    )
    tokens, logprobs = alone(model, [5, 9, 7], 4)
    top = model(torch.tensor([[5, 9, 7]])).logits[0, -1].log_softmax(-1).topk(2)
    likeliest = pytest.approx(dict(zip(words(top.indices).split(), top.values.tolist(), strict=True)), abs=2e-4)
    chat, text = (body(lines[name])["choices"][0]["logprobs"] for name in ("chat", "text"))
    assert [place["token"] for place in chat["content"]] == text["tokens"] == words(tokens).split()
    assert [place["logprob"] for place in chat["content"]] == pytest.approx(logprobs, abs=2e-4)
    assert text["token_logprobs"] == pytest.approx(logprobs, abs=2e-4)
    assert {other["token"]: other["logprob"] for other in chat["content"][0]["top_logprobs"]} == likeliest
    assert text["top_logprobs"][0] == likeliest


def test_sampling_penalties_and_stops(ask, model):
    tokens = alone(model, [3, 4], 4)[0]
    pushed = {"prompt": "w3 w4", "logit_bias": {"10": 100, "11": 100, "12": 100}, "max_tokens": 12}
    lines = ask(
        samples={"prompt": "w3 w4", "temperature": None, "seed": 7, "n": 2},
        next_seed={"prompt": "w3 w4", "temperature": 1, "seed": 8},
        min_p={"prompt": "w3 w4", "temperature": 5, "extra_body": {"min_p": 1}},
        repetition=pushed | {"repetition_penalty": 3},
        penalties=pushed | {"frequency_penalty": 2, "presence_penalty": 1},
        stop={"prompt": "w3 w4", "stop": f" w{tokens[2]}", "include_stop_str_in_output": True},
        stop_token={"prompt": "w3 w4", "stop_token_ids": [tokens[2]]},
    )
    samples = texts(lines["samples"])
    assert samples[0] != samples[1] == texts(lines["next_seed"])[0]
    assert texts(lines["min_p"]) == [words(tokens)]
    bias = [[[token], 100.0] for token in (10, 11, 12)]
    repeated = generate(model, torch.tensor([[3, 4]]), 12, sequence_bias=bias, repetition_penalty=3.0)
    assert texts(lines["repetition"]) == [words(repeated.sequences[0, 2:])]
    penalised = []
    for _ in range(12):
        logits = model(torch.tensor([[3, 4, *penalised]])).logits[0, -1].tolist()
        penalised.append(max((10, 11, 12), key=lambda t: logits[t] - 2 * penalised.count(t) - (t in penalised)))
    assert texts(lines["penalties"]) == [words(penalised)]
    assert (texts(lines["stop"]), texts(lines["stop_token"])) == ([words(tokens[:3])], [words(tokens[:2])])


def test_salts_and_hints_are_spelt_as_for_vllm(ask):
    unsaved = {"prompt": WORDS, "kv_transfer_params": {"kvkeep": {"save": False}}}
    ask(a={"prompt": WORDS, "cache_salt": "a"}, none=unsaved)
    lines = ask(a={"prompt": WORDS, "cache_salt": "a"}, b={"prompt": WORDS, "cache_salt": "b"}, none=unsaved)
    cached = {name: body(line)["usage"]["prompt_tokens_details"]["cached_tokens"] for name, line in lines.items()}
    assert cached == {"a": 64, "b": 0, "none": 0}


def test_a_refused_request_gets_an_error_under_its_id(ask):
    lines = ask(
        status=2,
        token={"prompt": [[3], [999]]},
        bias={"prompt": "w3", "logit_bias": {"999": 1}},
        long={"prompt": "w3 " * 100_000},
        fine={"prompt": "w3"},
    )
    assert body(lines.pop("fine"))["usage"]["completion_tokens"] == 4
    for line, cause in zip(lines.values(), ("token 999", "logit_bias: token 999", "300,000 characters"), strict=True):
        assert (line["response"]["status_code"], body(line), line["error"]["code"]) == (400, None, "invalid_request")
        assert cause in line["error"]["message"]

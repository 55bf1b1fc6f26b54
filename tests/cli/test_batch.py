import json
import re
import tracemalloc
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from kvkeep.cli.console import MistakeError
from kvkeep.cli.inputs import MAX_LINE, BatchRequest, read_requests
from tests.support.models import WORDS
from tests.support.serving import alone


def write(folder, *lines):
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    (folder / "requests.jsonl").write_text(text)
    return "requests.jsonl"


def results(out):
    return [json.loads(line) for line in out.splitlines()]


def test_it_answers_prompts_and_messages_in_order_and_the_next_run_reuses_them(kvkeep, folder, monkeypatch):
    monkeypatch.setattr("kvkeep.cli.console._QUIET_SECONDS", 0)
    monkeypatch.setattr("kvkeep.cli.console._LINE_SECONDS", 0)
    template = "w5 {{ messages[0]['content'] }}{% if add_generation_prompt %} w7{% endif %}"
    (folder / "model" / "chat_template.jinja").write_text(template)
    chat = {"messages": [{"role": "user", "content": "w9"}], "max_new_tokens": 1}
    arguments = "batch", "model", write(folder, {"id": "long", "prompt": WORDS}, "", chat), "--max-new-tokens", "3"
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
    name = write(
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
    write(folder, {"prompt": "w3"})
    code, out, err = kvkeep("batch", *arguments)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_read_as_people_save_them(tmp_path, encoding, newline):
    text = newline.join(['{"prompt": "caf\u00e9\u2028"}', " ", "", '\ufeff{"prompt": "b", "max_new_tokens": 4.0}', ""])
    (tmp_path / "file").write_bytes(text.encode(encoding))
    expected = [
        (1, None, BatchRequest(prompt="caf\u00e9\u2028")),
        (4, None, BatchRequest(prompt="b", max_new_tokens=4)),
    ]
    assert read_requests(tmp_path / "file") == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid Unicode"),
        (b'["a"]', "not one JSON object"),
        (b"[" * 100_000, "too deeply nested"),
        (b'{"text": "a"}', "give either prompt or messages"),
        (b'{"prompt": "a", "messages": [{"role": "user", "content": "a"}]}', "give either prompt or messages"),
        (b'{"prompt": 5}', "prompt: input should be a valid string"),
        (b'{"prompt": "a", "max_new_tokens": 0}', "max_new_tokens: input should be greater than 0"),
        (b'{"prompt": "a", "max_new_tokens": true}', "max_new_tokens: input should be a valid integer"),
        (b'{"messages": [{"content": "a"}]}', "messages.0.role: field required"),
        (b'{"messages": [{"role": "user.", "content": "a"}]}', "'user.' is not a role"),
        (b'{"messages": [{"role": "user"}]}', "a message needs content"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "only parts with text"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_wrong_with_a_line_is_named(tmp_path, line, cause):
    (tmp_path / "file").write_bytes(line + b'\n{"prompt": "fine"}')
    bad, fine = read_requests(tmp_path / "file")
    assert cause in bad.request
    assert fine.request == BatchRequest(prompt="fine")


def test_roles_parts_and_missing_ids_are_read_as_meant(tmp_path):
    (tmp_path / "file").write_text('{"id": NaN, "messages": [{"role": " User", "content": [{"text": "a"}]}]}')
    assert read_requests(tmp_path / "file") == [(1, None, BatchRequest(messages=[{"role": "user", "content": "a"}]))]


def test_an_empty_file_is_a_mistake(tmp_path):
    (tmp_path / "file").write_text("\n\n")
    with pytest.raises(MistakeError, match="has no requests"):
        read_requests(tmp_path / "file")


def test_a_line_beyond_the_limit_spoils_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("kvkeep.cli.inputs.MAX_LINE", 20)
    lines = [json.dumps({"prompt": "a" * size}) for size in (6, 7, 200, 6, 100)]
    asks = [line.request for line in read_requests(tmp_path / write(tmp_path, *lines))]
    fits, long = BatchRequest(prompt="a" * 6), "it is longer than 20 characters"
    assert asks == [fits, long, long, fits, long]


@pytest.mark.slow
def test_a_line_that_never_ends_is_refused_in_bounded_memory():
    tracemalloc.start()
    try:
        with pytest.raises(MistakeError, match="line 1 is far over 16,777,216 characters"):
            read_requests(Path("/dev/zero"))
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_LINE
    finally:
        tracemalloc.stop()

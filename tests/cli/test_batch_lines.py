"""How a file of requests is read."""

import json
import re
import tracemalloc
from pathlib import Path

import pytest

from kvkeep.cli.batch.lines import read_requests
from kvkeep.cli.batch.requests import NativeRequest, parse_request
from kvkeep.cli.console import MistakeError
from kvkeep.cli.inputs import MAX_CHARACTERS
from tests.support.commands import openai_line, write_lines


def read(path):
    return list(read_requests(path, parse_request))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_read_as_people_save_them(tmp_path, encoding, newline):
    text = newline.join(['{"prompt": "caf\u00e9\u2028"}', " ", "", '\ufeff{"prompt": "b", "max_new_tokens": 4.0}', ""])
    (tmp_path / "file").write_bytes(text.encode(encoding))
    expected = [
        (1, None, NativeRequest(prompt="caf\u00e9\u2028"), False),
        (4, None, NativeRequest(prompt="b", max_new_tokens=4), False),
    ]
    assert read(tmp_path / "file") == expected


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
        (b'{"prompt": "a", "temperature": NaN}', "temperature: input should be a finite number"),
        (b'{"prompt": "a", "stop": [""]}', "stop.0: string should have at least 1"),
        (b'{"prompt": "a", "salt": 5}', "salt: input should be a valid string"),
        (b'{"prompt": "a", "hints": {"safe": false}}', "hints: there is no hint 'safe'. The nearest is save"),
        (b'{"url": "/v1/completions", "body": {"prompt": "a"}}', "custom_id: field required"),
        (b'{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', "url: '/v1/embeddings' is not one of"),
        (b'{"custom_id": "a", "method": "GET"}', "method: 'GET' is not POST"),
        (b'{"custom_id": "a", "url": "/v1/completions", "body": "a"}', "body: it must be an object"),
        *(
            (json.dumps(openai_line("a", **body)).encode(), cause)
            for body, cause in [
                ({"prompt": ["a", 5]}, "prompt: give a text, a list of token ids"),
                ({"prompt": ["a", "b"], "n": 65}, "more than 128 choices"),
                ({"prompt": "a", "stream": True}, "stream: True is not supported"),
                ({"prompt": "a", "response_format": {"type": "json_object"}}, "response_format: .* not supported"),
                ({"prompt": "a", "extra_body": {"top_k": "x"}}, "top_k: input should be a valid integer"),
            ]
        ),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_wrong_with_a_line_is_named(tmp_path, line, cause):
    (tmp_path / "file").write_bytes(line + b'\n{"prompt": "fine"}')
    bad, fine = read(tmp_path / "file")
    assert re.search(cause, bad.request)
    assert fine.request == NativeRequest(prompt="fine")


def test_roles_parts_and_missing_ids_are_read_as_meant(tmp_path):
    (tmp_path / "file").write_text('{"id": NaN, "messages": [{"role": " User", "content": [{"text": "a"}]}]}')
    assert read(tmp_path / "file") == [(1, None, NativeRequest(messages=[{"role": "user", "content": "a"}]), False)]


def test_an_empty_file_is_a_mistake(tmp_path):
    (tmp_path / "file").write_text("\n\n")
    with pytest.raises(MistakeError, match="has no requests"):
        read(tmp_path / "file")


def test_a_line_beyond_the_limit_spoils_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("kvkeep.cli.batch.lines.MAX_CHARACTERS", 20)
    lines = [json.dumps({"prompt": "a" * size}) for size in (6, 7, 200, 6, 100)]
    asks = [line.request for line in read(tmp_path / write_lines(tmp_path, *lines))]
    fits, long = NativeRequest(prompt="a" * 6), "it is longer than 20 characters"
    assert asks == [fits, long, long, fits, long]


@pytest.mark.slow
def test_a_line_that_never_ends_is_refused_in_bounded_memory():
    tracemalloc.start()
    try:
        with pytest.raises(MistakeError, match="line 1 is far over 16,777,216 characters"):
            read(Path("/dev/zero"))
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_CHARACTERS
    finally:
        tracemalloc.stop()


def test_a_line_that_shows_no_format_takes_that_of_its_neighbours(tmp_path):
    lines = "{", openai_line("a", prompt="a"), "{", {"id": 1}, {"prompt": "a"}, "{"
    assert [line.is_openai for line in read(tmp_path / write_lines(tmp_path, *lines))] == [True] * 3 + [False] * 3


def test_a_long_file_of_something_else_is_refused_by_its_opening(tmp_path):
    (tmp_path / "file").write_text("a line of a log\n" * 1001)
    with pytest.raises(MistakeError, match="no usable request in its first 1,000 lines"):
        read(tmp_path / "file")

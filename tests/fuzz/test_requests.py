import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvkeep.cli.console import MistakeError
from kvkeep.cli.inputs import BatchRequest, read_requests
from tests.fuzz.effort import any_text, edits, fuzz, json_values

GOOD = b'{"prompt": "last"}'
SAMPLES = [
    b'{"id": [1.5], "prompt": "caf\xc3\xa9 \\u00e9", "max_new_tokens": 4}',
    b'{"messages": [{"role": "user", "content": [{"text": "a"}]}]}',
]
PIECES = st.binary(max_size=6) | st.sampled_from([b"[", b"{", b'"', b"\\ud800", b"NaN", b"1e999", b"\r", b"\n"])

messages = st.fixed_dictionaries(
    {}, optional={"role": st.just("user") | json_values, "content": json_values, "tool_calls": json_values}
)
requests = st.fixed_dictionaries(
    {},
    optional={
        "id": json_values,
        "prompt": any_text | json_values,
        "messages": st.lists(messages, max_size=2) | json_values,
        "max_new_tokens": json_values,
    },
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "requests.jsonl"


def check(lines):
    """Each line is a request that a tokenizer can take, or a complaint; either can be answered in strict JSON."""
    for line in lines:
        json.dumps([line.number, line.id], allow_nan=False)
        if isinstance(line.request, BatchRequest):
            assert bool(line.request.prompt) != bool(line.request.messages)
            assert line.request.max_new_tokens is None or line.request.max_new_tokens > 0
            json.dumps(line.request.model_dump(), ensure_ascii=False).encode()
        else:
            assert line.request.strip()


@fuzz
@given(edits(SAMPLES, PIECES) | requests.map(lambda fields: json.dumps(fields).encode()))
@example(b'{"prompt": "a", "id": {"score": [NaN, 1e999]}}')
@example(b'{"prompt": "a", "id": ' + b"[" * 800 + b"]" * 800 + b"}")
def test_a_line_spoils_only_itself(path, line):
    path.write_bytes(b"\n".join([GOOD, line, GOOD]))
    lines = read_requests(path)
    assert lines[0].request == lines[-1].request == BatchRequest(prompt="last")
    check(lines)


@fuzz
@given(edits([GOOD.decode().encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")], PIECES))
def test_any_file_gives_requests_or_one_mistake(path, data):
    path.write_bytes(data)
    try:
        lines = read_requests(path)
    except MistakeError:
        return
    assert any(isinstance(line.request, BatchRequest) for line in lines)
    check(lines)

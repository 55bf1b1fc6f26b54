import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvkeep.cli.batch.lines import read_requests
from kvkeep.cli.batch.requests import BatchRequest, ChatBody, NativeRequest, parse_request
from kvkeep.cli.console import MistakeError
from tests.fuzz.effort import any_text, edits, fuzz, json_values
from tests.support.commands import openai_line

GOOD = b'{"prompt": "last"}'
SAMPLES = [
    b'{"id": [1.5], "prompt": "caf\xc3\xa9 \\u00e9", "max_new_tokens": 4}',
    b'{"messages": [{"role": "user", "content": [{"text": "a"}]}]}',
    b'{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": [[1], "a"], "n": 2, "stop": "a"}}',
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
bodies = st.dictionaries(
    st.sampled_from(sorted({*ChatBody.model_fields, *ChatBody.other_names, "prompt", "extra_body"})),
    json_values,
    max_size=2,
)
requests |= st.builds(
    lambda needed, body: openai_line("a", **needed | body),
    st.sampled_from([{"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}]),
    bodies,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "requests.jsonl"


def check(lines):
    """Each line is a request that a tokenizer can take, or a complaint; either can be answered in strict JSON."""
    for line in lines:
        json.dumps([line.number, line.id], allow_nan=False)
        if isinstance(line.request, BatchRequest):
            assert line.request.prompts
            assert all(line.request.prompts)
            assert line.request.max_new_tokens is None or line.request.max_new_tokens > 0
            json.dumps(line.request.model_dump(exclude={"hints"}), ensure_ascii=False).encode()
        else:
            assert line.request.strip()


@fuzz
@given(edits(SAMPLES, PIECES) | requests.map(lambda fields: json.dumps(fields).encode()))
@example(b'{"prompt": "a", "id": {"score": [NaN, 1e999]}}')
@example(b'{"prompt": "a", "id": ' + b"[" * 800 + b"]" * 800 + b"}")
def test_a_line_spoils_only_itself(path, line):
    path.write_bytes(b"\n".join([GOOD, line, GOOD]))
    lines = list(read_requests(path, parse_request))
    assert lines[0].request == lines[-1].request == NativeRequest(prompt="last")
    check(lines)


@fuzz
@given(edits([GOOD.decode().encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")], PIECES))
def test_any_file_gives_requests_or_one_mistake(path, data):
    path.write_bytes(data)
    try:
        lines = list(read_requests(path, parse_request))
    except MistakeError:
        return
    assert any(isinstance(line.request, NativeRequest) for line in lines)
    check(lines)

"""`kvkeep warm --server`, against a stand-in on loopback. tests/vllm_front/test_serve.py has a real server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvkeep import Hints
from tests.support.commands import command, openai_line, write_lines

USAGE = {"usage": {"prompt_tokens": 10, "prompt_tokens_details": None}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append((self.path, self.headers["Authorization"], body))
        status, reply = self.server.answer(body)
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/moved")
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.posts, server.answer = f"http://127.0.0.1:{server.server_port}", [], lambda _: (200, USAGE)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def warm(monkeypatch, capsys, tmp_path, server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(lines, *options, url=server.url):
        return command(monkeypatch, capsys)("warm", "served", write_lines(tmp_path, *lines), "--server", url, *options)

    return run


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_each_prompt_is_sent_for_one_token_with_its_salt_and_hints(warm, server, ending, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret\r\n")
    (tmp_path / "text").write_text("A manual\n")
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    lines = [
        {"id": 1, "prompt": "a", "max_new_tokens": 9, "salt": "acme", "hints": {"keep_for": "1h"}},
        openai_line("b", messages=image, tools=[{}], max_completion_tokens=9, n=3, stream=True, salt="x"),
    ]
    code, out, err = warm(lines, "--file", "text", "--concurrency", "1", url=server.url + ending)
    assert (code, out) == (0, "")
    assert err.endswith(": 30 tokens.\n")
    hints = {"kvkeep": vars(Hints(keep_for=3600))}
    assert server.posts == [
        (path, "Bearer secret", body | {"model": "served", "max_tokens": 1})
        for path, body in [
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "A manual"}]}),
            ("/v1/completions", {"prompt": "a", "cache_salt": "acme", "kv_transfer_params": hints}),
            ("/v1/chat/completions", {"messages": image, "tools": [{}], "cache_salt": "x"}),
        ]
    ]


def test_the_first_goes_alone_and_the_rest_side_by_side_with_progress(warm, server, monkeypatch):
    monkeypatch.setattr("kvkeep.cli.console._QUIET_SECONDS", 0)
    monkeypatch.setattr("kvkeep.cli.console._LINE_SECONDS", 0)
    together, seen = threading.Barrier(3), []

    def answer(body):
        if body["prompt"] != "first" and together.wait(60) == 0:
            seen.append(body["prompt"])
        return 200, {"usage": {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 4}}}

    server.answer = answer
    code, out, err = warm([{"prompt": "first"}, *[{"prompt": "next"}] * 6], "--concurrency", "3", "--json")
    assert (code, json.loads(out)["cached_tokens"], seen) == (0, 28, ["next", "next"])
    assert "Prompts: 3 of 7" in err


def test_a_prompt_that_is_refused_loses_no_other(warm, server):
    refusal = 400, {"error": {"message": "too\x1b long"}}
    server.answer = lambda body: refusal if body["prompt"] == "b" else (200, USAGE)
    code, _, err = warm([{"prompt": "b"}, "{", openai_line("c", prompt="c", cache_salt=5), {"prompt": "a"}])
    assert (code, len(server.posts)) == (2, 2)
    for text in ("line 1: the server answers 400: too\\x1b long", "line 2: it is not", "line 3: cache_salt", "1 of 4"):
        assert text in err


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, {"error": "Unauthorized"}), "Give its key"),
        ((404, {"error": {"message": "No such model."}}), "404: No such model. Check the URL, and the name"),
        ((307, ""), "Redirects are not followed"),
        ((200, "<html>"), "does not answer as OpenAI's API does: <html>"),
    ],
)
def test_a_refusal_that_all_would_meet_ends_it_at_the_first(warm, server, answer, cause):
    server.answer = lambda _: answer
    code, _, err = warm([{"prompt": "a"}] * 9)
    assert (code, len(server.posts), len(err.splitlines())) == (2, 1, 1)
    assert cause in err


def test_a_server_that_is_down_or_silent_is_one_line(warm, server, closed_port, monkeypatch):
    url = f"http://127.0.0.1:{closed_port}"
    assert warm([{"prompt": "a"}], url=url) == (2, "", f"kvkeep: no reply from {url}: Connection refused\n")
    monkeypatch.setattr("kvkeep.cli.warm.server._REPLY_SECONDS", 0.05)
    monkeypatch.setattr(server, "handle_error", lambda *_: None)
    given_up = threading.Event()
    server.answer = lambda _: (given_up.wait(60), (200, USAGE))[1]
    outcome = warm([{"prompt": "a"}])
    given_up.set()
    assert outcome == (2, "", f"kvkeep: no reply from {server.url}: timed out\n")


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("{address}", [], "is not a server's URL"),
        ("", [], "is not a server's URL"),
        ("http://me:secret@{address}", [], "is not a server's URL"),
        ("http://{address}/a b", [], "is not a server's URL"),
        ("http://{address}", ["--api-key", "secret\nkey"], "--api-key: it has"),
        ("http://{address}", ["--disk", "kv"], "--disk is for a local model"),
        ("http://{address}", ["--kv-dtype", "fp8"], "--kv-dtype is for a local model"),
    ],
)
def test_a_mistake_sends_nothing_and_shows_no_secret(warm, server, url, options, cause):
    code, _, err = warm([{"prompt": "a"}], *options, url=url.format(address=server.url.removeprefix("http://")))
    assert (code, server.posts, len(err.splitlines()), "secret" in err) == (2, [], 1, False)
    assert cause in err

"""Send each request to one vLLM server for its prefill, and then to another for its reply. They share a pool.

    vllm serve MODEL --port 8100 --kv-transfer-config "$(kvkeep vllm-config --role kv_producer --pool valkey://host)"
    vllm serve MODEL --port 8200 --kv-transfer-config "$(kvkeep vllm-config --role kv_consumer --pool valkey://host)"
    python examples/prefill_decode_proxy.py http://127.0.0.1:8100 http://127.0.0.1:8200 --port 8000

It serves /v1/completions and /v1/chat/completions, and needs only what vLLM installs.
"""

import argparse
import contextlib

import httpx
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

ONE_TOKEN = {
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "min_tokens": 0,
    "n": 1,
    "stream": False,
    "stream_options": None,
}


def proxy(producer, consumer):
    app, client = FastAPI(), httpx.AsyncClient(timeout=600, trust_env=False, limits=httpx.Limits())

    @app.post("/v1/completions")
    @app.post("/v1/chat/completions")
    async def complete(request: Request):
        body, path = await request.json(), request.url.path
        headers = {name: value for name, value in request.headers.items() if name == "authorization"}
        with contextlib.suppress(httpx.HTTPError):  # Without the producer, the consumer does the prefill itself.
            prefill = (await client.post(producer + path, json=body | ONE_TOKEN, headers=headers)).raise_for_status()
            body["kv_transfer_params"] = prefill.json().get("kv_transfer_params")
        reply = await client.send(
            client.build_request("POST", consumer + path, json=body, headers=headers), stream=True
        )
        kind = reply.headers.get("content-type")
        return StreamingResponse(reply.aiter_bytes(), reply.status_code, None, kind, BackgroundTask(reply.aclose))

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("producer")
    parser.add_argument("consumer")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    uvicorn.run(proxy(arguments.producer, arguments.consumer), host=arguments.host, port=arguments.port)

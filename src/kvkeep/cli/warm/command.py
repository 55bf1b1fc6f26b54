"""The flags of `kvkeep warm`, and its choice between a local model and a server."""

import json
import time
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from kvkeep.cli.batch.lines import count_requests
from kvkeep.cli.console import MistakeError, complain, stderr, write
from kvkeep.cli.flags import Device, DeviceSize, Dtype, Json, KVDtype, with_settings
from kvkeep.cli.inputs import join_prompt
from kvkeep.cli.tokenizing import check_length_early
from kvkeep.cli.warm.prompts import parse_to_keep, read_prompts
from kvkeep.cli.warm.tally import Tally
from kvkeep.errors import UnsupportedError, explaining_extras
from kvkeep.settings import load_settings


class Reader(StrEnum):
    """Who is to find the records."""

    ALL = "all"
    ATTACH = "attach"
    ENGINE = "engine"


@with_settings()
def warm(
    settings: dict[str, Any],
    model: Annotated[str, typer.Argument(help="A model's name or folder, or its name on the --server.")],
    prompts: Annotated[str | None, typer.Argument(help="JSON lines, as for kvkeep batch. - is stdin.")] = None,
    file: Annotated[list[Path] | None, typer.Option(help="A text file, as for kvkeep run. Repeatable.")] = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="A running OpenAI-compatible server, in place of a local model.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", metavar="KEY", help="The server's.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Requests that the server has at a time.")] = 4,
    reader: Annotated[
        Reader, typer.Option("--for", case_sensitive=False, help="attach (and run), engine (and batch), or both.")
    ] = Reader.ALL,
    dtype: Dtype = "auto",
    device: Device = "auto",
    device_size: DeviceSize = "auto",
    kv_dtype: KVDtype = "auto",
    as_json: Json = False,
) -> None:
    """Compute and keep the prompts of a file, so that the first requests for them are hits."""
    if prompts is None and not file:
        raise MistakeError("give a file of prompts, or a text with --file. See kvkeep warm --help")
    start, text = time.monotonic(), join_prompt(file, "") if file else None
    local = {"dtype": dtype, "device": device, "device_size": device_size, "kv_dtype": kv_dtype}
    if server is None:
        tally = _with_model(model, prompts, text, reader, settings, **local)
    else:
        given = {name: value != "auto" for name, value in local.items()} | {"for": reader != Reader.ALL} | settings
        if name := next((name for name, value in given.items() if value), None):
            raise MistakeError(f"--{name.replace('_', '-')} is for a local model; a server goes by its own settings")
        tally = _with_server(model, prompts, text, server, api_key, concurrency)
    if as_json:
        write(json.dumps(vars(tally)) + "\n")
    if tally.evicted_chunks:
        complain(f"the disk tier evicted {tally.evicted_chunks:,} chunks, perhaps of these prompts; raise --disk-size")
    stderr.print(tally.summary(time.monotonic() - start))
    if tally.failed:
        raise typer.Exit(2)


def _with_server(
    model: str, path: str | None, text: str | None, url: str, api_key: str | None, concurrency: int
) -> Tally:
    from kvkeep.cli.warm.server import ServerClient, parse_post, warm_server

    client = ServerClient(url, model, api_key)
    first = [("--file", parse_post({"messages": [{"role": "user", "content": text}]})[0])] if text else []
    posts, lines = chain(first, read_prompts(path, parse_post)), 0 if path is None else count_requests(path)
    return warm_server(client, posts, lines and lines + len(first), concurrency)


def _with_model(
    model: str,
    path: str | None,
    text: str | None,
    reader: Reader,
    settings: dict[str, Any],
    *,
    dtype: str,
    device: str,
    **pages: str,
) -> Tally:
    tiers = load_settings(**settings)
    if tiers.disk == "off" and not (tiers.pool or tiers.ram_folder):
        raise MistakeError("nothing would outlive this command: give --disk, --pool or --ram-folder")
    requests, tally = read_prompts(path, parse_to_keep), Tally()
    check_length_early(model, text or "")
    with explaining_extras():
        from kvkeep.cli.pretrained import Pretrained
        from kvkeep.cli.warm.local import attach_front, engine_front, tokenize_all, warm_model

    pretrained = Pretrained(model, device, dtype)
    prompts = tokenize_all(pretrained.tokenizer(), pretrained.config(), text, requests, tally)
    if not prompts:
        return tally
    loaded = pretrained.model()
    stderr.print(f"Warming {len(prompts):,} prompts, in {str(loaded.dtype).removeprefix('torch.')} on {loaded.device}.")
    fronts = {Reader.ENGINE: engine_front(loaded, **pages, **settings), Reader.ATTACH: attach_front(loaded, **settings)}
    try:
        warm_model(loaded, [front for name, front in fronts.items() if reader in (name, Reader.ALL)], prompts, tally)
    except UnsupportedError as error:
        raise MistakeError(f"cannot cache {model}: {error}") from None
    return tally

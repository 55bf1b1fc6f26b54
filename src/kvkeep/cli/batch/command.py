"""`kvkeep batch`: answer a file of requests."""

import json
import time
from collections import Counter
from typing import Annotated, Any

import typer

from kvkeep.cli.batch.lines import count_requests, read_requests
from kvkeep.cli.batch.requests import parse_request
from kvkeep.cli.console import MistakeError, ProgressMeter, complain, stderr, write
from kvkeep.cli.flags import Device, DeviceSize, Dtype, KVDtype, Model, with_settings
from kvkeep.errors import UnsupportedError, explaining_extras


@with_settings()
def batch(
    settings: dict[str, Any],
    model: Model,
    requests: Annotated[
        str, typer.Argument(help="JSON lines in OpenAI's batch format, or each with a prompt or messages. - is stdin.")
    ],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer, where a line gives none.")] = 256,
    dtype: Dtype = "auto",
    device: Device = "auto",
    device_size: DeviceSize = "auto",
    max_batch_size: Annotated[int, typer.Option(min=1, help="Requests in one step.")] = 8,
    kv_dtype: KVDtype = "auto",
) -> None:
    """Answer many requests in batches, and print one JSON line for each, in the format in which it came."""
    lines, total = read_requests(requests, parse_request), count_requests(requests)
    with explaining_extras():
        from kvkeep.cli.batch.choice import Served
        from kvkeep.cli.batch.loop import Inbox, Loop
        from kvkeep.cli.batch.results import result
        from kvkeep.cli.pretrained import Pretrained
        from kvkeep.engine.engine import Engine
        from kvkeep.engine.sampling import own_stop_tokens
        from kvkeep.integrations.transformers.identity import context_length

    pretrained = Pretrained(model, device, dtype)
    tokenizer, loaded = pretrained.tokenizer(), pretrained.model()
    options = {"device_size": device_size, "max_batch_size": max_batch_size, "kv_dtype": kv_dtype, **settings}
    try:
        engine = Engine(loaded, **options)
    except UnsupportedError as error:
        raise MistakeError(f"cannot run {model} on pages: {error}") from None

    config, room = loaded.config.get_text_config(decoder=True), 2 * max_batch_size
    served = Served(
        engine, tokenizer, config.vocab_size, context_length(config), own_stop_tokens(loaded), max_new_tokens
    )
    start, totals = time.monotonic(), Counter[str]()
    with engine, ProgressMeter("Requests") as meter:
        loop = Loop(served, Inbox(lines, ahead=room if total is None else 0), room)
        for answers in loop:
            meter(loop.done, total or loop.taken)
            for answer in answers:
                if answer.error:
                    complain(f"line {answer.line.number}: {answer.error}")
                else:
                    totals.update(answer.tokens(), answered=1)
                with meter.hidden():
                    write(json.dumps(result(answer, model)) + "\n")
    stderr.print(
        f"Answered {totals['answered']:,} of {loop.taken:,} requests in {time.monotonic() - start:.1f} s: "
        f"reused {totals['cached_tokens']:,} of {totals['prompt_tokens']:,} prompt tokens, "
        f"and generated {totals['new_tokens']:,}."
    )
    if totals["answered"] < loop.taken:
        raise typer.Exit(2)

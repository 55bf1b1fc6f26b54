"""`kvkeep vllm-config`."""

import json
from typing import Annotated, Any

import typer

from kvkeep.cli.flags import with_settings

app = typer.Typer()


@app.command()
@with_settings()
def vllm_config(
    settings: dict[str, Any],
    role: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="kv_producer to only prefill, kv_consumer to decode what that has prefilled."
        ),
    ] = "kv_both",
) -> None:
    """Print the value for vLLM's --kv-transfer-config. Under vLLM, the disk tier is off unless --disk is given."""
    from kvkeep.integrations.vllm.config import transfer_config

    print(json.dumps(transfer_config(role, **settings)))

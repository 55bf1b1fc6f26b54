"""Shake hands as a child of vLLM's `MultiConnector`.

That sends only its first child's handshake, and hands it to all children. So kvkeep's own is packed around it on each
rank, and unpacked in the scheduler before any sibling sees it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from kvkeep.integrations.vllm.messages import Handshake


@dataclass(frozen=True)
class _Both(KVConnectorHandshakeMetadata):
    """One rank's handshakes: kvkeep's, and a sibling's or None."""

    ours: Handshake
    theirs: Any


def pack_handshake(parent: Any, handshake: Callable[[], Handshake]) -> None:
    theirs = parent.get_handshake_metadata
    parent.get_handshake_metadata = lambda: _Both(handshake(), theirs())


def unpack_handshakes(parent: Any, receive: Callable[[dict[Any, Handshake]], None]) -> None:
    pass_on = parent.set_xfer_handshake_metadata_pp_aware

    def unpack(metadata: dict[Any, _Both]) -> None:
        receive({rank: both.ours for rank, both in metadata.items()})
        pass_on({rank: both.theirs for rank, both in metadata.items() if both.theirs is not None})

    parent.set_xfer_handshake_metadata_pp_aware = unpack

"""Turn SGLang's requests and page hashes into keys."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvkeep.core.hints import NO_HINTS, Visit, read_hints
from kvkeep.core.keys import KEY_BYTES, Keys, split_keys
from kvkeep.core.layout import Layout
from kvkeep.errors import SettingsError

log = logging.getLogger("kvkeep")


class RequestState:
    """What kvkeep knows of one request. It lives on SGLang's object, and ends with it."""

    def __init__(self, request: Any) -> None:
        self.visit = Visit()
        self.salt: str = request._user_cache_salt or ""
        self.from_ram = 0
        """The tokens that its load took from RAM, until SGLang has been told."""
        try:
            self.hints = read_hints((request.sampling_params.custom_params or {}).get("kvkeep"))
        except SettingsError as error:
            self.hints = NO_HINTS
            log.warning("Ignoring a request's hints: %s", error)


def state_of(request: Any) -> RequestState:
    if not hasattr(request, "kvkeep"):
        request.kvkeep = RequestState(request)
    state: RequestState = request.kvkeep
    return state


def is_cacheable(request: Any) -> bool:
    """SGLang's hashes know an adapter by its name and path alone, and embeddings and some media not at all."""
    unknown = request.lora_id, request.multimodal_inputs, request.input_embeds, request.positional_embed_overrides
    return all(part is None for part in unknown) and request.bidir_prefix_len < 0


class PageKeys(Keys):
    """The keys of the pages with these hashes of SGLang's, and of one more token.

    Its hashes are a SHA-256 chain over `extra_key`, `cache_salt` and the tokens. XOR with the root moves them into
    the namespace in one step, where hashing again would take one for each page, and a page may be one token.
    """

    def __init__(
        self, layout: Layout, shard: str, model: str, namespace: bytes, hashes: Sequence[str], state: RequestState
    ) -> None:
        # A rank's shard enters the root as an adapter would, so an operator sees one namespace for the engine.
        super().__init__(layout, namespace, salt=state.salt, adapter=shard, model=model, hints=state.hints)
        self.visit = state.visit
        digests = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(len(hashes), KEY_BYTES)
        self.chain = split_keys((digests ^ np.frombuffer(self._root, np.uint8)).tobytes())
        self.extend([0])  # SGLang has already left out the token that a hit leaves to compute.

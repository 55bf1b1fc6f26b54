"""Find the namespaces that differ only in fields of the configuration that cannot change KV, such as `pad_token_id`.

A namespace covers the whole configuration, so a set-up has the same keys on every host and in every release. A lookup
also tries the namespace's aliases: those of its family that were seen in this process, or with its disk tier.
"""

import threading
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from kvkeep.core.keys import digest
from kvkeep.integrations.transformers.identity import Identity
from kvkeep.store.metadata import Metadata

_MAX_ALIASES = 8
_MAX_NAMESPACES = 256


class Aliases:
    """Remembers the latest namespaces of each family, in memory and in the disk tier."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._families: dict[bytes, list[str]] = {}
        self._joined: set[bytes] = set()
        self._lock = threading.Lock()

    def namespaces(self, model: Any, identity: Identity) -> list[bytes]:
        """The model's namespace, and then the others that hold the same KV."""
        with self._lock:
            if identity.namespace not in self._joined:
                if len(self._joined) >= _MAX_NAMESPACES:  # Weights that are being trained never come back.
                    self._families, self._joined = {}, set()
                self._join_family(model, identity)
            return list(dict.fromkeys([identity.namespace, *map(bytes.fromhex, self._families[identity.family])]))

    def _join_family(self, model: Any, identity: Identity) -> None:
        name = f"aliases {identity.family.hex()}"
        stored = (self._metadata.recall(name) or "").split()
        known = self._families.get(identity.family, []) + stored or self._of_first_release(model, identity)
        members = list(dict.fromkeys([identity.namespace.hex(), *known]))[:_MAX_ALIASES]
        if members != stored:
            self._metadata.remember(name, " ".join(members))
        self._families[identity.family] = members
        self._joined.add(identity.namespace)

    def _of_first_release(self, model: Any, identity: Identity) -> list[str]:
        """The first release listed no aliases, but left a verdict of its probe for each namespace that it used."""
        namespaces = {each.namespace for each in _usual_variants(model, identity) if each.family == identity.family}
        names = {each.hex(): digest(each, *map(str, identity.devices)).hex() for each in sorted(namespaces)}
        return [namespace for namespace, name in names.items() if self._metadata.recall(f"probe 3 {name}")]


def _usual_variants(model: Any, identity: Identity) -> Iterator[Identity]:
    """The identity with its special tokens as the model was loaded, and as scripts like to set them."""
    config, loaded = identity.setup["config"], model.generation_config
    if "pad_token_id" in config and "eos_token_id" in config:
        ends = [config["eos_token_id"], loaded.eos_token_id]
        pads = [config["pad_token_id"], loaded.pad_token_id, None, *ends]
        pads.append(getattr(model.get_input_embeddings(), "padding_idx", None))
        for pad, end in product(pads, ends):
            changed = config | {"pad_token_id": pad, "eos_token_id": end}
            yield replace(identity, setup=identity.setup | {"config": changed})

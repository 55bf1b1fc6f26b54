"""LoRA adapters, identified by their contents.

The scheduler hashes an adapter's files to make a request's keys. A worker may still hold an earlier version of them
in memory, so each worker also hashes what it loads, and keeps nothing for a request whose keys assume otherwise.
"""

import functools
import os
from collections import defaultdict
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from vllm.lora.worker_manager import WorkerLoRAManager

from kvkeep.core.keys import digest
from kvkeep.host.threads import ThreadPool
from kvkeep.integrations import weight_files
from kvkeep.integrations.vllm.messages import AdapterUse


def adapter_digest(lora: Any) -> bytes | None:
    """A digest of an adapter's files, or None if they cannot be read or change meanwhile."""
    try:
        source = Path(os.path.expanduser(lora.lora_path))
        if not source.exists():
            source = Path(str(try_to_load_from_cache(lora.lora_path, "adapter_config.json"))).parent.resolve(
                strict=True
            )
        paths = tuple(weight_files.listed(source)) if (source / "adapter_config.json").exists() else ()
        signature = weight_files.signature(paths)
        found = digest(_contents(paths, signature), str(lora.is_3d_lora_weight))
        return found if paths and signature == weight_files.signature(paths) else None
    except (OSError, ValueError):
        return None


@functools.lru_cache(4096)
def _contents(paths: tuple[Path, ...], signature: str) -> bytes:
    return weight_files.contents(paths)


class AdapterHasher:
    """Hashes adapters' files for the scheduler, on other threads."""

    def __init__(self) -> None:
        self._workers = ThreadPool("adapters", 2)

    def start(self, lora: Any) -> Future[bytes | None]:
        future: Future[bytes | None] = Future()
        self._workers.submit(lambda: future.set_result(adapter_digest(lora)))
        return future

    def close(self) -> None:
        self._workers.close(0)


class LoadedAdapters:
    """The adapters that a worker has loaded. vLLM tells connectors nothing of them, so this wraps its loader."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[bytes | None, set[bytes | None]]] = {}
        self._versions: defaultdict[tuple[str, str], set[bytes | None]] = defaultdict(set)
        self._original = WorkerLoRAManager._load_adapter

        def load(manager: Any, lora: Any) -> Any:
            before = adapter_digest(lora)
            adapter = self._original(manager, lora)
            self.note(lora, before if before == adapter_digest(lora) else None)
            return adapter

        WorkerLoRAManager._load_adapter = load

    def note(self, lora: Any, loaded: bytes | None) -> None:
        versions = self._versions[lora.lora_name, lora.lora_path]
        versions.add(loaded)
        self._by_id[lora.lora_int_id] = loaded, versions

    def contradicts(self, use: AdapterUse) -> bool:
        """Whether this worker holds another adapter than the keys assume. One that is not loaded yet soon will be."""
        return use.id in self._by_id and self._by_id[use.id][0] != use.digest

    def confirms(self, use: AdapterUse) -> bool:
        """Whether all of a request's KV so far is certain to come from the adapter that its keys assume."""
        loaded, versions = self._by_id.get(use.id, (None, set()))
        return loaded == use.digest and not (use.reuses_blocks and len(versions) > 1)

    def close(self) -> None:
        WorkerLoRAManager._load_adapter = self._original

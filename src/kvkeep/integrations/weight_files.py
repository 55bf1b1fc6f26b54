"""Digests of the files that weights are loaded from."""

import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from kvkeep.core.keys import digest
from kvkeep.store.metadata import Metadata

log = logging.getLogger("kvkeep")

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
_BLOCK = 1 << 20
"""Small enough that a block is still in the processor's cache when it is hashed."""
_SLICE = 256 << 20


def identify(
    source: Path, share: int, shares: int, metadata: Metadata, started: int | None, *, by_slice: bool = False
) -> str:
    """One share of a model's files, as it is remembered: a digest in hex, or the slices in JSON.

    Raises a ValueError if a file has changed since `started`, in nanoseconds: it may not be what was loaded. Pass None
    for the Hub's cache, which fills itself after the start but never rewrites a file.
    """
    paths = listed(source)
    if not paths:
        raise ValueError(f"{source} holds no weight files")
    name = f"{'slices' if by_slice else 'weights'} {share}/{shares} {signature(paths)}"
    found = metadata.recall(name)
    if found is None:
        part = paths, share, shares
        found = json.dumps(contents_by_slice(*part)) if by_slice else contents(*part).hex()
        metadata.remember(name, found)
    latest = max(stat.st_ctime_ns for path in paths for stat in (path.stat(), path.lstat()))
    if (started is not None and latest > started) or not name.endswith(signature(paths)):
        raise ValueError(f"the files in {source} have changed since this instance started")
    return found


def in_hub_cache(model: str, cache: str | None, revision: str | None) -> Path:
    """The folder in the Hub's cache that a model was loaded from."""
    from huggingface_hub import try_to_load_from_cache

    for name in ("model.safetensors", "model.safetensors.index.json", "config.json", "params.json"):
        if isinstance(path := try_to_load_from_cache(model, name, cache, revision), str):
            return Path(path).parent
    raise ValueError(f"{model} is neither a local folder nor in the Hub's cache")


def warn_of_unknown(cause: Exception) -> None:
    log.warning(
        "The weights cannot be identified: %s. Unless weights_id names them, this instance's hits will not outlive it.",
        cause,
    )


def listed(source: Path) -> list[Path]:
    """The weights in a folder, those that its indexes name, and the code beside them. Empty if it has no weights."""
    if source.is_file():
        return [source]
    files = {path for path in source.iterdir() if path.suffix in _WEIGHTS}
    for index in source.glob("*.index.json"):
        files.update(source / name for name in json.loads(index.read_bytes()).get("weight_map", {}).values())
    files = {path for path in files if path.is_file()}
    return sorted(files | {*source.glob("*.py"), *source.glob("*adapter_config.json")}) if files else []


def signature(files: Sequence[Path]) -> str:
    """A digest of the files' metadata. It changes whenever one of them does: no program can set a file's ctime."""
    stats = [(path, path.stat()) for path in files]
    return digest(
        *(f"{path} {s.st_dev} {s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for path, s in stats)
    ).hex()


def contents(files: Sequence[Path], share: int = 0, shares: int = 1) -> bytes:
    """A digest of the files' names and bytes. Processes that split the work each read one share of the slices."""
    return digest(*(path.name for path in files), *_read_slices(files, share, shares).values())


def contents_by_slice(files: Sequence[Path], share: int, shares: int) -> dict[str, str]:
    """A digest of each slice in one share, by its file and offset. All shares make the same whole, however many."""
    numbers = {path: number for number, path in enumerate(files)}
    found = _read_slices(files, share, shares)
    return {f"{numbers[path]} {path.name} {start}": value.hex() for (path, start), value in found.items()}


def _read_slices(files: Sequence[Path], share: int, shares: int) -> dict[tuple[Path, int], bytes]:
    slices = [(path, start) for path in files for start in range(0, path.stat().st_size + 1, _SLICE)][share::shares]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "kvkeep-fingerprint") as threads:
        return dict(zip(slices, threads.map(_read_slice, slices), strict=True))


def _read_slice(place: tuple[Path, int]) -> bytes:
    path, start = place
    state, block = xxhash.xxh3_128(), memoryview(bytearray(_BLOCK))
    with path.open("rb") as file:
        file.seek(start)
        while file.tell() < start + _SLICE and (size := file.readinto(block)):
            state.update(block[:size])
    return state.digest()

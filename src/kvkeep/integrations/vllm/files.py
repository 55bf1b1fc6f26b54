"""Digests of the files that weights are loaded from."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from kvkeep.core.keys import digest

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
_BLOCK = 1 << 20
"""Small enough that a block is still in the processor's cache when it is hashed."""
_SLICE = 256 << 20


def weight_files(source: Path) -> list[Path]:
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

"""`doctor`: find what would make kvkeep slow or useless on this host, and say how to put it right.

The checks leave nothing behind. They import numpy and torch only as they run, so that `status` starts quickly.
"""

import contextlib
import errno
import fcntl
import os
import platform
import re
import shlex
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kvkeep.core.extents import ALIGN
from kvkeep.errors import SettingsError
from kvkeep.host.filesystems import filesystem, nearest_existing, network_filesystem
from kvkeep.host.limits import available_memory
from kvkeep.host.sizes import enough, format_size
from kvkeep.operations.scanning import record_names
from kvkeep.settings import MIN_DISK_SIZE, Settings, load_settings
from kvkeep.tiers.disk.drives import survey
from kvkeep.tiers.disk.folder import Folder
from kvkeep.tiers.sealed.opening import open_cipher
from kvkeep.tiers.shared_ram import contents
from kvkeep.tiers.shared_ram.folder import new_cap, problem_with

if TYPE_CHECKING:
    from kvkeep.host.memory import Pinner

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_DRIVERS = "/dev/nvidiactl", "/dev/dxg", "/dev/kfd"
_IMPORT_SECONDS = 300
_USE_LOCAL_DISK = "Set disk to a folder on a local disk, such as an NVMe drive."
_REQUIREMENT = re.compile(r"([\w.-]+)(?:\[.*\])?>=([\d.]+); extra == .(?!dev)(\w+).")


@dataclass(frozen=True)
class Finding:
    """One check's result. A `warning` slows kvkeep or puts it at risk, a `problem` stops a part; both have a `fix`."""

    name: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    fix: str = ""


def doctor(**settings: Any) -> list[Finding]:
    """Check the memory, the GPU, the disk tier, the pool and the installed versions against these settings."""
    chosen, has_gpu = load_settings(**settings), _has_gpu()
    return [
        *(_shared_ram(chosen, chosen.ram_folder) if chosen.ram_folder else [_ram_room(chosen.host_ram())]),
        _huge_pages(),
        _pinning(_cuda_pinner() if has_gpu else None),
        _copier(chosen.copier, "cuda" if has_gpu else "cpu"),
        *_disks(chosen),
        *_pool(chosen),
        *_encryption(chosen),
        *_versions(),
    ]


def _ram_room(ram: int) -> Finding:
    from kvkeep.host.memory import allocate

    available = available_memory()
    detail = f"The RAM tier may take {format_size(ram)}, and {format_size(available)} is available within all limits."
    fix = f"Set ram to {enough(available // 4)} or less, or raise the memory limit of the host or container."
    if ram > available:
        return Finding("memory", "problem", f"{detail} The engine would be killed as the tier fills.", fix)
    try:
        allocate(ram)
    except OSError as error:
        fix = "Set a smaller ram, or lift `ulimit -v`; under vm.overcommit_memory=2, raise vm.overcommit_ratio."
        return Finding("memory", "problem", f"The system refuses to map {format_size(ram)} ({error.strerror}).", fix)
    if ram > available * 0.8:
        return Finding("memory", "warning", f"{detail} That leaves little for an engine that has yet to start.", fix)
    return Finding("memory", "ok", detail)


def _shared_ram(settings: Settings, folder: Path) -> list[Finding]:
    """Check the folder, and the memory that its tier has yet to take."""
    if problem := problem_with(folder, settings.ram):
        return [_ram_room(settings.host_ram()), Finding("shared RAM", "problem", problem.detail, problem.fix)]
    found = contents.survey(folder)
    cap = found.cap or new_cap(settings)
    growth, (total, _, free) = max(cap - found.memory, 0), shutil.disk_usage(nearest_existing(folder))
    detail = f"{folder} holds {format_size(sum(chunk.size for chunk in found.chunks))} of its {format_size(cap)}."
    fix = ""
    if found.frozen_holder:
        detail += f" Process {found.frozen_holder} was stopped with the index locked, so nothing is saved there."
        fix = "Let that process go on, or end it."
    elif total and (free < growth or (settings.ram is None and cap == total // 2 < settings.host_ram() // 4)):
        detail += f" Its file system has only {format_size(total)}, of which {format_size(free)} is free."
        fix = "Make that larger: in Docker, with --shm-size; in Kubernetes, with an emptyDir whose medium is Memory."
    elif settings.ram not in (None, cap):
        detail += f" The cap becomes {format_size(settings.host_ram())} only when no other engine is using the tier."
        fix = "Give all engines the same ram, and stop them all before one starts again."
    return [_ram_room(growth), Finding("shared RAM", "warning" if fix else "ok", detail, fix)]


def _huge_pages() -> Finding:
    with contextlib.suppress(OSError):
        if "[never]" not in _HUGE_PAGES.read_text():
            return Finding("huge pages", "ok", "Transparent huge pages are on.")
    detail = "Transparent huge pages are off, so the first use of memory is several times as slow."
    return Finding("huge pages", "warning", detail, f"As root, on the host: echo madvise > {_HUGE_PAGES}")


def _has_gpu() -> bool:
    if not any(Path(driver).exists() for driver in _DRIVERS) or find_spec("torch") is None:
        return False  # Importing torch to ask would take seconds.
    import torch

    return torch.cuda.is_available()


def _cuda_pinner() -> "Pinner | None":
    import torch

    from kvkeep.devices.copiers import pinner_for

    return pinner_for(torch.device("cuda"))


def _pinning(pinner: "Pinner | None") -> Finding:
    from kvkeep.host.memory import PIECE, allocate, memlock_advice

    if pinner is None:
        return Finding("pinning", "ok", "There is no CUDA device, so nothing needs to be pinned.")
    try:
        piece = allocate(PIECE)
        pinner.pin(piece.ctypes.data, PIECE)
        pinner.unpin(piece.ctypes.data, PIECE)
    except (OSError, RuntimeError) as error:
        detail = f"CUDA could not pin {format_size(PIECE)} ({error}), so copies may be slower."
        fix = memlock_advice(pinner, 0, PIECE) or "Check the free memory, and that the driver can register host memory."
        return Finding("pinning", "warning", detail, fix)
    return Finding("pinning", "ok", f"CUDA pinned {format_size(PIECE)}.")


def _copier(setting: str, device: str) -> Finding:
    """Name the copier that an engine would get, by starting it."""
    if device == "cpu" and setting != "kernel":
        return Finding("copier", "ok", "torch: there is no CUDA device for the kernel to run on.")
    fix = "The kernel needs a GPU, the Triton that comes with its torch, a C compiler and Python's headers."
    if find_spec("torch") is None:
        return Finding("copier", "problem", "The kernel cannot run without torch.", fix)
    import torch

    from kvkeep.devices.copiers import choose_path

    try:
        path = choose_path(torch.device(device), setting)
    except SettingsError as error:
        return Finding("copier", "problem", f"{error}.", fix)
    if path.name == "torch" and setting == "auto":
        return Finding("copier", "warning", f"torch: {path.detail}.", fix)
    return Finding("copier", "ok", f"{path.name}: {path.detail}.")


def _disks(settings: Settings) -> list[Finding]:
    if not settings.folders:
        return [Finding("disk", "ok", "The disk tier is off.")]
    findings, devices = [], dict[int, Path]()
    for folder, fault, _ in (drives := survey(settings.folders, settings.timeout)):
        first, *others = _disk(folder, fault, settings.disk_size)
        if len(drives) > 1:
            others = [replace(other, detail=f"{folder.root}: {other.detail}") for other in others]
        findings += [first, *others]
        twin = devices.setdefault(nearest_existing(folder.root).stat().st_dev, folder.root) if others else folder.root
        if twin != folder.root:
            detail = f"{folder.root} is on the same file system as {twin}, so it adds no speed and no room."
            findings.append(Finding("drives", "warning", detail, "Name one folder on each drive."))
    return findings


def _disk(folder: Folder, fault: OSError | None, cap: int | None) -> list[Finding]:
    """Check a folder, its free space and direct I/O. One that does not exist yet is judged by its parent."""
    if fault:
        detail = f"{folder.root} cannot be used ({fault.strerror}). Engines go on without it."
        return [Finding("disk", "problem", detail, "Mount or replace its drive, or take it out of disk.")]
    if folder.is_read_only():
        return [Finding("disk", "ok", f"{folder.root} is read-only: its records are served, and none is added.")]
    if problem := folder.length_problem():
        return [Finding("disk", "problem", f"{folder.root} {problem}.", "Set disk to a folder with a shorter path.")]
    if kind := network_filesystem(folder.root):
        return [Finding("disk", "problem", f"{folder.root} is on a network file system ({kind}).", _USE_LOCAL_DISK)]
    try:
        place = nearest_existing(folder.records)
        direct_io = _direct_io(place)
        return [_folder(folder), _disk_room(folder, place, cap), direct_io]
    except OSError as error:
        fix = _USE_LOCAL_DISK
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Free some space there; `kvkeep clear` removes kvkeep's records."
        elif isinstance(error, PermissionError):
            fix = "Run as the folder's owner, or set disk to a folder that you can write to."
        return [Finding("disk", "problem", f"{folder.root} cannot be used ({error.strerror}).", fix)]


def _folder(folder: Folder) -> Finding:
    kind = filesystem(folder.root) or "an unknown file system"
    if kind in ("tmpfs", "ramfs"):
        return Finding(
            "disk", "warning", f"{folder.root} is on {kind}: it takes memory, until a reboot.", _USE_LOCAL_DISK
        )
    if not folder.records.exists():
        return Finding("disk", "ok", f"{folder.root} is on {kind}, and will be set up when it is first used.")
    if folder.records.stat().st_mode & 0o077:
        detail = f"Other users may enter {folder.records}, and KV reveals the prompt."
        return Finding("disk", "warning", detail, f"Run: chmod -R go= {shlex.quote(str(folder.records))}")
    return Finding("disk", "ok", f"{folder.root} is on {kind}, and can be written to.")


def _disk_room(folder: Folder, place: Path, explicit: int | None) -> Finding:
    free, cap = shutil.disk_usage(place).free, explicit or folder.read_cap()
    if cap is None:
        return Finding("disk space", "ok", f"The cap will be a tenth of the {format_size(free)} that is free.")
    room = free
    for name in record_names(folder) if cap > free else ():
        with contextlib.suppress(FileNotFoundError):
            room += os.lstat(folder.record(name)).st_size
    detail = f"The cap is {format_size(cap)}, and {format_size(free)} is free."
    if cap <= room:
        return Finding("disk space", "ok", detail)
    fix = f"Set disk_size to {enough(max(room * 9 // 10, MIN_DISK_SIZE))} or less, or free some space."
    return Finding("disk space", "warning", f"{detail} The disk would fill up before anything is evicted.", fix)


def _direct_io(place: Path) -> Finding:
    """Write a temporary file as the tier does, and see whether it bypassed the page cache."""
    from kvkeep.host.memory import allocate
    from kvkeep.tiers.disk.direct import write_all

    with tempfile.TemporaryFile(dir=place, buffering=0) as file:
        write_all(file.fileno(), [allocate(ALIGN)])
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT:
            return Finding("direct I/O", "ok", "Records bypass the page cache.")
    detail = "The file system refuses direct I/O, so records pass through the page cache and take memory there."
    return Finding("direct I/O", "warning", detail, "Set disk to a folder on ext4 or XFS.")


def _pool(settings: Settings) -> Iterator[Finding]:
    from kvkeep.tiers.remote.backend import RefusedError
    from kvkeep.tiers.remote.opening import examine_pool, patience_of

    if (url := settings.pool) is None:
        yield Finding("pool", "ok", "No pool is set.")
        return
    try:
        advice = examine_pool(url, patience_of(settings))
    except (SettingsError, ModuleNotFoundError) as error:  # Their messages say what to do.
        yield Finding("pool", "problem", f"The client for {url} cannot start.", str(error))
    except RefusedError as error:
        fix = "Correct the pool URL, or the credentials, permissions and certificates that it needs."
        yield Finding("pool", "problem", f"{url} refuses these settings: {error}.", fix)
    except OSError as error:
        fix = "Start the server, and check the URL's host and port and that this host may reach them."
        fix = "Check the mount, and its server." if url.scheme == "file" else fix
        yield Finding("pool", "problem", f"{url} is failing: {error}.", fix)
    else:
        yield Finding("pool", "ok", f"{url} answers.")
        for text in advice:
            detail, _, fix = text.rpartition(". ")
            yield Finding("pool", "warning", f"{detail}.", fix)


def _encryption(settings: Settings) -> Iterator[Finding]:
    """Check that the key can be used, and that it does not lie open to those whom it should keep out."""
    if (path := settings.key_file) is None:
        return
    try:
        cipher = open_cipher(settings)
    except (SettingsError, ModuleNotFoundError) as error:  # Their messages say what to do.
        yield Finding("key", "problem", "Engines cannot start with this key_file.", str(error))
        return
    assert cipher is not None
    yield Finding("key", "ok", f"All KV that leaves memory is sealed under the key with the id {cipher.key_id}.")
    if any(path.resolve().is_relative_to(folder.resolve()) for folder in settings.folders):
        yield Finding("key", "warning", f"{path} lies beside the records that it seals.", "Move it to another folder.")
    if path.stat().st_mode & stat.S_IROTH:
        fix = f"Run: chmod o= {shlex.quote(str(path))}; in Kubernetes, give the secret a defaultMode of 0440."
        yield Finding("key", "warning", f"Other users may read {path}.", fix)


def _versions() -> Iterator[Finding]:
    """Check the installed packages by their metadata."""
    own = f"kvkeep {_installed('kvkeep') or 'from source'}"
    yield Finding("versions", "ok", f"{own}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}.")
    for extra, needs in _extras().items():
        yield _extra(extra, needs)
    if len(builds := sorted({*_mooncake_builds()})) > 1:
        fix = f"Uninstall all of them, and install the one for this host: pip uninstall {' '.join(builds)}"
        yield Finding("mooncake", "warning", f"{' and '.join(builds)} overwrite each other's files.", fix)
    if version := _installed("vllm"):
        yield _vllm(version)


def _mooncake_builds() -> Iterator[str]:
    for package in metadata.distributions():
        if (name := (package.name or "").lower().replace("_", "-")).startswith("mooncake-transfer-engine"):
            yield name


def _vllm(version: str) -> Finding:
    """An untested version gets the check that the connector makes at its start, in a process of its own."""
    from kvkeep.integrations.vllm.versions import NEWEST, TESTED, is_tested

    if is_tested(version):
        return Finding("vllm", "ok", f"vllm {version}.")
    fix = f'Run: pip install "vllm=={NEWEST[0]}.{NEWEST[1]}.*"'
    command = [sys.executable, "-m", "kvkeep.integrations.vllm.contract"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding("vllm", "problem", f"vLLM {version} could not be imported in {_IMPORT_SECONDS} s.", fix)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"Importing vLLM {version} failed"
        return Finding("vllm", "problem", f"{reason}.", fix)
    detail = f"This is vLLM {version}, and kvkeep is tested with {TESTED}. All that it relies on is there."
    return Finding("vllm", "warning", detail, fix)


def _extras() -> dict[str, dict[str, str]]:
    """For each extra, its packages and their oldest versions, as kvkeep's own metadata has them."""
    extras: dict[str, dict[str, str]] = {}
    for line in (metadata.requires("kvkeep") if _installed("kvkeep") else None) or ():
        if match := _REQUIREMENT.fullmatch(line):
            extras.setdefault(match[3], {})[match[1]] = match[2]
    return extras


def _extra(extra: str, needs: dict[str, str]) -> Finding:
    command = f'In kvkeep\'s folder, run: pip install ".[{extra}]"'
    versions = {package: version for package in needs if (version := _installed(package))}
    if len(versions) < len(needs):
        return Finding(extra, "ok", f"This extra is not installed. {command}")
    if old := [package for package in needs if _numbers(versions[package]) < _numbers(needs[package])]:
        detail = " ".join(f"This is {name} {versions[name]}, and kvkeep needs {needs[name]} or later." for name in old)
        return Finding(extra, "warning", detail, command)
    return Finding(extra, "ok", ", ".join(f"{package} {version}" for package, version in versions.items()) + ".")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]

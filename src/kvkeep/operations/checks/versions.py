"""Whether the installed packages are ones that kvkeep supports. None of them is imported."""

import platform
import re
import sqlite3
from collections.abc import Iterator
from importlib import metadata

from kvkeep.integrations.vllm.config import VLLM_VERSION
from kvkeep.operations.checks.finding import Finding
from kvkeep.settings import Settings

_REQUIREMENT = re.compile(r"([\w.-]+)(?:\[.*\])?>=([\d.]+); extra == .(?!dev)(\w+).")


def check(_: Settings) -> Iterator[Finding]:
    own = f"kvkeep {_installed('kvkeep') or 'from source'}"
    yield Finding("versions", "ok", f"{own}, Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}.")
    for extra, needs in _extras().items():
        yield _extra(extra, needs)
    if version := _installed("vllm"):
        if version.startswith(f"{VLLM_VERSION}."):
            yield Finding("vllm", "ok", f"vllm {version}.")
        else:
            detail = f"This is vLLM {version}, and kvkeep supports {VLLM_VERSION}."
            yield Finding("vllm", "problem", detail, f'Run: pip install "vllm=={VLLM_VERSION}.*"')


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

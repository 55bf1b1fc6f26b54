"""The settings: one typed model behind keywords, flags and `KVKEEP_*` variables."""

import difflib
import functools
import json
import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from kvkeep.core.durations import as_seconds
from kvkeep.errors import SettingsError
from kvkeep.eviction import DEFAULT_POLICY, POLICIES
from kvkeep.host.limits import available_memory
from kvkeep.host.pool_url import PoolUrl, parse_pool_url, without_passwords
from kvkeep.host.sizes import parse_size

log = logging.getLogger("kvkeep")

MIN_DISK_SIZE = 1 << 20

_CHOICES = {"policy": tuple(POLICIES), "copier": ("auto", "kernel", "torch")}
_OFF = ("off", "false", "no", "none", "null", "disabled", "0")
_ON = ("on", "true", "yes", "enabled")
_PREFIX = "KVKEEP_"
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)\w*)?)")
"""Kubernetes sets these in every pod of a namespace that has a service whose name starts with kvkeep."""


def _is_word(value: object, *words: str) -> bool:
    return isinstance(value, str) and value.strip().lower() in words


def _is_off(value: object) -> bool:
    return (isinstance(value, int) and not value) or _is_word(value, *_OFF)


def _size(value: object) -> int | None:
    return None if _is_word(value, "auto") else parse_size(value)


def _ram(value: object) -> int | None:
    return 0 if _is_off(value) else _size(value)


def _cap(value: object) -> int | None:
    size = _size(value)
    if size is not None and size < MIN_DISK_SIZE:
        raise ValueError(f"{value!r} is too small: it must be at least 1 MiB, and disk=off turns the tier off")
    return size


def _count(value: object) -> object:
    return None if _is_word(value, "auto") else value


def _shards(value: object) -> object:
    if value is True:
        raise ValueError("True is not a number")
    return None if _is_off(value) else value


def _age(value: object) -> object:
    if value is True:
        raise ValueError("True is not a duration")
    return None if _is_off(value) else as_seconds(value)


def _path(value: object, kind: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip() or "\0" in os.fspath(value):
        raise ValueError(f"{value!r} is not a {kind}")
    if _is_word(value, *_ON):
        raise ValueError(f"{value!r} does not say which {kind}")
    if "://" in os.fspath(value):
        raise ValueError(f"it is a URL, not a {kind}; a pool's URL belongs in the pool setting")
    return Path(os.path.abspath(os.path.expanduser(value.rstrip("\r\n") if isinstance(value, str) else value)))


def _file(value: object) -> Path | None:
    return None if _is_off(value) else _path(value, "file")


def _key_file(value: object) -> Path | None:
    if isinstance(value, str) and re.fullmatch("[0-9a-fA-F]{64}", value.strip()):
        raise ValueError("it must name a file that holds the key, and not be the key itself")
    return _file(value)


def _folder(value: object) -> Path | None:
    return None if _is_off(value) else _path(value, "folder")


def _folders(value: object) -> Path | tuple[Path, ...] | Literal["off"]:
    """One folder, or a list of them. In a text, such as a variable, the list is JSON."""
    if isinstance(value, str) and re.match(r'\s*\[\s*"', value):
        try:
            value = json.loads(value)
        except (json.JSONDecodeError, RecursionError):
            raise ValueError(f"{value!r:.200} is not a JSON list of folders") from None
    listed = [_folder(each) for each in (value if isinstance(value, list | tuple) else [value])]
    folders = tuple(dict.fromkeys(filter(None, listed)))
    if folders and None in listed:
        raise ValueError("it has both a folder and off")
    return folders if len(folders) > 1 else folders[0] if folders else "off"


def _pool(value: object) -> PoolUrl | None:
    if isinstance(value, PoolUrl):
        return value
    return None if _is_off(value) else parse_pool_url(value)


def _name(value: object) -> str | None:
    if _is_off(value) or _is_word(value, "auto"):
        return None
    if type(value) not in (str, int) or not str(value).strip() or not str(value).isprintable():
        raise ValueError(f"{value!r} is not a name")
    return str(value).strip()


class Settings(BaseModel):
    """The checked settings. Build them with `load_settings`. None stands for `auto`, and for the default folder."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    ram: Annotated[int | None, BeforeValidator(_ram)] = Field(
        None,
        description="Size of the RAM tier; 0 for none. auto: a quarter of the available memory.",
        examples=["8GiB"],
    )
    ram_folder: Annotated[Path | None, BeforeValidator(_folder)] = Field(
        None,
        description="A folder in memory. All processes that name it share one RAM tier. Default: off.",
        examples=["/dev/shm/kvkeep"],
    )
    disk: Annotated[Path | tuple[Path, ...] | Literal["off"] | None, PlainValidator(_folders)] = Field(
        None,
        description="Disk folder, once for each drive; off for none. Default: your cache folder; off under a server.",
        examples=["~/kv"],
    )
    disk_size: Annotated[int | None, BeforeValidator(_cap)] = Field(
        None,
        description="Cap on each such folder. auto: the cap it has, else a tenth of the free space.",
        examples=["20GiB"],
    )
    pool: Annotated[PoolUrl | None, PlainValidator(_pool)] = Field(
        None,
        description="URL of a Valkey, Redis, Mooncake, S3 or file store that machines share. Default: off.",
        examples=["valkey://host:6379"],
    )
    key_file: Annotated[Path | None, BeforeValidator(_key_file)] = Field(
        None,
        description="Encrypt all KV that leaves memory with the key in this file, from `kvkeep keygen`. Default: off.",
        examples=["/run/secrets/kvkeep"],
    )
    max_age: Annotated[float | None, BeforeValidator(_age)] = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="Remove each record this long after it was saved, however often it is used. Default: off.",
        examples=["7d"],
    )
    kv_shards: Annotated[int | None, BeforeValidator(_shards)] = Field(
        None,
        gt=0,
        le=1024,
        description="Under vLLM only: cut records into N shares of the KV heads, for all tensor-parallel sizes that "
        "divide N. Default: off.",
        examples=["8"],
    )
    policy: str = Field(
        DEFAULT_POLICY, description=f"Eviction: {', '.join(POLICIES)}. Default: {DEFAULT_POLICY}.", examples=["lru"]
    )
    chunk_tokens: Annotated[int | None, BeforeValidator(_count)] = Field(
        None,
        gt=0,
        le=1 << 16,
        description="Tokens in a full chunk. auto: 64 to 4,096, aiming at 8 MiB.",
        examples=["256"],
    )
    timeout: Annotated[float, BeforeValidator(as_seconds)] = Field(
        2.0, gt=0, le=86400, description="How long a request waits for the tiers. Default: 2s.", examples=["2s"]
    )
    copier: str = Field(
        "auto",
        description="How a GPU's pages are copied: kernel, torch, or auto for the kernel wherever it can run.",
        examples=["kernel"],
    )
    trace: Annotated[Path | None, BeforeValidator(_file)] = Field(
        None,
        description="Record the traffic in this file, with no text, for `kvkeep plan`. Default: off.",
        examples=["~/traffic.jsonl"],
    )
    weights_id: Annotated[str | None, BeforeValidator(_name)] = Field(
        None,
        description="Under a server only: your name for the weights, in place of reading their files. Default: off.",
        examples=["llama-3.1-8b@0e9e39f"],
    )

    @field_validator(*_CHOICES)
    @classmethod
    def _known_choice(cls, name: str, info: ValidationInfo) -> str:
        if name.strip().lower() not in (choices := _CHOICES[str(info.field_name)]):
            raise ValueError(f"{name!r} is not one of {', '.join(choices)}")
        return name.strip().lower()

    def host_ram(self) -> int:
        """Bytes for the RAM tier on this host, before its processes divide them."""
        return available_memory() // 4 if self.ram is None else self.ram

    @property
    def folders(self) -> tuple[Path, ...]:
        """The folders of the disk tier; none if it is off."""
        if isinstance(self.disk, tuple):
            return self.disk
        return () if self.disk == "off" else (self.disk or platformdirs.user_cache_path("kvkeep"),)

    @property
    def roots(self) -> tuple[Path, ...]:
        """All folders of the tiers on this host: that of the shared RAM tier, and the disk tier's."""
        return tuple(dict.fromkeys(filter(None, (self.ram_folder, *self.folders))))


def load_settings(**explicit: Any) -> Settings:
    """Combine explicit values with the environment. None means not given."""
    for name in explicit:
        if name not in Settings.model_fields:
            raise SettingsError(f"{name}: no such setting. The nearest is {_nearest(name)}")
    variables = _variables()
    for name in variables:
        if name.removeprefix(_PREFIX).lower() not in Settings.model_fields:
            _warn_of_unknown(name)
    return _validate(explicit, variables)


def load_copier(explicit: str | None) -> str:
    """The `copier` setting alone, for a device that is made before any store."""
    variables = {} if explicit else {name: text for name, text in _variables().items() if name == f"{_PREFIX}COPIER"}
    return _validate({"copier": explicit}, variables).copier


def _variables() -> dict[str, str]:
    """kvkeep's variables, without the line ends that an environment file from Windows leaves on them."""
    variables = {name.upper(): text for name, text in os.environ.items() if name.upper().startswith(_PREFIX)}
    return {name: text.rstrip("\r\n") for name, text in variables.items() if not _SERVICE_LINK.fullmatch(name)}


def _validate(explicit: dict[str, Any], variables: dict[str, str]) -> Settings:
    given = {name: value for name, value in explicit.items() if value is not None}
    inherited = {name.removeprefix(_PREFIX).lower(): text for name, text in variables.items() if text}
    try:
        return Settings.model_validate(inherited | given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        cause = problem.get("ctx", {}).get("error") or f"{problem['input']!r} is not valid: {problem['msg'].lower()}"
        source = name if name in given else f"{name} (from {_PREFIX}{name.upper()})"
        example = (Settings.model_fields[name].examples or [])[0]
        raise SettingsError(f"{source}: {without_passwords(str(cause))}. Example: {example}") from None


@functools.cache
def _warn_of_unknown(variable: str) -> None:
    """Once for each. An image or a chart may set variables such as KVKEEP_VERSION for its own use."""
    nearest = _nearest(variable.removeprefix(_PREFIX).lower())
    log.warning("Ignoring the variable %r: no such setting. The nearest is %s.", variable, _PREFIX + nearest.upper())


def _nearest(name: str) -> str:
    return difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0)[0]

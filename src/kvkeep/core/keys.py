"""Chained SHA-256 keys: a key stands for all that came before it. docs/record-format.md gives the derivation."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import cast

import numpy as np
import numpy.typing as npt

from kvkeep.core.digests import Key, digest
from kvkeep.core.hints import HintsLike, Visit, read_hints
from kvkeep.core.layout import Layout
from kvkeep.core.stamps import MAX_MODEL_CHARACTERS, Stamp, namespace_id, tenant_mark
from kvkeep.errors import SettingsError

__all__ = ["KEY_BYTES", "Key", "Keys", "Tokens", "check_text", "digest", "page_key", "split_keys"]

Tokens = Sequence[int] | npt.NDArray[np.integer]

KEY_BYTES = 32
_TOKEN = np.dtype("<u4")


class Keys:
    """The keys of one sequence, hashed incrementally as it grows.

    `namespace` must cover all that decides the bytes besides the tokens: weights, configuration, dtype and attention
    backend. `salt` separates tenants, and `adapter` is a digest of the active adapter. `media` maps the position of
    each image's or sound's first token to a digest of its contents. `model` only labels records for people.
    `hints` advise the store, and do not enter the keys. Make one `Keys` for each request: the store counts the loads
    and saves under it and its forks as one use, up to the next lookup that follows a save.
    """

    def __init__(
        self,
        layout: Layout,
        namespace: bytes | str,
        tokens: Tokens = (),
        *,
        salt: bytes | str = b"",
        adapter: bytes | str = b"",
        media: Mapping[int, bytes] | None = None,
        model: str = "",
        hints: HintsLike = None,
    ) -> None:
        self.layout = layout
        self.model = model
        self.hints = read_hints(hints)
        self.visit = Visit()
        salt, adapter = check_text("salt", salt), check_text("adapter", adapter)
        self._root = digest("kvkeep key 1", namespace, layout.identity, salt, adapter)
        self.marks = namespace_id(namespace, layout), tenant_mark(salt)
        self._media: dict[int, bytes] = {}
        self.chain: list[Key] = []
        self._rest = b""
        for position, content in sorted((media or {}).items()):
            self.add_media(position, content)
        self.extend(tokens)

    def __len__(self) -> int:
        """The length of the sequence in tokens."""
        return len(self.chain) * self.layout.key_tokens + len(self._rest) // _TOKEN.itemsize

    @property
    def miss(self) -> str | None:
        """Why the latest lookup or load under these keys brought less than the longest possible hit, if it did."""
        return self.visit.miss

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.model[:MAX_MODEL_CHARACTERS], *self.marks)

    def add_media(self, position: int, content: bytes) -> None:
        """Make the keys from `position` on depend on `content` too. None of them may have been made yet."""
        if position < 0:
            raise ValueError(f"a media position cannot be negative: {position}")
        block, offset = divmod(position, self.layout.key_tokens)
        if block < len(self.chain):
            raise ValueError(f"position {position} has its key already")
        self._media[block] = self._media.get(block, b"") + digest(offset.to_bytes(8, "little"), content)

    def extend(self, tokens: Tokens) -> None:
        """Append tokens to the sequence."""
        ids = np.asarray(tokens)
        if ids.size == 0:
            return
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or int(ids.min()) < 0 or int(ids.max()) >= 1 << 32:
            raise ValueError("tokens must be one flat sequence of integers from 0 to 2**32 - 1")
        data = self._rest + ids.astype(_TOKEN).tobytes()
        step = self.layout.key_tokens * _TOKEN.itemsize
        whole = len(data) - len(data) % step
        key = self.chain[-1] if self.chain else self._root
        for block, start in enumerate(range(0, whole, step), len(self.chain)):
            key = sha256(key + data[start : start + step] + self._media.get(block, b"")).digest()
            self.chain.append(Key(key))
        self._rest = data[whole:]

    def fork(self) -> "Keys":
        """A copy that can grow on its own."""
        twin = object.__new__(Keys)
        vars(twin).update(vars(self), chain=self.chain.copy(), _media=self._media.copy())
        return twin

    def pages(self, group: int, run: range) -> list[Key]:
        """The keys of a run of one group's whole pages."""
        stride = self.layout.groups[group].page_tokens // self.layout.key_tokens
        if run.start < 0 or run.stop * stride > len(self.chain):
            raise ValueError(f"pages {run.start} to {run.stop - 1} of group {group} lie outside {len(self)} tokens")
        return self.chain[(run.start + 1) * stride - 1 : run.stop * stride : stride]


def page_key(keys: Keys, group: int, page: int) -> Key:
    return keys.pages(group, range(page, page + 1))[0]


def split_keys(joined: bytes) -> list[Key]:
    """Many keys are kept, and sent between processes, as one string."""
    return cast("list[Key]", [joined[at : at + KEY_BYTES] for at in range(0, len(joined), KEY_BYTES)])


def check_text(name: str, value: object) -> str | bytes:
    if not isinstance(value, str | bytes):
        raise SettingsError(f"{name}: {value!r} is not text or bytes. Example: 'tenant-7'")
    return value

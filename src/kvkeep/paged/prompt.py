"""A sequence's token ids with their keys, so that they are hashed once."""

import secrets
from array import array
from dataclasses import dataclass, replace

import numpy as np

from kvkeep.core.extents import aligned
from kvkeep.core.hints import DEFAULT_PRIORITY, Hints
from kvkeep.core.keys import Key, Keys, Tokens


def token_array(tokens: Tokens) -> "array[int]":
    if type(tokens) is array and tokens.typecode == "I":
        return tokens[:]
    try:
        if isinstance(tokens, str | bytes | bytearray):
            raise TypeError
        return array("I", tokens.tolist() if hasattr(tokens, "tolist") else tokens)
    except (TypeError, OverflowError):
        raise ValueError("tokens must be one flat sequence of integers from 0 to 2**32 - 1") from None


@dataclass(eq=False, repr=False, slots=True)
class Prompt:
    """Token ids and their keys. It only ever grows, so pages that refer to it stay right."""

    keys: Keys
    tokens: "array[int]"
    root: Key | None
    """The key that the first page follows. None if equal tokens do not prove equal KV within a page."""
    is_private: bool = False

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, tokens: "array[int]") -> None:
        self.tokens += tokens
        self.keys.extend(tokens)

    def fork(self) -> "Prompt":
        return Prompt(self.keys.fork(), self.tokens[:], self.root)

    def with_priority(self, priority: int) -> "Prompt":
        """This prompt with the priority among its hints, so that it also holds in the tiers."""
        if priority in (DEFAULT_PRIORITY, self.keys.hints.priority):
            return self
        return self.with_hints(replace(self.keys.hints, priority=priority))

    def with_hints(self, hints: Hints) -> "Prompt":
        twin = self.fork()
        twin.keys.hints = hints
        return twin

    def private(self, length: int) -> "Prompt":
        """A prompt with random keys, under which a suspended sequence keeps its uncommitted pages."""
        layout = self.keys.layout
        blank = np.zeros(aligned(max(length, 1), layout.hit_tokens), np.uint32)
        keys = Keys(layout, secrets.token_bytes(32), blank, model=self.keys.model, hints=self.keys.hints)
        keys.visit, keys.marks = self.keys.visit, self.keys.marks
        return Prompt(keys, array("I"), None, True)

    def key_before(self, group: int, index: int) -> Key | None:
        """The key that a page must follow to match the first tokens of this prompt's page `index`."""
        layout = self.keys.layout
        if index and self.root:
            return self.keys.chain[index * layout.groups[group].page_tokens // layout.key_tokens - 1]
        return self.root

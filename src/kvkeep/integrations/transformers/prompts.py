"""The distinct prompts of a batch, and the prefixes that they share."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from kvkeep.core.keys import Keys
from kvkeep.integrations.transformers.managed_cache import Checkpoint, ManagedCache
from kvkeep.integrations.transformers.model_inputs import Batch


@dataclass(eq=False)
class DistinctPrompt:
    """One distinct prompt, and the rows of the batch that hold it: beams and return sequences repeat it."""

    keys: Keys
    pad: int
    rows: list[int]
    length: int
    """Its tokens, and any padding on its right, which `keys` leave out."""
    reusable: int
    """How many of its tokens need not be computed, since their logits are not wanted."""
    symbols: npt.NDArray[np.int64]
    """Its tokens, with negative numbers for images, after one that stands for the adapter. They decide its KV."""
    hit: int = 0
    reused: int = 0
    checkpoint: Checkpoint | None = None
    """The last place from which a repeat can resume, until that has been saved."""

    def alone(self) -> "DistinctPrompt":
        """The same prompt as the only row of a batch."""
        return replace(self, pad=0, rows=[0])


@dataclass(eq=False)
class Branch:
    """A whole prompt, or a stem: a prefix of several prompts, which is computed once and then serves as their hit."""

    prompt: DistinctPrompt
    stem: "Branch | None"
    is_stem: bool = False
    cache: ManagedCache | None = None
    """A stem's KV, once that is computed and found finite."""

    @property
    def start(self) -> int:
        """The length from which it will be computed."""
        return max(self.prompt.hit, self.stem.prompt.length if self.stem else 0)


def distinct_prompts(batch: Batch, find: Callable[[int], tuple[Keys, int]]) -> list[DistinctPrompt]:
    """Gather the equal rows. `find` looks one row up, and gives its keys and its hit."""
    numbers: dict[object, int] = {}
    prompts: dict[tuple[bytes, int], DistinctPrompt] = {}
    for row, (tokens, pad) in enumerate(zip(batch.tokens, batch.pads, strict=True)):
        symbols = np.concatenate([[numbers.setdefault(batch.adapter(row), len(numbers))], tokens])
        for position, content in batch.media(row).items():
            symbols[1 + position] = -1 - numbers.setdefault(content, len(numbers))
        if (name := (symbols.tobytes(), batch.right_pad(row))) not in prompts:
            keys, hit = find(row)
            prompts[name] = DistinctPrompt(keys, pad, [], len(tokens), len(tokens) - batch.kept, symbols, hit)
        prompts[name].rows.append(row)
    return list(prompts.values())


def find_branches(
    prompts: Sequence[DistinctPrompt], pass_tokens: int, cut: Callable[[DistinctPrompt, int], int]
) -> list[Branch]:
    """The prompts, and the stems that save more than `pass_tokens`, each before all that start from it.

    `cut` gives the last length, up to a given one, at which a prompt's prefill may stop.
    """
    branches = []
    groups: list[tuple[list[DistinctPrompt], Branch | None]] = [(group, None) for group in _split(prompts, -1)]
    while groups:
        group, stem = groups.pop()
        if len(group) == 1:
            branches.append(Branch(group[0], stem))
            continue
        shared = _shared_length(group)
        length = cut(group[0], shared)
        lacking = sorted((Branch(prompt, stem) for prompt in group if prompt.hit < length), key=lambda b: b.start)
        if sum(length - branch.start for branch in lacking[:-1]) > pass_tokens:
            stem = Branch(replace(lacking[-1].prompt, length=length, reusable=length), stem, is_stem=True)
            branches.append(stem)
        groups += [(part, stem) for part in _split(group, shared)]
    return branches


def _shared_length(group: Sequence[DistinctPrompt]) -> int:
    length = min(prompt.reusable for prompt in group)
    tokens = np.stack([prompt.symbols[1 : 1 + length] for prompt in group])
    return int(np.append((tokens != tokens[0]).any(0), True).argmax())


def _split(group: Iterable[DistinctPrompt], position: int) -> list[list[DistinctPrompt]]:
    """Sort prompts by their token at a position, or at -1 by their adapter. The last part is the first prompt's."""
    parts = defaultdict(list)
    for prompt in group:
        parts[int(prompt.symbols[1 + position]) if position < prompt.reusable else prompt].append(prompt)
    return list(parts.values())[::-1]

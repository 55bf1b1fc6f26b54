"""The pages on the device, and how to find them by their contents."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from kvkeep.core.keys import Key
from kvkeep.core.layout import Layout
from kvkeep.core.retention import State
from kvkeep.paged.prompt import Prompt

GONE = -1
"""The number of a page that is not on the device."""

_SIBLINGS = 8
"""Of the pages that follow one key, only the latest are compared token by token, so that matching takes fixed time."""


class Page:
    """One page on the device. While it has a `prompt`, its bytes never change."""

    __slots__ = (
        "copies",
        "group",
        "holds",
        "index",
        "key",
        "number",
        "parent",
        "priority",
        "prompt",
        "queue",
        "saved",
        "tokens",
        "users",
    )

    def __init__(self, group: int, number: int) -> None:
        self.group = group
        self.number = number
        self.users = 1
        """Active sequences. A page that has none waits in a `queue` to be evicted."""
        self.holds = 0
        """Suspended sequences."""
        self.copies = 0
        """Saves and loads in flight: their leases."""
        self.priority = 0
        self.prompt: Prompt | None = None
        self.key: Key | None = None
        self.parent: Key | None = None
        self.saved = False

    if TYPE_CHECKING:
        queue: OrderedDict["Page", None]
        index: int
        """Its place in `prompt`."""
        tokens: int
        """How many of its tokens are that prompt's."""


class PageIndex:
    """Whole pages by key. With `partial`, also every page by the key before it, to match its first tokens."""

    def __init__(self, layout: Layout, partial: bool) -> None:
        self._page_tokens = [group.page_tokens for group in layout.groups]
        self.partial = partial and not any(isinstance(group.retention, State) for group in layout.groups)
        self.by_key: list[dict[Key, Page]] = [{} for _ in layout.groups]
        self.by_parent: list[dict[Key, tuple[Page, ...]]] = [{} for _ in layout.groups]

    def find(self, prompt: Prompt, group: int, run: range) -> list[Page | None]:
        return list(map(self.by_key[group].get, prompt.keys.pages(group, run)))

    def publish(self, prompt: Prompt, group: int, first: int, pages: Sequence[Page]) -> list[tuple[int, Page]]:
        """List whole pages, from page `first` of a prompt on. Returns those that were there already, by position."""
        by_key, by_parent, tokens = self.by_key[group], self.by_parent[group], self._page_tokens[group]
        parent = prompt.key_before(group, first) if self.partial else None
        run = range(first, first + len(pages))
        earlier = []
        for index, key, page in zip(run, prompt.keys.pages(group, run), pages, strict=True):
            listed = by_key.setdefault(key, page)
            if listed is page:
                page.prompt, page.index, page.key, page.tokens = prompt, index, key, tokens
                if parent is not None:
                    page.parent, alone = parent, (page,)
                    siblings = by_parent.setdefault(parent, alone)
                    if siblings is not alone:
                        by_parent[parent] = (page, *siblings[: _SIBLINGS - 1])
            else:
                earlier.append((index, listed))
            parent = parent and key
        return earlier

    def publish_tail(self, prompt: Prompt, page: Page, length: int) -> None:
        """List the unfinished last page of `length` tokens, unless another page has all that it has."""
        group = page.group
        index, tokens = divmod(length, self._page_tokens[group])
        parent = prompt.key_before(group, index) if self.partial else None
        if parent is not None and self.closest(prompt, group, index)[0] < tokens:
            page.prompt, page.index, page.parent, page.tokens = prompt, index, parent, tokens
            self.by_parent[group][parent] = (page, *self.by_parent[group].get(parent, ())[: _SIBLINGS - 1])

    def withdraw(self, pages: Iterable[Page]) -> None:
        for page in pages:
            if page.key is not None:
                del self.by_key[page.group][page.key]
            if page.parent is not None:
                by_parent = self.by_parent[page.group]
                siblings = by_parent.pop(page.parent, ())
                if (len(siblings) != 1 or siblings[0] is not page) and siblings:
                    by_parent[page.parent] = tuple([other for other in siblings if other is not page])
            page.prompt = page.key = page.parent = None

    def closest(self, prompt: Prompt, group: int, index: int) -> tuple[int, Page | None]:
        """The page that shares the most leading tokens with page `index` of a prompt, and how many."""
        parent = prompt.key_before(group, index)
        start = index * self._page_tokens[group]
        wanted = prompt.tokens[start : start + self._page_tokens[group]]
        most, best = 0, None
        for page in self.by_parent[group].get(parent, ()) if parent else ():
            assert page.prompt is not None
            shared = 0
            for ours, theirs in zip(wanted, page.prompt.tokens[start : start + page.tokens], strict=False):
                if ours != theirs:
                    break
                shared += 1
            if shared > most:
                most, best = shared, page
        return most, best

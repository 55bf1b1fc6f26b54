"""`Page`, and the index that finds a page on the device by its contents."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvkeep.core.keys import Key
from kvkeep.core.layout import Layout
from kvkeep.core.retention import State
from kvkeep.paged.prompt import Prompt

GONE = -1
"""The number of a page that is not on the device."""

_SIBLINGS = 8
"""Of the pages that follow one key, only the latest are compared token by token, so that matching takes fixed time."""


@dataclass(eq=False, repr=False, slots=True)
class Page:
    """One page on the device. It has a `prompt` while it is published in the index, and its bytes never change then."""

    group: int
    number: int
    users: int = 1
    """How many active sequences use it. A page that has none waits in a `queue` to be evicted."""
    holds: int = 0
    """How many suspended sequences want it back."""
    copies: int = 0
    """How many saves and loads in flight lease it."""
    priority: int = 0
    prompt: Prompt | None = None
    key: Key | None = None
    parent: Key | None = None
    saved: bool = False
    queue: OrderedDict["Page", None] = field(init=False)
    index: int = field(init=False)
    """Its place in `prompt`."""
    tokens: int = field(init=False)
    """How many tokens it holds: a whole page's, or fewer in a sequence's last page."""


class PageIndex:
    """Finds whole pages by key. With `partial`, it also finds the pages that follow a key, to match their first tokens.

    Usually the prompt of a page names the next one, so `by_parent` lists only the pages at which prompts branch.
    """

    def __init__(self, layout: Layout, partial: bool) -> None:
        self._page_tokens = [group.page_tokens for group in layout.groups]
        self.partial = partial and not any(isinstance(group.retention, State) for group in layout.groups)
        self.by_key: list[dict[Key, Page]] = [{} for _ in layout.groups]
        self.by_parent: list[dict[Key, list[Page]]] = [{} for _ in layout.groups]

    def find(self, prompt: Prompt, group: int, run: range) -> list[Page | None]:
        return list(map(self.by_key[group].get, prompt.keys.pages(group, run)))

    def publish(self, prompt: Prompt, group: int, first: int, pages: Sequence[Page]) -> list[tuple[int, Page]]:
        """Index whole pages, from page `first` of a prompt on. Returns the pages that had those keys already."""
        add, tokens = self.by_key[group].setdefault, self._page_tokens[group]
        earlier, index, branches = [], first, True
        for key in prompt.keys.pages(group, range(first, first + len(pages))):
            page = pages[index - first]
            listed = add(key, page)
            if listed is page:
                page.prompt = prompt
                page.index = index
                page.key = key
                page.tokens = tokens
                if branches:
                    self._list_branch(prompt, page)
                    branches = False
            else:
                earlier.append((index, listed))
                branches = True
            index += 1
        return earlier

    def publish_tail(self, prompt: Prompt, page: Page, length: int) -> None:
        """Index the unfinished last page of `length` tokens, unless another page starts with the same tokens."""
        index, tokens = divmod(length, self._page_tokens[page.group])
        if self.partial and prompt.root and self.closest(prompt, page.group, index)[0] < tokens:
            page.prompt, page.index, page.tokens = prompt, index, tokens
            self._list_branch(prompt, page)

    def unpublish(self, pages: Iterable[Page]) -> None:
        by_key = self.by_key
        for page in pages:
            if page.key is not None:
                del by_key[page.group][page.key]
            if page.parent is not None:
                siblings = self.by_parent[page.group][page.parent]
                siblings.remove(page)
                if not siblings:
                    del self.by_parent[page.group][page.parent]
            page.prompt = page.key = page.parent = None

    def closest(self, prompt: Prompt, group: int, index: int) -> tuple[int, Page | None]:
        """The page that shares the most leading tokens with page `index` of a prompt, and how many."""
        parent, tokens = prompt.key_before(group, index), self._page_tokens[group]
        start = index * tokens
        if parent is None or start >= len(prompt.tokens):
            return 0, None
        leading = prompt.tokens[start]
        candidates = self.by_parent[group].get(parent, [])
        before = self.by_key[group].get(parent)
        theirs = before.prompt if before else None
        if theirs and theirs.root and start + tokens <= len(theirs.tokens) and theirs.tokens[start] == leading:
            candidates = [*candidates, *filter(None, self.find(theirs, group, range(index, index + 1)))]
        most, best = 0, None
        for page in candidates:
            if page.prompt is not None and page.prompt.tokens[start] == leading:
                end, shared = min(start + page.tokens, len(prompt.tokens)), 1
                while start + shared < end and page.prompt.tokens[start + shared] == prompt.tokens[start + shared]:
                    shared += 1
                if shared > most:
                    most, best = shared, page
        return most, best

    def _list_branch(self, prompt: Prompt, page: Page) -> None:
        parent = prompt.key_before(page.group, page.index) if self.partial else None
        if parent is not None:
            page.parent = parent
            siblings = self.by_parent[page.group].setdefault(parent, [])
            siblings.append(page)
            if len(siblings) > _SIBLINGS:
                siblings.pop(0).parent = None

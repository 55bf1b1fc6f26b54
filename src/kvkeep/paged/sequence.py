"""One sequence's lengths, status and pages."""

import operator
from typing import Literal

import numpy as np
import numpy.typing as npt

from kvkeep.core.closing import Closing
from kvkeep.core.keys import Tokens
from kvkeep.errors import PagesLostError
from kvkeep.paged.allocator import Allocator
from kvkeep.paged.claims import Claim
from kvkeep.paged.offloader import Run, stretches
from kvkeep.paged.page_index import Page
from kvkeep.paged.page_table import PageTable
from kvkeep.paged.prompt import Prompt, token_array
from kvkeep.paged.reuse import WantedRun, acquire

Status = Literal["active", "suspended", "closed"]


class Sequence(Closing):
    """One request's pages, made by `PagedCache.open` or `fork`. It keeps `committed <= history <= capacity`.

    `capacity` tokens have pages, `history` have their final KV in them, and `committed` are offered for reuse.
    A call that fails leaves the sequence as it was.
    """

    def __init__(
        self,
        allocator: Allocator,
        prompt: Prompt,
        runs: list[Run],
        priority: int,
        committed: int,
        history: int,
        committing: bool = True,
    ) -> None:
        self._allocator = allocator
        self.prompt = prompt
        self._owns_prompt = False
        self._layout = prompt.keys.layout
        self._rules = allocator.rules
        self._priority = priority
        self._committed = self._offered = self._marked = committed
        self._history = self._capacity = history
        self.committing = committing
        self._status: Status = "active"
        self.tables = [PageTable() for _ in self._layout.groups]
        self._claims: list[Claim] = []
        self._snapshots: list[Page] = []
        """The latest snapshots of the recurrent states, which the next ones will replace."""
        self.held: list[Page] = []
        self._wants: list[WantedRun] = []
        """While suspended: the pages that were in use, and where to find them again."""
        self._install(runs)
        allocator.sequences[self] = None

    @property
    def committed(self) -> int:
        return self._committed

    @property
    def history(self) -> int:
        return self._history

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def status(self) -> Status:
        return self._status

    def table(self, group: int = 0) -> npt.NDArray[np.int32]:
        """A group's page numbers by position, with -1 where the window has passed. A recurrent group has one page.

        Any call that changes the cache may renumber pages, so read the tables of a step after all of its calls.
        """
        self._require("active")
        return self.tables[group].numbers()

    def resize(self, capacity: int) -> None:
        """Grow, or shrink as far as `history`. Raises OutOfPagesError if active sequences leave no room."""
        self._require("active")
        self._reconcile(self._committed, self._history, operator.index(capacity))

    def advance(self, history: int) -> None:
        """Declare that the work which writes the KV of the first `history` tokens has been issued."""
        self._require("active")
        history = operator.index(history)
        if history < self._history:
            raise ValueError(f"history cannot go back from {self._history} to {history}; keep drafts beyond it")
        self._reconcile(self._committed, history, self._capacity)

    def commit(self, tokens: Tokens, *, mark: bool = False) -> None:
        """Name the tokens that follow the committed ones, and so offer their pages for reuse.

        If that reaches `history` at the end of a page, recurrent states are copied to snapshots, which replace the
        previous ones. `mark` makes them stay, and has an eager cache save now: use it where requests will branch.
        """
        self._require("active")
        if not self.committing:
            raise RuntimeError("this sequence has stopped committing")
        ids, start, prompt = token_array(tokens), self._committed, self.prompt
        end = start + len(ids)
        if end > self._history:
            raise ValueError(f"cannot commit {end} tokens of a history of {self._history}; call advance first")
        known = prompt.tokens[start:end]
        if not ids.tobytes().startswith(known):
            raise ValueError(f"these are not the prompt's tokens from position {start} on")
        if len(ids) > len(known):
            if not self._owns_prompt:
                self.prompt, self._owns_prompt = prompt.fork(), True
            self.prompt.extend(ids[len(known) :])
        if end // self._layout.key_tokens > start // self._layout.key_tokens:
            self._publish(start, end)
        self._reconcile(end, self._history, self._capacity)
        if self._rules.states and end == self._history and end > start and not end % self._layout.hit_tokens:
            self._snapshot()
        if mark:
            self._marked = end
        if (offloader := self._allocator.offloader).is_eager:
            upto = end if mark else end - end % offloader.chunk_tokens
            if upto > self._offered:
                self._save(self._offered, upto, snapshots=mark)

    def stop_committing(self) -> None:
        """Offer no further tokens, so that a window need not keep its pages until they are named."""
        self._require("active")
        self.committing = False
        self._reconcile(self._committed, self._history, self._capacity)

    def fork(self) -> "Sequence":
        """A sequence with the same history, which shares the whole pages and copies the rest. For beams."""
        self._require("active")
        if self.committing and self._committed < self._history:
            raise ValueError("commit the whole history, or stop committing, before a fork")
        runs: list[Run] = []
        claims = self._rules.claims(self._committed, self._history, self._history, self.committing, True)
        for index, table in enumerate(self.tables):
            runs += [(index, first, pages) for first, pages in table.runs(claims[index])]
        open_ends = [pages for group, first, pages in runs if self.is_writable(group, first + len(pages) - 1)]
        tails = self._allocator.duplicate([pages.pop() for pages in open_ends])
        self._allocator.use(page for _, _, pages in runs for page in pages)
        for pages, tail in zip(open_ends, tails, strict=True):
            pages.append(tail)
        prompt = self.prompt.fork()
        return Sequence(self._allocator, prompt, runs, self._priority, self._committed, self._history, self.committing)

    def suspend(self) -> None:
        """Shrink to `history` and let others have the pages. They are saved only if and when that happens."""
        self.resize(self._history)
        private = self.prompt.private(self._history)
        for group, table in enumerate(self.tables):
            for first, pages in table.runs(self._claims[group]):
                for at, page in enumerate(pages, first):
                    if page.prompt is None:
                        self._allocator.index.publish(private, group, at, [page])
                    page.holds += 1
                    page.saved = False  # A tier may have let it go since.
                self._wants += [(prompt, group, run) for prompt, run in stretches(first, pages, self._keyed_by)]
                self.held += pages
        self.held.reverse()
        self._status, self.prompt.keys.visit.is_suspended = "suspended", True
        self._reconcile(self._committed, self._history, self._capacity)

    def resume(self) -> None:
        """Get all of the pages back, or none.

        Raises OutOfPagesError if there is no room now, and PagesLostError if a page was evicted and no tier has it.
        """
        self._require("suspended")
        runs = acquire(self._allocator, self._wants, spare=[])
        if runs is None:
            raise PagesLostError("pages of this suspended sequence were evicted and are in no tier; recompute it")
        for (prompt, _, _), (group, first, pages) in zip(self._wants, runs, strict=True):
            for at, page in enumerate(pages if prompt.is_private else (), first):
                if self.committing or self.is_writable(group, at):  # Any other may be shared with a fork.
                    self._allocator.index.unpublish([page])
                    page.saved = False
        self._release_holds()
        self._status = "active"
        self._install(runs)

    def close(self) -> None:
        """Give up the pages. Committed ones stay for reuse until their memory is needed."""
        if self._status == "closed":
            return
        try:
            if self._allocator.offloader.is_eager and self._allocator.offloader.store.is_open:
                self._save(0, self._committed, snapshots=True, again=True)  # This also renews them in the tiers.
        finally:
            for index, tokens in self._rules.paged if self._status == "active" else ():
                tail = self.tables[index].pages[self._committed // tokens] if self._committed % tokens else None
                if tail is not None and tail.users == 1 and tail.prompt is None:
                    self._allocator.index.publish_tail(self.prompt, tail, self._committed)
            self._status = "closed"
            if self.held:
                self._release_holds()
            self._reconcile(self._committed, self._history, self._capacity)
            del self._allocator.sequences[self]

    def is_writable(self, group: int, at: int) -> bool:
        """Internal: whether the engine may still write to page `at` of a group."""
        return group in self._rules.states or at >= self._history // self._layout.groups[group].page_tokens

    def _reconcile(self, committed: int, history: int, capacity: int) -> None:
        """Take on these lengths, and exactly the pages that they claim. Every change ends here."""
        claims = self._rules.claims(committed, history, capacity, self.committing, self._status == "active")
        if claims != self._claims:
            if capacity > self._capacity:
                self._grow(claims)
            else:
                self._narrow(claims)
            self._claims = claims
        self._committed, self._history, self._capacity = committed, history, capacity

    def _grow(self, claims: list[Claim]) -> None:
        wanted = [claims[index][2] - len(table.pages) for index, table in enumerate(self.tables)]
        for index, pages in enumerate(self._allocator.allocate(wanted)):
            self.tables[index].put(claims[index][2] - len(pages), pages)

    def _narrow(self, claims: list[Claim]) -> None:
        dropped = list(map(PageTable.narrow, self.tables, claims))
        self._allocator.release(dropped[0] if len(dropped) == 1 else _interleave(dropped), self._priority)

    def _install(self, runs: list[Run]) -> None:
        for group, first, pages in runs:
            self.tables[group].put(first, pages)
        self._claims = self._rules.claims(self._committed, self._history, self._capacity, self.committing, True)
        if not self._rules.only_full:  # A window's runs may begin before its claim, and end before its length.
            for table, (_, _, end) in zip(self.tables, self._claims, strict=True):
                table.put(end, [])
            self._narrow(self._claims)

    def _publish(self, start: int, end: int) -> None:
        """Index the pages that became whole. Where another sequence was first, use its page and free ours."""
        for index, tokens in self._rules.paged:
            table, first = self.tables[index], start // tokens
            ours = list(filter(None, table.pages[first : end // tokens]))
            for at, earlier in self._allocator.index.publish(self.prompt, index, first, ours):
                self._allocator.use([earlier])
                self._allocator.release([ours[at - first]])
                table.put(at, [earlier])

    def _snapshot(self) -> None:
        """Copy the recurrent states, unless that has been done or there is no room."""
        allocator, groups = self._allocator, self._layout.groups
        places = {index: self._committed // groups[index].page_tokens - 1 for index in self._rules.states}
        new = [at for at, page in places.items() if not allocator.index.find(self.prompt, at, range(page, page + 1))[0]]
        if not new or not allocator.has_room(allocator.counts(new)):
            return
        for page in self._snapshots:
            if page.prompt is not None and (page.index + 1) * groups[page.group].page_tokens > self._marked:
                allocator.discard(page)
        self._snapshots = allocator.duplicate([page for index in new for page in self.tables[index].pages if page])
        for page in self._snapshots:
            allocator.index.publish(self.prompt, page.group, places[page.group], [page])
        allocator.release(self._snapshots, self._priority)

    def _save(self, start: int, end: int, *, snapshots: bool, again: bool = False) -> None:
        runs = [(index, range(start // tokens, end // tokens)) for index, tokens in self._rules.paged]
        for page in self._snapshots if snapshots else ():
            if page.prompt is not None:
                runs.append((page.group, range(page.index, page.index + 1)))
        self._allocator.offloader.save(self.prompt, runs, again=again)
        self._offered = end

    def _keyed_by(self, page: Page) -> Prompt:
        """The prompt under whose keys a suspended sequence finds this page again."""
        return page.prompt if page.prompt is not None and page.prompt.is_private else self.prompt

    def _release_holds(self) -> None:
        self._allocator.release_holds(self.held)
        self.held, self._wants, self.prompt.keys.visit.is_suspended = [], [], False

    def _require(self, status: Status) -> None:
        if self._status != status:
            raise RuntimeError(f"this sequence is {self._status}, not {status}")


def _interleave(groups: list[list[Page]]) -> list[Page]:
    """Merge the groups' pages evenly, so that eviction shortens a sequence in all of them at once."""
    places = [(at / len(pages), page) for pages in groups for at, page in enumerate(pages)]
    return [page for _, page in sorted(places, key=operator.itemgetter(0))]

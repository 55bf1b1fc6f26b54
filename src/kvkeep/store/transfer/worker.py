"""The worker runs one rank's jobs in the background, within their deadlines. It does not know what RAM holds."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from kvkeep.core.layout import Layout
from kvkeep.core.stamps import Selection
from kvkeep.devices.base import Fence
from kvkeep.host.threads import Alarms
from kvkeep.store.jobs import (
    Cancel,
    Ended,
    Found,
    JobId,
    Loaded,
    LoadJob,
    LookupJob,
    Prefetched,
    PrefetchOrder,
    Result,
    SaveJob,
)
from kvkeep.store.transfer.load import LoadTask
from kvkeep.store.transfer.lookup import LookupTask
from kvkeep.store.transfer.prefetch import Backlog, PrefetchTask
from kvkeep.store.transfer.resources import Resources
from kvkeep.store.transfer.save import SaveTask
from kvkeep.store.transfer.shared_load import SharedLoadTask
from kvkeep.store.transfer.shared_prefetch import SharedPrefetchTask
from kvkeep.store.transfer.shared_save import SharedSaveTask
from kvkeep.store.transfer.task import Task

log = logging.getLogger("kvkeep")

_MAX_UNNOTED = 64
_NOTE_SECONDS = 1.0
"""The tiers hear of a hit after this long, or before the next save if that is sooner. Telling them at once would
compete for the GIL with the pass that computes the first token."""


class Worker:
    """`report` is called with each result, from any thread. The worker closes `resources`."""

    def __init__(self, resources: Resources, report: Callable[[Result], None]) -> None:
        self.resources = resources
        self._report = report
        self.alarms = Alarms()
        self._tasks: dict[JobId, Task] = {}
        self._ended = threading.Condition()
        self._note_delay = _NOTE_SECONDS
        self._unnoted: list[LoadTask] = []
        self._backlogs = {each.readers: Backlog(each.readers, each.tier.threads[0]) for each in resources.tiers}

    def look_up(self, job: LookupJob) -> None:
        self._start(job.id, LookupTask(self.resources, job, self._relay))

    def prefetch(self, order: PrefetchOrder, layout: Layout | None = None) -> None:
        """Follow an order of the prefetch planner. `layout` is this rank's, if that may differ from the manager's."""
        if isinstance(order, LookupJob):
            self.look_up(order)
        elif isinstance(order, Cancel):
            self.cancel(order.job, order.reason)
        else:
            rank, job = self.resources, replace(order, layout=layout or order.layout)
            rest = job, self._backlogs, self._relay
            self._start(
                job.id, SharedPrefetchTask(rank, rank.shared, *rest) if rank.shared else PrefetchTask(rank, *rest)
            )

    def copy(self, job: LoadJob | SaveJob, fence: Fence) -> None:
        """Start a load or a save. The compute thread records `fence` after the pages' last reader and writer."""
        task = self._copy_task(job, fence)
        if isinstance(job, SaveJob) and job.learnt:
            self.resources.metadata.keep_learnt(job.learnt)
        if isinstance(task, SaveTask):
            self._note_uses()
            task.snapshot()
        self._start(job.id, task)

    def refuse(self, job: LoadJob | SaveJob, fence: Fence, reason: str) -> None:
        """Answer a job without copying anything."""
        self._tasks[job.id] = self._copy_task(job, fence)
        self.cancel(job.id, reason)

    def cancel(self, job: JobId, reason: str = "cancelled") -> None:
        """Start no more of a job's copies. Its results come when those in flight have ended."""
        if (task := self._tasks.get(job)) is not None:
            task.stop(reason)

    def flush(self) -> None:
        """Wait until the jobs started so far have ended, or their deadlines have passed. It skips prefetches."""
        self._wait({job: task for job, task in self._tasks.copy().items() if not isinstance(task, PrefetchTask)})

    def stop_saves(self, erased: Selection) -> None:
        """Cancel the saves of chunks that are being erased, and wait until their writes have ended."""
        saves = ((job, task) for job, task in self._tasks.copy().items() if isinstance(task, SaveTask))
        tasks = {job: task for job, task in saves if task.is_among(erased)}
        for job in tasks:
            self.cancel(job, "erased")
        self._wait(tasks)

    def close(self) -> None:
        for job in list(self._tasks):
            self.cancel(job)
        self._note_uses()
        self.resources.close()
        self.alarms.close()

    def _wait(self, tasks: Mapping[JobId, Task]) -> None:
        deadline = max((task.deadline for task in tasks.values()), default=0.0)
        with self._ended:
            self._ended.wait_for(lambda: tasks.keys().isdisjoint(list(self._tasks)), deadline - time.monotonic())

    def _copy_task(self, job: LoadJob | SaveJob, fence: Fence) -> LoadTask | SaveTask:
        rank, shared, relay = self.resources, self.resources.shared, self._relay
        if isinstance(job, LoadJob):
            return SharedLoadTask(rank, shared, job, fence, relay) if shared else LoadTask(rank, job, fence, relay)
        return SharedSaveTask(rank, shared, job, fence, relay) if shared else SaveTask(rank, job, fence, relay)

    def _start(self, job: JobId, task: Task) -> None:
        self._tasks[job] = task
        self.alarms.set(job, task.deadline, partial(self.cancel, job, "timeout"))
        task.start()

    def _note_later(self, task: LoadTask) -> None:
        self._unnoted.append(task)
        if not self._note_delay or len(self._unnoted) >= _MAX_UNNOTED:
            self._note_uses()
        elif len(self._unnoted) == 1:
            self.alarms.set("uses", time.monotonic() + self._note_delay, self._note_uses)

    def _note_uses(self) -> None:
        with self._ended:
            tasks, self._unnoted = self._unnoted, []
            for task in tasks:
                task.note_use()

    def _relay(self, result: Result) -> None:
        if isinstance(result, Found | Prefetched | Loaded | Ended):
            self.alarms.clear(result.job)
            with self._ended:
                task, rank = self._tasks.pop(result.job), self.resources
                if isinstance(result, Loaded) and isinstance(task, LoadTask) and (rank.tiers or rank.shared):
                    self._note_later(task)
                self._ended.notify_all()
        try:
            self._report(result)
        except Exception:  # An engine's lease callback can raise. The job must still come to its end.
            log.exception("Reporting a result failed.")

"""The connector in a worker: it hands the scheduler's jobs to this rank's worker, behind fences."""

import atexit
import contextlib
import copy
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvkeep.core.keys import digest
from kvkeep.core.shares import each_share
from kvkeep.devices.base import Device, Fence
from kvkeep.devices.torch import TorchDevice
from kvkeep.integrations import callers
from kvkeep.integrations.vllm import pages
from kvkeep.integrations.vllm.adapters import LoadedAdapters
from kvkeep.integrations.vllm.fingerprint import Weights, setup_digest, setup_facts, setup_fields, weights_digest
from kvkeep.integrations.vllm.floats import floats_of
from kvkeep.integrations.vllm.groups import Groups
from kvkeep.integrations.vllm.messages import Handshake, Orders, Results
from kvkeep.integrations.vllm.pages import LayerCache
from kvkeep.integrations.vllm.replicas import local_replicas
from kvkeep.integrations.vllm.shares import RankShares
from kvkeep.settings import Settings
from kvkeep.store import assembly
from kvkeep.store.housekeeping.housekeeper import Housekeeper
from kvkeep.store.jobs import JobId, Loaded, Result, SaveJob
from kvkeep.store.transfer.finite import FiniteCheck
from kvkeep.store.transfer.resources import Replica

_IDLE_SECONDS = 0.005
"""The longest that an empty step waits for a result, and so the longest that it delays a new request."""
_LOAD_SECONDS = 0.015
"""The same while a load is in flight, so that a hit of a few thousand tokens ends in the step that starts it."""
_GAUGE_SECONDS = 1.0
"""The tiers' gauges travel with each result, and with a step that has none at most this often."""


class WorkerSide:
    """Runs each step's orders on one rank, and collects their results for the scheduler."""

    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._config = config
        self._copier = settings.copier
        self._blocks = cache_config.num_blocks
        groups = Groups(cache_config)
        self._groups, self._layers = groups.unsized, groups.layers
        runner = getattr(callers.caller("WorkerBase"), "model_runner", None)
        loaded = getattr(runner, "get_model", lambda: None)()
        self._shares = None
        if settings.kv_shards is not None:
            draft = getattr(runner, "get_draft_model", lambda: None)()
            models = [model for model in (loaded, draft) if model is not None]
            self._shares = RankShares(config, self._layers, settings.kv_shards, models)
        self._cuts = self._shares.cuts if self._shares is not None else ()

        parallel = config.parallel_config
        self._ram = assembly.private_ram(settings, parallel.local_world_size)
        stage, rank = divmod(parallel.rank % parallel.world_size, parallel.tensor_parallel_size)
        shard, replica = divmod(rank, cache_config.kv_tp_replicas)
        self._results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self._worker = assembly.open_worker(
            settings,
            ram=self._ram,
            report=self._results.put,
            shards=dict.fromkeys(range(len(self._groups)), f"stage {stage} shard {shard}"),
            replica=Replica(replica, cache_config.kv_tp_replicas),
        )
        if self._shares is not None:
            self._worker.resources.name_parts(self._shares.parts())
        self._housekeeper = Housekeeper(settings, worker=self._worker)
        self._weights: Future[Weights | None] = Future()
        self._is_named = settings.weights_id is not None
        if settings.weights_id is not None:
            self._weights.set_result(Weights(digest("weights_id", settings.weights_id), {}))
        else:
            threading.Thread(target=self._identify, args=(loaded,), name="kvkeep-fingerprint", daemon=True).start()
        self._adapters = LoadedAdapters() if config.lora_config is not None else None

        self._device: Device | None = None
        self._facts: dict[str, Any] = {}
        self._setup = self._named_setup = b""
        self._orders = Orders()
        self._loading: dict[JobId, str] = {}
        self._held: dict[JobId, tuple[SaveJob, Fence]] = {}
        self._mistrusted: set[str] = set()
        self._finished: set[str] = set()
        self._outgoing: list[Result] = []
        self._has_just_reported = False
        self._gauges_due = 0.0
        self._closed = False
        atexit.register(self.close)

    def register(self, kv_caches: dict[str, Any]) -> None:
        if self._shares is None:
            groups = self._groups
            caches = [[LayerCache(name, spec, kv_caches[name]) for name, spec in layers] for layers in self._layers]
        else:
            groups = [self._groups[cut.group] for cut in each_share(self._cuts)]
            caches = self._shares.split(kv_caches)
        tensors = [[layer.cache for layer in layers] for layers in caches]
        self._device = pages.make_device(groups, tensors, self._blocks, self._copier)
        if (pinner := self._device.pinner) is not None:
            self._worker.resources.pin(self._ram // local_replicas(self._config.parallel_config), pinner)
        self._facts = setup_facts(self._config, caches, self._cuts, is_named=self._is_named)
        self._setup = setup_digest(self._facts)
        self._named_setup = setup_digest(setup_facts(self._config, caches, self._cuts, is_named=True))
        if isinstance(self._device, TorchDevice):
            for index, (group, layers) in enumerate(zip(self._device.layout.groups, caches, strict=True)):
                floats = floats_of(self._config, group, [(layer.spec, layer.cache) for layer in layers])
                self._worker.resources.checks[index] = FiniteCheck(group.page_bytes, floats)

    def handshake(self) -> Handshake:
        """Describe this rank to the scheduler. It waits for the weights' hash, which runs beside the start."""
        assert self._device is not None
        weights = self._weights.result()
        sizes = tuple(group.page_bytes for group in self._device.layout.groups)
        fingerprint, resources = weights and digest(weights.digest, self._setup), self._worker.resources
        learnt = resources.metadata.recall_learnt()
        shake = Handshake(fingerprint, self._named_setup, sizes, self._ram, resources.tier_names, learnt)
        files, slices = weights or (b"", {})
        shake = replace(shake, cuts=self._cuts, slices=slices, fields=setup_fields(self._facts), weights=files)
        parts = tuple(map(resources.part, range(len(sizes))))
        return replace(shake, shared_ram=resources.shared.identity if resources.shared else None, parts=parts)

    def begin_step(self, orders: Orders) -> None:
        """Take a step's orders. Lookups start before the forward pass, so that their answers leave with its output."""
        self.start_saves()  # With a drafter, pipeline stages before the last are never asked to.
        self._mistrusted -= self._finished
        self._orders = copy.copy(orders)  # Its parts are replaced as they are done.
        for job in orders.lookups:
            self._worker.look_up(job)
        for order in orders.prefetches:
            assert self._device is not None
            self._worker.prefetch(order, self._device.layout)
        for job_id, is_sound in orders.verdicts.items():
            if (held := self._held.pop(job_id, None)) is None:
                continue
            if is_sound:
                self._worker.copy(*held)
            else:
                self._worker.refuse(*held, "not_finite")

    def start_loads(self) -> None:
        """Start the step's loads, behind all earlier readers and writers of their blocks, zeroing included."""
        orders = self._orders
        if orders.loads:
            assert self._device is not None
            fence = self._device.fence()
            for request, job, use in orders.loads:
                self._loading[job.id] = request
                if use is not None and self._adapters is not None and self._adapters.contradicts(use):
                    self._worker.refuse(job, fence, "other_adapter")
                else:
                    self._worker.copy(job, fence)
        for job_id in orders.cancelled:
            self._worker.cancel(job_id)
        orders.loads, orders.cancelled = [], []

    def start_saves(self) -> None:
        """Start the step's saves, behind its last writer, which is the drafter if there is one."""
        orders = self._orders
        if self._adapters is not None:
            self._mistrusted.update(name for name, use in orders.adapters.items() if not self._adapters.confirms(use))
        if orders.saves:
            assert self._device is not None
            fence = self._device.fence()
            for request, job in orders.saves:
                if request in self._mistrusted:
                    self._worker.refuse(job, fence, "other_adapter")
                elif orders.holds_saves:
                    self._held[job.id] = job, fence
                else:
                    self._worker.copy(job, fence)
        orders.saves, orders.adapters = [], {}

    def transfers(self, finished_requests: set[str]) -> KVConnectorTransferResults:
        """The loads that have ended, failed ones too: vLLM holds their requests and blocks until it is told."""
        self._finished = finished_requests
        transfers = KVConnectorTransferResults()
        for result in self._arrivals():
            self._outgoing.append(result)
            if isinstance(result, Loaded):
                request = self._loading.pop(result.job)
                transfers.finished_recving.add(request)
                if not result.complete:
                    transfers.failed_recving.add(request)
        return transfers

    def results(self) -> Results | None:
        outgoing, self._outgoing = self._outgoing, []
        self._has_just_reported = bool(outgoing)
        if not outgoing and time.monotonic() < self._gauges_due:
            return None
        self._gauges_due = time.monotonic() + _GAUGE_SECONDS
        return Results(outgoing, {self._config.parallel_config.rank: self._worker.resources.tier_stats()})

    def flush(self) -> None:
        self._worker.flush()

    def drop_held_saves(self) -> None:
        """Their blocks have lost their contents in a sleep."""
        while self._held:
            self._worker.refuse(*self._held.popitem()[1], "cancelled")

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self.flush()
        self._housekeeper.close()
        self._worker.close()
        if self._adapters is not None:
            self._adapters.close()

    def _arrivals(self) -> Iterator[Result]:
        """The results so far. An idle step waits for one, since spinning would take the GIL from the copies.

        It does not if the step before had any: with async scheduling, the scheduler has yet to read those.
        """
        seconds = _LOAD_SECONDS if self._loading else _IDLE_SECONDS
        with contextlib.suppress(queue.Empty):
            yield self._results.get(self._orders.is_idle and not self._has_just_reported, seconds)
            while True:
                yield self._results.get_nowait()

    def _identify(self, loaded: Any) -> None:
        try:
            metadata = self._worker.resources.metadata
            self._weights.set_result(weights_digest(self._config, loaded, metadata, by_slice=bool(self._cuts)))
        except BaseException as error:
            self._weights.set_exception(error)

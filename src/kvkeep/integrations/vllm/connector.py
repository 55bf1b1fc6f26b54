"""vLLM's hooks, each passed on to the side that it belongs to."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvkeep.core.shares import check_ranks
from kvkeep.integrations import callers
from kvkeep.integrations.vllm import config, contract, siblings, support
from kvkeep.integrations.vllm.messages import Handshake, Orders, Results
from kvkeep.integrations.vllm.metrics import Exporter, Report
from kvkeep.integrations.vllm.scheduler import SchedulerSide, Surroundings
from kvkeep.integrations.vllm.worker import WorkerSide

# The store's messages then appear in vLLM's log, in its format and at its level.
logging.getLogger("kvkeep").parent = logging.getLogger("vllm")

with contextlib.suppress(ValueError):  # A MultiConnector reads its children's stats by their registered names.
    KVConnectorFactory.register_connector(config.NAME, __name__, config.NAME)


class KVKeepConnector(KVConnectorBase_V1, SupportsHMA):
    """kvkeep as a KV connector. `kvkeep vllm-config` prints the configuration that selects it."""

    _scheduler: SchedulerSide
    _worker: WorkerSide

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        support.check_config(vllm_config)
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._settings = config.vllm_settings(**transfer.kv_connector_extra_config)
        config.check_role(config.own_role(transfer), self._settings)
        if self._settings.kv_shards is not None:
            check_ranks(self._settings.kv_shards, vllm_config.parallel_config.tensor_parallel_size)
        parent = callers.caller("MultiConnector")
        self._has_siblings = parent is not None
        if role == KVConnectorRole.WORKER:
            self._worker = WorkerSide(vllm_config, kv_cache_config, self._settings)
            if parent is not None:
                siblings.pack_handshake(parent, self._worker.handshake)
        else:
            contract.warn_if_untested()
            engine, scheduler = callers.caller("EngineCore"), callers.caller("SchedulerInterface")
            self._surroundings = Surroundings(engine, scheduler, self._has_siblings)
            outer_config = vllm_config if parent is None else parent._vllm_config
            config.insist_on_recompute(outer_config)
            config.warn_of_embeddings(outer_config)
            if parent is not None:
                siblings.unpack_handshakes(parent, self._start_scheduler)

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for side in ("_scheduler", "_worker"):
            if hasattr(self, side):
                getattr(self, side).close()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.flush()  # Sleep is about to unmap the blocks.

    def restore_kv_caches(self) -> None:
        self._worker.drop_held_saves()

    def get_handshake_metadata(self) -> Handshake | None:
        return None if self._has_siblings else self._worker.handshake()

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only when its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Chunks hold all layers, so they are saved when the step ends."""

    def wait_for_save(self) -> None:
        self._worker.start_saves()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.transfers(finished_req_ids)

    def build_connector_worker_meta(self) -> Results | None:
        return self._worker.results()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Handshake]) -> None:
        if not self._has_siblings:
            self._start_scheduler(metadata)

    def _start_scheduler(self, ranks: dict[tuple[int, int], Handshake]) -> None:
        if not hasattr(self, "_scheduler"):  # The ranks shake hands again after a sleep.
            parts = self._vllm_config, self._kv_cache_config, self._kv_cache_manager
            self._scheduler = SchedulerSide(*parts, self._settings, ranks, self._surroundings)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.waiting.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks.blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        sources = CacheHitSource.HOST, CacheHitSource.DISK, CacheHitSource.EXTERNAL_UNSPECIFIED
        shares = zip(sources, self._scheduler.sources(request, num_external_tokens), strict=True)
        return {source: tokens for source, tokens in shares if tokens}

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta is not None:
            self._scheduler.receive(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """vLLM may free the blocks at once: those that a save still reads are leased."""
        return False, self._scheduler.finish(request)

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        """If so, vLLM lets a request that lacks blocks wait a step, and preempts none."""
        return self._scheduler.saver.frees_blocks_soon

    def has_pending_push_work(self) -> bool:
        return hasattr(self, "_scheduler") and self._scheduler.is_busy

    def reset_cache(self) -> bool:
        self._scheduler.namespace.reset()
        return True

    def take_events(self) -> Iterable[Any]:
        publisher = self._scheduler.saver.publisher
        return publisher.take() if publisher is not None else ()

    def get_kv_connector_stats(self) -> Report | None:
        """The ranks' counts travel with their results, so only the scheduler has anything to report."""
        data = self._scheduler.meter.take() if hasattr(self, "_scheduler") else None
        return Report(data) if data else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Report:
        return Report(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: dict[int, list[object]]
    ) -> Exporter:
        return Exporter(vllm_config, metric_types, labelnames, per_engine_labelvalues)

"""The linker that SGLang's radix cache calls. Each rank has one, with a `Store` of its own.

SGLang makes the ranks agree, and locks the pages of a transfer until all of them have reported its end. Hits are loaded
whole before a request is admitted: only in that mode does SGLang recompute after a failed load.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker
from sglang.srt.runtime_context import get_context, get_parallel

from kvkeep.core.keys import Keys
from kvkeep.core.lease import Lease
from kvkeep.core.placement import Span
from kvkeep.devices.torch import TorchFence
from kvkeep.host.limits import local_processes
from kvkeep.integrations.callers import caller, follow, precede
from kvkeep.integrations.model_config import IDLE_FIELDS
from kvkeep.integrations.sglang import contract
from kvkeep.integrations.sglang.admission import Admission, Hit, PendingHit
from kvkeep.integrations.sglang.config import sglang_settings
from kvkeep.integrations.sglang.metrics import Exporter
from kvkeep.integrations.sglang.namespace import Namespace, fingerprint
from kvkeep.integrations.sglang.pools import Pools
from kvkeep.integrations.sglang.requests import PageKeys, is_cacheable, state_of
from kvkeep.store.store import Store

log = logging.getLogger("kvkeep")

_THREADS = 4
"""For lookups, and as many for loads. They only wait: the store's own threads do the work."""


class _Pages(NamedTuple):
    """Each group's last pages before page `end`. Their numbers are on the host after `listed`."""

    end: int
    numbers: dict[int, torch.Tensor]
    listed: TorchFence
    fence: TorchFence


class KVKeepLinker(UnifiedCacheLinker):
    """SGLang hands a linker only hashes and slots, so it listens to its tree for the request and the node."""

    load_mode, supported_load_modes = "prefetch", ("prefetch",)
    prefetch_async_lookup = True
    layer_done_counter = None

    def __init__(
        self, server_args: Any, params: Any, *, extra_config: dict[str, Any], forward_stream: Any, **_: Any
    ) -> None:
        settings, arguments = sglang_settings(**extra_config), get_context().resolved_server_args_dict()
        contract.check_mode(arguments)
        scheduler, self._tree = caller("Scheduler"), caller("LinkerAttachment")._cache
        self._pools = Pools(self._tree, params, settings.copier)
        self._pools.layout.chunk_tokens(settings.chunk_tokens)
        self.pools = dict.fromkeys(self._pools.names)
        self.forward_stream, self._model = forward_stream, arguments["served_model_name"]
        ranks = max(arguments["tp_size"] * arguments["dp_size"] // arguments["nnodes"], 1)
        share = {} if settings.ram_folder else {"ram": f"{settings.host_ram() * local_processes() // ranks}B"}
        self._store = Store(**{**extra_config, "disk": settings.disk, **share})
        if not hasattr(scheduler, "kvkeep"):  # An operator can attach a new linker after the weights have changed.
            runner, group = scheduler.tp_worker.model_runner, params.tp_cache_group
            scheduler.kvkeep = Namespace(scheduler, *fingerprint(runner, arguments, self._pools, self._store, group))
        self._namespace: Namespace = scheduler.kvkeep
        self._describe()
        shard = "" if self._pools.are_replicated else f"rank {get_parallel().tp_rank}"
        self._keys = partial(PageKeys, self._pools.layout, shard, self._model)
        self._admission = Admission(scheduler, self._store.prefetcher, settings.timeout)
        self._lookups, self._loads = (ThreadPoolExecutor(_THREADS, f"kvkeep-sglang-{job}") for job in ("find", "load"))
        self._saves = ThreadPoolExecutor(1, "kvkeep-sglang-save")
        self._hits: dict[PendingHit, Future[Hit]] = {}
        self._transfers: set[Future[bool]] = set()
        self._offloads: deque[Future[bool]] = deque()
        self._request: Any = None
        self._node: Any = None
        follow(self._tree, "init_cache_linker", self._listen)
        precede(self._tree, "_checkpoint_into_tree", self._before_insert)
        if params.enable_metrics:
            exporter = Exporter(self._store, self._model, get_parallel().tp_rank)
            precede(scheduler, "process_input_requests", lambda _: exporter.update())

    def submit_lookup(self, rid: str, transfers: list[PoolTransfer], peer_hint: str | None = None) -> Any:
        request, namespace, hashes = self._request, self._namespace.value, transfers[0].keys
        if namespace is None or not is_cacheable(request):
            self._store.pass_over(len(hashes) * self._pools.layout.key_tokens)
            return None
        held = self._hashes(request.last_node)
        if len(held) * self._pools.layout.key_tokens != request.prefix_len:
            return None
        lookup = self._lookups.submit(self._look_up, request, namespace, held, hashes)
        self._hits = {hit: future for hit, future in self._hits.items() if not (hit.is_decided and future.done())}
        self._hits[pending := PendingHit(lookup, self._admission)] = lookup
        return pending

    def select_prefetch_path(
        self, result: Any, num_pages: int, prefetch_size: Any, reduce: Callable[..., None]
    ) -> tuple[int, Callable[[list[PoolTransfer]], Future[bool]]]:
        """The ranks take the shortest of their hits. If one lacks a window or a state there, its load fails."""
        pages = torch.tensor([result.pages if isinstance(result, Hit) else 0])
        reduce(pages, torch.distributed.ReduceOp.MIN)
        return int(pages), partial(self._submit_load, result)

    def offload(self, transfers: list[PoolTransfer], session_id: str | None = None) -> bool:
        """Every node is reported as stored: SGLang would offer it again with another request, even an adapter's."""
        request, namespace, saved = self._request, self._namespace.value, Future[bool]()
        self._offloads.append(saved)
        if namespace is None or not is_cacheable(request):
            saved.set_result(True)
            return True
        # The whole path is locked with the node. Offering it fills chunks from their start, and mends what was evicted.
        slots = {each.name: each.device_indices for each in transfers}
        slots[PoolName.KV] = self._tree.path_device_indices(self._node)
        hashes = self._hashes(self._node)
        keys = partial(self._keys, namespace, hashes, state_of(request))
        self._saves.submit(self._save, keys, self._pages(len(hashes), slots), saved)
        return True

    def num_completed_offloads(self) -> int:
        return next((at for at, saved in enumerate(self._offloads) if not saved.done()), len(self._offloads))

    def pop_completed_offload(self) -> bool:
        return self._offloads.popleft().result()

    def reset(self) -> None:
        self._quiesce()
        self._namespace.reset()
        self._describe()

    def close(self) -> None:
        self._quiesce()
        for threads in (self._lookups, self._loads, self._saves):
            threads.shutdown()
        self._store.close()

    def start_layer_wise_loading(self) -> int:
        """SGLang calls this in either mode. -1 says that there is no such load."""
        return -1

    def _other_mode(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("kvkeep needs load_mode=prefetch and prefetch_async_lookup=true")

    lookup = load = finish_layer_wise_loading = cancel_queued_load = _other_mode

    def _describe(self) -> None:
        if (namespace := self._namespace).value is not None:
            self._store.describe(self._pools.layout, namespace.value, self._model, namespace.fields, IDLE_FIELDS)

    def _listen(self, _: None, linker: UnifiedCacheLinker) -> None:
        if linker is self:
            if not self.prefetch_async_lookup:
                self._other_mode()
            precede(self._tree.linker, "prefetch", partial(setattr, self, "_request"))
            precede(self._tree.linker, "_offload_node", lambda node, _: setattr(self, "_node", node))

    def _before_insert(self, request: Any, **_: Any) -> None:
        """This follows a request's prefill, in which SGLang counts all that a linker has loaded as storage."""
        self._request, self._namespace.is_in_use = request, True
        if (state := state_of(request)).from_ram:
            from_ram, state.from_ram = min(state.from_ram, request.cached_tokens_storage), 0
            request.cached_tokens_host += from_ram
            request.cached_tokens_storage -= from_ram

    def _hashes(self, node: Any) -> list[str]:
        return [*self._tree.tree_core.get_prefix_hash_values(node), *self._tree.tree_core.get_hash_values(node)]

    def _look_up(self, request: Any, namespace: bytes, held: Sequence[str], hashes: Sequence[str]) -> Hit:
        keys = self._keys(namespace, [*held, *hashes], state_of(request))
        pages = self._store.lookup(keys, held=len(held) * keys.layout.key_tokens) // keys.layout.key_tokens
        return Hit(request, namespace, keys, len(held), max(pages - len(held), 0))

    def _pages(self, end: int, slots: dict[PoolName, torch.Tensor]) -> _Pages:
        """On the scheduler's thread. Under overlap scheduling, the last reader or writer is on the forward stream."""
        pools = self._pools
        numbers = {pools.names.index(name): pools.page_numbers(name, held) for name, held in slots.items()}
        listed = pools.device.fence()
        passes = [self.forward_stream.record_event()] if listed.events and self.forward_stream is not None else []
        return _Pages(end, numbers, listed, TorchFence(pools.device, [*listed.events, *passes]))

    def _spans(self, pages: _Pages) -> list[Span]:
        if not pages.listed.wait(self._store.settings.timeout):
            raise TimeoutError("the device has not listed the pages in time")
        return [Span(group, pages.end - len(numbers), numbers.tolist()) for group, numbers in pages.numbers.items()]

    def _submit_load(self, hit: Hit, transfers: list[PoolTransfer]) -> Future[bool]:
        self._namespace.is_in_use = True
        pages = self._pages(hit.held + len(transfers[0].keys), {each.name: each.device_indices for each in transfers})
        loaded = self._loads.submit(self._load, hit, pages)
        self._transfers = {loaded, *(future for future in self._transfers if not future.done())}
        return loaded

    def _load(self, hit: Hit, pages: _Pages) -> bool:
        """It ends only when no copy can touch the pages any more, and it cannot be cancelled once it has begun."""
        released, prefetcher = threading.Event(), self._store.prefetcher
        try:
            prefetcher.wait(hit.keys, hit.held_tokens)
            load = self._store.load(hit.keys, self._spans(pages), fence=pages.fence, lease=Lease(released.set))
        finally:
            prefetcher.end(hit.keys)
        released.wait()
        tokens = (pages.end - hit.held) * hit.keys.layout.key_tokens
        share = float(load.tiers == ("ram",)) or load.ram_share * (1 - sum(load.prefetched.values()))
        state_of(hit.request).from_ram = round(tokens * share) if load.complete else 0
        return load.complete and hit.namespace == self._namespace.value

    def _save(self, keys: Callable[[], Keys], pages: _Pages, saved: Future[bool]) -> None:
        lease = Lease(partial(saved.set_result, True))
        try:
            self._store.save(keys(), self._spans(pages), fence=pages.fence, lease=lease)
        except Exception as error:  # The store has not taken the lease.
            log.warning("A save was dropped: %r", error)
            lease.release()

    def _quiesce(self) -> None:
        for hit in self._hits:
            hit.cancel()
        for load in self._transfers:
            load.cancel()
        pending: list[Future[Any]] = [*self._hits.values(), *self._transfers, *self._offloads]
        wait(pending)
        self._offloads.clear()

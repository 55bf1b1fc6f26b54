"""Keep loads from taking the blocks that a prefill needs to go on.

vLLM cannot preempt a request that holds loaded blocks and has yet to run. It reserves blocks for the rest of such a
prompt, but none for a load that fails, and too few for a group that recycles its blocks, such as a sliding window's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvkeep.core.retention import Full, State
from kvkeep.integrations.vllm.groups import Groups

_STATE_BLOCKS = 4
"""The previous state, the present one, a checkpoint, and the copy of a partial hit."""


class _Claim(NamedTuple):
    """The most blocks that a request holds until it has computed `length` tokens."""

    request: Any
    length: int
    blocks: int


class Admission:
    """While any request holds loaded blocks, all prefills that have begun fit into vLLM's pool together.

    Every other holder of blocks ends or can be preempted, so one request can always go on.
    """

    def __init__(self, config: Any, groups: Groups, kv_cache: Any) -> None:
        self._groups, self._room = groups.unsized, kv_cache.block_pool.num_gpu_blocks - 1  # One is the null block.
        managers = enumerate(kv_cache.coordinator.single_type_managers)
        others = [manager for number, manager in managers if number not in groups.numbers]
        self._other_blocks = sum(getattr(manager, "max_admission_blocks_per_request", 1) or 1 for manager in others)
        """For the groups that kvkeep does not keep: ring buffers, and windows that vLLM computes again."""
        self._drafts = config.num_speculative_tokens
        self._in_flight = config.max_in_flight_tokens
        self._claims: dict[str, _Claim] = {}
        self._claimed = 0
        self._failed: set[str] = set()
        self._recycles = bool(others) or not all(isinstance(group.retention, Full) for group in self._groups)
        self._is_closed = False

    def step_back(self, request: Any) -> None:
        """A request's load has failed, and the caller defers it once.

        That takes it out of the queue of those that hold blocks, where it would stop them all. It still comes before
        all that hold none: vLLM goes on reserving blocks for it, so a load ahead of it might never fit.
        """
        self._failed.add(request.request_id)

    def allows(self, request: Any, loads: bool) -> bool:
        """Whether a request may begin now. After a refusal, none may in this step, so that none overtakes it."""
        if self._is_closed or (self._failed and request.request_id not in self._failed):
            return False
        return not self._recycles or self._fits(request, loads)

    def claim(self, request: Any) -> None:
        """vLLM has given a request blocks."""
        self.release(request.request_id)
        if self._recycles:
            claim = _Claim(request, request.num_tokens, sum(self._needs(request.num_tokens)))
            self._claims[request.request_id] = claim
            self._claimed += claim.blocks

    def release(self, name: str) -> None:
        self._failed.discard(name)
        if (claim := self._claims.pop(name, None)) is not None:
            self._claimed -= claim.blocks

    def end_step(self) -> None:
        self._is_closed = False

    def _fits(self, request: Any, loads: bool) -> bool:
        blocks = sum(self._needs(request.num_tokens))
        if self._claimed + blocks <= self._room:
            return True
        for name in [name for name, claim in self._claims.items() if not _is_prefilling(claim)]:
            self._claimed -= self._claims.pop(name).blocks
        if not self._claims or self._claimed + blocks <= self._room:
            return True
        self._is_closed = loads or any(claim.request.status != RequestStatus.RUNNING for claim in self._claims.values())
        return not self._is_closed

    def _needs(self, length: int) -> Iterator[int]:
        """For each group, the most blocks that it holds during a prefill and the first step with draft tokens."""
        yield self._other_blocks
        ahead = 2 * self._drafts + 2
        for group in self._groups:
            if isinstance(group.retention, State):
                yield _STATE_BLOCKS + self._drafts
            else:
                recent = group.retention.lookback + self._in_flight + group.page_tokens
                yield -(-(min(length, recent) + ahead) // group.page_tokens)


def _is_prefilling(claim: _Claim) -> bool:
    """A request that is not running has no computed tokens if it was preempted, or if its load has failed."""
    request = claim.request
    if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
        return True
    has_blocks = request.status == RequestStatus.RUNNING or request.num_computed_tokens > 0
    return bool(has_blocks and request.num_computed_tokens - request.num_in_flight_tokens < claim.length)

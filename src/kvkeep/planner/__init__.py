"""Replay a trace through the store's own eviction policies, to find out how large the tiers should be."""

from kvkeep.planner.kv_size import token_bytes
from kvkeep.planner.replay import Outcome, replay
from kvkeep.planner.traces import Trace, TraceError

__all__ = ["Outcome", "Trace", "TraceError", "replay", "token_bytes"]

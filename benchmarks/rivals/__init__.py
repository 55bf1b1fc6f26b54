"""kvkeep, LMCache and vLLM's own offloading, each behind the same real vLLM."""

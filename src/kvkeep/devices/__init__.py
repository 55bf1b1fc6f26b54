"""Fences, and batched copies between an engine's pages and host memory."""

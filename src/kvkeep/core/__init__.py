"""Bookkeeping on plain data: no torch, no I/O, no threads."""

"""Fronts that translate an engine's calls into store calls."""

"""The RAM tier that all processes of a host share, with no daemon. docs/shared-ram.md describes it."""

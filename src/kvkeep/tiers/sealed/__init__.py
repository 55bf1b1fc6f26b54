"""Encryption of all that leaves memory. docs/encryption.md describes it."""

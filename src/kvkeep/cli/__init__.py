"""The `kvkeep` command."""

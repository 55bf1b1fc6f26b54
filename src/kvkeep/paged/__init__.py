"""Device pages that kvkeep owns, the sequences that use them, and a scheduler: the parts of an engine."""

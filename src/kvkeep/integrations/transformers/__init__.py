"""`kvkeep.attach`: the front for transformers' `generate`."""

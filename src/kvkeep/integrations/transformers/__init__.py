"""The fronts for transformers: `attach` for its own `generate`, and `Engine` for batches on pages."""

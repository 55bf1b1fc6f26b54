"""`attach`, which caches transformers' own `generate`, and the model checks that `Engine` shares with it."""

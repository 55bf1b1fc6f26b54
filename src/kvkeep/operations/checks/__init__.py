"""The doctor's checks, by area. Each module has `check(settings)`, which yields findings and leaves nothing behind."""

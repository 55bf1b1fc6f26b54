"""The store: a half that decides, a half that moves, and `Store`, which joins them in one process."""

"""Places that keep records and return them by key."""

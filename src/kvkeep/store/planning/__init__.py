"""The planning half: it looks up, leases and plans jobs, on one thread and with no I/O."""

"""What the store counts and records."""

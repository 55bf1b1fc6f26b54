"""What the operating system offers: memory, its limits, and file systems."""

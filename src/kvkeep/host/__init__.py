"""What the operating system offers: memory and its limits, threads and file systems. Also sizes and URLs."""

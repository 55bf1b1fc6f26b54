"""Move scattered pages through the real store, and time each hop beside this machine's limit."""

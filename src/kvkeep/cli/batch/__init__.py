"""`kvkeep batch`: lines are read, become requests, run in a loop as choices, and are written as results."""

"""`kvkeep warm`: compute and keep prompts ahead of their requests, with a local model or through a server."""

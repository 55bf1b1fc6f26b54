"""`KVKeepConnector`: the front for vLLM."""

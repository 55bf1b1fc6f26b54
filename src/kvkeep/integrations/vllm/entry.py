"""The name that vLLM asks for. A vLLM that lacks what the connector imports is refused here, in plain words."""

from kvkeep.integrations.vllm.contract import load_connector

KVKeepConnector = load_connector()

"""Decide, before each call, which namespace a model is in and whether it can be cached there."""

import threading
from typing import Any

import torch
from transformers import GenerationMixin

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers import probe
from kvkeep.integrations.transformers.identity import Identity, identify
from kvkeep.integrations.transformers.weights import WeightDigests
from kvkeep.store.metadata import Metadata

_MAX_VERDICTS = 256


def generating_part(model: object, caller: str) -> Any:
    """A wrapper, such as PEFT's or torch.compile's, hands `generate` on to the model inside it."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner = next((module for module in modules if isinstance(module, GenerationMixin)), None)
    if inner is None:
        raise TypeError(f"{caller} needs a transformers model that can generate, not {type(model).__name__}")
    return inner


class Examiner:
    """Probes once for each namespace, and remembers the verdict in memory and in the disk tier."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._weights = WeightDigests()
        self._verdicts: dict[str, probe.Verdict] = {}
        self._lock = threading.Lock()

    def examine(self, model: Any) -> tuple[Identity, probe.Verdict]:
        """Raises UnsupportedError with the reason if the model cannot be cached as it is now."""
        if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
            raise UnsupportedError("something else prepares the model's inputs, as prompt tuning does")
        with self._lock:
            identity = identify(model, self._weights)
            name = f"probe {probe.VERSION} {identity.name}"
            verdict = self._verdicts.pop(name, None) or self._recall_or_probe(model, name)
            self._verdicts[name] = verdict
            if len(self._verdicts) > _MAX_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        if verdict.anatomy is None:
            raise UnsupportedError(verdict.refusal)
        return identity, verdict

    def _recall_or_probe(self, model: Any, name: str) -> probe.Verdict:
        if text := self._metadata.recall(name):
            return probe.Verdict.model_validate_json(text)
        try:
            verdict = probe.probe(model)
        except (torch.OutOfMemoryError, MemoryError):
            raise UnsupportedError("there was no memory to probe the model") from None
        except Exception as error:  # The model's code can raise anything. The cause may pass, so this is not stored.
            return probe.Verdict(refusal=f"a trial prefill failed with {type(error).__name__}: {error}")
        self._metadata.remember(name, verdict.model_dump_json())
        return verdict

"""Load a model and its tokenizer for a command, and turn what can go wrong into one clear line."""

from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from kvkeep.cli.console import MistakeError

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class Pretrained:
    """Loads the parts of one model, by its name or folder. The model's own code is never run."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        self.device = choose_device(device)
        self._dtype = _choose_dtype(dtype, self.device)
        self._name = name
        if name.startswith(("/", ".", "~")):
            self._name = str(Path(name).expanduser().absolute())
            if not Path(self._name).is_dir():
                raise MistakeError(f"there is no model folder {self._name}")
        transformers.logging.disable_progress_bar()

    def config(self) -> Any:
        return self._load(transformers.AutoConfig).get_text_config(decoder=True)

    def tokenizer(self) -> Any:
        return self._load(transformers.AutoTokenizer)

    def model(self) -> Any:
        return self._load(transformers.AutoModelForCausalLM, dtype=self._dtype).to(self.device)

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self._name, trust_remote_code=False, **options)
        except Exception as error:  # A missing or broken model surfaces as many types, from several libraries.
            raise MistakeError(f"cannot load the model {self._name}: {_cause(error)}") from None


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.ones(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise MistakeError(f"--device: torch has no usable device {name!r} here. Example: cpu") from None
    return torch.device(name)


def _choose_dtype(name: str, device: torch.device) -> str:
    if name == "auto":
        return "float32" if device.type == "cpu" else "auto"  # Most CPUs are slow at 16 bits.
    if (dtype := _DTYPES.get(name.lower(), name.lower())) not in _DTYPES.values():
        raise MistakeError(f"--dtype: {name!r} is not one of auto, float32, bfloat16, float16")
    return dtype


def _cause(error: BaseException) -> str:
    if isinstance(error.__cause__, GatedRepoError):
        return "it is gated; request access on the Hugging Face Hub, then run `hf auth login`"
    if isinstance(error.__cause__, HfHubHTTPError):
        return "it is neither a folder nor a model that the Hugging Face Hub will serve"
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]

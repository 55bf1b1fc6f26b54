"""The workload that the benchmarks share: SmolLM2-135M in fp32, a 4,096-token prefix and 16 new tokens."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFIX, NEW = 4096, 16
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
"""The shape of the model on a GPU, where its weights are random."""
RESULTS = Path(__file__).parent / "results"
"""The figures that `plot.py` draws."""


def load_model():
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def tokens(count, seed):
    return torch.randint(100, 40_000, (1, count), generator=torch.Generator().manual_seed(seed))


def scratch_folder():
    """Beside the code, since the system's temporary folder may be held in memory."""
    return tempfile.TemporaryDirectory(prefix=".scratch-", dir=Path(__file__).parent)


def generate(model, ids, new=1, **options):
    """The seconds that a whole greedy call takes."""
    mask = torch.ones_like(ids)
    mask.cpu()  # On an accelerator, this waits for earlier work.
    start = time.perf_counter()
    model.generate(ids, attention_mask=mask, max_new_tokens=new, min_new_tokens=new, do_sample=False, **options).cpu()
    return time.perf_counter() - start


def spread(values, digits=3):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"

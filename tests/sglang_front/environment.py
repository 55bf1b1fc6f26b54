"""Import this before SGLang. It selects the CPU, keeps every socket on loopback, and switches telemetry off."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",  # Without it, SGLang connects to an outside address to learn its own.
    GLOO_SOCKET_IFNAME="lo",
    SGLANG_CPU_OMP_THREADS_BIND="0|0",  # It insists on a core for each rank, but binds only with AMX.
    SGLANG_MAMBA_CONV_DTYPE="float32",
    TORCHDYNAMO_DISABLE="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    SGLANG_CACHE_DIR=str(Path(sys.prefix, "cache")),
    TORCH_EXTENSIONS_DIR=str(Path(sys.prefix, "cache", "extensions")),
    PATH=os.pathsep.join([str(Path(sys.prefix, "bin")), os.environ["PATH"]]),  # For ninja.
    PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # `install.py` compiles nothing.
sys.dont_write_bytecode = False

import torch  # noqa: E402

# torchvision's wheel is built for CUDA. Its library does not load beside a CPU's torch, but its import needs these.
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

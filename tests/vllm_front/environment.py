"""Import this before vLLM. It selects the CPU, keeps every socket on loopback, and switches telemetry off."""

import os
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
MINOR = int(metadata.version("vllm").split(".")[1])
NEEDS_TRITON = MINOR > 33
"""Later versions have only the V2 runner, whose Triton kernels then run in the interpreter."""

if NEEDS_TRITON:
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # With no devices, vLLM asks for no driver.

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TORCHDYNAMO_DISABLE="1",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_CPU_SIM_MULTI_NUMA="0",  # Being set at all lets data-parallel replicas share a memory node.
    VLLM_CACHE_ROOT=str(Path(sys.prefix, "cache")),
    PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
)
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # `install.py` compiles nothing.
sys.dont_write_bytecode = False

ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "worker_cls": "tests.vllm_front.cpu_shim.ShimWorker",
    "gpu_memory_utilization": 0.1,
}

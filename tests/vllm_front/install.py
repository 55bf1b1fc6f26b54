"""Install the official vLLM wheel for a CPU: with all that it requires, less the packages that need CUDA."""

import re
import subprocess
import sys
from importlib import invalidate_caches, metadata

VLLM, TORCH, TRITON = "vllm==0.33.0", "torch==2.13.0", "triton==3.9.0"
NEEDS_CUDA = re.compile(
    r"torch|pynvvideocodec|flashinfer|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming",
    re.IGNORECASE,
)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def install(*arguments):
    """Most of these modules are never imported. `environment.py` has the others compiled at their first use."""
    pip("install", "--no-compile", *arguments)


install("--no-deps", VLLM)
invalidate_caches()
required = [line for line in metadata.requires("vllm") if "extra ==" not in line and not NEEDS_CUDA.match(line)]
install(
    "--no-warn-conflicts",
    TORCH,
    *required,
    "pytest",
    "pytest-timeout",
    "hypothesis",
    "--editable",
    ".[valkey]",
)
pip("uninstall", "--yes", "triton")  # vLLM would take its presence for working kernels.
install("--no-deps", "--upgrade", "--target", f"{sys.prefix}/triton", TRITON)  # For the copy kernel's tests.

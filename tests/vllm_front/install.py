"""Install an official vLLM wheel for a CPU: with all that it requires, less the packages that need CUDA.

python tests/vllm_front/install.py VERSION [ENVIRONMENT]

With another environment of this script's, it shares that one's packages and Triton, and leaves them as they are.
"""

import re
import subprocess
import sys
import sysconfig
from importlib import invalidate_caches, metadata
from pathlib import Path

TORCH, TRITON = "torch==2.13.0", "triton==3.9.0"
NEEDS_CUDA = re.compile(
    r"torch|pynvvideocodec|flashinfer|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming",
    re.IGNORECASE,
)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def install(*arguments):
    """Most of these modules are never imported. `environment.py` has the others compiled at their first use."""
    pip("install", "--no-compile", "--no-warn-conflicts", *arguments)


def install_vllm(version, *others):
    install("--no-deps", f"vllm=={version}")
    invalidate_caches()
    required = [line for line in metadata.requires("vllm") if "extra ==" not in line and not NEEDS_CUDA.match(line)]
    install(TORCH, *required, *others)


version, *shared = sys.argv[1:]
if shared:
    below = Path(shared[0]).resolve()
    (packages,) = below.glob("lib/python*/site-packages")
    paths = f"import site; site.addsitedir({str(packages)!r})\n{below / 'triton'}\n"
    Path(sysconfig.get_path("purelib"), "shared.pth").write_text(paths)
    install_vllm(version)  # pip removes nothing outside its own environment. It puts other versions in front.
else:
    install_vllm(version, "pytest", "pytest-timeout", "hypothesis", "--editable", ".[valkey,s3,encryption]")
    pip("uninstall", "--yes", "triton")  # vLLM 0.33 would take its presence for working kernels.
    install("--no-deps", "--upgrade", "--target", f"{sys.prefix}/triton", TRITON)  # For the copy kernel's tests.

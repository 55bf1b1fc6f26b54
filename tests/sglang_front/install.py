"""Install the official SGLang wheel for a CPU: with what it needs to serve text, less the packages that need CUDA.

python tests/sglang_front/install.py VERSION ENVIRONMENT

It shares that environment's packages, torch and kvkeep among them, and leaves them as they are.
"""

import re
import subprocess
import sys
import sysconfig
from importlib import invalidate_caches, metadata
from pathlib import Path

TORCH = "torch==2.13.0", "torchvision==0.28.0"
NEEDS_CUDA = r"torch|cuda|flashinfer|humming|nvidia|nvshmem|quack|sgl-|sglang-kernel|tilelang"
UNUSED = r"datasets|modelscope|py-spy|outlines|timm|tml-"


def install(*arguments):
    """Most of these modules are never imported, and the others are compiled at their first use."""
    pip = [sys.executable, "-m", "pip", "--quiet", "install", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, *arguments], check=True)


version, shared = sys.argv[1:]
(packages,) = Path(shared).resolve().glob("lib/python*/site-packages")
Path(sysconfig.get_path("purelib"), "shared.pth").write_text(f"import site; site.addsitedir({str(packages)!r})\n")
install("--no-deps", f"sglang=={version}")
invalidate_caches()
required = [line for line in metadata.requires("sglang") if "extra ==" not in line]
install(*TORCH, "dill", *(line for line in required if not re.match(f"{NEEDS_CUDA}|{UNUSED}", line)))

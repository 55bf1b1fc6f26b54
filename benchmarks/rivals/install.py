"""Add LMCache to a fresh environment that also sees vLLM's, which it leaves as it is.

python -m venv .venv-rivals && .venv-rivals/bin/python benchmarks/rivals/install.py .venv-vllm
"""

import re
import subprocess
import sys
import sysconfig
from importlib import invalidate_caches, metadata
from pathlib import Path

LMCACHE = "lmcache==0.5.6"
NEEDS_CUDA = re.compile(r"cufile|cupy|cuda", re.IGNORECASE)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


(below,) = Path(sys.argv[1]).resolve().glob("lib/python*/site-packages")
Path(sysconfig.get_path("purelib"), "vllm.pth").write_text(f"import site; site.addsitedir({str(below)!r})\n")
pip("install", "--no-deps", LMCACHE)
invalidate_caches()
required = [line for line in metadata.requires("lmcache") if "extra ==" not in line and not NEEDS_CUDA.match(line)]
# pip removes nothing outside its own environment: where LMCache pins an older version, that one is put in front.
pip("install", "--no-warn-conflicts", *required, "redis[hiredis]")

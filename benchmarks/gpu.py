"""All that needs a GPU, in one run with no network: the `gpu` tests, the hops, and the figures of `gpu_model.py`.

It needs a checkout with the `dev` extra's packages; 40 GiB on the GPU, 32 GiB of RAM and 10 GiB of disk. `--tiny`
shrinks everything, to try the script on a CPU. A part that fails, or a test file whose imports are missing, does not
stop the others.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

from kvkeep.bench.geometries import GEOMETRIES  # noqa: E402


def parts(options):
    """The arguments of each part's Python. All but the tests print one JSON object."""
    yield "tests", ["-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    for geometry in GEOMETRIES:
        size = ["--size", "8MiB"] * options.tiny
        yield geometry, ["-m", "kvkeep", "bench", "--json", "--geometry", geometry, "--disk", options.disk, *size]
    yield "model", [ROOT / "benchmarks/gpu_model.py", options.disk, *["--tiny"] * options.tiny]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small enough for a CPU; the figures mean nothing")
    parser.add_argument("--disk", type=Path, default=ROOT / "benchmarks", help="a folder on the disk to measure")
    options = parser.parse_args()
    options.disk = options.disk.resolve()

    import torch

    if not (options.tiny or torch.accelerator.is_available()):
        parser.error("torch sees no accelerator; --tiny runs on a CPU")
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    name = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else str(torch.accelerator.current_accelerator(True))
    )
    results, failed = {"accelerator": name, "torch": torch.__version__}, []
    for part, arguments in parts(options):
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)
        print(f"{part}: {done.stdout}", file=sys.stderr)
        if done.returncode:
            failed.append(part)
        else:
            results[part] = done.stdout.splitlines()[-1] if part == "tests" else json.loads(done.stdout)
    print(json.dumps({**results, "failed": failed}, indent=1))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

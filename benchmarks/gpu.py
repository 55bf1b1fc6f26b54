"""All that needs a GPU, in one run with no network: the `gpu` tests, the hops, transformers and vLLM.

`make gpu` runs it. It needs 48 GiB on the GPU, 64 GiB of RAM and 10 GiB of disk. A part that fails does not stop the
others. Name parts to run only those.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
sys.path.insert(0, str(ROOT / "src"))

from kvkeep.bench.geometries import DEFAULT_GEOMETRY, GEOMETRIES  # noqa: E402

_EXACT = [(family, "ram") for family in ("llama", "gemma3_text", "deepseek_v3", "falcon_h1")] + [("llama", "disk")]


def checks(disk):
    """The arguments of each part's Python. These are not timed, so they run side by side."""
    tests = ["-q", "-m", "gpu", "-n", "6", "-p", "no:cacheprovider", "--ignore", "tests/vllm_front", "--tb", "short"]
    yield "tests", ["-m", "pytest", *tests]
    for family, tier in _EXACT:
        yield f"exact/{family}/{tier}", [HERE / "gpu_vllm_exact.py", family, tier, disk]


def timings(disk):
    """These run one at a time."""
    bench = ["-m", "kvkeep", "bench", "--json", "--geometry"]
    for geometry in GEOMETRIES:
        yield f"hops/{geometry}", [*bench, geometry, "--disk", disk if geometry == DEFAULT_GEOMETRY else "off"]
    yield "hops/torch", [*bench, DEFAULT_GEOMETRY, "--disk", "off", "--copier", "torch"]
    yield "transformers", [HERE / "gpu_model.py", disk]
    yield "vllm", [HERE / "gpu_vllm_speed.py"]


def run(part):
    """The part's name, whether it passed, and its last line, which is a JSON object for all but the tests."""
    name, arguments = part
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    start = time.monotonic()
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)
    print(f"{name}, {time.monotonic() - start:.0f} s: {done.stdout}", file=sys.stderr)
    last = done.stdout.strip().rpartition("\n")[2]
    return name, not done.returncode, json.loads(last) if last.startswith("{") else last


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="tests, exact, hops, transformers or vllm")
    parser.add_argument("--disk", type=Path, default=HERE, help="a folder on the disk to measure")
    options = parser.parse_args()
    together, alone = (list(kind(options.disk.resolve())) for kind in (checks, timings))
    if unknown := set(options.parts) - {name.partition("/")[0] for name, _ in together + alone}:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")

    import torch

    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    def chosen(parts):
        return [part for part in parts if not options.parts or part[0].partition("/")[0] in options.parts]

    start = time.monotonic()
    with ThreadPoolExecutor(len(together)) as threads:
        outcomes = list(threads.map(run, chosen(together)))
    outcomes += map(run, chosen(alone))
    failed = [name for name, passed, _ in outcomes if not passed]
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__} | {
        name: out for name, _, out in outcomes
    }
    print(json.dumps({**results, "seconds": round(time.monotonic() - start), "failed": failed}, indent=1))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

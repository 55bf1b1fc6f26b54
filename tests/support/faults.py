"""Ways to stall the product, look at its folder, and run it in other processes."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Stall:
    """Makes calls of `owner.name` wait until the `with` block ends."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self._over = threading.Event(), threading.Event()
        original = getattr(owner, name)

        def stalled(*args, **kwargs):
            self.reached.set()
            self._over.wait(60)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, stalled)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._over.set()


def records(folder):
    return sorted(Path(folder).rglob("*.safetensors"))


def folder_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def make_newer(path):
    """As a later version might have written it. Raising the number alone would be damage."""
    path.write_bytes(path.read_bytes().replace(b'"format":"1"', b'"format":"2"').replace(b'"padding"', b'"stuffed"'))


def freeze_heap():
    """Spare later collections a walk through the frameworks' objects, which takes half a second."""
    gc.collect()
    gc.freeze()


def eventually(condition, seconds=30, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def start_python(code, *arguments, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, env={**os.environ, **variables}, text=True, **pipes)


def run_python(code, *arguments, **variables):
    """Returns standard output and standard error."""
    with start_python(code, *arguments, **variables) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    return out, err

import gc
import importlib.util
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.faults import freeze_heap
from tests.support.servers import Valkey

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, and OpenMP's threads spin as they wait.

# `make test` runs each engine's tests in that engine's environment.
collect_ignore = [f"{engine}_front" for engine in ("vllm", "sglang") if not importlib.util.find_spec(engine)]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test sees the developer's settings or writes to their cache folder. Downloaded models stay shared."""
    for name in list(os.environ):
        if name.startswith("KVKEEP_") or name == "LOCAL_WORLD_SIZE":
            monkeypatch.delenv(name)
    shared = os.path.join(os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")), "huggingface")
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", shared))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def short_pauses():
    """For tests with short deadlines. With the frameworks loaded, one full garbage collection can outlast them."""
    freeze_heap()


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def ram_folder():
    with tempfile.TemporaryDirectory(prefix="kvkeep-test-", dir="/dev/shm") as parent:
        yield Path(parent, "ram")


@pytest.fixture
def valkey():
    with Valkey() as server:
        yield server


def pytest_collection_finish():
    freeze_heap()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its objects as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.get_closest_marker("jax"):
        from tests.support.jax_engine import devices

        try:
            devices("gpu")
        except RuntimeError:
            pytest.skip("needs JAX on a GPU")
    elif item.get_closest_marker("gpu"):
        import torch

        if not torch.accelerator.is_available():
            pytest.skip("needs an accelerator")

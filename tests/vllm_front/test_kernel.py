"""The connector on the copy kernel, in Triton's interpreter; and its pinning."""

import sys
import threading
from pathlib import Path

import pytest

from kvkeep import SettingsError
from kvkeep.devices.simulated import SimulatedDevice
from tests.support.faults import eventually, run_python, start_python
from tests.support.kernel import MODES, interpret
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import GROUPS, Rig

MIB = 1 << 20


@pytest.fixture
def _triton(monkeypatch):
    """Under vLLM 0.33 it lies apart, and vLLM has been imported without it."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "triton"))


@pytest.mark.usefixtures("_triton")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("groups", GROUPS)
def test_what_one_path_saves_the_other_loads(config, monkeypatch, tmp_path, groups, mode):
    work, tokens = interpret(monkeypatch, mode), prompt(200)
    for saver, loader in ("kernel", "torch"), ("torch", "kernel"):
        for copier, computed in (saver, 200), (loader, 8):
            work.clear()
            with Rig(
                config, groups, "async", tp=2, tensors=True, ram="8MiB", disk=tmp_path / saver, copier=copier
            ) as rig:
                assert rig.ask(tokens) == computed
                rig.forget()
                assert rig.ask(tokens) == 8
            assert [bool(work[label]) for label in (mode, "to_host", "to_device")] == [copier == "kernel"] * 3


def test_kernel_fails_at_the_start_where_it_cannot_run(config, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SettingsError, match="copier: the kernel cannot run on cpu"):
        Rig(config, copier="kernel")


class HeldPinner:
    def __init__(self):
        self.go, self.pinned, self.threads = threading.Event(), 0, set()

    def pin(self, address, size):
        assert self.go.wait(60)
        self.threads.add(threading.current_thread().name)
        self.pinned += size

    def unpin(self, address, size):
        self.pinned -= size


@pytest.fixture
def pinner(monkeypatch):
    monkeypatch.setattr("kvkeep.host.memory._PAUSE", 0)
    pinner, original = HeldPinner(), SimulatedDevice.__init__
    monkeypatch.setattr(SimulatedDevice, "__init__", lambda *args, **options: original(*args, **options, pinner=pinner))
    return pinner


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_replicas_share_of_ram_is_pinned_with_no_request(config, pinner, replicas):
    def change(config):
        config.parallel_config.data_parallel_size_local = replicas

    pinner.go.set()
    with Rig(config, ram="128MiB", change=change) as rig:
        eventually(lambda: pinner.pinned >= 128 * MIB // replicas)
        rig.workers[0]._worker._worker.resources.ram.settle()
        assert (pinner.pinned, pinner.threads) == (128 * MIB // replicas, {"kvkeep-pin"})
    assert pinner.pinned == 0


def test_no_request_waits_for_pinning(config, pinner, disk):
    with Rig(config, ram="64MiB", disk=disk) as rig:
        assert rig.ask(prompt(200)) == 200
        rig.forget()
        assert (rig.ask(prompt(200)), pinner.pinned) == (8, 0)
        pinner.go.set()
        eventually(lambda: pinner.pinned == (64 + 2 * 128) * MIB)  # Staging for the disk's reads and writes too.


def test_a_worker_counts_the_replicas_as_its_scheduler_does():
    count = (
        "import types; from kvkeep.integrations.vllm.replicas import local_replicas; "
        "print(local_replicas(types.SimpleNamespace(data_parallel_size_local=1)), flush=True)"
    )
    in_both = f"{count}; import subprocess; subprocess.run([{sys.executable!r}, '-c', {count!r}])"
    retitle = "import setproctitle, sys; setproctitle.setproctitle('VLLM::EngineCore_DP1'); "
    with start_python(retitle + "print(flush=True); import signal; signal.pause()") as other:
        try:
            other.stdout.readline()
            assert run_python(retitle + in_both)[0].split() == ["2", "2"]
        finally:
            other.kill()

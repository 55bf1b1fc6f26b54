"""The example and the docs, in processes that cannot import torch."""

import os
import re

import pytest

from tests.support.faults import ROOT, run_python

pytestmark = [pytest.mark.jax, pytest.mark.slow]


@pytest.fixture
def no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('there is no torch here', name='torch')")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_decoder_evicts_suspends_restarts_and_reuses(platform, no_torch):
    code = "import runpy; runpy.run_path('examples/jax_decode.py', run_name='__main__')"
    lines = run_python(code, JAX_PLATFORMS=platform, **no_torch)[0].splitlines()
    first, second = ([float(number) for number in re.findall(r"\d[\d.e+-]*", line)] for line in lines)
    computed, reused, suspended, evicted, from_ram, _, error = first
    assert min(reused, suspended, evicted, from_ram) > 0
    assert second[0] < computed
    assert second[1] == 6 * 144  # Every whole page of every prompt.
    assert second[5] > 0
    assert max(error, second[6]) < 1e-4


def test_the_example_in_the_docs_runs(no_torch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.DOTALL)
    promised = re.findall(r"# prints: (.*)", code)
    assert promised
    assert run_python(code, **no_torch)[0].splitlines() == promised


def test_a_normal_exit_saves_what_is_still_on_its_way(disk, no_torch):
    code = """
        import sys, kvkeep
        store = kvkeep.Store(disk=sys.argv[1], timeout=30)
        import jax, jax.numpy as jnp
        kv = {0: [jnp.ones((600, 1024))]}
        layout = kvkeep.Layout([kvkeep.Group(kvkeep.Full(), 4, [4096])])
        device = kvkeep.JaxDevice(layout, kv.__getitem__, kv.__setitem__, staging="1MiB")
        keys = kvkeep.Keys(layout, "model", range(2401))
        print(store.lookup(keys))
        store.save(keys, [kvkeep.Span(0, 0, range(600))], fence=device.fence(), lease=kvkeep.Lease())
    """
    assert [run_python(code, disk, **no_torch) for _ in range(2)] == [("0\n", ""), ("2400\n", "")]

import re
import subprocess
import sys
import zipfile

import pytest

import kvkeep
from tests.support.faults import ROOT, run_python


def test_every_public_name_resolves():
    assert all(getattr(kvkeep, name).__name__ == name for name in kvkeep.__all__)


def test_the_package_the_store_and_the_command_load_no_framework():
    code = """
        import sys, kvkeep, kvkeep.cli.app
        kvkeep.Store(disk="off").close()
        print([name for name in ("torch", "transformers", "jax", "vllm", "numba", "matplotlib") if name in sys.modules])
    """
    assert run_python(code)[0] == "[]\n"


def test_a_missing_extra_names_the_command_that_adds_it():
    code = """
        import sys, kvkeep
        sys.modules["torch"] = None
        try:
            kvkeep.attach
        except ModuleNotFoundError as error:
            print(error)
    """
    assert 'pip install ".[transformers]"' in run_python(code)[0]


@pytest.mark.slow
def test_the_wheel_is_pure_python_and_typed(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("kvkeep-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"kvkeep/py.typed", "kvkeep/store/store.py"} <= set(archive.namelist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["README.md", "docs/store.md", "docs/engines.md", "docs/jax.md", "docs/metrics.md", "docs/operating.md"]
)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    promised = re.findall(r"# prints: (.*)", code)
    assert promised
    assert run_python(code)[0].splitlines()[-len(promised) :] == promised

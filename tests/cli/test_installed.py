"""kvkeep as users get it. Its dependencies come from this environment, since installing them takes minutes."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.faults import ROOT, start_python

pytestmark = pytest.mark.slow


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


def wheel(folder):
    pip("wheel", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of its own, since the checkout may have changes, or be no repository at all."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", f"--git-dir={folder}/repo.git"]
    subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
    for step in (["add", "pyproject.toml", "README.md", "src"], ["commit", "--quiet", "--no-gpg-sign", "-m", "kvkeep"]):
        subprocess.run([*git, f"--work-tree={ROOT}", *step], cwd=ROOT, check=True)
    return f"git+file://{folder}/repo.git"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_runs_outside_the_checkout(folder, source):
    site = folder / "site"
    pip("install", "--target", site, source(folder))

    def run(*command):
        variables = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout

    assert run(sys.executable, "-c", "import kvkeep; print(kvkeep.__file__)").startswith(str(site))
    assert json.loads(run(site / "bin/kvkeep", "run", "model", "w3", "--file", "text", "--json"))["prompt_tokens"] == 71
    assert json.loads(run(site / "bin/kvkeep", "status", "--json"))["chunks"] > 0


@pytest.mark.parametrize(
    ("extra", "package", "arguments"),
    [
        ("transformers", "torch", ["run", "model", "hello"]),
        ("transformers", "transformers", ["batch", "model", "requests.jsonl"]),
        ("valkey", "redis", ["doctor", "--pool", "valkey://127.0.0.1"]),
        ("mooncake-cpu", "mooncake", ["doctor", "--pool", "mooncake://127.0.0.1"]),
        ("plot", "matplotlib", ["plan", "trace.jsonl", "--blocks", "1", "--plot", "plot.png"]),
    ],
)
def test_a_command_names_the_extra_that_it_lacks(tmp_path, extra, package, arguments):
    (tmp_path / "requests.jsonl").write_text('{"prompt": "hello"}')
    (tmp_path / "trace.jsonl").write_text('{"input_length": 512, "hash_ids": [0]}')
    code = f"""
        import os, sys
        from kvkeep.cli.app import main

        class Absent:
            def find_spec(name, *_):
                if name == {package!r}:
                    raise ModuleNotFoundError(name=name)

        sys.meta_path.insert(0, Absent)
        os.chdir({str(tmp_path)!r})
        main()
    """
    with start_python(code, *arguments) as process:
        said = "".join(process.communicate())
    assert (process.returncode in (1, 2), "Traceback" in said) == (True, False)
    assert f'pip install ".[{extra}]"' in said

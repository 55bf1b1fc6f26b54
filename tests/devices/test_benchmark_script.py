"""A GPU is seldom at hand, so the script that is kept for one must work when it comes."""

import json
import subprocess
import sys

import pytest

from tests.support.faults import ROOT


@pytest.mark.slow
def test_the_models_figures_can_be_taken_in_their_tiny_form(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_model.py", tmp_path, "--tiny"]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert results["first_token"].keys() == {"tokens", "cold_s", "floor_s", "ram_s", "disk_s"}
    assert "times_as_long" in results["decode"]["saving_every_1"]

"""The check for real cards, on the CPU and at a tiny scale."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.gpu_check.agreement import Case, judge

# A machine with a card may lack these. Importing a module that is None in `sys.modules` fails.
WITHOUT = """
import sys
for name in "dp_accounting ijson platformdirs pooch tensorboardX tensorflow_datasets".split():
    sys.modules[name] = None
"""


@pytest.mark.slow
def test_a_part_needs_few_libraries_and_saves_its_figures_and_its_faults(
    tmp_path, pytestconfig, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--tiny", "--parts=mlp"]
    command += [f"--out={tmp_path}", "--peers_python=false"]  # a peer that ends at once
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == 1
    found = json.loads((tmp_path / "results.json").read_bytes())["mlp"]
    ours, pytorch = found["rows"]
    assert ours["seconds_a_round"] > 0 and "fault" not in ours
    assert (pytorch["fault"], found["passed"]) == ("status 1", False)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"changes": np.ones((2, 3)) + 1e-5}, None),
        ({"changes": np.ones((2, 3)) + 1e-2}, "the result is not the CPU's"),
        ({"loss": np.nan}, "the result is not the CPU's"),
        ({"flops": np.array([11.0])}, "the FLOPs are not the CPU's"),
        ({"changes": np.ones((2, 3)) + np.array([[0], [1e-7]])}, "a rerun differs"),
    ],
)
def test_agreement_allows_only_rounding(change, fault):
    expected = {"changes": np.ones((2, 3)), "flops": np.array([10.0]), "loss": 1.0}
    assert judge(Case("logreg", (6,)), expected | change, expected).get("fault") == fault

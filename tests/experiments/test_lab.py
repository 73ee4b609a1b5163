import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat
from scipy.sparse import csc_array

import fedjax_sim as fs
from experiments import leaf_statistics, mnist_defaults, mocha_multitask, stand_ins
from experiments.lab import Lab, Result, conduct, panels
from fedjax_sim.algos.catalog import ALGORITHMS
from fedjax_sim.algos.compose.composite import Composite
from fedjax_sim.core.optimizer_rates import RATES

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "experiments").glob("*.py"))


def private_uses(source):
    """Each import from inside the package, and each of its attributes that is not public."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fedjax_sim"):
            yield node.module
        elif isinstance(node, ast.Import):
            ours = (one for one in node.names if one.name.startswith("fedjax_sim"))
            yield from (one.name for one in ours if (one.name, one.asname) != ("fedjax_sim", "fs"))
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None)
            hidden = node.attr.startswith("_") and owner != "self"
            if hidden or (owner == "fs" and node.attr not in fs.__all__):
                yield node.attr


def test_the_scripts_use_only_public_names():
    assert len(SOURCES) > 15
    assert [use for file in SOURCES for use in private_uses(file.read_text())] == []
    bad = "import fedjax_sim.engine\nfrom fedjax_sim.core import keys\nfs.runs\nstate._stores"
    assert len(list(private_uses(bad))) == 4


def test_the_script_of_default_rates_has_every_variant_of_fedavg_and_every_optimizer():
    left_out = ("tramark", "conflicts", "divergence")  # one needs triggers, and two only measure
    methods = {name: ALGORITHMS[name]() for name in ALGORITHMS if name not in left_out}
    variants = {name for name, method in methods.items() if isinstance(method, Composite)}
    assert set(mnist_defaults.METHODS) == variants
    assert {"sgd", *mnist_defaults.OPTIMIZERS} == set(RATES)


def test_the_page_has_a_command_for_every_script():
    page = (ROOT / "docs/experiments.md").read_text(encoding="utf-8")
    scripts = [file.stem for file in SOURCES if "    main(run)" in file.read_text()]
    assert len(scripts) > 15
    assert [name for name in scripts if f"python -m experiments.{name} " not in page] == []


def test_data_is_found_by_name_and_never_downloaded_once_some_is_given(tmp_path):
    for name in ("mnist", "adult"):
        (tmp_path / name).mkdir()
    lab = Lab("cpu", tmp_path, [str(tmp_path), f"mnist={tmp_path}"])
    assert (lab.path("adult"), lab.path("mnist")) == (tmp_path / "adult", tmp_path)
    with pytest.raises(fs.UsageError, match="--data=celeba=PATH"):
        lab.path("celeba")
    with pytest.raises(fs.UsageError, match="no such file"):
        Lab("cpu", tmp_path, [str(tmp_path / "mistyped")])
    assert Lab("cpu", tmp_path).path("celeba") is None


def test_statistics_skip_the_sets_that_are_not_given(tmp_path):
    stand_ins.write("femnist", tmp_path)
    result = conduct(leaf_statistics.run, Lab("cpu", tmp_path / "out", [str(tmp_path)]))
    assert [row[:3] for row in result.rows] == [("synthetic", 1000, 107_553), ("femnist", 10, 1000)]


def test_the_csv_keeps_all_digits_and_leaves_the_unknown_empty(tmp_path):
    row = ("a", 1234, 1 / 3, float("nan"), None)
    conduct(lambda lab: Result(list("vwxyz"), [row], panels(1)[0]), Lab("smoke", tmp_path))
    assert (tmp_path / "table.csv").read_text().splitlines()[1] == f"a,1234,{1 / 3},,"
    assert (tmp_path / "table.md").read_text().splitlines()[2] == "| a | 1,234 | 0.3333 |  |  |"


@pytest.mark.parametrize("content", [b"", b"not a MATLAB file" * 20, b"MATLAB 5.0 MAT-file" * 5])
def test_a_wrong_file_of_tasks_is_named(tmp_path, content):
    (tmp_path / "a.mat").write_bytes(content)
    with pytest.raises(fs.UsageError, match=r"a\.mat"):
        mocha_multitask.run(Lab("cpu", tmp_path, [f"multitask={tmp_path}"]))


def tasks_of(folder, x, y):
    cells = np.empty((2, 1), object)
    cells[0, 0], cells[1, 0] = x, y
    savemat(folder / "a.mat", {"X": cells[0], "Y": cells[1]})
    return mocha_multitask.read_tasks(Lab("cpu", folder, [f"multitask={folder}"]))


@pytest.mark.parametrize("labels", [[1, 2], [1, np.nan], [0.3, -0.7], ["a", "b"]])
def test_labels_whose_sign_is_not_their_class_are_refused(tmp_path, labels):
    with pytest.raises(fs.UsageError, match="must be -1 and 1, or 0 and 1"):
        tasks_of(tmp_path, np.eye(2), np.array(labels))


def test_sparse_tasks_are_read(tmp_path):
    data = tasks_of(tmp_path, csc_array(np.eye(2)), csc_array([[0.0], [1]]))
    fields = data.splits["train"].fields
    assert (fields["x"].tolist(), fields["y"].tolist()) == ([[1, 0], [0, 1]], [0, 1])


@pytest.mark.slow
def test_the_command_line(tmp_path):
    def call(script, *flags):
        command = [sys.executable, "-m", f"experiments.{script}", f"--out={tmp_path}", *flags]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    done = call("leaf_statistics", f"--data={tmp_path}")
    assert (done.returncode, "| synthetic | 1,000 | 107,553 |" in done.stdout) == (0, True)
    trained = call("mnist_fedsgd", "--scale=smoke", f"--out={tmp_path}/trained")
    assert (trained.returncode, "orbax" in trained.stderr) == (0, False)
    for flags, cause in (([f"--data={tmp_path}"], "no adult"), (["--scale=huge"], "huge")):
        refused = call("fcfl_adult", *flags)
        assert (refused.returncode, cause in refused.stderr) == (2, True)
        assert "Traceback" not in refused.stderr

"""TraMark from the command line: triggers from files, saved models, and `trace`."""

import json
import shutil
import struct

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.tramark_triggers import hit_rates
from fedjax_sim.cli.main import execute
from fedjax_sim.data.federated import Scaling, Split
from fedjax_sim.runs.tramark import triggers

pytestmark = pytest.mark.slow  # they share a trained run

NAMES = ("clinic", "lab", "ward")
HPARAMS = "num_triggers=8,k=0.2,injection_lr=0.01"


def write_idx(folder, prefix, images, labels):
    for name, array in ((f"{prefix}-images-idx3", images), (f"{prefix}-labels-idx1", labels)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / f"{name}-ubyte").write_bytes(header + array.astype(np.uint8).tobytes())


def pictures(seed, count, side):
    """Three classes, each a pattern of its own under noise."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    patterns = 200 * (rng.random((3, side, side)) < 0.3)
    return (patterns[labels] + rng.integers(50, size=(count, side, side))).astype(np.uint8), labels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds digits/, the main task's data.npz, and a finished run/."""
    folder = tmp_path_factory.mktemp("tramark")
    (folder / "digits").mkdir()
    images, labels = pictures(0, 60, 28)
    write_idx(folder / "digits", "train", images[:30], labels[:30])
    write_idx(folder / "digits", "t10k", images[30:], labels[30:])
    x, y = pictures(1, 90, 28)
    np.savez(folder / "data.npz", x=x, y=y, client=np.repeat(NAMES, 30))
    assert execute(train(folder, "run", HPARAMS)) == 0
    return folder


def train(folder, out, hparams):
    return [
        *("train", "--dataset=custom", f"--data={folder}/data.npz", "--pixel_scale=unit"),
        *("--algorithm=tramark", f"--hparams=triggers={folder}/digits,{hparams}", "--rounds=6"),
        *("--eval_every=1", f"--out={folder}/{out}"),
    ]


def trace(capsys, run, suspect, *flags):
    capsys.readouterr()
    status = execute(["trace", f"--run={run}", f"--suspect={suspect}", *flags])
    out, error = capsys.readouterr()
    return status, out + error


def test_watermarks_begin_halfway_and_each_saved_model_is_traced_to_its_owner(folder, capsys):
    rows = np.genfromtxt(folder / "run/rounds.csv", delimiter=",", names=True)
    assert rows["verification_rate"][[1, 2, 5]] == pytest.approx([1 / 3, 1, 1])
    for index, name in enumerate(NAMES):
        status, said = trace(capsys, folder / "run", folder / f"run/client_params/{index}.npz")
        assert (status, said.splitlines()[-1]) == (0, f"Traced to client {name}")
        assert "tie" not in said


def test_a_tie_is_reported_and_moved_files_can_be_named(folder, tmp_path, capsys):
    kernel = np.zeros((784, 3))
    # The patterns themselves, as weights, put every digit in its class.
    kernel[:] = pictures(0, 60, 28)[0][:3].reshape(3, -1).T - 85.0
    np.savez(tmp_path / "all.npz", **{"head/kernel": kernel, "head/bias": np.zeros(3)})
    config = (folder / "run/config.json").read_text().replace(str(folder), str(tmp_path))
    (tmp_path / "config.json").write_text(config)
    assert trace(capsys, tmp_path, tmp_path / "all.npz")[0] == 2
    moved = f"--data={folder}/data.npz", f"--triggers={folder}/digits"
    status, said = trace(capsys, tmp_path, tmp_path / "all.npz", *moved)
    assert status == 0 and said.count("100.0%") == 3 and "a tie with lab, ward" in said


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head/bias": np.zeros(4)}, "its head/bias is [4], and this model's is [3]"),
        ({"head/bias": np.full(3, np.nan)}, "must hold finite numbers"),
        ({"head/bias": np.array(["a", "b", "c"])}, "must hold finite numbers"),
        ({"head/bias": np.array([{}, {}, {}])}, "Object arrays cannot be loaded"),
    ],
)
def test_a_suspect_that_is_no_model_of_the_run_is_refused(
    folder, tmp_path, capsys, change, message
):
    np.savez(tmp_path / "suspect.npz", **{**np.load(folder / "run/client_params/0.npz"), **change})
    status, said = trace(capsys, folder / "run", tmp_path / "suspect.npz")
    assert status == 2 and message in said


def test_a_wrong_file_run_or_data_is_refused(folder, tmp_path, capsys):
    run, suspect = folder / "run", folder / "run/client_params/0.npz"
    assert execute(["trace", f"--run={run}"]) == 2
    assert "not a zip file" in trace(capsys, run, run / "config.json")[1]
    assert "is not a run folder" in trace(capsys, tmp_path, suspect)[1]
    np.savez(tmp_path / "other.npz", **{**np.load(folder / "data.npz"), "y": np.arange(90) // 30})
    assert "is not what" in trace(capsys, run, suspect, f"--data={tmp_path}/other.npz")[1]
    config = json.loads((run / "config.json").read_text())
    for change, message in (
        ({"resolved": {"algorithm": "fedavg"}}, "no run of TraMark"),
        ({"format_version": 99}, "format version 99"),
        ({"objects": ["model"]}, "as a Python object"),
        ({"settings": None}, "is not a run's"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        assert message in trace(capsys, tmp_path, suspect)[1]


def test_more_rounds_are_refused_as_they_would_move_the_first_marked_round(folder, capsys):
    assert execute([*train(folder, "run", HPARAMS), "--rounds=12"]) == 2
    said = capsys.readouterr().err
    assert "r0 in constants was 3 and is now 6" in said and "must stay 6" in said


@pytest.mark.parametrize(("prefix", "sets"), [("train", "triggers"), ("t10k", "verification")])
def test_a_changed_trigger_file_is_refused(folder, tmp_path, capsys, prefix, sets):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = tmp_path / "run/config.json"
    config.write_text(config.read_text().replace(str(folder), str(tmp_path)))
    assert execute(train(tmp_path, "run", HPARAMS)) == 0
    write_idx(tmp_path / "digits", prefix, *pictures(2, 30, 28))
    assert execute(train(tmp_path, "run", HPARAMS)) == 2
    assert f"{sets}_fingerprint in constants was" in capsys.readouterr().err
    with pytest.raises(fs.UsageError, match=f"{sets}_fingerprint in constants was"):
        fs.load_run(tmp_path / "run").evaluate()
    said = trace(capsys, tmp_path / "run", tmp_path / "run/client_params/0.npz")[1]
    assert ("triggers are not those of" in said) == (sets == "verification")


def test_triggers_that_cannot_serve_are_refused(folder, tmp_path):
    data = fs.load_data("custom", folder / "data.npz")
    with pytest.raises(fs.UsageError, match="one class has 10 images"):
        triggers.tramark(data, 4, triggers=folder / "digits")
    with pytest.raises(fs.UsageError, match="no file or folder"):
        triggers.tramark(data, 4, triggers=tmp_path / "absent")
    for file in (folder / "digits").glob("train*"):
        shutil.copy(file, tmp_path)
    with pytest.raises(fs.UsageError, match="no test images of class 0"):
        triggers.tramark(data, 4, triggers=tmp_path)
    for clients, message in ((3, "outside the main task"), (12, "12 clients for 10 digits")):
        digits = fs.load_data("mnist", folder / "digits", num_clients=clients)
        with pytest.raises(fs.UsageError, match=message):
            triggers.tramark(digits, 4, triggers=folder / "digits", num_triggers=5)


def test_the_command_line_and_python_have_the_same_defaults():
    assert fs.tramark.__kwdefaults__.items() <= triggers.tramark.__kwdefaults__.items()


def test_triggers_take_the_size_channels_and_scaling_of_the_data():
    fields = {"x": np.zeros((1, 32, 32, 3), np.uint8), "y": np.zeros(1, int)}
    scaling = Scaling(np.array([1, 2, 3], "float32"), -1.0)
    splits = {"train": Split(fields, np.array([0, 1]))}
    data = fs.FederatedData(np.array(["a"]), splits, num_classes=2, scaling=scaling)
    images = np.zeros((1, 28, 28, 1), np.uint8)
    images[:, :14] = 10
    inputs = triggers.as_inputs(images, data)
    assert inputs.shape == (1, 32, 32, 3)
    assert np.allclose(inputs[0, :15], [9, 19, 29]) and np.allclose(inputs[0, 17:], -1)


def test_trace_computes_in_the_runs_precision(folder, capsys, tmp_path, monkeypatch):
    run, seen = shutil.copytree(folder / "run", tmp_path / "run"), []
    config = json.loads((run / "config.json").read_bytes())
    config["resolved"]["precision"] = "tensorfloat32"
    (run / "config.json").write_text(json.dumps(config))

    def noted(*args):
        seen.append(jax.default_matmul_precision.value)
        return hit_rates(*args)

    monkeypatch.setattr("fedjax_sim.runs.tramark.verification.hit_rates", noted)
    assert trace(capsys, run, run / "client_params/0.npz")[0] == 0
    assert seen == ["tensorfloat32"]

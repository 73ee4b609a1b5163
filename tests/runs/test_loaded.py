import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from tests import support
from tests.runs import resumable


def softmax(w, x):
    p = np.exp(np.column_stack([x, np.ones(len(x))]) @ w)
    return p / p.sum(axis=1, keepdims=True)


def bigrams(spec, rngs):
    return nnx.Embed(spec.vocab_size, spec.num_outputs, rngs=rngs)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of folders as the first release wrote them. Never write those folders anew."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


@pytest.mark.slow
def test_a_folder_of_format_1_opens_and_resumes(stored, capsys):
    run = fs.load_run(stored)
    assert run.rounds()["round"].to_pylist() == [1, 2]
    assert set(run.clients(phase="test")["client"].to_pylist()) == {"a", "b", "c"}
    assert run.evaluate()["test_loss"] == pytest.approx(run.summary["test_loss"], rel=1e-5)

    flags = "--dataset=custom --standardize --algorithm=scaffold --clients_per_round=2"
    flags += " --batch_size=0 --client_lr=0.5 --eval_every=2 --noreport --rounds=4 --out=run"
    Path("visits.csv").rename("moved.csv")
    assert execute(["train", *flags.split(), "--data=moved.csv"]) == 0
    assert "Resuming run after round 2" in capsys.readouterr().err
    longer = fs.load_run(stored)
    assert longer.rounds()["round"].to_pylist() == [1, 2, 3, 4]
    state, _ = support.run(run.simulation, 4)
    support.assert_close(longer.model(), run.simulation.model(state))


def test_a_store_of_format_1_holds_what_its_source_gives(stored):
    opened = fs.load_data("custom", "store")
    source = fs.load_data("custom", "visits.csv", standardize=True)
    assert fs.FederatedData.fingerprint.func(opened) == opened.fingerprint == source.fingerprint
    assert (opened.preprocessing, opened.label_names) == (source.preprocessing, source.label_names)


def test_a_folder_of_format_1_with_client_state_on_disk_resumes(stored):
    settings = {"algorithm": "scaffold", "clients_per_round": 2, "batch_size": 0, "client_lr": 0.5}
    settings |= {"dataset": "custom", "data": "store", "eval_every": 2, "report": False}
    fs.train(rounds=4, out="run_on_disk", **settings)
    longer = fs.load_run("run_on_disk")
    state, _ = support.run(longer.simulation, 4)
    support.assert_close(longer.model(), longer.simulation.model(state))


def test_raw_rows_are_predicted_by_name_without_the_training_data(stored):
    Path("visits.csv").unlink()
    before, run = resumable.contents(stored), fs.load_run(stored)
    ages, wards = np.arange(300) % 70 + 20, ["north", "south", "east"] * 100
    age = run.preprocessing.features[0]
    x = [
        [(a - age.mean) / age.std, w == "north", w == "south"]
        for a, w in zip(ages, wards, strict=True)
    ]
    expected = softmax(support.matrix(np.load(stored / "params.npz")), np.array(x))
    rows = {"ward": wards, "age": ages}
    support.assert_close(run.probabilities(rows), expected)
    assert run.predict(rows).tolist() == [("home", "stay")[i] for i in expected.argmax(axis=1)]
    assert len(set(run.predict(rows))) == 2
    with pytest.raises(fs.UsageError, match="ward"):
        run.predict({"age": [30]})
    with pytest.raises(fs.UsageError, match=r"visits\.csv"):
        run.model("a")
    assert resumable.contents(stored) == before


@pytest.mark.parametrize("name", ["model", "algorithm", "sampler"])
def test_code_that_a_folder_names_is_imported_only_if_allowed(name, stored, monkeypatch):
    monkeypatch.syspath_prepend(stored)
    (stored / "planted.py").write_text("raise RuntimeError('imported')")
    config = json.loads((stored / "config.json").read_text())
    config["settings"][name] = "planted:build"
    (stored / "config.json").write_text(json.dumps(config))
    assert len(fs.load_run(stored).rounds()) == 2
    with pytest.raises(fs.UsageError, match=f"{name}=, or allow_imports=True"):
        fs.load_run(stored).evaluate()
    if name == "model":
        with pytest.raises(fs.UsageError, match="allow_imports"):
            fs.load_run(stored).model()
        assert fs.load_run(stored, model="logreg").model().params["head/bias"].shape == (2,)
        with pytest.raises(fs.UsageError, match="of another model"):
            fs.load_run(stored, model="mlp").model()
    with pytest.raises(RuntimeError, match="imported"):
        fs.load_run(stored, allow_imports=True).evaluate()


@pytest.mark.usefixtures("one_and_four_devices")
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "fedper", "hparams": "personal=bias"},
        {"algorithm": "ditto"},
        {"algorithm": "local"},
    ],
)
@pytest.mark.slow
def test_each_clients_own_model_gives_the_score_that_was_logged(settings, tmp_path, monkeypatch):
    resumable.use_store("disk", monkeypatch.setattr)
    data = support.federation()
    fs.train(data=data, rounds=2, report=False, out=tmp_path, **settings)
    with pytest.raises(fs.UsageError, match="Give it to load_run as data="):
        fs.load_run(tmp_path).model(0)
    run = fs.load_run(tmp_path, data=data)
    for index, logged in enumerate(run.clients(phase="test").to_pylist()):
        x, y = support.examples(data, index, "test")
        own = run.probabilities(x, logged["client"])
        assert -np.log(own[np.arange(len(y)), y]).mean() == pytest.approx(logged["loss"], rel=1e-4)
        support.assert_close(own, softmax(support.matrix(run.model(index).params), x))
        assert not np.allclose(own, run.probabilities(x, (index + 1) % 7), rtol=1e-3, atol=0)
    for rows, message in ((x[:, :5], r"rows of shape \(6,\)"), (x * np.nan, "Row 0")):
        with pytest.raises(fs.UsageError, match=message):
            run.predict(rows, 0)
    with pytest.raises(fs.UsageError, match="no client 'c9'"):
        run.model("c9")


def test_the_best_checkpoint_and_that_of_a_killed_run_load(tmp_path):
    settings = {"keep_best": "val_accuracy_p10", "eval_every": 1, "checkpoint_every": 9}
    resumable.abandon(resumable.job(tmp_path, 11, **settings), 10)
    sim = resumable.simulation()
    last, best = fs.load_run(tmp_path), fs.load_run(tmp_path, checkpoint="best")
    assert (last.status, last.round) == ("unfinished", 9)
    assert best.round == best.rounds()["val_accuracy_p10"].to_numpy().argmax() + 1 < 9
    for run in (last, best):
        support.assert_close(run.model(), sim.model(support.run(sim, run.round)[0]), 0)
    with pytest.raises(fs.UsageError, match=r"one of \[.*9\], not 10"):
        fs.load_run(tmp_path, checkpoint=10)


@pytest.mark.four_devices
@pytest.mark.slow
def test_a_run_of_four_devices_gives_its_logged_score_in_a_fresh_process_with_one(
    tmp_path, monkeypatch
):
    settings = {"num_clients": 12, "algorithm": "ditto", "chunk_size": 2, "report": False}
    summary = fs.train(**settings, rounds=3, out=tmp_path / "run")
    fs.train(**settings, rounds=5, out=tmp_path / "longer")
    assert len(fs.load_run(tmp_path / "run").config["devices"]) == 4
    del settings["chunk_size"]
    script = (
        "import json, fedjax_sim as fs\n"
        "print(json.dumps(fs.load_run('run').evaluate()))\n"
        f"fs.train(**{settings}, rounds=5, out='run')"
    )
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    scores = json.loads(printed)
    assert scores["test_accuracy"] == summary["test_accuracy"]
    assert scores["test_loss"] == pytest.approx(summary["test_loss"], rel=1e-5)
    resumed, longer = (fs.load_run(tmp_path / name) for name in ("run", "longer"))
    assert (len(resumed.config["devices"]), resumed.config["resolved"]["chunk_size"]) == (1, 2)
    support.assert_close(resumed.model(3), longer.model(3))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["binary", "regression", "next_token"])
def test_other_tasks_predict_what_the_run_scored(task, tmp_path):
    rng = np.random.default_rng(0)
    if task == "next_token":  # the user's own ids, of which the labels use only the first few
        x, y = rng.integers(2, 9, (24, 5)), rng.integers(2, 5, (24, 5))
    else:
        x = rng.normal(size=(24, 3)).astype("float32")
        y = x[:, 0] if task == "regression" else (x[:, 0] > 0.5).astype(int)
    data = fs.FederatedData.from_arrays(x, y, np.arange(24) % 3)
    model = bigrams if task == "next_token" else "logreg"
    summary = fs.train(data=data, task=task, model=model, rounds=1, report=False, out=tmp_path)
    if task == "next_token":
        with pytest.raises(fs.UsageError, match=r"made in Python"):
            fs.load_run(tmp_path).predict(x)
    run = fs.load_run(tmp_path, model=model)
    if task == "regression":
        assert np.abs(run.predict(x) - y).mean() == pytest.approx(summary["eval_train_mae"])
        with pytest.raises(fs.UsageError, match="no classes"):
            run.probabilities(x)
    else:
        right = np.take_along_axis(run.probabilities(x), y[..., None], axis=-1)
        assert -np.log(right).mean() == pytest.approx(summary["eval_train_loss"], rel=1e-5)
        assert (run.predict(x) == y).mean() == pytest.approx(summary["eval_train_accuracy"])

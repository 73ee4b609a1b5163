"""A user's own table, pictures or arrays train well with no setting but the task."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from fedjax_sim.records.migration import migrated

pytestmark = pytest.mark.slow


@pytest.fixture
def train(tmp_path):
    """Trains on a FederatedData, a path or `{column: values}`, and gives the loaded run."""

    def train(data, out="run", **settings):
        if isinstance(data, dict):
            pyarrow.csv.write_csv(pa.table(data), tmp_path / "table.csv")
            data = tmp_path / "table.csv"
        settings = {"eval_every": 0, "report": False, "dataset": "custom", **settings}
        fs.train(data=data, out=tmp_path / out, **settings)
        return fs.load_run(tmp_path / out, data=data)

    return train


def regression_table(seed):
    """Correlated and rare columns, and a target, each on a scale from 1e-3 to 1e6."""
    rng = np.random.default_rng(seed)
    rows, width, clients = 1000, rng.integers(4, 20), rng.choice([1, 4, 20])
    shared, owner = rng.choice([0.5, 0.95, 0.999]), rng.integers(clients, size=rows)
    x = shared**0.5 * rng.normal(size=(rows, 1)) + (1 - shared) ** 0.5 * rng.normal(
        size=(rows, width)
    )
    x += rng.normal(size=(clients, 1))[owner] + rng.uniform(-5, 5, width)
    x[:, :2] = rng.random((rows, 2)) < [0.01, 0.05]
    signal = (x / x.std(axis=0)) @ rng.normal(size=width)
    y = signal + rng.choice([0.05, 0.3]) * signal.std() * rng.normal(size=rows) + rng.uniform(0, 50)
    return x * 10 ** rng.uniform(-3, 6, width), y * 10 ** rng.uniform(-3, 6), owner


def assert_near_least_squares(run, x, y, rows_to_predict):
    train, test = (run.simulation.data.splits[name].source_rows for name in ("train", "test"))
    design = np.column_stack([x / x.std(axis=0), np.ones(len(x))])
    errors = design[test] @ np.linalg.lstsq(design[train], y[train])[0] - y[test]
    assert run.summary["test_rmse"] < 1.1 * np.sqrt(np.mean(errors**2))
    errors = run.predict(rows_to_predict)[test] - y[test]
    scores = [run.summary[f"test_{name}"] for name in ("loss", "rmse", "mae")]
    expected = [np.mean(errors**2), np.sqrt(np.mean(errors**2)), np.abs(errors).mean()]
    assert scores == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("seed", range(5))
def test_a_regression_ends_near_least_squares_at_any_scale(train, seed):
    x, y, clients = regression_table(seed)
    columns = {f"x{index}": column for index, column in enumerate(x.T)}
    run = train({**columns, "client": clients, "y": y}, task="regression")
    assert_near_least_squares(run, x, y, columns)


def test_a_regression_on_arrays_ends_near_least_squares(train):
    x, y, _ = regression_table(6)
    run = train(fs.FederatedData.from_arrays(x, y), num_clients=5)
    assert_near_least_squares(run, x, y, x)


def test_the_rate_follows_from_the_training_rows_and_is_recorded(train):
    rng = np.random.default_rng(0)
    x, split = rng.normal(0, 100, 200), np.where(np.arange(200) < 160, "train", "test")
    columns = {"client": np.arange(200) % 4, "split": split, "y": 3 * x + rng.normal(size=200)}
    settings = {"task": "regression", "standardize": False}
    run = train({**columns, "x": x}, rounds=2, **settings)
    rate = run.settings["client_lr"]
    assert rate < 1 / np.mean(x**2) and rate == run.simulation.training.client_lr
    assert train({**columns, "x": x}, rounds=3, **settings).round == 3
    with pytest.raises(fs.UsageError, match=f"client_lr was {rate} and is now 0.01"):
        train({**columns, "x": x}, rounds=4, client_lr=0.01, **settings)
    other_tests = {**columns, "x": np.where(split == "test", 1e3 * x, x)}
    assert train(other_tests, "other", rounds=0, **settings).settings["client_lr"] == rate


def test_a_loss_of_ones_own_sees_the_targets_as_they_are(train):
    def loss(outputs, examples):
        return (outputs - examples.y) ** 2

    x = np.linspace(-1, 1, 40)
    run = train({"client": [0] * 40, "x": x, "y": 50 + 7 * x}, task="regression", loss=loss)
    assert not run.config["resolved"]["standardize_targets"]
    assert run.predict({"x": [0.0, 1.0]}) == pytest.approx([50, 57], abs=0.01)


def test_f1_is_of_the_rare_class_which_the_summary_names(tmp_path, capsys):
    lines = (f"{row % 3},{row * 7 % 11},{'control' if row % 20 else 'case'}" for row in range(600))
    (tmp_path / "cases.csv").write_text("\n".join(["client,a,y", *lines]))
    flags = f"--dataset=custom --data={tmp_path}/cases.csv --task=binary --rounds=10 --noreport"
    assert execute(["train", *flags.split(), f"--out={tmp_path}/run"]) == 0
    assert "Positive class  case" in capsys.readouterr().out
    run = fs.load_run(tmp_path / "run")
    assert (run.summary["positive_label"], run.summary["test_f1"]) == ("case", 0)
    assert run.predict({"a": [1]}).tolist() == ["control"]
    assert run.probabilities({"a": [1]})[0, 1] < 0.2


def test_pictures_in_bytes_learn_and_floats_are_refused(train):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=400)
    x = (rng.integers(100, size=(4, 8, 8))[y] + rng.integers(156, size=(400, 8, 8))).astype("u1")
    run = train(fs.FederatedData.from_arrays(x, y), num_clients=4, model="mlp", rounds=20)
    assert run.summary["test_accuracy"] > 0.9 and (run.predict(x) == y).mean() > 0.9
    for wrong in (x / 255, x.astype(np.float32), x.astype(int) + 200):
        with pytest.raises(fs.UsageError, match="trained on bytes"):
            run.predict(wrong)


def test_rows_of_large_integers_learn(train, tmp_path):
    x = np.random.default_rng(0).integers([100, 90_000], size=(400, 2))
    np.savez(tmp_path / "a.npz", x=x, y=900 * x[:, 0] > x[:, 1], client=np.arange(400) % 2)
    run = train(tmp_path / "a.npz", task="binary", rounds=10)
    assert run.summary["test_accuracy"] > 0.9
    assert run.predict([[90, 100], [5, 80_000]]).tolist() == [1, 0]


def test_several_label_columns_are_a_multilabel_task(train):
    a, b = np.random.default_rng(0).normal(size=(2, 600))
    labels = {"high": a > 1, "wide": b > 0, "both": a + b > 0}
    features = {"a": 1e4 * a, "b": 1e-3 * b}
    run = train({"client": np.arange(600) % 3, **features, **labels}, label_column="high,wide,both")
    assert run.config["resolved"]["task"] == "multilabel" and run.summary["test_macro_f1"] > 0.9
    assert (run.predict(features) == np.transpose(list(labels.values()))).mean() > 0.95
    np.testing.assert_array_equal(run.probabilities(features) >= 0.5, run.predict(features))
    scores = run.evaluate(run.folder.parent / "table.csv")
    assert scores["test_accuracy"] > 0.95


def test_token_ids_of_ones_own_learn_with_the_task_alone(train):
    x = (np.arange(40)[:, None] + np.arange(5)) % 4
    data = fs.FederatedData.from_arrays(x, (x + 1) % 4)
    run = train(data, task="next_token", num_clients=2, rounds=25)
    assert run.summary["test_accuracy"] == 1 and run.summary["test_perplexity"] < 1.1
    assert run.config["resolved"]["padding_id"] == -1


def test_a_run_of_format_1_keeps_its_positive_class(train):
    """Its settings, with the defaults written down, are those that give class "control" F1."""
    columns = {"client": [0] * 40, "a": np.arange(40) % 7, "y": ["case"] + ["control"] * 39}
    then = {"positive_label": "control", "standardize": False, "client_lr": 0.05}
    run = train(columns, task="binary", rounds=2, **then)
    file = run.folder / "config.json"
    config = json.loads(file.read_text()) | {"format_version": 1}
    config["settings"] |= {"positive_label": None, "standardize": None}
    file.write_text(json.dumps(config))
    fitted = run.preprocessing.to_dict()
    assert then.items() <= migrated(config, fitted)["settings"].items()
    for rounds in (3, 4):  # the first rewrites config.json in format 2
        summary = train(columns, task="binary", rounds=rounds).summary
        assert (summary["rounds"], summary["positive_label"]) == (rounds, "control")


def test_the_four_hospitals_of_the_heart_data(train, real_data, tmp_path):
    header = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,disease"
    (folder := tmp_path / "heart").mkdir()
    for file in (real_data / "heart").glob("*.data"):
        rows = [line.rpartition(",") for line in file.read_text().split()]
        lines = [f"{features},{float(num) > 0:d}" for features, _, num in rows]
        (folder / f"{file.stem}.csv").write_text("\n".join([header, *lines]))
    run = train(folder, task="binary", label_column="disease", impute="median")
    assert run.summary["num_clients"] == 4 and run.summary["test_accuracy"] >= 0.78

"""What a user's own table or arrays become when no setting says so."""

import logging

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.labels import special_ids
from fedjax_sim.data.loading import load
from fedjax_sim.data.new_data import read_new_data
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.data.readers.ids import is_id_name
from fedjax_sim.data.saved_partitions import save_partition
from fedjax_sim.data.store import open_store, save_store
from fedjax_sim.engine.columns import decode


@pytest.fixture
def table(write):
    """Writes columns as a CSV file of two clients, and loads it."""

    def table(columns, /, **settings):
        rows = zip(*columns.values(), strict=True)
        lines = [f"{'ab'[i % 2]},{','.join(map(str, row))}" for i, row in enumerate(rows)]
        file = write("table.csv", "\n".join([f"client,{','.join(columns)}", *lines]))
        return fs.load_data("custom", file, cache=False, **settings)

    return table


def inputs(data, split="train"):
    """What the model gets."""
    return np.asarray(decode(data.splits[split].fields, data.scaling)["x"])


def test_numeric_columns_are_standardized_by_the_training_rows(table):
    rng = np.random.default_rng(0)
    columns = {"big": rng.normal(5e5, 1e5, 50), "tiny": rng.normal(0, 1e-3, 50), "y": [0, 1] * 25}
    data, raw = table(columns), table(columns, standardize=False)
    rows = data.splits["train"].source_rows
    np.testing.assert_allclose(inputs(raw)[:, 0], columns["big"][rows], rtol=1e-6)
    expected = (inputs(raw, "test") - inputs(raw).mean(axis=0)) / inputs(raw).std(axis=0)
    np.testing.assert_allclose(inputs(data, "test"), expected, atol=1e-4)
    assert data.fingerprint == table(columns, standardize=True).fingerprint


def test_a_regression_is_decorrelated_and_keeps_its_targets(table, tmp_path):
    rng = np.random.default_rng(0)
    a, y = rng.normal(size=200), rng.normal(3e4, 50, 200)
    columns = {"a": a, "b": 1e4 * (a + rng.normal(0, 0.01, 200)), "y": y}
    data = table(columns, task="regression")
    train, fitted = data.splits["train"], data.preprocessing
    np.testing.assert_allclose(np.cov(inputs(data).T, bias=True), np.eye(2), atol=1e-3)
    np.testing.assert_allclose(train.fields["y"], y[train.source_rows], rtol=1e-6)
    np.testing.assert_allclose(fitted.target_std, y[train.source_rows].std(), rtol=1e-4)
    np.testing.assert_allclose(fitted.apply(columns)[train.source_rows], inputs(data), atol=1e-3)
    save_store(data, tmp_path / "store")
    stored = open_store(tmp_path / "store")
    assert stored.preprocessing == fitted
    np.testing.assert_array_equal(inputs(stored), inputs(data))
    plain = inputs(table(columns, task="regression", whiten=False))
    assert np.corrcoef(plain.T)[0, 1] > 0.999


def test_a_later_split_fits_the_standardization_again(table):
    rng = np.random.default_rng(0)
    columns = {"a": rng.lognormal(size=40), "y": rng.normal(size=40)}
    data = fs.rearrange(table(columns, task="regression", split="1"))
    np.testing.assert_allclose([inputs(data).mean(), inputs(data).std()], [0, 1], atol=1e-5)
    targets = data.splits["train"].fields["y"]
    np.testing.assert_allclose(data.preprocessing.target_mean, targets.mean(), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "largest", "divisor"),
    [((4, 4), 255, 255), ((4, 4, 3), 90, 255), ((16,), 255, 255), ((4, 4), 1, 1), ((16,), 9, 1)],
)
def test_pictures_in_bytes_are_scaled_and_masks_and_counts_are_not(
    tmp_path, shape, largest, divisor
):
    x = np.random.default_rng(0).integers(largest + 1, size=(20, *shape), dtype=np.uint8)
    y, clients = np.arange(20) % 2, np.zeros(20, int)
    np.savez(tmp_path / "data.npz", x=x, y=y, client=clients)
    from_file = fs.load_data("custom", tmp_path / "data.npz", split="1", cache=False)
    for data in (from_file, fs.FederatedData.from_arrays(x, y, clients)):
        np.testing.assert_allclose(inputs(data).reshape(x.shape), x / divisor, rtol=1e-6)


def test_the_scaling_of_bytes_in_memory_can_be_turned_off():
    x = np.full((4, 2, 2), 200, np.uint8)
    data = fs.FederatedData.from_arrays(x, [0, 1, 0, 1], [0, 0, 1, 1])
    for pixel_scale, kind in (("raw", "f"), ("none", "i")):
        found = inputs(load(DataConfig("custom", pixel_scale=pixel_scale), data))
        assert (found.dtype.kind, found.tolist()) == (kind, x.tolist())


@pytest.mark.parametrize(("scale", "changed"), [(1, False), (255, True), (1e-3, True)])
def test_an_array_of_floats_is_standardized_only_if_it_is_off_scale(tmp_path, scale, changed):
    x = scale * np.random.default_rng(0).random((40, 5), np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(40) % 2, client=np.zeros(40, int))
    data = fs.load_data("custom", tmp_path / "data.npz", split="1", cache=False)
    expected = (x - x.mean(axis=0)) / x.std(axis=0) if changed else x
    np.testing.assert_allclose(inputs(data), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("rare", "common", "given", "positive"),
    [
        ("case", "control", None, "case"),
        ("sick", "healthy", None, "sick"),
        ("No", "YES", None, "YES"),
        ("negative", "Positive", None, "Positive"),
        ("N", "Y", None, "Y"),
        ("x", "y", None, "x"),
        ("0", "1", None, "1"),
        ("2", "1", None, "1"),
        ("2", "4", None, "2"),
        ("case", "control", "Control", "control"),
        ("0", "1", 0, "0"),
    ],
)
def test_the_positive_class_is_class_one(table, tmp_path, rare, common, given, positive):
    columns = {"a": range(30), "y": [rare] * 6 + [common] * 24}
    data = table(columns, task="binary", positive_label=given)
    assert data.preprocessing.positive_label == positive
    for split in data.splits.values():
        expected = np.array(columns["y"])[split.source_rows] == positive
        np.testing.assert_array_equal(split.fields["y"], expected)
    new = read_new_data(tmp_path / "table.csv", data).splits["train"]
    np.testing.assert_array_equal(
        new.fields["y"], np.array(columns["y"])[new.source_rows] == positive
    )
    save_partition(data, tmp_path / "saved.json")
    saved = f"file:{tmp_path}/saved.json"
    again = table(columns, task="binary", positive_label=given, partition=saved)
    np.testing.assert_array_equal(again.splits["test"].fields["y"], data.splits["test"].fields["y"])


def test_a_positive_label_that_is_no_class_is_refused(table):
    with pytest.raises(fs.UsageError, match="'ill', and the classes are 'case' and 'control'"):
        table({"a": range(10), "y": ["case", "control"] * 5}, positive_label="ill")


def test_one_hot_labels_need_their_task_said(tmp_path):
    x, y, client = np.zeros((20, 2)), np.eye(3, dtype=int)[np.arange(20) % 3], np.arange(20) % 2
    np.savez(file := tmp_path / "one_hot.npz", x=x, y=y, client=client)
    data = fs.load_data("custom", file)
    with pytest.raises(fs.UsageError, match="one-hot"):
        fs.train(dataset="custom", data=file, out=tmp_path / "run")
    assert fs.make_task("logreg", data, "multilabel").kind == "multilabel"


def test_targets_that_float32_cannot_tell_apart_are_refused(table):
    for y in ([0.1] * 20, 1e6 + np.arange(20) / 3):
        assert table({"a": range(20), "y": y}, task="regression").num_examples == 20
    with pytest.raises(fs.UsageError, match=r"around 1\.7e\+09"):
        table({"a": range(20), "y": 1.7e9 + 10 * np.arange(20)}, task="regression")


def test_names_of_ids():
    ids = ["id", "ID", "patient_id", "Patient ID", "userId", "patientid", "id_visit"]
    assert all(map(is_id_name, [*ids, "subject-no", "patient_nbr", "MRN", "uuid"]))
    assert not any(map(is_id_name, ["lipid", "paid", "valid", "COVID", "idle", "visit_number"]))


@pytest.mark.parametrize("ids", [range(40), [f"P{number}" for number in range(40)]])
def test_an_id_is_no_feature(table, ids):
    data = table({"RecordID": ids, "a": range(40), "y": [0, 1] * 20})
    assert data.preprocessing.feature_names == ("a",)
    assert any("RecordID" in note for note in data.notes)


def test_an_id_is_a_feature_if_a_setting_says_so(table):
    columns = {"id": range(40), "a": range(40), "y": [0, 1] * 20}
    assert table(columns, columns="id,a").preprocessing.feature_names == ("id", "a")
    assert table(columns, id_columns="none").preprocessing.feature_names == ("id", "a")
    assert table(columns, id_columns="a").preprocessing.feature_names == ("id",)


@pytest.mark.parametrize("settings", [{}, {"drop_columns": "patient id"}, {"columns": "a"}])
def test_repeated_ids_ask_for_a_split(table, settings):
    columns = {"patient id": np.arange(60) // 3, "a": range(60), "y": [0, 1] * 30}
    with pytest.raises(fs.UsageError, match=r"is in 3 rows.*--split_by='patient id'"):
        table(columns, **settings)
    data = table(columns, split_by="patient id", **settings)
    train, test = (set(data.splits[name].source_rows // 3) for name in ("train", "test"))
    assert train and test and not train & test
    assert table(columns, split_by="example", **settings).preprocessing.feature_names == ("a",)


def test_an_id_of_the_client_leaves_the_split_alone(table):
    data = table({"site_id": [7, 8] * 10, "a": range(20), "y": [0, 0, 1, 1] * 5})
    assert (data.preprocessing.feature_names, len(data.splits["test"])) == (("a",), 4)


@pytest.mark.parametrize(("cell", "decimal"), [("2.300", "comma"), ("0,5", None)])
def test_new_rows_are_read_with_the_decimal_mark_and_encoding_of_training(write, cell, decimal):
    def file(name, cost):
        text = "client\tcost\tward\ty\n" + f"A\t{cost}\tSüd\t0\nA\t950\tNord\t1\n"
        return write(name, text.encode("cp1252"))

    settings = {"decimal": decimal, "encoding": "cp1252", "standardize": False, "split": "1"}
    data = fs.load_data("custom", file("old.tsv", cell), cache=False, **settings)
    fitted, new = Preprocessing.from_dict(data.preprocessing.to_dict()), file("new.tsv", "1.250")
    expected = [[1250, 0, 1], [950, 1, 0]]
    assert fitted.apply(new).tolist() == expected
    assert read_new_data(new, data).splits["train"].fields["x"].tolist() == expected


def test_new_categories_match_their_look_alikes_or_are_told_of(table, caplog):
    columns = {"sex": ["male", "female"] * 5, "stage": [1, 2] * 5, "y": [0, 1] * 5}
    fitted = table(columns, categorical_columns="stage", split="1").preprocessing
    with caplog.at_level(logging.WARNING):
        x = fitted.apply({"sex": ["Male", " FEMALE.", "male"], "stage": ["2.0", "1", "2"]})
        assert x.tolist() == [[0, 1, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1]] and not caplog.text
        assert fitted.apply({"sex": ["m"], "stage": [1]}).tolist() == [[0, 0, 1, 0]]
    assert "'sex' is encoded as all zeros" in caplog.text
    columns = {"code": ["Ab", "ab"] * 5, "y": [0, 1] * 5}
    fitted = table(columns, categorical_columns="code", split="1").preprocessing
    assert fitted.apply({"code": ["ab"]}).tolist() == [[0, 1]]
    with pytest.raises(fs.UsageError, match="'AB' in 'code' could be 'Ab' or 'ab'"):
        fitted.apply({"code": ["AB"]})


@pytest.mark.parametrize(
    ("y", "padding"),
    [
        ([[0, 1, 2, 3], [2, 3, 0, 1]], -1),
        ([[0, 0, 2, 2], [2, 1, 0, 1]], -1),
        ([[1, 2, 3, 4], [2, 3, 4, 4]], 4),
        ([[3, 2, 0, 0], [2, 1, 1, 3]], 0),
        ([[0, 0, 1, 2], [2, 1, 2, 1]], 0),
        ([[1, 2, 3, 4], [2, 1, 3, 4]], -1),
    ],
)
def test_padding_is_found_in_the_labels(y, padding):
    data = fs.FederatedData.from_arrays(y, y, [0, 1])
    assert special_ids(data) == (padding, -1)
    assert special_ids(load(DataConfig("custom", padding_id=-1, unknown_id=2), data)) == (-1, 2)


def test_the_largest_id_of_sorted_sequences_is_no_padding():
    x = np.array([[3, 1, 3, 2], [2, 3, 1, 1]])
    assert special_ids(fs.FederatedData.from_arrays(x, np.sort(x), [0, 1]))[0] == -1


def test_several_label_columns(table):
    columns = {"a": range(10), "red": [0, 1] * 5, "round": ["true", "false"] * 5}
    data = table(columns, label_column="red,round", split="1")
    assert data.preprocessing.feature_names == ("a",)
    assert data.splits["train"].fields["y"].tolist() == [[0, 1]] * 5 + [[1, 0]] * 5
    with pytest.raises(fs.UsageError, match="multilabel needs a row of zeros and ones"):
        table(columns, label_column="a,red", task="multilabel")

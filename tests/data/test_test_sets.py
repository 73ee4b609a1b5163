"""Further named test sets."""

import json
from pathlib import Path

import numpy as np
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig, parse_test_sets
from fedjax_sim.data.export import export
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.finetuning import set_aside
from fedjax_sim.data.loading import load, load_data, rearrange
from fedjax_sim.data.store import open_store, save_store

X = np.arange(40, dtype=np.float32)
PETS = FederatedData.from_arrays(X, ["dog", "cat"] * 20, np.arange(40) // 10)
# Ages have mean 3 and deviation 2.
VISITS = "client,age,ward,ill\na,1,north,no\na,5,south,yes\nb,1,south,no\nb,5,north,yes\n"
SETTINGS = {"label_column": "ill", "standardize": True, "split": "1"}
SAMPLES = Path(__file__).parent / "samples"


def as_lists(fields):
    return {name: column.tolist() for name, column in fields.items()}


def test_a_test_set_survives_rearranging_setting_aside_and_a_store(tmp_path):
    data = PETS.with_test_set("night", [1.5, 2.5], ["dog", "dog"], weight=[3, 4])
    data = set_aside(rearrange(data, split="0.5,0.5", split_by="client"))
    save_store(data, tmp_path / "store")
    night = open_store(tmp_path / "store").test_sets["night"]
    assert as_lists(night) == {"x": [[1.5], [2.5]], "y": [1, 1], "weight": [3, 4]}


def test_a_test_set_may_be_a_split_or_a_tables_raw_rows(write):
    again = PETS.with_test_set("seen", PETS.splits["train"]).test_sets["seen"]
    assert as_lists(again) == {"x": X.tolist(), "y": [1, 0] * 20}
    data = load_data("custom", write("t.csv", VISITS), **SETTINGS)
    data = data.with_test_set("old", {"ward": ["south"], "age": [9]}, ["yes"])
    assert as_lists(data.test_sets["old"]) == {"x": [[3, 0, 1]], "y": [1]}


def test_the_fingerprint_covers_the_names_and_examples_of_test_sets():
    variants = [("a", 1.0), ("a", 2.0), ("b", 1.0), ("server", 1.0)]
    prints = {PETS.with_test_set(name, [x], ["cat"]).fingerprint for name, x in variants}
    assert len(prints | {PETS.fingerprint}) == 5


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_sample_opens_and_its_examples_give_its_fingerprint(version):
    folder = SAMPLES / f"store_v{version}"
    saved, data = json.loads((folder / "store.json").read_text()), open_store(folder)
    assert saved["version"] == version
    assert FederatedData.fingerprint.func(data) == saved["fingerprint"]
    assert as_lists(data.splits["train"].fields) == {"x": [[0], [1]], "y": [0, 1]}
    expected = {"night": {"x": [[2]], "y": [1]}} if version == 2 else {}
    assert {name: as_lists(fields) for name, fields in data.test_sets.items()} == expected
    assert data.has_clients == (version == 1)


@pytest.mark.parametrize("name", ["", "Night", "2a", "a-b", "a\n", "global", "best_x", "a_test", 3])
def test_a_name_that_would_confuse_the_scores_is_refused(name):
    with pytest.raises(UsageError, match="name"):
        PETS.with_test_set(name, [1.0], ["cat"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], ["cow"]), "label 'cow', which is not a class .* 'cat', 'dog'"),
        (([1.0], [2]), "label 2, out of the range"),
        (([1.0], [0.5]), "label 0.5, which is not a class"),
        (([[1.0, 2.0]], [0]), r"inputs of shape \(2,\)"),
        (([1.0, 2.0], [0]), "different lengths"),
        (([np.nan], [0]), "missing or infinite"),
        ((np.uint8([1]), [0]), "bytes, but the training inputs are floats"),
        (([], []), "no examples"),
        (([1.0],), "either `x` and `y`, or one Split"),
    ],
)
def test_a_test_set_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(UsageError, match=f"'night'.*{message}"):
        PETS.with_test_set("night", *arguments)


def test_the_flag_reads_files_with_the_training_datas_coding_beside_one_cached_store(
    write, tmp_path, cache
):
    file, shifted = write("t.csv", VISITS), write("a,b.csv", "ill,ward,age\nyes,east,7\n")
    np.savez(tmp_path / "b.npz", age=[-1], ward=["north"], ill=["no"])
    plain = load_data("custom", file, **SETTINGS)
    flag = f"shifted:{shifted},other:{tmp_path / 'b.npz'}"
    data = load_data("custom", file, test_sets=flag, **SETTINGS)
    assert as_lists(data.test_sets["shifted"]) == {"x": [[2, 0, 0]], "y": [1]}
    assert as_lists(data.test_sets["other"]) == {"x": [[-2, 1, 0]], "y": [0]}
    assert data.preprocessing == plain.preprocessing
    assert len(list(cache.glob("stores/*"))) == 1
    shifted.write_text("ill,ward,age\nno,east,7\n")
    edited = load_data("custom", file, test_sets=flag, **SETTINGS)
    assert len({plain.fingerprint, data.fingerprint, edited.fingerprint}) == 3


def test_the_flag_adds_to_a_store_and_to_data_in_memory(write, tmp_path):
    settings = {"test_sets": {"night": write("n.csv", "size,pet\n7,dog\n")}, "label_column": "pet"}
    save_store(PETS, tmp_path / "store")
    stored = load_data("custom", tmp_path / "store", **settings)
    for data in (stored, load(DataConfig("custom", **settings), PETS)):
        assert as_lists(data.test_sets["night"]) == {"x": [7], "y": [1]}


@pytest.mark.parametrize(("format", "file"), [("leaf", "night"), ("parquet", "night.parquet")])
def test_an_export_keeps_test_sets_apart_from_the_splits(tmp_path, format, file):
    data = load_data(num_clients=2, num_features=2).with_test_set("night", [[1.0, 2.0]], [3])
    export(data, tmp_path / "out", format)
    test_sets = {"night": tmp_path / "out/test_sets" / file}
    again = load_data("synthetic", tmp_path / "out", test_sets=test_sets, num_classes=5)
    assert again.fingerprint == data.fingerprint


def test_the_flags_value_is_checked_before_any_data_is_read():
    assert parse_test_sets(r"a:C:\x.csv, b:y,z.csv") == {"a": r"C:\x.csv", "b": "y,z.csv"}
    for value, message in {"a.csv": "NAME:PATH", "a:x,a:y": "twice", "val:x": "first word"}.items():
        with pytest.raises(UsageError, match=message):
            DataConfig(test_sets=value)
    with pytest.raises(UsageError, match="no file or folder absent for 'a'"):
        load_data("custom", "also absent", test_sets="a:absent")

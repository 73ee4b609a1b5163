"""Reading and checking new data for a trained model."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData, Scaling
from fedjax_sim.data.loading import load, load_data, rearrange
from fedjax_sim.data.new_data import match_coding, read_new_data
from fedjax_sim.data.store import save_store

# Ages have mean 3 and deviation 2.
VISITS = (
    "site,id,region,age,ward,ill\n"
    "a,1,east,1,north,no\na,2,east,5,south,yes\nb,3,west,1,south,no\nb,4,west,5,north,yes\n"
)
SETTINGS = {
    "client_column": "site",
    "label_column": "ill",
    "group_column": "region",
    "drop_columns": "id",
    "standardize": True,
    "split": "1",
}
PETS = FederatedData.from_arrays(np.eye(3), ["cat", "dog", "eel"], list("aab"))


@pytest.fixture
def read(write):
    """Trains on VISITS, and reads the given text or path as new data."""

    def read(new, visits=VISITS, **settings):
        config = DataConfig("custom", write("t.csv", visits), cache=False, **SETTINGS | settings)
        path = write("new.csv", new) if isinstance(new, str) else new
        return read_new_data(path, load(config), config)

    return read


def examples(data):
    fields = data.splits["train"].fields
    return fields["x"][:].tolist(), fields["y"].tolist()


def test_a_table_keeps_its_clients_and_gets_the_fitted_means_categories_and_classes(read):
    data = read(
        "ILL,remark,ward,age,site,region\n"
        "yes,late,south,7,z,alps\nyes,,east,3,b,west\nyes,,north,-1,z,alps\n"
    )
    assert examples(data) == ([[2, 0, 1], [-2, 1, 0], [0, 0, 0]], [1, 1, 1])
    assert (data.client_ids.tolist(), data.groups.tolist()) == (["z", "b"], ["alps", "west"])
    assert data.preprocessing.group_names == ("east", "west", "alps")
    assert re.match("In 1 of the 3 rows .* 'ward' is encoded as all zeros.* 'east'", data.notes[0])
    assert (data.has_clients, data.num_classes, data.label_names) == (True, 2, ("no", "yes"))


def test_only_the_features_and_the_label_are_needed_in_any_format(read, tmp_path):
    columns = {"age": [7.0, np.nan], "ward": ["north", "south"], "ill": ["yes", "no"]}
    np.savez(tmp_path / "n.npz", **columns)
    pq.write_table(pa.table(columns), tmp_path / "n.parquet")
    text = "age;ward;ill\n7,0;north;yes\n;south;no\n"
    for new in (text, tmp_path / "n.npz", tmp_path / "n.parquet"):
        data = read(new, impute="mean", split_by="id")
        assert examples(data) == ([[2, 1, 0], [0, 0, 1]], [1, 0])
        assert not data.has_clients


def test_a_column_keeps_its_kind_from_training(read):
    visits = VISITS.replace("north", "007").replace("south", "7")
    data = read("age,ward,ill\n3,7,no\n3,007,no\n", visits, categorical_columns="ward")
    assert examples(data)[0] == [[0, 0, 1], [0, 1, 0]]


def test_labels_that_are_numbers_keep_their_coding_where_only_one_occurs(read):
    visits = VISITS.replace(",no\n", ",1\n").replace(",yes\n", ",2\n")
    assert examples(read("age,ward,ill\n3,north,2\n", visits, task="binary"))[1] == [0]
    with pytest.raises(UsageError, match="label '0', which is not a class"):
        read("age,ward,ill\n3,north,0\n", visits, task="binary")
    assert examples(read("age,ward,ill\n3,north,0.5\n", visits, task="regression"))[1] == [0.5]


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("age,ward,ill\n3,north,maybe\n", "label 'maybe', .* classes are 'no', 'yes'"),
        ("age,ward,ill\n3,north,1\n", "label '1', .* classes are 'no', 'yes'"),
        ("age,ill\n3,no\n", "no column 'ward'"),
        ("age,ward\n3,north\n", "no column 'ill'"),
        ("age,ward,ill\nold,north,no\n", "line 2: 'old' in 'age' is not a plain number"),
        ("age,ward,ill\n,north,no\n", "line 2: a value of 'age' is missing"),
        ("age,ward,ill\n", "holds no examples"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_by_name(read, new, message):
    with pytest.raises(UsageError, match=f"new.csv.*{message}"):
        read(new)


def test_a_matrix_stands_for_a_tables_columns_only_if_encoding_changes_none(read, tmp_path):
    np.savez(tmp_path / "n.npz", x=[[7.0]], ill=["no"])
    plain = {"drop_columns": "id,ward", "standardize": False}
    assert examples(read(tmp_path / "n.npz", **plain)) == ([[7]], [0])
    with pytest.raises(UsageError, match="no column 'age'"):
        read(tmp_path / "n.npz", drop_columns="id,ward")


def test_of_a_source_that_comes_split_only_the_test_examples_are_read(write_idx, tmp_path):
    arrays = write_idx(train=20, test=5)
    config = DataConfig("mnist", tmp_path / "idx", num_clients=2, standardize=True, cache=False)
    trained = load(config)
    save_store(trained, tmp_path / "store")
    data = read_new_data(tmp_path / "idx", trained, config)
    x = arrays["t10k-images-idx3"][..., None].tolist()
    assert examples(data) == (x, [0, 1, 2, 3, 4])
    assert data.scaling is trained.scaling
    assert "only its 5 test examples" in data.notes[-1]
    stored = read_new_data(tmp_path / "store", trained, config)
    assert sorted(examples(stored)[0]) == sorted(x)


def test_text_gets_the_training_datas_vocabulary(write):
    tweets = "user,text,polarity\na,good good day,4\nb,bad day day,0\n"
    config = DataConfig("sent140", write("t.csv", tweets), split="1", sequence_length=3)
    trained = load(config)
    assert trained.vocabulary == ("<pad>", "<unk>", "day", "good", "bad")
    data = read_new_data(write("n.csv", "text,polarity\nBad night,0\ngood,4\n"), trained, config)
    assert examples(data) == ([[4, 1, 0], [3, 0, 0]], [0, 1])


def test_characters_keep_their_ids_although_digits_name_classes(write_leaf):
    file = write_leaf("a.json", {"role": (["ab", "b\n"], ["\n", " "])})
    config = DataConfig("shakespeare", file, split="1", sequence_length=2)
    trained = load(config)
    assert examples(read_new_data(file, trained)) == examples(trained)


def test_data_in_memory_gets_the_class_numbers_and_the_scaling_of_training():
    trained = rearrange(PETS, standardize=True, split="1")
    new = FederatedData.from_arrays([[1, 2, 3]], ["eel"], test=([[4, 5, 6]], ["dog"]))
    data = match_coding(new, trained)
    assert (examples(data), data.server_test["y"].tolist()) == (([[1, 2, 3]], [2]), [1])
    assert (data.num_classes, data.scaling) == (3, trained.scaling)
    assert match_coding(trained, trained).fingerprint == trained.fingerprint


def test_classes_that_are_named_by_numbers_are_not_looked_up_twice():
    trained = FederatedData.from_arrays([0.0, 1.0], ["1", "2"])
    second = trained.splits["train"].client(0)["x"][1:]
    named = replace(FederatedData.from_arrays(second, [1]), label_names=("1", "2"))
    assert examples(match_coding(named, trained))[1] == [1]
    assert examples(match_coding(FederatedData.from_arrays(second, [1]), trained))[1] == [0]


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (FederatedData.from_arrays([[1, 2]], [0]), r"inputs of shape \(2,\)"),
        (FederatedData.from_arrays([[1, 2, 3]], ["fox"]), "label 'fox'"),
        (FederatedData.from_arrays([[1, 2, 3]], [3]), "label 3, out of the range"),
        (FederatedData.from_arrays([[1, 2, 3]], [0.5]), "label 0.5"),
        (replace(PETS, scaling=Scaling(2.0)), "another scaling"),
    ],
)
def test_data_in_memory_that_does_not_fit_is_refused(new, message):
    with pytest.raises(UsageError, match=message):
        match_coding(new, PETS)


def test_named_classes_fit_unnamed_ones_only_if_the_names_are_numbers():
    trained = FederatedData.from_arrays([0.0, 1.0], [0, 7])
    assert examples(match_coding(FederatedData.from_arrays([0.0], ["7"]), trained))[1] == [7]
    with pytest.raises(UsageError, match=r"label 'cat', .* numbers without names"):
        match_coding(FederatedData.from_arrays([0.0], ["cat"]), trained)


def test_a_table_that_was_encoded_by_its_own_means_is_refused(write):
    trained = load_data("custom", write("t.csv", VISITS), **SETTINGS)
    refitted = load_data("custom", write("n.csv", VISITS.replace(",5,", ",9,")), **SETTINGS)
    for data in (refitted, FederatedData.from_arrays([[61, 0, 1]], ["no"])):
        with pytest.raises(UsageError, match="not prepared with the training data's feature"):
            match_coding(data, trained)

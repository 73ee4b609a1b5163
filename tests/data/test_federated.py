import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.catalog import DATASETS, training_defaults
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData, Scaling, Split
from fedjax_sim.data.loading import load_data, rearrange, with_defaults

X = np.arange(12.0).reshape(6, 2)
CLIENTS = ["b", "007", "b", "7", "007", "b"]


def test_from_arrays_groups_rows_by_client_in_order_of_appearance():
    data = FederatedData.from_arrays(X, [0, 1, 2, 0, 1, 0], CLIENTS, sensitive=np.arange(6))
    assert data.client_ids.tolist() == ["b", "007", "7"]
    assert data.num_classes == 3
    own = data.splits["train"].client(1)
    assert own["x"].tolist() == [[2, 3], [8, 9]]
    assert own["sensitive"].tolist() == [1, 4]


def test_the_type_of_y_decides_between_classes_and_regression():
    assert FederatedData.from_arrays(X, np.ones(6), CLIENTS).num_classes is None
    assert FederatedData.from_arrays(X, np.ones(6), CLIENTS, num_classes=4).num_classes == 4
    named = FederatedData.from_arrays(X, ["no", "yes", "no", "maybe", "yes", "no"], CLIENTS)
    assert named.label_names == ("maybe", "no", "yes")
    assert named.splits["train"].fields["y"].tolist() == [1, 1, 1, 2, 2, 0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": [], "y": []}, "'bad' has no examples"),
        ({"x": [[1.0, 2.0]], "y": [5]}, "'bad' has the label 5"),
        ({"x": [[1.0, 2.0]], "y": [-1]}, "'bad' has the label -1"),
        ({"x": [[1.0, np.nan]], "y": [0]}, "'bad' has a missing or infinite value"),
        ({"x": [[1.0, 1e300]], "y": [0]}, "'bad' has a missing or infinite value"),
        ({"x": [[1.0, 2.0]], "y": [0, 1]}, "'bad' has fields of different lengths"),
        ({"x": [[1.0, 2.0], [3.0]], "y": [0, 1]}, "'bad'.* differ in length"),
        ({"x": [[1.0, 2.0, 3.0]], "y": [0]}, "'bad' has examples of shape"),
        ({"x": [[1.0, 2.0]]}, "'bad' needs the fields"),
    ],
)
def test_a_bad_client_is_named(bad, message):
    good = {"x": [[0.0, 0.0]], "y": [1]}
    with pytest.raises(UsageError, match=message):
        FederatedData.from_clients({"a": good, "bad": bad, "c": good}, num_classes=2)


def test_repeated_ids_and_wrong_offsets_are_refused():
    good = {"x": [[0.0]], "y": [1]}
    with pytest.raises(UsageError, match="'1' is repeated"):
        FederatedData.from_clients({1: good, "1": good})
    with pytest.raises(UsageError, match="offsets"):
        FederatedData(np.array(["a"]), {"train": Split({"x": X, "y": X[:, 0]}, np.array([0, 5]))})


def test_the_fingerprint_follows_all_that_training_sees():
    def make(x=X, y=(0, 1, 0, 1, 0, 1), clients=CLIENTS):
        return FederatedData.from_arrays(x, y, clients)

    others = [
        make(x=X + np.eye(6, 2)),
        make(y=(1, 1, 0, 1, 0, 1)),
        make(clients=["c" if name == "b" else name for name in CLIENTS]),
        dataclasses.replace(make(), scaling=Scaling(2.0)),
    ]
    assert make().fingerprint == make().fingerprint
    assert len({data.fingerprint for data in [make(), *others]}) == 5


def test_rearrange_splits_and_partitions_data_in_hand():
    x = np.arange(200.0)[:, None]
    data = FederatedData.from_arrays(x, np.arange(200) % 4, np.arange(200) // 20)
    data = dataclasses.replace(data, scaling=Scaling(0.5))
    result = rearrange(data, partition="iid", num_clients=5, split=(0.5, 0.25, 0.25))
    assert [split.sizes.tolist() for split in result.splits.values()] == [
        [n] * 5 for n in (20, 10, 10)
    ]
    seen = np.concatenate([split.fields["x"] for split in result.splits.values()])
    assert sorted(seen.ravel()) == x.ravel().tolist()
    assert result.scaling.scale == 0.5
    assert rearrange(result, split="0.9,0.1").fingerprint == result.fingerprint


def test_a_config_survives_json(tmp_path):
    config = DataConfig("custom", tmp_path, split=(0.5, 0.5), columns=["a", "b"], sample_fraction=1)
    assert DataConfig(**json.loads(json.dumps(dataclasses.asdict(config)))) == config
    assert (config.split, config.columns) == ("0.5,0.5", "a,b")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": "femnst"}, "Did you mean 'femnist'"),
        ({"splt": "1"}, "Did you mean 'split'"),
        ({"split": "80,20"}, "sum to 1"),
        ({"split": "nan,1"}, "sum to 1"),
        ({"partition": "dirichlet"}, "needs a positive number"),
        ({"partition": "shards:1.5"}, "whole number"),
        ({"sample_fraction": 0}, "above 0"),
        ({"num_clients": "5"}, "type int"),
        ({"encoding": "klingon"}, "not a text encoding"),
        ({"vocab_size": 10}, "is for sent140 and reddit"),
        ({"dataset": "mnist", "size": "small"}, "LEAF's data sets"),
        ({"dataset": "custom"}, "needs --data"),
        ({"dataset": "femnist", "data": "no/such/place"}, "no/such/place"),
        ({"num_clients": 400_000}, "past the limit"),
        ({"num_clients": 5, "min_samples": 5000}, "leaves no client"),
    ],
)
def test_a_wrong_setting_is_explained(settings, message):
    with pytest.raises(UsageError, match=message):
        load_data(**settings)


@pytest.mark.parametrize("dataset", [*DATASETS, "tfds:mnist"])
def test_each_data_set_has_valid_defaults(dataset):
    assert with_defaults(DataConfig(dataset)).task == training_defaults(dataset)["task"]


@pytest.mark.slow
def test_generating_imports_neither_jax_nor_a_file_library():
    code = (
        "import sys; from fedjax_sim.data.loading import load_data; load_data(num_clients=3);"
        "print({'jax', 'pyarrow', 'h5py', 'pooch', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

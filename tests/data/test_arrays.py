"""Arrays in memory that have no clients yet, with and without an official test set."""

import numpy as np
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import load, load_data, rearrange
from fedjax_sim.data.prepare.scaling import with_default_scaling

X, Y = np.arange(600.0).reshape(300, 2), np.arange(300) % 3
TEST = -X[:60], Y[:60]


@pytest.mark.parametrize("official", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"partition": "dirichlet:0.5", "num_clients": 7, "data_seed": 3, "standardize": True},
        {"partition": "shards:2", "num_clients": 6, "split": "0.6,0.2,0.2"},
        {"partition": "iid", "sample_fraction": 0.5},
    ],
)
def test_arrays_are_arranged_exactly_as_the_same_arrays_in_files(tmp_path, official, settings):
    np.savez(tmp_path / "train.npz", x=X, y=Y)
    if official:
        np.savez(tmp_path / "test.npz", x=TEST[0], y=TEST[1])
    expected = load_data("custom", tmp_path, cache=False, **settings).fingerprint
    arrays = FederatedData.from_arrays(X, Y, test=TEST if official else None)
    config = DataConfig("custom", **settings)
    for data in (rearrange(arrays, **settings), load(config, arrays)):
        assert with_default_scaling(data, config).fingerprint == expected


def test_without_settings_only_data_without_clients_is_changed():
    data = load(DataConfig("custom"), FederatedData.from_arrays(X, Y, test=TEST))
    assert (data.has_clients, data.num_clients) == (True, 100)
    assert (len(data.splits["train"]), len(data.splits["test"])) == (300, 60)
    np.testing.assert_array_equal(data.server_test["x"], TEST[0])
    owned = FederatedData.from_arrays(X, Y, Y)
    assert load(DataConfig("custom", data_seed=1), owned) is owned
    with pytest.raises(UsageError, match="--impute has no effect on data that is already"):
        load(DataConfig("custom", impute="mean"), owned)


def test_the_classes_are_those_of_the_training_and_the_test_labels_together():
    data = FederatedData.from_arrays([0, 1], ["b", "c"], test=([2], ["a"]))
    assert (data.label_names, data.num_classes) == (("a", "b", "c"), 3)
    assert data.splits["train"].fields["y"].tolist() == [1, 2]
    assert data.server_test["y"].tolist() == [0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"test": X}, r"pair \(x, y\)"),
        ({"test": TEST, "sensitive": Y}, "fields: x, y, sensitive"),
        ({"test": (X[:, :1], Y)}, r"`test` has inputs of shape \(1,\)"),
        ({"test": (X[:1], ["a"])}, "both be text"),
        ({"test": (X[:2], Y[:1])}, "different lengths"),
        ({"test": (X[:0], Y[:0])}, "`test` has no examples"),
        ({"weight": Y[:5]}, "'weight' has 5 rows, but `y` has 300"),
    ],
)
def test_arrays_that_do_not_fit_together_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        FederatedData.from_arrays(X, Y, **arguments)

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.prepare.partitions import assign_like_training, partition
from fedjax_sim.data.saved_partitions import save_partition
from fedjax_sim.data.stats import describe

BALANCED = np.arange(6000) % 10
ALPHAS = st.sampled_from([5e-324, 1e-9, 1e-3, 0.1, 1.0, 1e6])


def counts(name, argument, clients=20, labels=BALANCED, min_size=1):
    owners = partition(name, argument, labels, clients, np.random.default_rng(0), min_size)
    table = np.zeros((clients, labels.max() + 1), int)
    np.add.at(table, (owners, labels), 1)
    return table


@pytest.mark.parametrize(
    "name", ["iid", "dirichlet", "dirichlet_capped", "dirichlet_client", "quantity"]
)
@given(st.lists(st.integers(0, 6), min_size=3, max_size=90), ALPHAS, st.data())
def test_any_request_with_enough_examples_is_met(name, labels, alpha, data):
    least = data.draw(st.integers(1, 3))
    clients = data.draw(st.integers(1, len(labels) // least))
    table = counts(name, alpha, clients, np.array(labels), least)
    assert table.sum(axis=0).tolist() == np.bincount(labels).tolist()
    assert table.sum(axis=1).min() >= least


@pytest.mark.parametrize("name", ["shards", "classes"])
@given(st.lists(st.integers(0, 4), min_size=20, max_size=90), st.integers(1, 3), st.integers(1, 9))
def test_a_limit_on_classes_holds_or_is_explained(name, labels, k, clients):
    try:
        held = (counts(name, k, clients, np.array(labels)) > 0).sum(axis=1)
    except UsageError as error:
        assert f"{name}:{k}" in str(error)
    else:
        assert held.max() <= k
        assert held.min() >= (k if name == "classes" else 1)


def test_shards_and_classes_are_even_on_balanced_data():
    assert set(counts("shards", 2).ravel()) == {0, 150, 300}
    assert set(counts("classes", 3).ravel()) == {0, 100}
    assert set(counts("iid", None, 7).sum(axis=1)) == {857, 858}


@pytest.mark.parametrize("alpha", [0.3, 3.0])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    labels, n = np.arange(400_000) % 40, 40
    expected = (n - 1) / (n**2 * (n * alpha + 1))
    assert (counts("dirichlet", alpha, n, labels) / 10_000).var() == pytest.approx(
        expected, rel=0.2
    )
    by_client = counts("dirichlet_client", alpha, 400, labels)
    assert set(by_client.sum(axis=1)) == {1000}
    # The last clients take what is left, so only the earlier ones follow their own draws.
    assert (by_client[:200] / 1000).var() == pytest.approx(expected, rel=0.2)
    sizes = counts("quantity", alpha, 2000, labels).sum(axis=1)
    assert (sizes / 200).var() == pytest.approx(1 / alpha, rel=0.2)


def test_a_capped_client_gets_nothing_once_it_has_the_mean_size():
    table = counts("dirichlet_capped", 1.0)
    full = (np.cumsum(table, axis=1) - table) >= 300
    assert full.any()
    assert not table[full].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("iid", None, 6001), "cannot give 6,001 clients"),
        (("classes", 11), "Choose K from 1 to 10"),
        (("classes", 2, 3), "Choose K from 4 to 10"),
        (("shards", 1, 5), "one for each of the 10 classes"),
        (("classes", 2, 4, np.array([0] * 9 + [1])), "rarest class has 1"),
    ],
)
def test_a_request_that_cannot_be_met_is_explained(arguments, message):
    with pytest.raises(UsageError, match=message):
        counts(*arguments)


def test_real_targets_have_no_label_skew():
    with pytest.raises(UsageError, match="iid or quantity"):
        partition("dirichlet", 1.0, np.ones(9), 3, np.random.default_rng(0))


def test_test_examples_follow_each_clients_share_of_a_class():
    train_labels, train_clients = np.array([0, 0, 0, 0, 1, 1]), np.array([0, 0, 0, 1, 1, 2])
    labels = np.repeat([0, 1, 2], [8, 4, 6])
    dealt = assign_like_training(labels, train_labels, train_clients, np.random.default_rng(0))
    shares = [np.bincount(dealt[labels == label], minlength=3).tolist() for label in range(3)]
    assert shares == [[6, 2, 0], [0, 2, 2], [3, 2, 1]]


def test_an_official_test_set_stays_whole_and_is_also_dealt(tmp_path, write_idx):
    arrays = write_idx()
    data = load_data("mnist", tmp_path / "idx", partition="classes:2", num_clients=10)
    np.testing.assert_array_equal(data.server_test["x"][..., 0], arrays["t10k-images-idx3"])
    assert sorted(data.splits["test"].source_rows) == list(range(200, 250))
    assert (describe(data).label_counts > 0).sum(axis=1).tolist() == [2] * 10
    own = load_data("mnist", tmp_path / "idx", num_clients=10, split="0.5,0.25,0.25")
    assert (own.num_examples, len(own.server_test["y"])) == (200, 50)


def test_a_saved_partition_gives_the_same_data_whatever_the_seed(tmp_path):
    data = load_data(num_clients=12, partition="dirichlet:0.3", data_seed=4)
    save_partition(data, file := tmp_path / "clients.json")
    assert load_data(num_clients=12, partition=f"file:{file}").fingerprint == data.fingerprint
    assert load_data(num_clients=12, partition="dirichlet:0.3").fingerprint != data.fingerprint
    with pytest.raises(UsageError, match="labels of its rows differ"):
        load_data(num_clients=12, num_classes=7, partition=f"file:{file}")
    with pytest.raises(UsageError, match="saved from other data"):
        load_data(num_clients=3, partition=f"file:{file}")
    saved = json.loads(file.read_text())
    saved["rows"]["test"][0].append(saved["rows"]["train"][0][0])
    file.write_text(json.dumps(saved))
    with pytest.raises(UsageError, match="more than once"):
        load_data(num_clients=12, partition=f"file:{file}")


def test_sampling_keeps_whole_clients_of_the_least_size():
    everyone = load_data(num_clients=200, split="1")
    sizes = dict(zip(everyone.client_ids, everyone.splits["train"].sizes, strict=True))
    large = [client for client, size in sizes.items() if size >= 30]
    some = load_data(num_clients=200, split="1", min_samples=30, sample_fraction=0.25)
    assert some.num_clients == round(len(large) / 4)
    assert set(some.client_ids) < set(large)
    assert some.splits["train"].sizes.tolist() == [sizes[client] for client in some.client_ids]


def test_a_saved_partition_cannot_train_on_the_official_test_set(tmp_path, write, write_idx):
    write_idx(train=20, test=5)
    saved = {"format": "fedjax-sim partition", "version": 1, "clients": ["a"]}
    file = write("p.json", json.dumps(saved | {"rows": {"train": [[0, 1, 22]]}}))
    with pytest.raises(UsageError, match="trains on row 22"):
        load_data("mnist", tmp_path / "idx", partition=f"file:{file}")


def test_shards_of_classes_that_have_one_example_each():
    assert counts("shards", 2, 3, np.arange(6)).sum(axis=1).tolist() == [2, 2, 2]

import hashlib

import numpy as np
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.sets import synthetic
from fedjax_sim.data.stats import describe


def sha256(array, dtype):
    return hashlib.sha256(array.astype(dtype).tobytes()).hexdigest()


@pytest.fixture(scope="module")
def whole():
    return load_data(split="1")


def test_the_default_set_has_the_checksums_of_leafs_own_output(whole):
    train = whole.splits["train"]
    doubles = np.concatenate([x for x, _ in synthetic.leaf()])
    assert [
        sha256(train.fields["y"], "u1"),
        sha256(train.sizes, "<i8"),
        sha256(doubles, "<f8"),
        sha256(train.fields["x"], "<f4"),
    ] == [
        "a802e96e6d13cc28e15521bbdd66d82d802f26795b099730cb5919f7dd7e2a85",
        "85dd57472cf06f4c502f5b103d556d5e2ca9599f63bc45d30dcfb42b553998a2",
        "d6ba50d380b8951a210ab0676a471961cf5f7425dc6951a4f69616afb4fac156",
        "3203ed5560d71daffeec5c714c05f044c129d87ffe15fa3917005aa41d72021a",
    ]


def test_statistics_are_those_that_leaf_publishes(whole):
    stats = describe(whole)
    assert (stats.num_clients, stats.num_examples) == (1000, 107_553)
    assert (stats.mean, stats.std, stats.skewness) == pytest.approx(
        (107.553, 213.2155, 3.0993), 1e-4
    )
    assert stats.label_counts.sum(axis=0).tolist() == [16_607, 15_477, 23_124, 35_783, 16_562]
    edges, clients = stats.histogram()
    assert (edges[-1], clients[-1]) == (200, (stats.sizes >= 200).sum())
    assert [len(split) for split in load_data(split="0.6,0.4").splits.values()] == [64_153, 43_400]


@pytest.mark.parametrize("variant", ["leaf", "paper", "fedprox:1,1", "fedprox:iid"])
def test_feature_j_has_variance_j_to_the_minus_1_2(variant):
    train = load_data(variant=variant, num_clients=40, num_features=8, split="1").splits["train"]
    owns = [train.client(index)["x"] for index in range(40)]
    centred = np.concatenate([x - x.mean(axis=0) for x in owns])
    np.testing.assert_allclose(centred.var(axis=0), np.arange(1, 9) ** -1.2, rtol=0.1)


def test_fedproxs_second_parameter_spreads_the_clients_features():
    def spread(spreads, features=12):
        clients = synthetic.fedprox(spreads, num_clients=150, num_classes=2, num_features=features)
        return np.std([x.mean() for x, _ in clients])

    assert spread(None, features=60) < 0.01
    assert spread((0, 0)) == pytest.approx(12**-0.5, rel=0.2)
    assert spread((0, 2)) == pytest.approx(2, rel=0.2)
    data = load_data(variant="fedprox:0.5,0.5", split="1")
    assert (data.num_clients, data.num_classes) == (30, 10)
    assert data.splits["train"].sizes.min() >= 50


def test_clusters_latent_size_and_seed_each_change_the_labels():
    changes = [{}, {"num_clusters": 3}, {"latent_size": 2}, {"generator_seed": 1}]
    labels = [
        load_data(variant="paper", num_clients=9, **c).splits["test"].fields["y"] for c in changes
    ]
    assert len({y.tobytes() for y in labels}) == 4
    with pytest.raises(UsageError, match="needs --variant=paper"):
        load_data(latent_size=2)
    with pytest.raises(UsageError, match="two numbers"):
        load_data(variant="fedprox:1")

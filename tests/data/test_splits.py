import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import rearrange
from fedjax_sim.data.parts import TEST, TRAIN
from fedjax_sim.data.prepare import splits

SIZES = st.lists(st.integers(1, 60), min_size=1, max_size=8)
FRACTIONS = st.sampled_from([(0.9, 0.1), (0.01, 0.99), (0.6, 0.2, 0.2), (0.98, 0.01, 0.01)])


def shuffled_clients(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


@given(SIZES, FRACTIONS)
def test_by_example_fills_every_part_or_drops_the_client(sizes, fractions):
    clients = shuffled_clients(sizes)
    parts = splits.by_example(clients, fractions, np.random.default_rng(1))
    for client, size in enumerate(sizes):
        own = parts[clients == client]
        if size < len(fractions):
            assert (own == splits.LEFT_OUT).all()
        else:
            assert len(set(own)) == len(fractions)
            assert splits.LEFT_OUT not in own
            assert abs((own == TRAIN).sum() - fractions[0] * size) < 2


@given(st.lists(st.integers(0, 3), min_size=2, max_size=120), st.integers(0, 99))
def test_stratifying_gives_each_class_its_share(labels, seed):
    labels = np.array(labels)
    parts = splits.by_example(
        np.zeros_like(labels), (0.5, 0.5), np.random.default_rng(seed), labels
    )
    for label in set(labels):
        own = parts[labels == label]
        assert abs((own == TRAIN).sum() - len(own) / 2) < 2


@given(SIZES, FRACTIONS, st.integers(0, 9))
def test_in_order_leaves_exactly_the_gap_between_parts(sizes, fractions, gap):
    clients = shuffled_clients(sizes)
    parts = splits.in_order(clients, fractions, gap)
    for client in range(len(sizes)):
        own = parts[clients == client]
        kept = np.flatnonzero(own != splits.LEFT_OUT)
        if len(kept):
            steps = np.diff(own[kept])
            assert (steps >= 0).all()
            assert np.diff(kept)[steps > 0].tolist() == [gap + 1] * (len(fractions) - 1)


@given(SIZES, FRACTIONS, st.integers(1, 30))
def test_a_key_is_never_on_two_sides_even_across_clients(sizes, fractions, distinct):
    clients, rng = shuffled_clients(sizes), np.random.default_rng(2)
    keys = rng.integers(0, distinct, len(clients))
    parts = splits.by_key(clients, keys, fractions, rng)
    assert splits.LEFT_OUT not in parts
    assert len(set(zip(keys, parts, strict=True))) == len(set(keys))


def test_by_key_gives_each_client_both_sides():
    clients, keys = np.arange(400) // 100, np.arange(400) // 10
    parts = splits.by_key(clients, keys, (0.8, 0.2), np.random.default_rng(0))
    assert np.bincount(clients[parts == TEST]).tolist() == [20] * 4


@pytest.fixture
def uneven():
    clients = np.repeat(np.arange(10), [1, 1, 1, 4, 5, 6, 7, 8, 9, 10])
    return FederatedData.from_arrays(np.ones((len(clients), 1)), clients % 2, clients)


def test_held_out_clients_have_no_training_rows(uneven):
    data = rearrange(uneven, split="0.7,0.3", split_by="client")
    train, test = (split.sizes for split in data.splits.values())
    assert (np.count_nonzero(train), np.count_nonzero(test)) == (7, 3)
    assert (train + test).tolist() == uneven.splits["train"].sizes.tolist()


def test_a_split_says_how_many_clients_it_drops(uneven):
    data = rearrange(uneven)
    assert data.client_ids.tolist() == list("3456789")
    assert "dropped 3 of 10 clients" in data.notes[0]
    with pytest.raises(UsageError, match="too few examples"):
        rearrange(uneven, split_by="order", split_gap=50)
    with pytest.raises(UsageError, match="--split_by=patient is not"):
        rearrange(uneven, split_by="patient")

import random

import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.leaf_rules import leaf_preprocess

# Each example's only feature is its own number, so that results can be told by their contents.
SHARDS = [
    {"a": range(0, 10), "b": range(10, 30), "c": range(30, 32), "d": range(32, 33)},
    {"e": range(40, 47), "f": range(50, 63)},
]
USERS = {user: list(own) for shard in SHARDS for user, own in shard.items()}


@pytest.fixture
def preprocess(tmp_path, write_leaf):
    for index, shard in enumerate(SHARDS):
        clients = {user: ([[n] for n in own], [0] * len(own)) for user, own in shard.items()}
        write_leaf(f"data/all_data/all_data_{index}.json", clients)
    write_leaf("data/train/stale.json", {"stale": ([[0]], [0])})

    def preprocess(**flags):
        data = leaf_preprocess("custom", tmp_path, **flags)
        return [
            {
                str(user): split.client(index)["x"].ravel().tolist()
                for index, user in enumerate(data.client_ids)
                if split.sizes[index]
            }
            for split in data.splits.values()
        ]

    return preprocess


def test_only_the_stages_that_are_asked_for_run(preprocess):
    assert preprocess(sample_fraction=0.5) == [USERS]
    assert list(preprocess(min_samples=10)[0]) == ["a", "b", "f"]


@pytest.mark.parametrize("seed", range(4))
def test_niid_fills_each_shards_quota_and_cuts_the_last_user(preprocess, seed):
    (sampled,) = preprocess(sampling="niid", sample_fraction=0.5, sample_seed=seed)
    assert [sum(len(sampled.get(user, ())) for user in shard) for shard in SHARDS] == [16, 10]
    assert all(sorted(own) == USERS[user][: len(own)] for user, own in sampled.items())
    assert sum(len(own) < len(USERS[user]) for user, own in sampled.items()) <= 2
    random.Random(seed).shuffle(order := list(SHARDS[0]))
    assert next(iter(sampled)) == order[0]


def test_iid_mixes_within_a_shard_into_groups_that_grow(preprocess):
    (sampled,) = preprocess(sampling="iid", sample_fraction=0.52, iid_user_fraction=0.7)
    assert {user: len(own) for user, own in sampled.items()} == {"0": 5, "1": 6, "2": 6, "3": 10}
    assert sampled["0"] + sampled["1"] + sampled["2"] == random.Random(0).sample(range(33), 17)
    assert min(sampled["3"]) >= 40


def test_a_split_by_sample_rounds_down_and_keeps_the_order(preprocess):
    train, test = preprocess(split_by="sample", train_fraction=0.6, split_seed=5)
    assert {user: len(own) for user, own in train.items()} == {
        "a": 6,
        "b": 12,
        "c": 1,
        "e": 4,
        "f": 7,
    }
    assert train["a"] == sorted(random.Random(5).sample(range(10), 6))
    assert all(sorted(train[user] + test[user]) == USERS[user] for user in train)
    with pytest.raises(UsageError, match="no user"):
        preprocess(split_by="sample", train_fraction=1.0, min_samples=3)


def test_a_split_by_user_holds_users_out(preprocess):
    train, test = preprocess(split_by="user", train_fraction=0.7)
    assert (len(train), len(test), train | test) == (4, 2, USERS)


def test_shakespeare_needs_791_windows_to_survive_the_guard(write_leaf):
    clients = {str(size): (["a" * 80] * size, ["a"] * size) for size in (790, 791)}
    data = leaf_preprocess("shakespeare", write_leaf("all.json", clients), split_by="sample")
    assert data.client_ids.tolist() == ["791"]
    assert [len(split) for split in data.splits.values()] == [711, 1]

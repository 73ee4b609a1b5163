"""Held-out clients' examples are divided without loss, overlap or a path into training."""

from dataclasses import replace

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.data.columns import Windows, offsets_of
from fedjax_sim.data.export import export
from fedjax_sim.data.federated import Split
from fedjax_sim.data.finetuning import set_aside
from fedjax_sim.data.saved_partitions import save_partition
from fedjax_sim.data.stats import describe


def numbered(**sizes):
    """Data in which x is an example's serial number and y is its parity."""
    splits, first = {}, 0
    for name, own in sizes.items():
        serial = first + np.arange(sum(own))
        splits[name] = Split({"x": serial[:, None], "y": serial % 2}, offsets_of(own), serial)
        first += sum(own)
    ids = np.arange(len(sizes["train"])).astype(str)
    return fs.FederatedData(client_ids=ids, splits=splits, num_classes=2)


def held(data, split, client):
    return data.splits[split].client(client)["x"].ravel().tolist()


def test_each_scored_client_gets_examples_of_its_own_that_are_not_scored():
    # Trains only; held out; trains and is scored; held out with one example; held out in val.
    before = numbered(train=[5, 0, 4, 0, 0], val=[0, 0, 0, 0, 2], test=[0, 41, 3, 1, 0])
    after = set_aside(before, 0.25)
    assert after.splits["train"] is before.splits["train"]
    assert after.splits["finetune"].sizes.tolist() == [0, 10, 4, 0, 1]
    assert held(after, "finetune", 2) == held(before, "train", 2)
    assert held(after, "test", 2) == held(before, "test", 2)
    for split, client in (("test", 1), ("test", 3), ("val", 4)):
        both = held(after, "finetune", client) + held(after, split, client)
        assert sorted(both) == held(before, split, client)
    for split in after.splits.values():
        assert np.array_equal(split.fields["y"], split.fields["x"][:, 0] % 2)
    assert np.array_equal(after.splits["test"].source_rows, after.splits["test"].fields["x"][:, 0])
    assert "2 held-out clients set 11 examples aside" in after.notes[-1]
    assert "Another 1 have too few" in after.notes[-1]


def test_the_draw_is_random_and_follows_the_seed():
    data = numbered(train=[5, 0], test=[0, 40])
    first, again, other = (held(set_aside(data, seed=seed), "finetune", 1) for seed in (0, 0, 1))
    assert first == again != other
    assert first != held(data, "test", 1)[:20]


def test_windows_to_fine_tune_on_share_no_token_with_those_that_are_scored():
    def split(sizes, first):
        starts = first + np.arange(sum(sizes))
        x = Windows(np.arange(100), starts, 4)
        return Split({"x": x, "y": starts + 4}, offsets_of(sizes))

    splits = {"train": split([10, 0, 0], 0), "test": split([0, 30, 3], 20)}
    data = fs.FederatedData(client_ids=np.array(list("abc")), splits=splits, num_classes=100)
    after = set_aside(data)
    tuned, scored = (after.splits[name].client(1) for name in ("finetune", "test"))
    assert max(tuned["x"].max(), tuned["y"].max()) < scored["x"].min()
    assert after.splits["finetune"].sizes.tolist() == [0, 15, 0]
    assert after.splits["test"].sizes.tolist() == [0, 11, 3]
    assert isinstance(after.splits["finetune"].fields["x"], Windows)


def test_data_that_needs_nothing_is_returned_as_it_is():
    seen = numbered(train=[5, 4], test=[2, 2])
    unsplit = replace(seen, splits={"train": seen.splits["train"]})
    divided = set_aside(numbered(train=[5, 0], test=[0, 4]))
    for data in (seen, unsplit, divided):
        assert set_aside(data) is data


@pytest.mark.parametrize(
    ("fraction", "size", "message"),
    [(1, 4, "below 1"), (0, 4, "above 0"), (0.5, 1, "No held-out client has enough examples")],
)
def test_what_leaves_nothing_on_one_side_is_refused(fraction, size, message):
    with pytest.raises(fs.UsageError, match=message):
        set_aside(numbered(train=[5, 0], test=[0, size]), fraction)


def test_no_example_is_counted_twice():
    before = numbered(train=[5, 0, 4], test=[0, 9, 3])
    after = describe(set_aside(before))
    assert (after.num_examples, after.sizes.tolist()) == (21, [5, 9, 7])
    np.testing.assert_array_equal(after.label_counts, describe(before).label_counts)


def test_what_would_lose_the_examples_set_aside_refuses_them(tmp_path):
    data = set_aside(numbered(train=[5, 0], test=[0, 4]))
    for use in (export, save_partition, lambda data, path: fs.rearrange(data)):
        with pytest.raises(fs.UsageError, match="Call set_aside last"):
            use(data, tmp_path / "out")

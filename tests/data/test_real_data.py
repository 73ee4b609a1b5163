"""Real files load with the counts that their publishers give."""

import numpy as np
import pytest

from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.leaf_rules import leaf_preprocess
from fedjax_sim.data.loading import load, load_data
from fedjax_sim.data.new_data import read_new_data

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("dataset", "path", "split", "clients", "sizes"),
    [
        ("femnist", "femnist", "1", 3597, [817_851]),
        ("femnist", "femnist_leaf_json", None, 11, [1551, 178]),
        ("mnist", "mnist", None, 100, [60_000, 10_000]),
        # Its `num_samples` claims 4,671 test windows, which is 79 too many for each user.
        ("shakespeare", "shakespeare_leaf_json", None, 10, [41_990, 4671 - 10 * 79]),
        ("sent140", "sent140/leaf_test_part.json.gz", "1", 7086, [8692]),
        ("sent140", "sent140/sample_with_header.csv.gz", "1", 18_965, [20_000]),
        ("sent140", "sent140/testdata.manual.2009.06.14.csv", "1", 490, [498]),
        ("adult", "adult", None, 2, [32_561, 16_281]),
    ],
)
def test_counts(real_data, dataset, path, split, clients, sizes):
    data = load_data(dataset, real_data / path, split=split, cache=False)
    assert (data.num_clients, [len(split) for split in data.splits.values()]) == (clients, sizes)


def test_leafs_json_holds_the_same_pixels_as_the_shards(real_data):
    some = load_data("femnist", real_data / "femnist_leaf_json", cache=False)
    shard = next(
        file
        for file in sorted((real_data / "femnist").glob("*.npz"), reverse=True)
        if some.client_ids[0] in np.load(file)["client"]
    )
    known = {image.tobytes() for image in np.load(shard)["x"]}
    assert all(image.tobytes() in known for image in some.splits["train"].client(0)["x"])


def test_shakespeare_is_leafs_less_its_two_roles_of_copyright_notice(real_data):
    data = load_data("shakespeare", real_data / "shakespeare", split="1", cache=False)
    assert (data.num_clients, len(set(data.groups))) == (1129 - 2, 36)
    assert data.num_examples == pytest.approx(4_226_158, rel=1e-3)
    guarded = leaf_preprocess("shakespeare", real_data / "shakespeare", split_by="sample")
    assert guarded.num_clients == 660 - 2


@pytest.mark.parametrize(("sensitive", "features"), [(None, 99), ("race", 94), ("sex", 97)])
def test_adult_in_fcfls_form(real_data, sensitive, features):
    data = load_data("adult", real_data / "adult", variant="fcfl", sensitive_column=sensitive)
    assert data.splits["train"].fields["x"].shape[1] == features
    assert [split.sizes.tolist() for split in data.splits.values()] == [
        [413, 32_148],
        [181, 16_100],
    ]
    rich = [data.splits["test"].client(index)["y"].mean() for index in (0, 1)]
    assert rich == pytest.approx([0.691, 1 - 0.769], abs=1e-3)


@pytest.mark.parametrize(
    ("dataset", "path"),
    [
        ("adult", "adult"),
        ("femnist", "femnist_leaf_json"),
        ("shakespeare", "shakespeare_leaf_json"),
    ],
)
def test_a_source_that_is_read_as_new_data_gives_its_own_test_split(real_data, dataset, path):
    config = DataConfig(dataset, real_data / path, cache=False)
    trained = load(config)
    expected, new = trained.splits["test"], read_new_data(real_data / path, trained, config)
    np.testing.assert_array_equal(new.splits["train"].offsets, expected.offsets)
    for name, column in expected.fields.items():
        np.testing.assert_array_equal(new.splits["train"].fields[name][:], column[:])

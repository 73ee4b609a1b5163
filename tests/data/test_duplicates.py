"""The copies of one picture stay on one side of every split that the package makes."""

import numpy as np
import pytest
from PIL import Image

import fedjax_sim as fs
from fedjax_sim.data.leaf_rules import leaf_preprocess
from fedjax_sim.data.prepare.duplicates import find_originals
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.data.tables.images import Images

WRITERS, EACH = 40, 10


def doubled(rng=None):
    """Pictures in which each writer's first is also its second, as in LEAF's FEMNIST."""
    rng = rng or np.random.default_rng(0)
    x = rng.integers(256, size=(WRITERS * EACH, 28, 28), dtype=np.uint8)
    y = np.tile(np.arange(EACH) // 5, WRITERS)
    x[1::EACH] = x[::EACH]
    return {"x": x, "y": y, "client": np.repeat([f"w{i}" for i in range(WRITERS)], EACH)}


def saved(folder, arrays):
    np.savez(folder / "writers.npz", **arrays)
    return folder / "writers.npz"


def in_two_parts(data, names=None):
    """The number of pictures that more than one split holds."""
    held = [{x.tobytes() for x in data.splits[name].fields["x"]} for name in names or data.splits]
    return sum(map(len, held)) - len(set.union(*held))


def rows_of(data, client):
    splits = data.splits.values()
    return [s.source_rows[s.offsets[client] : s.offsets[client + 1]].tolist() for s in splits]


def test_only_the_writers_with_a_copy_on_both_sides_change(tmp_path):
    path = saved(tmp_path, doubled())
    drawn = fs.load_data("femnist", path, split_duplicates=True)
    mended = fs.load_data("femnist", path)
    assert in_two_parts(drawn) > 0 == in_two_parts(mended)
    changed = sum(rows_of(drawn, index) != rows_of(mended, index) for index in range(WRITERS))
    assert changed == in_two_parts(drawn)


@pytest.mark.parametrize(
    "settings",
    [
        {"split": "0.6,0.2,0.2"},
        {"split": "0.6,0.4", "stratify": True},
        {"partition": "iid", "num_clients": 8},
    ],
)
@pytest.mark.parametrize(
    "form", [np.asarray, lambda x: x / 255, lambda x: x.reshape(-1, 784), lambda x: x[:, :9, :9]]
)
def test_a_split_by_example_keeps_its_sizes(tmp_path, settings, form):
    arrays = doubled()
    path = saved(tmp_path, arrays | {"x": form(arrays["x"])})
    drawn = fs.load_data("custom", path, split_duplicates=True, cache=False, **settings)
    mended = fs.load_data("custom", path, cache=False, **settings)
    assert in_two_parts(drawn) > 0 == in_two_parts(mended)
    for name, split in mended.splits.items():
        np.testing.assert_array_equal(split.sizes, drawn.splits[name].sizes)
        if "stratify" in settings:
            assert split.fields["y"].sum() == drawn.splits[name].fields["y"].sum()


@pytest.mark.parametrize("seed", range(5))
def test_many_copies_across_clients_lose_no_example(seed):
    rng = np.random.default_rng(seed)
    arrays = doubled(rng)
    x = arrays["x"][rng.integers(150, size=WRITERS * EACH)]
    data = fs.rearrange(fs.FederatedData.from_arrays(x, arrays["y"]), num_clients=5, data_seed=seed)
    assert (in_two_parts(data), data.num_examples) == (0, len(x))
    assert 0.1 < len(data.splits["test"]) / len(x) < 0.3


@pytest.mark.parametrize("by", ["client", "order"])
def test_a_held_out_copy_that_cannot_move_is_left_out(tmp_path, by):
    arrays = doubled()
    arrays["x"][EACH - 1 :: EACH] = arrays["x"][0]  # every writer's last picture
    path = saved(tmp_path, arrays)
    drawn = fs.load_data("custom", path, split_by=by, split_duplicates=True)
    mended = fs.load_data("custom", path, split_by=by)
    copies = sum(x.tobytes() == arrays["x"][0].tobytes() for x in drawn.splits["test"].fields["x"])
    assert in_two_parts(mended) == 0 < copies == drawn.num_examples - mended.num_examples
    assert f"Left out {copies} held-out copies" in " ".join(mended.notes)
    assert len(mended.splits["train"]) == len(drawn.splits["train"])


def test_a_held_out_writer_is_not_scored_on_what_it_fine_tunes_on(tmp_path):
    path = saved(tmp_path, doubled())
    data = fs.load_data("femnist", path, split="0.5,0.5", split_by="client")
    same = fs.load_data("femnist", path, split="0.5,0.5", split_by="client", split_duplicates=True)
    assert data.fingerprint == same.fingerprint
    drawn, mended = fs.set_aside(data, split_duplicates=True), fs.set_aside(data)
    assert in_two_parts(drawn) > 0 == in_two_parts(mended)
    np.testing.assert_array_equal(mended.splits["test"].sizes, drawn.splits["test"].sizes)


def test_leafs_rules_keep_copies_together_unless_asked(tmp_path):
    path = saved(tmp_path, doubled())
    drawn = leaf_preprocess("femnist", path, split_by="sample", split_duplicates=True)
    mended = leaf_preprocess("femnist", path, split_by="sample")
    assert in_two_parts(drawn) > 0 == in_two_parts(mended)
    np.testing.assert_array_equal(mended.splits["test"].sizes, drawn.splits["test"].sizes)


def test_copied_image_files_are_found(tmp_path):
    paths = np.array([tmp_path / f"{name}.png" for name in "abc"])
    for path, picture in zip(paths, doubled()["x"][[0, 2, 1]], strict=True):
        Image.fromarray(picture).save(path)
    found = find_originals(Images.like_first(paths, "here"), np.arange(3), Preprocessing())
    assert found.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "row",
    [
        np.linspace(0, 9, 100),  # a table
        np.arange(256),  # token ids
        np.eye(30),  # one-hot text
        np.arange(9, dtype=np.uint8).reshape(3, 3),  # a game's position
        np.full((28, 28), 255, np.uint8),  # a blank page
    ],
)
def test_rows_that_recur_by_chance_are_no_copies(row):
    assert find_originals(np.stack([row] * 3), np.arange(3), Preprocessing()).tolist() == [0, 1, 2]


def test_pictures_that_are_all_one_are_refused(tmp_path):
    arrays = doubled()
    arrays["x"][:] = arrays["x"][0]
    with pytest.raises(fs.UsageError, match="--split_duplicates"):
        fs.load_data("femnist", saved(tmp_path, arrays))

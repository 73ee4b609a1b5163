import json
import os
import tarfile
import zipfile

import numpy as np
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import archives, loading
from fedjax_sim.data.export import export
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.store import open_store, save_store

TABLE = "client,v,site,sex,y\n" + "".join(
    f"c{i % 3},{i},s{i % 3},{'FM'[i % 2]},{'ab'[i % 2]}\n" for i in range(30)
)
ROLES = {"group_column": "site", "sensitive_column": "sex"}


def test_a_store_gives_back_all_that_was_saved_without_reading_it(tmp_path, write, write_idx):
    write_idx()
    for index, data in enumerate(
        [
            load_data("custom", write("t.csv", TABLE), cache=False, standardize=True, **ROLES),
            load_data("mnist", tmp_path / "idx", cache=False, num_clients=4, standardize=True),
        ]
    ):
        save_store(data, tmp_path / f"store{index}")
        opened = open_store(tmp_path / f"store{index}")
        assert isinstance(opened.splits["train"].fields["x"], np.memmap)
        assert opened.fingerprint == FederatedData.fingerprint.func(opened) == data.fingerprint
        assert (opened.preprocessing, opened.notes) == (data.preprocessing, data.notes)
        assert opened.label_names == data.label_names
        np.testing.assert_array_equal(opened.groups, data.groups)


def test_the_cache_is_reused_until_a_setting_or_a_byte_changes(write, cache, monkeypatch):
    reads, read_pool = [], loading.read_pool
    monkeypatch.setattr(loading, "read_pool", lambda config: reads.append(1) or read_pool(config))
    file = write("t.csv", TABLE)
    first = load_data("custom", file)
    assert (load_data("custom", file).fingerprint, len(reads)) == (first.fingerprint, 1)
    assert load_data("custom", file, data_seed=1).fingerprint != first.fingerprint
    before = file.stat()
    file.write_text(TABLE.replace("c0,0,", "c0,9,"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_data("custom", file).fingerprint != first.fingerprint


def test_a_damaged_cache_is_rebuilt_and_an_unwritable_one_is_done_without(
    write, cache, monkeypatch
):
    file = write("t.csv", TABLE)
    fingerprint = load_data("custom", file).fingerprint
    array = next(cache.glob("stores/*/train.0.npy"))
    array.write_bytes(array.read_bytes()[:-8])
    assert FederatedData.fingerprint.func(load_data("custom", file)) == fingerprint
    monkeypatch.setenv("FEDJAX_SIM_CACHE", str(file / "not a folder"))
    assert "not cached" in load_data("custom", file).notes[-1]


def test_a_failed_write_leaves_nothing_and_a_full_folder_is_never_replaced(tmp_path, monkeypatch):
    data = load_data(num_clients=3)
    save_store(data, tmp_path / "kept")
    with pytest.raises(UsageError, match="exists already"):
        save_store(data, tmp_path / "kept")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UsageError, match="No space left"):
        save_store(data, tmp_path / "failed")
    assert os.listdir(tmp_path) == ["kept"]


def test_a_store_is_a_source_of_its_own(tmp_path):
    save_store(data := load_data(num_clients=10), tmp_path)
    assert load_data("custom", tmp_path).fingerprint == data.fingerprint
    assert load_data("synthetic", tmp_path, sample_fraction=0.5).num_clients == 5
    with pytest.raises(UsageError, match="--impute has no effect"):
        load_data("custom", tmp_path, impute="mean")
    manifest = tmp_path / "store.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(UsageError, match="store version 3"):
        load_data("custom", tmp_path)


@pytest.mark.parametrize("format", ["leaf", "parquet"])
def test_numbers_and_pictures_survive_an_export(tmp_path, write, write_idx, format):
    write_idx(train=30, test=10)
    sets = {
        "custom": load_data("custom", write("t.csv", TABLE), **ROLES),
        "mnist": load_data("mnist", tmp_path / "idx", num_clients=3),
    }
    for dataset, data in sets.items():
        export(data, tmp_path / dataset, format)
        again = load_data(dataset, tmp_path / dataset)
        assert again.fingerprint == data.fingerprint
        np.testing.assert_array_equal(again.groups, data.groups)
        assert format == "leaf" or again.label_names == data.label_names


def test_an_export_is_plain_leaf_json(tmp_path):
    export(data := load_data(num_clients=3), tmp_path)
    saved = json.loads((tmp_path / "val/all_data_0.json").read_text())
    assert saved["users"] == ["0", "1", "2"]
    assert saved["num_samples"] == [len(own["y"]) for own in saved["user_data"].values()]
    assert saved["user_data"]["1"]["x"] == data.splits["val"].client(1)["x"].tolist()


@pytest.mark.parametrize(
    "name", ["../out.csv", "a/../../out.csv", "..\\out.csv", "{folder}/out.csv"]
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, cache, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name.format(folder=tmp_path), TABLE)
    with pytest.raises(UsageError, match="outside its own folder"):
        load_data("custom", tmp_path / "a.zip")
    assert [*cache.rglob("*.csv"), *tmp_path.rglob("*.csv")] == []


def test_an_archive_holds_plain_files_of_a_limited_size(tmp_path, write, monkeypatch):
    (tmp_path / "link.csv").symlink_to(write("t.csv", TABLE))
    for name in ("t", "link"):
        with tarfile.open(tmp_path / f"{name}.tar", "w") as archive:
            archive.add(tmp_path / f"{name}.csv", f"inner/{name}.csv")
    with pytest.raises(UsageError, match="not a plain file"):
        load_data("custom", tmp_path / "link.tar")
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="past the limit"):
        patch.setattr(archives, "MAX_BYTES", 100)
        load_data("custom", tmp_path / "t.tar")
    assert load_data("custom", tmp_path / "t.tar").num_examples == 30


def test_a_tar_that_holds_a_zip_is_still_a_tar(tmp_path, write):
    np.savez(tmp_path / "t.npz", x=[[1], [2]], y=[0, 1], client=["a", "a"])
    with tarfile.open(tmp_path / "t.tar", "w") as archive:
        archive.add(tmp_path / "t.npz", "t.npz")
    assert load_data("custom", tmp_path / "t.tar").num_examples == 2

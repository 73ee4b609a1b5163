import numpy as np
import pytest

from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.loading import load, load_data
from fedjax_sim.data.new_data import read_new_data


@pytest.fixture
def hospitals(tmp_path, write):
    """Two hospitals of 31 patients, of whom the first lacks a cholesterol value."""
    rng = np.random.default_rng(0)
    for name, offset, suffix in (("cleveland", 0, ".0"), ("va", 100, "")):
        rows = rng.integers(1, 50, (31, 14)) + offset
        rows[:, [2, 6, 10, 12, 13]] = rng.integers([1, 0, 1, 6, 0], [5, 3, 4, 8, 3], (31, 5))
        cells = np.char.add(rows.astype(str), suffix)
        cells[0, 4], cells[1:4, 12] = "?", "?"
        write(f"processed.{name}.data", "\n".join(map(",".join, cells)))
    return tmp_path


def scaled(data, fields):
    return fields["x"] * data.scaling.scale + data.scaling.shift


def test_every_patient_is_kept_and_any_stage_is_the_disease(hospitals):
    data = load_data("heart", hospitals, split="1", cache=False)
    assert (data.client_ids.tolist(), data.sizes.tolist()) == (["cleveland", "va"], [31, 31])
    assert len(data.preprocessing.feature_names) == 9 + 4 + 3 + 3 + 2
    stages = np.genfromtxt(hospitals / "processed.va.data", delimiter=",")[:, -1]
    np.testing.assert_array_equal(data.splits["train"].client(1)["y"], stages > 0)
    rows = data.preprocessing.apply(hospitals / "processed.cleveland.data")
    np.testing.assert_array_equal(rows, data.splits["train"].client(0)["x"])


def test_flamby_standardizes_each_hospital_and_pools_the_servers_test_set(hospitals):
    config = DataConfig("heart", hospitals, variant="flamby", cache=False)
    data = load(config)
    assert [split.sizes.tolist() for split in data.splits.values()] == [[19, 19], [11, 11]]
    for index in (0, 1):
        x = scaled(data, data.splits["train"].client(index))
        np.testing.assert_allclose([x.mean(0), x.std(0, ddof=1)], [[0] * 13, [1] * 13], atol=1e-4)
    ages = scaled(data, data.server_test)[:, 0]
    assert ages[:11].max() < 0 < ages[11:].min()
    new = read_new_data(hospitals, data, config).splits["train"].fields
    assert {tuple(row) for row in data.server_test["x"]} < {tuple(row) for row in new["x"]}


@pytest.mark.slow
def test_the_real_files_have_uci_and_flambys_counts(real_data):
    full = load_data("heart", real_data / "heart", cache=False)
    assert full.sizes.tolist() == [303, 294, 123, 200]
    flamby = load_data("heart", real_data / "heart", variant="flamby", cache=False)
    sizes = [split.sizes.tolist() for split in flamby.splits.values()]
    assert sizes == [[199, 172, 30, 85], [104, 89, 16, 45]]

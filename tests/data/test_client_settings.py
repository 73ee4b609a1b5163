"""Data remembers the settings that chose its clients, so that a run can name its partition."""

import numpy as np

import fedjax_sim as fs
from fedjax_sim.data.store import open_store, save_store


def pooled():
    return fs.FederatedData.from_arrays(np.arange(400.0), np.arange(400) % 4)


def test_rearranged_data_names_its_latest_partition(tmp_path):
    assert fs.rearrange(pooled()).client_settings == {"partition": "iid"}
    settings = {"partition": "dirichlet:5", "num_clients": 4, "data_seed": 2}
    data = fs.rearrange(pooled(), **settings, split="1")
    assert data.client_settings == settings
    assert fs.rearrange(data, split="0.5,0.5").client_settings == settings
    assert fs.rearrange(data, partition="iid").client_settings == {
        "partition": "iid",
        "data_seed": 2,
    }
    save_store(data, tmp_path / "store")
    assert open_store(tmp_path / "store").client_settings == settings


def test_loaded_data_names_only_the_settings_that_were_given():
    assert fs.load_data("synthetic", num_clients=3).client_settings == {"num_clients": 3}

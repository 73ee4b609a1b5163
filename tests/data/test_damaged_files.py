"""The files on which benchmarks/fuzz.py, or another way of saving, made a reader fail."""

import json

import h5py
import numpy as np
import pytest

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.data.readers.inputs import read_inputs


def load(path, **settings):
    return load_data("custom", path, **{"split": "1", "cache": False} | settings)


@pytest.mark.parametrize("occurrence", [1, 2], ids=["of the clients", "of a client's features"])
def test_hdf5_with_a_damaged_index(tmp_path, occurrence):
    with h5py.File(file := tmp_path / "t.h5", "w", libver="earliest") as opened:
        opened["examples/a/x"], opened["examples/a/label"] = [[1.0]], [0]
    pieces = file.read_bytes().split(b"SNOD")  # the signature of a group's list of members
    before, after = pieces[: occurrence + 1], pieces[occurrence + 1 :]
    file.write_bytes(b"SNOD".join(before) + b"????" + b"SNOD".join(after))
    with pytest.raises(UsageError, match=r"t.h5, which may be cut short or damaged"):
        load(file)


def test_an_array_of_text_that_is_no_unicode(tmp_path):
    clients = np.array([0xD800], np.uint32).view("U1")
    np.savez(file := tmp_path / "t.npz", x=[[1.0]], y=[0], client=clients)
    with pytest.raises(UsageError, match=r"'client' of .*t.npz"):
        load(file)


def test_leafs_users_give_the_order_in_either_form_of_an_accent(write):
    user_data = {"b": {"x": [[2]], "y": [0]}, "Zo\u00eb": {"x": [[1]], "y": [0]}}
    file = write("a.json", json.dumps({"users": ["Zoe\u0308", "b"], "user_data": user_data}))
    assert load(file).client_ids.tolist() == ["Zo\u00eb", "b"]
    assert read_inputs(file, (1,), Preprocessing()).tolist() == [[1], [2]]

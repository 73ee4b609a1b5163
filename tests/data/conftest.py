import gzip
import json

import numpy as np
import pytest


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file under tmp_path, gzipped if its name says so."""

    def write(name, content):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        raw = content.encode() if isinstance(content, str) else content
        file.write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
        return file

    return write


@pytest.fixture
def write_leaf(write):
    """Writes {client: (x, y)} as LEAF's JSON. Its `num_samples` is wrong on purpose."""

    def write_leaf(name, clients, **more):
        user_data = {client: {"x": x, "y": y} for client, (x, y) in clients.items()}
        head = {"users": list(clients), "num_samples": [99] * len(clients), **more}
        return write(name, json.dumps({**head, "user_data": user_data}))

    return write_leaf


@pytest.fixture
def write_idx(write):
    """Writes a small set in MNIST's four files, and returns their arrays by name."""

    def write_idx(folder="idx", train=200, test=50):
        rng, arrays = np.random.default_rng(0), {}
        for part, count in (("train", train), ("t10k", test)):
            arrays[f"{part}-images-idx3"] = rng.integers(0, 256, (count, 28, 28), np.uint8)
            arrays[f"{part}-labels-idx1"] = (np.arange(count) % 10).astype(np.uint8)
        for name, array in arrays.items():
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            write(f"{folder}/{name}-ubyte.gz", head + array.tobytes())
        return arrays

    return write_idx


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder for this test alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEDJAX_SIM_CACHE", str(folder))
    return folder

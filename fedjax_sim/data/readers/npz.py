""".npz files with one row an example."""

from pathlib import Path

import numpy as np

from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.pool import Coded, Pool
from fedjax_sim.data.readers.files import reading


def read_file(file: Path, config: DataConfig) -> Pool:
    with reading(file, ValueError, KeyError), np.load(file, allow_pickle=False) as arrays:
        fields = {"x": arrays["x"], "y": arrays[config.label_column or "y"]}
        return Pool(fields, Coded.of(arrays[config.client_column or "client"]))

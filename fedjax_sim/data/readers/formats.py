"""Tells a source's format from its files' names, and hands it to that format's reader."""

from pathlib import Path

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import idx, npz
from fedjax_sim.data.readers.files import files_in, suffix


def read_any(path: Path | None, config: DataConfig) -> Pool:
    if path is None:
        raise UsageError(f"--dataset={config.dataset} needs --data.")
    files = files_in(path)
    if found := [file for file in files if idx.is_idx(file)]:
        return idx.read(found)
    if found := [file for file in files if suffix(file) == ".npz"]:
        return join((file, npz.read_file(file, config)) for file in found)
    raise UsageError(f"{path} holds no data in a known format.")

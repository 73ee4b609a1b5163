""".npz files: one array for each column, one row an example."""

import tokenize
import zipfile
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import check_size, reading
from fedjax_sim.data.tables.table import Table

SUFFIXES = (".npz",)


def read_table(file: Path) -> Table:
    """Reads each array as a column, skips scalars, and refuses pickled objects."""
    columns = {}
    errors = ValueError, MemoryError, RuntimeError, tokenize.TokenError
    with reading(file, *errors), zipfile.ZipFile(file) as archive:
        check_size(file, sum(member.file_size for member in archive.infolist()))
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            try:
                with archive.open(member) as stream:
                    array = np.lib.format.read_array(stream, allow_pickle=False)
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise UsageError(
                    f"The array {name!r} in {file} holds pickled objects, which can run code and "
                    f"are never opened. {_advice(name, len(archive.namelist()))}"
                ) from None
            if array.ndim:  # a scalar is metadata, not a column
                columns[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return Table(str(file), columns)


def _advice(name: str, num_arrays: int) -> str:
    if num_arrays > 1:
        return "Save text with .astype(str), and rows of equal length."
    return (
        "It may be a dict of arrays, as PFLlib saves. If you trust the file, save those as arrays: "
        f"np.savez(NEW, **np.load(OLD, allow_pickle=True)[{name!r}].item())."
    )

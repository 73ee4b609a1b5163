"""Tells whether a user's data is audio before it is loaded, since the default model follows."""

import os
import tarfile
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.archives import is_archive, unpacked
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import read_json_object, reading

_GLANCE = 200  # names of files, so that a large set of pictures starts no later for this


def holds_recordings(data: Any) -> bool:
    """Whether a FederatedData, a prepared store, a folder or an archive is one of recordings."""
    if not isinstance(data, str | os.PathLike):
        return data is not None and data.preprocessing.log_mel is not None
    path = Path(data).expanduser()
    try:
        if os.path.isfile(path / "store.json"):
            fitted = read_json_object(path / "store.json").get("preprocessing")
            return isinstance(fitted, dict) and fitted.get("log_mel") is not None
        with reading(path, tarfile.TarError):
            if not any(name.lower().endswith(".wav") for name in islice(_names(path), _GLANCE)):
                return False
        from fedjax_sim.data.readers.discovery import find  # pyarrow is slow to import

        return find(unpacked(path), DataConfig("custom")).format == "recordings"
    except UsageError:
        return False  # loading the data reports it


def _names(path: Path) -> Iterator[str]:
    """The names of the files in a folder or an archive."""
    if is_archive(path) and path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            yield from zipped.namelist()
    elif is_archive(path):
        with tarfile.open(path) as tarred:
            # To list a compressed archive is to unpack it, so only its start is looked at.
            for member in tarred:
                yield member.name
                if member.offset_data + member.size > 2**22:
                    break
    for folder, inner, names in os.walk(path, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield folder
        yield from sorted(names)[:10]
        if folder == str(path) and not inner:  # it may stand for its one archive
            for name in names[:3]:
                yield from _names(path / name)

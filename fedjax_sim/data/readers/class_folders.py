"""Folders of pictures or recordings: CLASS/file or CLIENT/CLASS/file, perhaps in train and test."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.files import Source
from fedjax_sim.data.parts import SERVER, TEST
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.readers import folders
from fedjax_sim.data.tables.images import Images
from fedjax_sim.data.wav import Recordings

_LAYOUTS = "Files must lie in CLASS/ or CLIENT/CLASS/, with or without train/ and test/."
_LISTING = " Or list the recordings in a table, and give --audio_column."


def read(sources: Sequence[Source], root: Path, kind: str) -> Pool:
    """Reads the "pictures" or "recordings" below `root`. Tests of no client are the server's."""
    files = [file for file, _ in sources]
    names = folders.distinguishing_names(files, root)
    depths = np.array([len(own) for own in names])
    parts = np.array([part or 0 for _, part in sources], np.int8)
    parts[(parts == TEST) & (depths == 1)] = SERVER
    if (wrong := (depths < 1) | (depths > 2)).any():
        remedy = _LAYOUTS + _LISTING * (kind == "recordings")
        raise UsageError(f"The folders of {files[wrong.argmax()]} tell no class. {remedy}")
    has_client = (depths == 2) & (parts != SERVER)
    if has_client.any() and (lacking := ~has_client & (parts != SERVER)).any():
        raise UsageError(
            f"{files[has_client.argmax()]} lies one folder deeper than {files[lacking.argmax()]}. "
            + _LAYOUTS
        )
    classes = Categorical.of([own[-1] for own in names])
    clients = None
    note = f"Read {len(files):,} {kind}. Their folders name the classes ({_some(classes)})"
    if has_client.any():
        owners = Categorical.of([own[0] for own, has in zip(names, has_client, strict=True) if has])
        clients = Categorical(np.full(len(files), -1, np.int32), owners.names)
        clients.codes[has_client] = owners.codes
        note += f" and the clients ({_some(clients)})"
    x = Images.of_files(files, str(root)) if kind == "pictures" else Recordings.of_files(files)
    fields = {"x": x, "y": classes}
    pool = Pool(fields, clients, parts if parts.any() else None, notes=(f"{note}.",))
    numerals = tuple(map(str, range(len(classes.names))))
    if set(classes.names) != set(numerals):
        return pool
    # As text, the folder 10 would be numbered before the folder 2.
    labels = classes.lookup({name: int(name) for name in numerals})
    return pool.with_fields(y=labels).with_preprocessing(label_names=numerals)


def _some(column: Categorical) -> str:
    return ", ".join(column.names[:3]) + ", ..." * (len(column.names) > 3)

"""A partition as a JSON file: for each split, the source's rows that each client holds."""

import json
import os
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import checks
from fedjax_sim.data.disk import staged
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.parts import SPLIT_NAMES
from fedjax_sim.data.prepare.partition_file import FORMAT, FORMAT_VERSION, hash_labels


def save_partition(data: FederatedData, path: str | os.PathLike[str]) -> None:
    """Writes which example is in which client and split, for `partition="file:PATH"`."""
    checks.refuse_set_aside(data.splits, "save the partition of")
    rows, labels = {}, []
    for name in (name for name in SPLIT_NAMES if name in data.splits):
        split = data.splits[name]
        if split.source_rows is None:
            raise UsageError("This data does not know which rows of a source its examples were.")
        rows[name] = [held.tolist() for held in np.split(split.source_rows, split.offsets[1:-1])]
        labels.append(split.fields["y"][:])
    saved = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "labels_sha256": hash_labels(np.concatenate(labels)),
        "clients": data.client_ids.tolist(),
        "rows": rows,
    }
    with staged(Path(path)) as file:
        file.write_text(json.dumps(saved, separators=(",", ":")), encoding="utf-8")

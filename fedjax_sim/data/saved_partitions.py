"""A partition as a JSON file: for each split, the source's rows that each client holds."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import checks
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.disk import staged
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.prepare.layout import Layout
from fedjax_sim.data.prepare.pool import SERVER, SPLIT_NAMES, TRAIN, Pool
from fedjax_sim.data.readers.files import open_text, reading

FORMAT, FORMAT_VERSION = "fedjax-sim partition", 1


def save_partition(data: FederatedData, path: str | os.PathLike[str]) -> None:
    """Writes which example is in which client and split, for `partition="file:PATH"`."""
    checks.refuse_set_aside(data, "save the partition of")
    rows, labels = {}, []
    for name in (name for name in SPLIT_NAMES if name in data.splits):
        split = data.splits[name]
        if split.source_rows is None:
            raise UsageError("This data does not know which rows of a source its examples were.")
        rows[name] = [own.tolist() for own in np.split(split.source_rows, split.offsets[1:-1])]
        labels.append(split.fields["y"][:])
    saved = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "labels_sha256": _digest(np.concatenate(labels)),
        "clients": data.client_ids.tolist(),
        "rows": rows,
    }
    with staged(Path(path)) as file:
        file.write_text(json.dumps(saved, separators=(",", ":")), encoding="utf-8")


def read_layout(file: Path, pool: Pool, labels: np.ndarray, given: DataConfig) -> Layout:
    """The layout in `file`, once it is known to fit the pool, which has these labels."""
    for name in ("sample_fraction", "min_samples", "split", "split_by"):
        if getattr(given, name) is not None:
            raise UsageError(f"A saved partition fixes the clients and splits: leave --{name} out.")
    errors = ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError
    with reading(file, *errors), open_text(file) as stream:
        saved = json.load(stream)
        if (saved.get("format"), saved.get("version")) != (FORMAT, FORMAT_VERSION):
            raise UsageError(f"{file} is not a saved partition of version {FORMAT_VERSION}.")
        ids = checks.as_ids([str(name) for name in saved["clients"]])
        held = [
            (np.array(own, np.int64).reshape(len(own)), client, part)
            for part, name in enumerate(SPLIT_NAMES)
            if name == "train" or name in saved["rows"]
            for client, own in zip(range(len(ids)), saved["rows"][name], strict=True)
        ]
        pieces, clients, parts = zip(*held, strict=True)
    rows, sizes = np.concatenate(pieces), [len(piece) for piece in pieces]
    if not len(rows) or rows.min() < 0 or rows.max() >= len(labels):
        raise UsageError(f"{file} was saved from other data: this has {len(labels):,} examples.")
    if (uses := np.bincount(rows)).max() > 1:
        raise UsageError(f"{file} uses row {uses.argmax()} more than once.")
    if saved.get("labels_sha256") not in (None, _digest(labels[rows])):
        raise UsageError(f"{file} was saved from other data: the labels of its rows differ.")
    layout = Layout(rows, np.repeat(clients, sizes), np.repeat(parts, sizes).astype(np.int8), ids)
    trained = rows[layout.parts == TRAIN]
    if pool.parts is not None and (official := trained[pool.parts[trained] == SERVER]).size:
        raise UsageError(f"{file} trains on row {official[0]}, which is in the official test set.")
    if pool.clients is None:
        return layout
    # The source's groups still hold if each example is with its own client.
    own = pool.clients.lookup({name: index for index, name in enumerate(ids.tolist())})[rows]
    return replace(layout, natural=bool((own == layout.clients).all()))


def _digest(labels: np.ndarray) -> str | None:
    # Sequences of words have no numbers until a vocabulary is fitted, which comes later.
    return hashlib.sha256(labels.astype("<f8").tobytes()).hexdigest() if labels.ndim == 1 else None

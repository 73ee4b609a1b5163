"""Reads a saved partition: for each split, the source's rows that each client holds."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import as_ids
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import open_text, reading
from fedjax_sim.data.parts import SERVER, SPLIT_NAMES, TRAIN
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.prepare.layout import Layout

FORMAT, FORMAT_VERSION = "fedjax-sim partition", 1


def read_layout(file: Path, pool: Pool, labels: np.ndarray, given: DataConfig) -> Layout:
    """Reads the layout in `file`, and checks that it was saved from this pool.

    Args:
        file: What `save_partition` wrote.
        pool: The source's examples.
        labels: Their labels, which must match the file's checksum.
        given: The user's settings, which must not ask for another sample or split.
    """
    for name in ("sample_fraction", "min_samples", "split", "split_by"):
        if getattr(given, name) is not None:
            raise UsageError(f"A saved partition fixes the clients and splits: leave --{name} out.")
    errors = ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError
    with reading(file, *errors), open_text(file) as stream:
        saved = json.load(stream)
        if (saved.get("format"), saved.get("version")) != (FORMAT, FORMAT_VERSION):
            raise UsageError(f"{file} is not a saved partition of version {FORMAT_VERSION}.")
        ids = as_ids([str(name) for name in saved["clients"]])
        held = [
            (np.array(listed, np.int64).reshape(len(listed)), client, part)
            for part, name in enumerate(SPLIT_NAMES)
            if name == "train" or name in saved["rows"]
            for client, listed in zip(range(len(ids)), saved["rows"][name], strict=True)
        ]
        pieces, clients, parts = zip(*held, strict=True)
    rows, sizes = np.concatenate(pieces), [len(piece) for piece in pieces]
    if not len(rows) or rows.min() < 0 or rows.max() >= len(labels):
        raise UsageError(f"{file} was saved from other data: this has {len(labels):,} examples.")
    if (uses := np.bincount(rows)).max() > 1:
        raise UsageError(f"{file} uses row {uses.argmax()} more than once.")
    # Two classes may have been saved with their numbers swapped, to make the positive one 1.
    numberings = [labels[rows], *([1 - labels[rows]] if pool.num_classes == 2 else [])]
    if saved.get("labels_sha256") not in (None, *map(hash_labels, numberings)):
        raise UsageError(f"{file} was saved from other data: the labels of its rows differ.")
    layout = Layout(rows, np.repeat(clients, sizes), np.repeat(parts, sizes).astype(np.int8), ids)
    trained = rows[layout.parts == TRAIN]
    if pool.parts is not None and (official := trained[pool.parts[trained] == SERVER]).size:
        raise UsageError(f"{file} trains on row {official[0]}, which is in the official test set.")
    if pool.clients is None:
        return layout
    # The source's groups still hold if each example is with its own client.
    source_clients = pool.clients.lookup({name: index for index, name in enumerate(ids.tolist())})[
        rows
    ]
    return replace(layout, natural=bool((source_clients == layout.clients).all()))


def hash_labels(labels: np.ndarray) -> str | None:
    """A checksum of the labels, by which a saved partition recognizes its source."""
    # Sequences of words have no numbers until a vocabulary is fitted, which comes later.
    return hashlib.sha256(labels.astype("<f8").tobytes()).hexdigest() if labels.ndim == 1 else None

"""Gives clients that are held out from training some examples of their own to fine-tune on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.data.columns import Column, Windows, offsets_of
from fedjax_sim.data.federated import FederatedData, Split, check_data
from fedjax_sim.data.parts import FINETUNE, TEST, TRAIN
from fedjax_sim.data.prepare import duplicates, splits
from fedjax_sim.data.preprocessing import Preprocessing


def set_aside(
    data: FederatedData, fraction: float = 0.5, seed: int = 0, *, split_duplicates: bool = False
) -> FederatedData:
    """Moves a share of each held-out client's examples to a split named "finetune".

    A held-out client has validation or test examples and no training examples, as after a split by
    client. It is scored on the rest of its examples, and still never trains the global model. Other
    clients go on fine-tuning on their training examples. Data without held-out clients is returned
    as it is.

    Args:
        data: The data, once it has been partitioned and split.
        fraction: The share that is moved, rounded down, but at least one example and never all.
        seed: Draws them. Overlapping windows of text are cut in order instead, with a gap.
        split_duplicates: Whether a client may be scored on a copy of a picture that it sets aside.

    >>> from fedjax_sim import load_data
    >>> data = set_aside(load_data(num_clients=10, split="0.7,0.3", split_by="client"))
    >>> {name: int((split.sizes > 0).sum()) for name, split in data.splits.items()}
    {'train': 7, 'test': 3, 'finetune': 3}
    """
    check_data(data)
    check_number("The fraction to fine-tune on", fraction, most=1, positive=True)
    check_count("seed", seed, most=2**63 - 1)
    if fraction == 1:
        raise UsageError("The fraction to fine-tune on must be below 1, to leave some to score.")
    train = data.splits["train"]
    scored = {name: data.splits[name] for name in ("val", "test") if name in data.splits}
    is_scored = sum((split.sizes for split in scored.values()), np.zeros_like(train.sizes)) > 0
    held_out = is_scored & (train.sizes == 0)
    if FINETUNE in data.splits or not held_out.any():
        return data
    rng = np.random.default_rng(seed)
    kept, moved = {}, [select(train, is_scored[owners_of(train)])]
    for name, split in scored.items():
        parts = _divide(split, held_out, fraction, rng)
        if not split_duplicates:
            parts = _without_split_copies(parts, split, data.preprocessing, rng.spawn(1)[0])
        kept[name] = select(split, parts == TEST)
        moved.append(select(split, parts == TRAIN))
    finetune = _join(moved)
    served = np.count_nonzero(finetune.sizes[held_out])
    if not len(finetune):
        raise UsageError("No held-out client has enough examples both to fine-tune and be scored.")
    note = (
        f"{served:,} held-out clients set {finetune.sizes[held_out].sum():,} examples aside for "
        "fine-tuning. Their scores before and after it are on their other examples."
    )
    if too_small := held_out.sum() - served:
        note += f" Another {too_small:,} have too few to divide, and are not fine-tuned."
    return replace(
        data, splits={**data.splits, **kept, FINETUNE: finetune}, notes=(*data.notes, note)
    )


def _divide(
    split: Split, held_out: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Marks each example TRAIN (to fine-tune on), TEST (to score) or LEFT_OUT (in a gap)."""
    owners, shares, x = owners_of(split), (fraction, 1 - fraction), split.fields["x"]
    if isinstance(x, Windows):
        parts = splits.in_order(owners, shares, x.length)
    else:
        parts = splits.by_example(owners, shares, rng)
    divided = held_out & (np.bincount(owners[parts == TEST], minlength=len(held_out)) > 0)
    return np.where(divided[owners], parts, TEST)


def _without_split_copies(
    parts: np.ndarray, split: Split, fitted: Preprocessing, rng: np.random.Generator
) -> np.ndarray:
    """Keeps a client's copies of one picture together. Other clients never see its fine-tuning."""
    owners = owners_of(split)
    originals = duplicates.find_originals(split.fields["x"], np.arange(len(split)), fitted)
    mended = duplicates.reunite(parts, originals * len(split.sizes) + owners, owners, rng)
    is_scored = np.bincount(owners[mended == TEST], minlength=len(split.sizes)) > 0
    return np.where(is_scored[owners], mended, TEST)


def owners_of(split: Split) -> np.ndarray:
    """Each example's client."""
    return np.repeat(np.arange(len(split.sizes)), split.sizes)


def _take(column: Column, rows: np.ndarray) -> Column:
    if isinstance(column, Windows):
        return replace(column, starts=column.starts[rows])
    return np.asarray(column[rows])


def select(split: Split, chosen: np.ndarray) -> Split:
    """The examples of a split for which `chosen` is true."""
    return Split(
        {name: _take(column, chosen) for name, column in split.fields.items()},
        offsets_of(np.bincount(owners_of(split)[chosen], minlength=len(split.sizes))),
        None if split.source_rows is None else split.source_rows[chosen],
    )


def _join(pieces: Sequence[Split]) -> Split:
    """One split in which each client has its examples from all the pieces."""
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    order = np.argsort(np.concatenate([owners_of(piece) for piece in pieces]), kind="stable")
    fields = {}
    for name, first in pieces[0].fields.items():
        columns: list = [piece.fields[name] for piece in pieces]
        whole = Windows.concatenate(columns) if isinstance(first, Windows) else np.concat(columns)
        fields[name] = _take(whole, order)
    return Split(fields, offsets_of(sum(piece.sizes for piece in pieces)))

"""Gives the server examples of its own, which no client trains on and no test holds."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.data import coding
from fedjax_sim.data.columns import Column, as_numbers
from fedjax_sim.data.federated import FederatedData, Split, check_data
from fedjax_sim.data.finetuning import owners_of, select
from fedjax_sim.data.parts import PUBLIC
from fedjax_sim.data.prepare.splits import ranks

_FRACTION, _BLOCK = 0.1, 4096


def with_public(
    data: FederatedData, x: Any = None, *, fraction: float | None = None, seed: int = 0
) -> FederatedData:
    """Adds a split named "public", which a server such as FedDF's reads without its labels.

    Args:
        data: The data, once it has been partitioned and split.
        x: The public inputs, like the stored `x`, whose scaling they get. Those that a validation
            or test set holds too are left out.
        fraction: Without `x`, this share of the clients' training examples moves to the server: 0.1
            by default. Each client keeps at least one.
        seed: Draws those.

    >>> from fedjax_sim import load_data
    >>> list(with_public(load_data(num_clients=10, split="0.8,0.2")).splits)
    ['train', 'test', 'public']
    """
    check_data(data)
    check_number("public_fraction", fraction, most=1, positive=True)
    check_count("seed", seed, most=2**63 - 1)
    if PUBLIC in data.splits:
        raise UsageError("The data has public examples already.")
    if x is not None and fraction is not None:
        raise UsageError("Give the public examples as x or as a fraction, not both.")
    splits, note = _moved(data, fraction or _FRACTION, seed) if x is None else _given(data, x)
    return replace(data, splits={**data.splits, **splits}, notes=(*data.notes, note))


def _moved(data: FederatedData, fraction: float, seed: int) -> tuple[dict[str, Split], str]:
    train, rng = data.splits["train"], np.random.default_rng(seed)
    order = rng.permutation(len(train))
    spare = order[ranks(owners_of(train)[order]) > 0]
    moved = np.isin(np.arange(len(train)), rng.permutation(spare)[: round(fraction * len(train))])
    if not moved.any():
        raise UsageError("The clients have too few training examples to make any of them public.")
    note = f"{moved.sum():,} of the clients' training examples became the server's public data."
    return {"train": select(train, ~moved), PUBLIC: select(train, moved)}, note


def _given(data: FederatedData, x: Any) -> tuple[dict[str, Split], str]:
    trained = data.splits["train"].fields
    x = data.preprocessing.fill_missing(as_numbers(x, "x"))
    x = coding.code_inputs(x, trained["x"], "The public data")
    scored = [data.splits[name].fields for name in ("val", "test") if name in data.splits]
    scored += filter(None, [data.server_test, *data.test_sets.values()])
    taken = {digest for fields in scored for digest in _digests(fields["x"])}
    kept = np.array([digest not in taken for digest in _digests(x)], bool)
    if not (count := int(kept.sum())):
        raise UsageError("No public example is left once those of the test sets are taken out.")
    fields = {name: np.zeros((count, *one.shape[1:]), one.dtype) for name, one in trained.items()}
    # Every split has the client axis, which means nothing in this one.
    split = Split(fields | {"x": x[:][kept]}, np.append(0, np.full(data.num_clients, count)))
    note = f"The server has {count:,} public examples."
    if copies := len(kept) - count:
        note += f" Another {copies:,} are left out, since a validation or test set holds them."
    return {PUBLIC: split}, note


def _digests(x: Column) -> Iterator[bytes]:
    for first in range(0, len(x), _BLOCK):
        for row in np.asarray(x[first : first + _BLOCK], np.float32):
            yield hashlib.blake2b(row.tobytes(), digest_size=16).digest()

"""The sampling and splitting rules of LEAF's preprocess.sh.

They draw from Python's generator in the order that LEAF does, so a seed picks the same users and
examples wherever LEAF meets the shards in the same order. Then the copies of a picture are brought
to one side of the split, which LEAF does not do.
"""

import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import check_number
from fedjax_sim.data.columns import Windows, as_ids, offsets_of
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import make_config
from fedjax_sim.data.parts import TEST, TRAIN
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.prepare.assembly import build, number_labels
from fedjax_sim.data.prepare.layout import OVERLAP_NOTE, Layout, without_split_copies
from fedjax_sim.data.prepare.splits import LEFT_OUT
from fedjax_sim.data.sources import read_pool, with_defaults


class _User(NamedTuple):
    name: str
    rows: np.ndarray  # in the pool
    parts: np.ndarray | int = TRAIN


def leaf_preprocess(
    dataset: str,
    data: str | os.PathLike[str] | None = None,
    *,
    sampling: str | None = None,
    sample_fraction: float = 0.1,
    iid_user_fraction: float = 0.01,
    min_samples: int = 0,
    split_by: str | None = None,
    train_fraction: float = 0.9,
    sample_seed: int = 0,
    split_seed: int = 0,
    split_duplicates: bool = False,
    **settings: Any,
) -> FederatedData:
    """Samples, filters and splits as preprocess.sh does. Each stage runs only if it is asked for.

    Args:
        dataset, data: As for `load_data`. In a LEAF folder, `all_data` is what is read.
        sampling: `-s`, "niid" for whole users or "iid" for pooled examples.
        sample_fraction: `--sf`, the share of each shard's examples to keep.
        iid_user_fraction: `--iu`, the number of IID users as a share of each shard's users.
        min_samples: `-k`, the fewest examples that a user may have before the split.
        split_by: `-t`, "sample" to split each user or "user" to hold users out.
        train_fraction: `--tf`.
        sample_seed, split_seed: `--smplseed` and `--spltseed`.
        split_duplicates: Keep LEAF's very split, with copies of a picture on both sides.
        settings: Those of `load_data` that concern reading, such as `pixel_scale`.
    """
    check_choice("sampling (-s)", sampling or "niid", ("iid", "niid"))
    check_choice("split (-t)", split_by or "sample", ("user", "sample"))
    fractions = {"--sf": sample_fraction, "--iu": iid_user_fraction, "--tf": train_fraction}
    for flag, value in fractions.items():
        check_number(flag, value, most=1, positive=True)
    config = with_defaults(make_config(dataset=dataset, data=_all_data(data), **settings))
    pool = number_labels(read_pool(config), config)
    if pool.clients is None or (pool.parts is not None and pool.parts.any()):
        raise UsageError("LEAF's rules need data that has users and is not split yet: all_data.")
    x = pool.fields["x"]
    window = x.length if isinstance(x, Windows) else 0

    shards, rng = _shards(pool), random.Random(sample_seed)
    users: list[_User] = []
    for shard in shards:
        if sampling == "iid":
            users += _sample_iid(shard, sample_fraction, iid_user_fraction, len(users), rng)
        else:
            users += _sample_users(shard, sample_fraction, rng, bool(window)) if sampling else shard
    sampled = len(users)
    users = [user for user in users if len(user.rows) >= max(1, min_samples)]
    rng = random.Random(split_seed)
    if split_by == "user":
        chosen = set(rng.sample(range(len(users)), int(train_fraction * len(users))))
        users = [u._replace(parts=TRAIN if i in chosen else TEST) for i, u in enumerate(users)]
    elif split_by == "sample":
        users = [kept for u in users if (kept := _split_user(u, train_fraction, window, rng))]
    if not any(np.any(user.parts == TRAIN) for user in users):
        raise UsageError("These settings leave no user to train on. Check --sf, -k and --tf.")

    sizes = [len(user.rows) for user in users]
    layout = Layout(
        rows=np.concatenate([user.rows for user in users]),
        clients=np.repeat(np.arange(len(users)), sizes),
        parts=np.concatenate([np.full(len(u.rows), u.parts, np.int8) for u in users]),
        client_ids=as_ids([user.name for user in users]),
        natural=sampling != "iid",
    )
    if split_by and not split_duplicates:
        by = "example" if split_by == "sample" else "client"
        layout = without_split_copies(layout, pool, by, np.random.default_rng(rng.getrandbits(64)))
        layout = layout.keep(layout.parts != LEFT_OUT)
    if len(users) < sampled:
        layout = layout.with_notes(
            f"Dropped {sampled - len(users):,} of {sampled:,} users as too small."
        )
    if window and sampling == "iid" and split_by:
        layout = layout.with_notes(OVERLAP_NOTE)
    return build(pool, layout, config)


def _all_data(data: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
    for inner in ("all_data", "data/all_data") if data is not None else ():
        if any((folder := Path(str(data)).expanduser() / inner).glob("*.json*")):
            return folder
    return data


def _shards(pool: Pool) -> list[list[_User]]:
    """Groups the users by file. A user who spans several files belongs to the first."""
    assert pool.clients is not None
    codes, names = pool.clients.codes, pool.clients.names
    order = np.argsort(codes, kind="stable")
    held = np.split(order, np.cumsum(np.bincount(codes + 1, minlength=len(names) + 1)))[1:-1]
    ends = offsets_of(pool.shards or [len(pool)])[1:]
    shards: list[list[_User]] = [[] for _ in ends]
    for name, rows in zip(names, held, strict=True):
        if len(rows):
            shards[np.searchsorted(ends, rows[0], side="right")].append(_User(name, rows))
    return [shard for shard in shards if shard]


def _sample_users(
    shard: Sequence[_User], fraction: float, rng: random.Random, keep_order: bool
) -> list[_User]:
    """Draws whole users up to a quota of examples, and truncates the last user to fit."""
    quota = int(fraction * sum(len(user.rows) for user in shard))
    shuffled, taken = list(shard), []
    rng.shuffle(shuffled)
    for user in shuffled:
        if quota == 0:
            break
        if len(user.rows) > quota:
            # LEAF shuffles text too, which makes that user's test windows overlap its training.
            order = rng.sample(range(quota), quota)
            user = user._replace(rows=user.rows[:quota] if keep_order else user.rows[order])
        taken.append(user)
        quota -= len(user.rows)
    return taken


def _sample_iid(
    shard: Sequence[_User], fraction: float, user_fraction: float, first: int, rng: random.Random
) -> list[_User]:
    """Draws examples, and assigns them to new users of near-equal size, smaller users first."""
    rows = np.sort(np.concatenate([user.rows for user in shard]))
    drawn = rows[rng.sample(range(len(rows)), int(fraction * len(rows)))]
    count = max(1, round(user_fraction * len(shard)))
    sizes = (len(drawn) + np.arange(count)) // count
    groups = np.split(drawn, np.cumsum(sizes)[:-1])
    return [_User(str(first + index), group) for index, group in enumerate(groups)]


def _split_user(user: _User, fraction: float, window: int, rng: random.Random) -> _User | None:
    size = len(user.rows)
    if size < 2:
        return None
    train = 1 if size == 2 else max(1, int(fraction * size))
    parts = np.full(size, TEST, np.int8)
    kept = np.ones(size, bool)
    if window:
        parts[:train] = TRAIN
        kept[train : train + window - 1] = False
    else:
        parts[rng.sample(range(size), train)] = TRAIN
    return _User(user.name, user.rows[kept], parts[kept]) if TEST in parts[kept] else None

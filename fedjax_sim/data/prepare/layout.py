"""Layout: the client and the split of each example, decided before any example is copied."""

import shlex
from dataclasses import dataclass, replace

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical, as_ids
from fedjax_sim.data.config import DataConfig, parse_partition, parse_split
from fedjax_sim.data.federated import POOLED_CLIENT
from fedjax_sim.data.parts import SERVER, TEST, TRAIN, VAL
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.prepare import duplicates, partitions, splits

DEFAULT_SPLIT = "0.8,0.2"
DEFAULT_NUM_CLIENTS = 100
OVERLAP_NOTE = "Test windows overlap training windows, which flatters the scores."
_FEW_EXAMPLES = 4  # for each client, where the default number of clients cannot be filled
_CAPPED_MIN_SIZE = 10  # as in FedNTD, which this partition comes from


@dataclass(frozen=True, eq=False)
class Layout:
    """The examples that clients hold: for each, its row in the pool, its client and its part."""

    rows: np.ndarray
    clients: np.ndarray  # indices into `client_ids`
    parts: np.ndarray
    client_ids: np.ndarray
    natural: bool = False  # whether the clients are those of the source
    notes: tuple[str, ...] = ()

    def keep(self, mask: np.ndarray) -> "Layout":
        """Keeps the examples where `mask` is true, and drops the clients left with none."""
        present = np.bincount(self.clients[mask], minlength=len(self.client_ids)) > 0
        return replace(
            self,
            rows=self.rows[mask],
            clients=(np.cumsum(present) - 1)[self.clients[mask]],
            parts=self.parts[mask],
            client_ids=self.client_ids[present],
        )

    def with_notes(self, note: str) -> "Layout":
        """A copy with this note for the user appended."""
        return replace(self, notes=(*self.notes, note))


def arrange(pool: Pool, labels: np.ndarray, config: DataConfig, given: DataConfig) -> Layout:
    """Selects clients, then partitions and splits their examples.

    Args:
        pool: The examples.
        labels: Each example's class or target, for partitions and splits that go by class.
        config: The settings, with the data set's defaults filled in.
        given: Only the settings that the user gave.
    """
    streams = np.random.default_rng(config.data_seed).spawn(4)
    sample_rng, partition_rng, split_rng, assign_rng = streams
    parts = np.zeros(len(pool), np.int8) if pool.parts is None else pool.parts
    official = np.flatnonzero(parts == SERVER)
    asked_for_split = given.split is not None or given.split_by is not None
    comes_split = ((parts == VAL) | (parts == TEST)).any()
    # An official test set gives the clients their test examples, unless they get others.
    assign_official = len(official) and TEST not in parts and (comes_split or not asked_for_split)
    if assign_official:
        parts = np.where(parts == SERVER, TEST, parts).astype(np.int8)
    name, argument = parse_partition(config.partition or ("natural" if pool.clients else "iid"))

    if pool.clients is None:
        if name == "natural":
            raise UsageError(
                "This data has no clients of its own. Name their column with --client_column, or "
                "choose another --partition, such as iid."
            )
        rows = np.flatnonzero(parts != SERVER)
        layout = Layout(rows, np.zeros_like(rows), parts[rows], np.array([POOLED_CLIENT]))
    else:
        layout = _select(natural_layout(pool.clients, parts), config, sample_rng)

    if name != "natural":
        count = config.num_clients or (
            len(layout.client_ids) if pool.clients else DEFAULT_NUM_CLIENTS
        )
        will_split = not (comes_split or assign_official) and config.split_by != "client"
        least = len(parse_split(config.split or DEFAULT_SPLIT)) if will_split else 1
        if config.min_samples is None and name == "dirichlet_capped":
            least = _CAPPED_MIN_SIZE
        least = max(least, config.min_samples or 0)
        held = int(np.count_nonzero(layout.parts == TRAIN))
        if config.num_clients is None and pool.clients is None and held < count * least:
            count = max(1, held // max(least, _FEW_EXAMPLES))
            layout = layout.with_notes(
                f"{held:,} examples are too few for {DEFAULT_NUM_CLIENTS} clients, so there "
                f"are {count}."
            )
        layout = _partition(layout, labels, name, argument, count, least, partition_rng)
        if pool.clients is None:
            layout = _select(layout, config, sample_rng)
    elif config.num_clients not in (None, len(pool.clients.names if pool.clients else ())):
        raise UsageError(
            f"--num_clients={config.num_clients} needs a --partition, such as iid: this data has "
            "clients of its own. To keep some of those, use --sample_fraction."
        )
    if pool.clients is not None and assign_official:
        layout = _assign_rows(
            layout, labels, official[pool.clients.codes[official] < 0], assign_rng
        )

    if not (layout.parts == TRAIN).any():
        raise UsageError("The data has no training examples.")
    if not assign_official and not comes_split:
        return _split(layout, pool, labels, config, split_rng)
    # A `split_by` that names a column of the words train and test has been followed.
    if given.split or pool.split_keys or given.split_by in ("example", "client", "order", "group"):
        return layout.with_notes(
            "The data comes split and is used as it is, whatever the flags say."
        )
    return layout


def natural_layout(clients: Categorical, parts: np.ndarray) -> Layout:
    """The layout in which each example keeps the client and the part that its source gave it."""
    rows = np.flatnonzero((clients.codes >= 0) & (parts != SERVER))
    ids = as_ids(clients.names)
    layout = Layout(rows, clients.codes[rows].astype(np.int64), parts[rows], ids, natural=True)
    return layout.keep(np.ones(len(rows), bool))


def _select(layout: Layout, config: DataConfig, rng: np.random.Generator) -> Layout:
    """Drops small clients, then samples among the rest."""
    sizes = np.bincount(layout.clients)
    kept = sizes >= (config.min_samples or 0)
    if not kept.any():
        raise UsageError(
            f"--min_samples={config.min_samples} leaves no client: the largest has {sizes.max()}."
        )
    if not kept.all():
        layout = layout.with_notes(
            f"Dropped {(~kept).sum():,} of {len(kept):,} clients with fewer than "
            f"{config.min_samples} examples."
        )
    if config.sample_fraction is not None:
        candidates = rng.permutation(np.flatnonzero(kept))
        kept[candidates[max(1, round(config.sample_fraction * len(candidates))) :]] = False
    return layout if kept.all() else layout.keep(kept[layout.clients])


def _partition(
    layout: Layout,
    labels: np.ndarray,
    name: str,
    argument: float | None,
    count: int,
    min_size: int,
    rng: np.random.Generator,
) -> Layout:
    """Partitions the training examples, and assigns the others by the resulting label mix."""
    train = layout.parts == TRAIN
    held_labels = labels[layout.rows]
    clients = np.empty(len(held_labels), np.int64)
    clients[train] = partitions.partition(name, argument, held_labels[train], count, rng, min_size)
    for part in np.unique(layout.parts[~train]):
        held = layout.parts == part
        clients[held] = partitions.assign_like_training(
            held_labels[held], held_labels[train], clients[train], rng
        )
    ids = np.arange(count).astype(f"U{len(str(count - 1))}")
    return replace(layout, clients=clients, client_ids=ids, natural=False)


def _assign_rows(
    layout: Layout, labels: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> Layout:
    """Adds official test examples that name no client."""
    train = layout.parts == TRAIN
    if not len(rows) or not train.any():
        return layout
    assigned = partitions.assign_like_training(
        labels[rows], labels[layout.rows[train]], layout.clients[train], rng
    )
    return replace(
        layout,
        rows=np.concatenate([layout.rows, rows]),
        clients=np.concatenate([layout.clients, assigned]),
        parts=np.concatenate([layout.parts, np.full(len(rows), TEST, np.int8)]),
    )


def _split(
    layout: Layout, pool: Pool, labels: np.ndarray, config: DataConfig, rng: np.random.Generator
) -> Layout:
    fractions = parse_split(config.split or DEFAULT_SPLIT)
    by = config.split_by or "example"
    if config.stratify and (by != "example" or labels.dtype.kind == "f" or labels.ndim != 1):
        raise UsageError("--stratify needs --split_by=example and one class for each example.")
    if config.split_gap and by != "order":
        raise UsageError("--split_gap needs --split_by=order.")
    if len(fractions) == 1:
        return layout
    if config.split_by is None:
        _refuse_repeated_ids(pool, layout)
    clients, count = layout.clients, len(layout.client_ids)
    # A window shares tokens with this many of those that follow it.
    overlap = getattr(pool.fields["x"], "length", 0)
    gap = overlap if config.split_gap is None else config.split_gap
    if overlap and (by == "example" or not layout.natural or (by == "order" and gap < overlap)):
        layout = layout.with_notes(OVERLAP_NOTE)
    rows = layout.rows
    unit_of: np.ndarray | slice = slice(None)
    if pool.units is not None and layout.natural and by in ("example", "order"):
        _, first, unit_of = np.unique(pool.units[rows], return_index=True, return_inverse=True)
        rows, clients = rows[first], clients[first]
    strata = labels[rows] if config.stratify else None
    if by == "example":
        parts = splits.by_example(clients, fractions, rng, strata)
    elif by == "order":
        parts = splits.in_order(clients, fractions, gap)
    elif by == "client":
        parts = splits.by_client(clients, fractions, rng)
    elif pool.keys_are_days and pool.split_keys:
        days = np.array(pool.split_keys.names, float)[pool.split_keys.codes[rows]]
        distinct, index = np.unique(days, return_inverse=True)
        parts = splits.in_order(np.zeros(len(distinct), np.int64), fractions)[index]
        layout = layout.with_notes(f"The split is in the order of {by}: the earliest dates train.")
    else:
        parts = splits.by_key(clients, _keys(pool, by)[rows], fractions, rng)
    parts = parts[unit_of]
    if not config.split_duplicates:
        layout = without_split_copies(replace(layout, parts=parts), pool, by, rng, strata)
        parts = layout.parts
    if np.count_nonzero(np.bincount(parts + 1)[1:]) < len(fractions):
        lacking = "examples in every client" if by in ("example", "order") else f"values of {by}"
        raise UsageError(
            f"--split_by={by} cannot make {len(fractions)} parts: there are too few "
            f"{lacking}. Choose another --split_by, or --split=1 for no split."
        )
    layout = replace(layout, parts=parts).keep(parts != splits.LEFT_OUT)
    if dropped := count - len(layout.client_ids):
        return layout.with_notes(
            f"The split dropped {dropped:,} of {count:,} clients, too small to have examples in "
            "every part. --split_by=client keeps them."
        )
    return layout


def without_split_copies(
    layout: Layout, pool: Pool, by: str, rng: np.random.Generator, labels: np.ndarray | None = None
) -> Layout:
    """Mends a split made `by` example or otherwise, so that no picture is in two parts.

    Copies that cannot move get the part LEFT_OUT. `labels` are those of a stratified split.
    """
    originals = duplicates.find_originals(pool.fields["x"], layout.rows, pool.preprocessing)
    if (layout.parts == layout.parts[originals]).all():
        return layout
    if by == "example":
        strata = layout.clients
        if labels is not None:
            strata = np.unique(strata * (int(labels.max()) + 1) + labels, return_inverse=True)[1]
        parts = duplicates.reunite(layout.parts, originals, strata, rng)
    else:
        parts = duplicates.leave_out(layout.parts, originals)
        if count := np.count_nonzero(parts != layout.parts):
            layout = layout.with_notes(f"Left out {count:,} held-out copies of other examples.")
    if len(np.unique(parts[parts >= 0])) < len(np.unique(layout.parts[layout.parts >= 0])):
        raise UsageError(
            "The examples are copies of so few that a part of the split would have none of its "
            "own. If they recur by chance, pass --split_duplicates."
        )
    return replace(layout, parts=parts)


def _refuse_repeated_ids(pool: Pool, layout: Layout) -> None:
    """Refuses the default split where it would put the rows of one id on both sides."""
    for name, column in pool.ids.items():
        codes = column.codes[layout.rows]
        counts = np.bincount(codes + 1)[1:]
        of_client = np.zeros(len(layout.client_ids), codes.dtype)
        of_client[layout.clients] = codes
        # An id with one value in each client names the client or its group, and no person in it.
        if counts.max(initial=0) > 1 and (of_client[layout.clients] != codes).any():
            raise UsageError(
                f"The column {name!r} looks like an id, and {column.names[counts.argmax()][:40]!r} "
                f"is in {counts.max():,} rows, which a split at random would put on both sides. "
                f"Pass --split_by={shlex.quote(name)} to keep each id's rows together, or "
                "--split_by=example if the rows are independent."
            )


def _keys(pool: Pool, by: str) -> np.ndarray:
    if pool.split_keys is not None:
        return pool.split_keys.codes
    if by == "group" and pool.groups and pool.clients:
        groups = Categorical.of([pool.groups.get(name, "") for name in pool.clients.names])
        return groups.codes[pool.clients.codes]
    if by not in ("x", "y") and by in pool.fields:
        return getattr(pool.fields[by], "codes", pool.fields[by])
    raise UsageError(f"--split_by={by} is not example, client, order or a column of this data.")

"""Turns a Pool into FederatedData: assigns the examples, fits the preprocessing, and copies."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import (
    Categorical,
    Column,
    Windows,
    are_indicators,
    as_classes,
    as_ids,
    as_numbers,
    offsets_of,
)
from fedjax_sim.data.config import AUDIO_SETTINGS, DataConfig, parse_partition
from fedjax_sim.data.federated import FederatedData, Split
from fedjax_sim.data.parts import SERVER, SPLIT_NAMES, TRAIN
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.prepare import (
    audio,
    features,
    partition_file,
    pictures,
    tokenizing,
    vocabulary,
)
from fedjax_sim.data.prepare.layout import Layout, arrange
from fedjax_sim.data.prepare.scaling import fit_targets, may_be_ids, scaling_of
from fedjax_sim.data.texts import Texts
from fedjax_sim.data.wav import Recordings

_MAX_TEXT_CLASSES = 10_000
_CLIENT_SETTINGS = ("partition", "num_clients", "sample_fraction", "min_samples", "data_seed")


def assemble(pool: Pool, config: DataConfig, given: DataConfig) -> FederatedData:
    """Partitions, splits and preprocesses `pool`.

    Args:
        pool: The examples as they were read.
        config: The settings, with the data set's defaults filled in.
        given: Only the settings that the user gave.
    """
    if isinstance(pool.fields["x"], Texts) and len(pool):
        pool = tokenizing.fit(pool, config)
        usual = "next_token" if pool.preprocessing.next_token else "multiclass"
        config = replace(config, task=config.task or usual)
    if isinstance(pool.fields["x"], Recordings) and len(pool):
        pool = audio.fit(pool, config)
    elif len(pool) and (idle := [name for name in AUDIO_SETTINGS if getattr(config, name)]):
        raise UsageError(f"--{idle[0]} is for WAV files, and {config.data} has other examples.")
    if config.image_processor and len(pool):
        pool = pictures.fit(pool, config)
    if given.task is None and config.task == "multiclass" and are_indicators(pool.fields["y"]):
        config = replace(config, task="multilabel")
    pool = number_labels(pool, config)
    labels = getattr(pool.fields["y"], "codes", pool.fields["y"])
    name, argument = parse_partition(config.partition or "natural")
    if name == "file":
        layout = partition_file.read_layout(Path(argument).expanduser(), pool, labels, given)
    else:
        layout = arrange(pool, labels, config, given)
    stated = {name: value for name in _CLIENT_SETTINGS if (value := getattr(given, name))}
    return build(pool, layout, config, {k: np.asarray(v).item() for k, v in stated.items()})


def number_labels(pool: Pool, config: DataConfig) -> Pool:
    """Converts `y` to class numbers, or to floats for regression, and counts the classes."""
    if not len(pool):
        raise UsageError(f"{config.data or 'The data'} holds no examples.")
    labels, names = pool.fields["y"], pool.preprocessing.label_names
    if pool.preprocessing.predicts_words and isinstance(labels, Categorical):
        return pool  # these are words, and get their numbers with the vocabulary
    if pool.preprocessing.next_token:
        return pool  # these are the tokenizer's ids
    if config.task == "regression":
        if isinstance(labels, Categorical):
            raise UsageError(f"--task=regression needs numbers, not the label {labels.names[0]!r}.")
        pool = replace(pool.with_preprocessing(label_names=None), num_classes=None)
        return pool.with_fields(y=_as_targets(labels))
    if isinstance(labels, Categorical):
        ordered = labels.sorted()
        labels, names = ordered.codes, ordered.names
        if len(names) > _MAX_TEXT_CLASSES:
            raise UsageError(
                f"The labels have {len(names):,} different texts, past the limit of "
                f"{_MAX_TEXT_CLASSES:,}. Check --label_column."
            )
    if config.task == "multilabel":
        if not are_indicators(labels):
            raise UsageError(
                "--task=multilabel needs a row of zeros and ones as each example's label: an array "
                "of shape [examples, classes], or several columns, as in --label_column=a,b,c."
            )
        return replace(pool.with_fields(y=as_classes(labels)), num_classes=2)
    if labels.shape[1:] == (1,) and config.task != "next_token":
        labels = labels[:, 0]
    if labels.ndim > 1 and config.task != "next_token":
        raise UsageError(
            f"Each label has shape {labels.shape[1:]}, and --task={config.task} needs one class "
            "number. Turn one-hot labels into numbers, or choose another --task."
        )
    labels = as_classes(labels)
    if names is None and (low := labels.min()) < (high := labels.max()):
        two = ((labels == low) | (labels == high)).all()
        if two and ((low, high) == (-1, 1) or (config.task == "binary" and (low, high) != (0, 1))):
            labels, names = (labels == high).astype(np.int32), (str(low), str(high))
        elif low > 0 and _counts_classes(pool, config):
            values, labels = np.unique(labels, return_inverse=True)
            labels, names = labels.astype(np.int32), tuple(map(str, values.tolist()))
            pool = pool.with_preprocessing(numbered_labels=True)
            if high - low > len(values):
                pool = pool.with_notes(
                    f"The labels from {low} to {high} are {len(values):,} classes. For real "
                    "targets use --task=regression."
                )
    count = config.num_classes or pool.num_classes or max(2, len(names or ()) or labels.max() + 1)
    if config.task == "binary" and count != 2:
        shown = f" ({', '.join(names[:6])})" if names else ""
        raise UsageError(f"--task=binary needs two classes, and the data has {count}{shown}.")
    inferred = not (config.num_classes or pool.num_classes or names) and labels.min() >= 0
    if inferred and (present := np.count_nonzero(np.bincount(labels.ravel()))) < count - 1:
        pool = pool.with_notes(
            f"The largest label makes {count:,} classes, of which only {present:,} occur. For real "
            "targets use --task=regression."
        )
    if names is not None:
        names = (*names, *map(str, range(len(names), count)))[:count]
    pool = pool.with_fields(y=labels).with_preprocessing(label_names=names)
    return replace(pool, num_classes=int(count))


def _as_targets(labels: Any) -> np.ndarray:
    """The labels in float32, unless rounding to it would take a tenth of their spread."""
    targets = as_numbers(labels, "y").astype(np.float32)
    exact = np.asarray(labels, np.float64)
    if not np.isfinite(targets).all():
        return targets  # which are refused later, with their client
    spread, rounding = (np.std(one - one[0], axis=0).max() for one in (exact, targets - exact))
    if rounding > 0.1 * spread:
        raise UsageError(
            f"The targets vary by {spread:.3g} around {exact.mean():.3g}, which is too little "
            "for float32 to tell them apart. Subtract a constant from them."
        )
    return targets


def _counts_classes(pool: Pool, config: DataConfig) -> bool:
    """Whether the labels are classes in a user's file, and nothing but they tells their number."""
    is_own = config.dataset == "custom" and config.data is not None
    return is_own and config.task == "multiclass" and not (config.num_classes or pool.num_classes)


def build(
    pool: Pool, layout: Layout, config: DataConfig, client_settings: Mapping[str, Any] | None = None
) -> FederatedData:
    """Fits the preprocessing on the layout's training rows, and copies the examples into place."""
    train = layout.rows[layout.parts == TRAIN]
    if isinstance(pool.fields["x"], Categorical):
        pool = vocabulary.fit(pool, train, config)
    if pool.preprocessing.tokenizer or pool.preprocessing.resizing or config.image_processor:
        pool = _with_target_scaling(pool, train, config)
    elif not isinstance(pool.fields["x"], Windows):
        pool = features.fit(pool, train, config)
    for name in ("group", "sensitive"):
        if isinstance(pool.fields.get(name), Categorical):
            column = pool.fields[name].sorted()
            pool = pool.with_fields(**{name: column.codes})
            pool = pool.with_preprocessing(**{f"{name}_names": column.names})
    splits = {}
    for part in np.flatnonzero(np.bincount(layout.parts)):
        inside = layout.parts == part
        rows, clients = layout.rows[inside], layout.clients[inside]
        rows = rows[np.argsort(clients, kind="stable")].astype(_index_type(len(pool)))
        sizes = np.bincount(clients, minlength=len(layout.client_ids))
        splits[SPLIT_NAMES[part]] = Split(gather(pool.fields, rows), offsets_of(sizes), rows)
    official, fitted = np.flatnonzero(pool.parts == SERVER), pool.preprocessing
    waits_for_model = config.data is None or may_be_ids(pool.fields["x"])
    waits_for_model = waits_for_model and not fitted.tokenizer
    if not (config.dataset == "custom" and waits_for_model) or config.standardize is False:
        fitted = replace(fitted, scaling_chosen=True)
    return FederatedData(
        client_ids=layout.client_ids,
        splits=splits,
        server_test=gather(pool.fields, official) if len(official) else None,
        num_classes=pool.num_classes,
        label_names=pool.preprocessing.label_names,
        scaling=scaling_of(fitted),
        groups=client_groups(pool, layout),
        preprocessing=fitted,
        notes=pool.notes + layout.notes,
        client_settings=client_settings or {},
    )


def _with_target_scaling(pool: Pool, train: np.ndarray, config: DataConfig) -> Pool:
    """For inputs that take no fitted scaling, such as tokens."""
    is_default = config.standardize_targets is None and config.task == "regression"
    if not (config.standardize_targets or is_default):
        return pool
    fitted = fit_targets(pool.preprocessing, pool.fields["y"], train, config)
    return replace(pool, preprocessing=fitted)


def client_groups(pool: Pool, layout: Layout) -> np.ndarray | None:
    """Each client's group, if the source gives one or all its examples are of one group."""
    if pool.groups and layout.natural:
        return as_ids([pool.groups.get(name, "") for name in layout.client_ids.tolist()])
    if "group" not in pool.fields or pool.preprocessing.group_names is None:
        return None
    of_examples = pool.fields["group"][layout.rows]
    groups = np.zeros(len(layout.client_ids), of_examples.dtype)
    groups[layout.clients] = of_examples
    if (groups[layout.clients] != of_examples).any():
        return None
    return as_ids(pool.preprocessing.group_names)[groups]


def gather(fields: Mapping[str, Any], rows: np.ndarray) -> dict[str, Column]:
    """Copies these rows of each field. Windows keep sharing their tokens."""
    gathered: dict[str, Column] = {}
    for name, column in fields.items():
        if isinstance(column, Windows):
            starts = column.starts[rows].astype(_index_type(len(column.tokens)))
            gathered[name] = replace(column, starts=starts)
        else:
            gathered[name] = as_numbers(column[rows], name)
    return gathered


def _index_type(count: int) -> type:
    return np.int32 if count < 2**31 else np.int64

"""The way in: from settings to FederatedData, through the cache of prepared stores."""

import importlib
import os
import re
import shutil
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data import catalog, checks
from fedjax_sim.data.archives import unpacked
from fedjax_sim.data.config import PIXEL_SCALES, DataConfig, parse_partition
from fedjax_sim.data.disk import cache_folder, download_folder, key_of
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.prepare.assembly import assemble
from fedjax_sim.data.prepare.pool import SERVER, SPLIT_NAMES, Coded, Pool, join
from fedjax_sim.data.preprocessing import Feature
from fedjax_sim.data.store import is_store, open_store, save_store

# The settings that still mean something once data has been read.
_ARRANGING = {
    *("sample_fraction", "min_samples", "partition", "num_clients", "data_seed"),
    *("split", "split_by", "stratify", "split_gap", "standardize", "pixel_scale"),
}
_ONLY_FOR = {
    "variant": ("synthetic", "adult"),
    "vocabulary": ("sent140", "reddit"),
    "vocab_size": ("sent140", "reddit"),
    "sequence_length": ("shakespeare", "sent140", "reddit"),
    "num_features": ("synthetic",),
    "num_clusters": ("synthetic",),
    "latent_size": ("synthetic",),
    "generator_seed": ("synthetic",),
}


def load_data(
    dataset: str = "synthetic", data: str | os.PathLike[str] | None = None, **settings: Any
) -> FederatedData:
    """Loads a data set by name. `settings` are the fields of DataConfig, which are the flags.

    >>> data = load_data("synthetic", num_clients=20, split=(0.8, 0.2))
    >>> data.num_clients, sorted(data.splits)
    (20, ['test', 'train'])
    """
    return load(make_config(dataset=dataset, data=data, **settings))


def load(config: DataConfig) -> FederatedData:
    """Generates, downloads or reads the data that `config` describes, and arranges it."""
    settled = with_defaults(config)
    if config.data is not None and is_store(Path(config.data).expanduser()):
        return _from_store(config)
    generated = config.dataset == "synthetic" and config.data is None
    if generated or not config.cache:
        return assemble(read_pool(settled), settled, config)
    folder = _store_folder(config)
    if folder.exists():
        try:
            return open_store(folder)
        except UsageError:
            shutil.rmtree(folder, ignore_errors=True)  # it is only a copy, and is made again
    data = assemble(read_pool(settled), settled, config)
    if config.data is None:
        folder = _store_folder(config)  # the source may have been downloaded just now
    try:
        save_store(data, folder)
    except UsageError as error:
        if not is_store(folder):  # else another process has just written the same one
            return replace(data, notes=(*data.notes, f"The data was not cached. {error}"))
    return open_store(folder)


def rearrange(data: FederatedData, **settings: Any) -> FederatedData:
    """Samples, partitions, splits or scales data that is in hand, by the settings of `load_data`.

    Data with only a train split is split 80/20 unless `split` says otherwise. Data that has been
    split keeps its splits. It refuses to split data whose preprocessing was fitted on all of it.
    """
    for name in settings:
        check_choice("setting of rearrange", name, sorted(_ARRANGING))
    checks.refuse_set_aside(data, "rearrange")
    labels = data.splits["train"].fields["y"]
    task = "multiclass" if len(labels.shape) == 1 else "next_token"
    given = DataConfig("custom", **settings)
    settled = replace(given, task="regression" if data.num_classes is None else task)
    result = assemble(_as_pool(data), settled, given)
    # Without --split, an official test set is what the clients are tested on.
    splits_anew = data.server_test is None or given.split or given.split_by
    if (
        splits_anew
        and len(result.splits) > len(data.splits) == 1
        and (what := _fitted(data, given))
    ):
        raise UsageError(
            f"This data got its {what} before any split, so a test split made now may not be "
            "unseen. Load it from its source with --split, or keep it whole with --split=1."
        )
    rescaled = given.standardize or given.pixel_scale or data.scaling is None
    return result if rescaled else replace(result, scaling=data.scaling)


def make_config(**settings: Any) -> DataConfig:
    for name in settings:
        check_choice("data setting", name, [setting.name for setting in fields(DataConfig)])
    return DataConfig(**settings)


def with_defaults(config: DataConfig) -> DataConfig:
    """`config` with its data set's defaults in place of None."""
    for name, datasets in _ONLY_FOR.items():
        if getattr(config, name) is not None and config.dataset not in datasets:
            raise UsageError(f"--{name} is for {' and '.join(datasets)}, not {config.dataset}.")
    entry = catalog.lookup(config.dataset)
    defaults = {"task": entry.task, **entry.settings}
    if config.size == "small":
        if entry.small is None:
            raise UsageError(
                f"--size=small is for LEAF's data sets. For {config.dataset} use --sample_fraction."
            )
        defaults.update(entry.small)
    return replace(config, **{k: v for k, v in defaults.items() if getattr(config, k) is None})


def read_pool(config: DataConfig) -> Pool:
    """Finds, unpacks and reads the source. `config` has its defaults filled in."""
    path = None
    if config.data is not None:
        path = Path(config.data).expanduser()
        if not path.exists():
            raise UsageError(f"--data: there is no file or folder {config.data}.")
    elif config.dataset == "custom":
        raise UsageError("--dataset=custom needs --data, a file or a folder.")
    elif config.dataset != "synthetic" and config.dataset in catalog.DATASETS:
        from fedjax_sim.data.download import fetch

        path = fetch(config.dataset)
    module, function = catalog.lookup(config.dataset).reader.split(":")
    read = getattr(importlib.import_module(f"fedjax_sim.data.{module}"), function)
    return read(path and unpacked(path), config)


def _store_folder(config: DataConfig) -> Path:
    """Named by all that the result depends on: the settings, the files, and this code."""
    name, argument = parse_partition(config.partition or "natural")
    source = config.data or _usual_place(config.dataset)
    files = [source, config.vocabulary, argument if name == "file" else None]
    paths = [file and Path(file).expanduser() for file in files]
    key = key_of(asdict(config) | {"data": None}, *paths, Path(__file__).parent)
    return cache_folder() / "stores" / f"{config.dataset.split(':')[0]}-{key}"


def _usual_place(dataset: str) -> Path:
    """Where the files of a data set lie when `--data` does not say."""
    if not dataset.startswith("tfds:"):
        return download_folder(dataset)
    # TFDS's own rule. To import it for this would take longer than opening the store.
    root = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    return Path(root, re.split("[:/]", dataset)[1])


def _from_store(config: DataConfig) -> FederatedData:
    assert config.data is not None
    data = open_store(config.data)
    unset = asdict(DataConfig(config.dataset, config.data, task=config.task, cache=config.cache))
    given = {name: value for name, value in asdict(config).items() if value != unset[name]}
    if fixed := sorted(set(given) - _ARRANGING):
        raise UsageError(f"{config.data} is prepared data, on which --{fixed[0]} has no effect.")
    if config.task is not None and (config.task == "regression") != (data.num_classes is None):
        raise UsageError(f"{config.data} was not prepared for --task={config.task}.")
    if not set(given) - {"data_seed"}:
        return data
    if len(data.splits) == 1 and data.server_test is None:
        # As from its source: Shakespeare, for one, is split in order and not at random.
        usual = catalog.lookup(config.dataset).settings
        given = {name: usual[name] for name in ("split", "split_by") if name in usual} | given
    return rearrange(data, **given)


def _fitted(data: FederatedData, given: DataConfig) -> str | None:
    """What was learnt from the training rows and would outlast the settings in `given`."""
    known = data.preprocessing
    if known.tokenizer in ("tweet", "comment"):
        return "vocabulary"
    if known.fill or any(one != Feature(one.column) for one in known.features or ()):
        return "categories, fill values or means"
    if known.scale is None or known.shift is None or given.standardize or given.pixel_scale:
        return None
    return None if (*known.scale, *known.shift) in PIXEL_SCALES.values() else "scaling"


def _as_pool(data: FederatedData) -> Pool:
    ids = data.client_ids.tolist()
    pools = {
        name: Pool(split.fields, Coded.runs(ids, split.sizes)).in_part(SPLIT_NAMES.index(name))
        for name, split in data.splits.items()
    }
    if data.server_test is not None:
        pools["server_test"] = Pool(data.server_test).in_part(SERVER)
    return replace(
        join(pools.items()),
        groups=None
        if data.groups is None
        else dict(zip(ids, np.asarray(data.groups), strict=True)),
        num_classes=data.num_classes,
        preprocessing=replace(data.preprocessing, label_names=data.label_names),
    )

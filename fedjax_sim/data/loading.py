"""Loads FederatedData from settings, through the cache of prepared stores."""

import os
import re
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.hub import checkpoint_folder, hub_name
from fedjax_sim.data import cache, catalog, checks, coding, labels, subwords
from fedjax_sim.data.config import (
    PIXEL_SCALES,
    TABLE_SETTINGS,
    DataConfig,
    parse_partition,
    parse_test_sets,
)
from fedjax_sim.data.disk import download_folder
from fedjax_sim.data.federated import FederatedData, check_data
from fedjax_sim.data.new_data import read_new_data
from fedjax_sim.data.prepare import pictures
from fedjax_sim.data.prepare.assembly import assemble
from fedjax_sim.data.prepare.scaling import scaling_of
from fedjax_sim.data.sources import as_pool, read_pool, with_defaults
from fedjax_sim.data.store import is_store, open_store, write_store

# The settings that still mean something once data has been read.
_ARRANGING = {
    *("sample_fraction", "min_samples", "partition", "num_clients", "data_seed"),
    *("split", "split_by", "stratify", "split_gap", "split_duplicates"),
    *("standardize", "whiten", "standardize_targets", "pixel_scale", "image_processor"),
}
# The values that only turn a default off. They are no reason to split or refuse prepared data.
_OFF = {
    **dict.fromkeys(("standardize", "whiten", "standardize_targets"), (False,)),
    "pixel_scale": ("raw", "none"),
    "id_columns": ("none",),
    "split_duplicates": (True,),
    "other_files": ("skip",),
    "literal_cells": (True,),
    "channels_first": (False,),
}


def load_data(
    dataset: str = "synthetic", data: str | os.PathLike[str] | None = None, **settings: Any
) -> FederatedData:
    """Loads a data set by name, and divides it into clients and splits.

    Args:
        dataset: A name in the catalog, "custom" for your own files, or "tfds:NAME".
        data: A local file or folder. Without one, the data set is generated or downloaded.
        settings: The other fields of DataConfig, which are the data flags.

    >>> data = load_data("synthetic", num_clients=20, split=(0.8, 0.2))
    >>> data.num_clients, sorted(data.splits)
    (20, ['test', 'train'])
    """
    return load(make_config(dataset=dataset, data=data, **settings))


def load(config: DataConfig, data: FederatedData | None = None) -> FederatedData:
    """Generates, downloads or reads the data that `config` describes, and arranges it.

    Args:
        config: The settings.
        data: Data in memory, to use in place of the source that `config` names. It is partitioned
            if it has no clients yet, and otherwise changed only as the settings ask.
    """
    test_sets = parse_test_sets(config.test_sets)
    for name, path in test_sets.items():  # before a load that may take minutes
        if not Path(path).expanduser().exists():
            raise UsageError(f"--test_sets: there is no file or folder {path} for {name!r}.")
    config = _with_local_checkpoints(config)
    source = replace(config, positive_label=None, padding_id=None, unknown_id=None)
    # A name in tensorflow-datasets may be that of the user's own data.
    is_public = config.dataset != "custom" and config.dataset in catalog.DATASETS
    if data is not None:
        is_public = data.is_public
        data = _from_prepared(data, source, "data that is already a FederatedData")
    elif config.data is not None and is_store(Path(config.data).expanduser()):
        data = _from_store(source)
    else:
        data = _from_source(replace(source, test_sets=None))
    data = labels.with_settings(data, config)
    for name, path in test_sets.items():
        data = _with_test_file(data, name, path, config)
    return data.marked_public(is_public)


def _with_local_checkpoints(config: DataConfig) -> DataConfig:
    """The settings with a folder in place of each "hf:NAME"."""
    if name := hub_name(config.tokenizer):
        config = replace(config, tokenizer=str(subwords.download(name)))
    if name := hub_name(config.image_processor):
        folder = checkpoint_folder(name, ["preprocessor_config.json"])
        config = replace(config, image_processor=str(folder))
    return config


def _from_source(config: DataConfig) -> FederatedData:
    """Prepares the data, or opens the store that an earlier call left in the cache."""
    resolved = with_defaults(config)
    if not config.cache:
        return assemble(read_pool(resolved), resolved, config)
    # A table only names its recordings, and the store is stale once one of those has changed.
    pool = read_pool(resolved) if config.audio_column else None
    named = getattr(pool.fields["x"], "files", []) if pool else []
    key = _store_key(config, named)
    if cache.use(key):
        try:
            return open_store(key.folder)
        except UsageError:
            cache.discard(key.folder)  # it is only a copy, and is made again
    data = assemble(pool or read_pool(resolved), resolved, config)
    if config.data is None:
        key = _store_key(config, named)  # the source may have been downloaded just now
    try:
        with cache.adding(key) as draft:
            write_store(data, draft)
    except UsageError as error:
        if not cache.use(key):  # else another process has just written the same one
            return replace(data, notes=(*data.notes, f"The data was not cached. {error}"))
    return open_store(key.folder)


def rearrange(data: FederatedData, **settings: Any) -> FederatedData:
    """Samples, partitions, splits or scales data that is already loaded.

    Data with only a train split is split 80/20 unless `split` says otherwise. Data that has been
    split keeps its splits. Data whose preprocessing was fitted on all its examples is not split,
    since the test examples would not be unseen.

    Args:
        data: The data. If it has no clients yet, the default partition is IID into 100.
        settings: Those of `load_data` that choose clients, partitions, splits and scaling.
    """
    check_data(data)
    for name in settings:
        check_choice("setting of rearrange", name, sorted(_ARRANGING))
    checks.refuse_set_aside(data.splits, "rearrange")
    task = "multiclass" if len(data.splits["train"].fields["y"].shape) == 1 else "next_token"
    given = DataConfig("custom", **settings)
    # Without --split, an official test set is what the clients are tested on.
    splits_anew = len(data.splits) == 1 and (
        data.server_test is None or given.split or given.split_by
    )
    if splits_anew and given.split != "1":
        given = _refitting(data, given)
    resolved = replace(given, task="regression" if data.num_classes is None else task)
    result = assemble(as_pool(data), resolved, given)
    if splits_anew and len(result.splits) > 1 and (what := _fitted_before_split(data, given)):
        raise UsageError(
            f"This data got its {what} before any split, so a test split made now may not be "
            "unseen. Load it from its source with --split, or keep it whole with --split=1."
        )
    rescaled = given.standardize or given.whiten or given.pixel_scale or data.scaling is None
    rescaled = rescaled or bool(given.image_processor)
    trained = result.splits["train"].fields  # its `x` and `y` may have gained or lost an axis
    test_sets = {
        name: {
            **fields,
            "x": coding.code_inputs(fields["x"], trained["x"], name),
            "y": result.code_labels(fields["y"][:], name, None),
        }
        for name, fields in data.test_sets.items()
    }
    scaling = result.scaling if rescaled else data.scaling
    earlier = dict(data.client_settings) if data.has_clients else {"partition": "iid"}
    if given.partition:
        earlier.pop("num_clients", None)
    chosen_by = {**earlier, **result.client_settings}
    result = replace(result, scaling=scaling, test_sets=test_sets, client_settings=chosen_by)
    return result.marked_public(data.is_public)


def make_config(**settings: Any) -> DataConfig:
    """Makes a DataConfig, and suggests the nearest name for an unknown setting."""
    for name in settings:
        check_choice("data setting", name, [setting.name for setting in fields(DataConfig)])
    return DataConfig(**settings)


def _store_key(config: DataConfig, further_files: list[Path]) -> cache.Key:
    """The cached store's key, which follows from the settings, the files and this code."""
    name, argument = parse_partition(config.partition or "natural")
    source = config.data or _default_source(config.dataset, config.download_from)
    files = [source, config.vocabulary, argument if name == "file" else None]
    files += [config.image_processor, *subwords.files(config.tokenizer)]
    paths = [Path(file).expanduser() for file in files if file]
    settings = asdict(config) | {"data": None}
    del settings["test_sets"]  # they are read at each load, and are not part of the cached store
    label = config.dataset.split(":")[0]
    return cache.key(cache.STORES, label, paths, settings, Path(__file__).parent, *further_files)


def _default_source(dataset: str, download_from: str | None) -> Path:
    """The folder that holds a data set's files when `--data` is not given."""
    if not dataset.startswith("tfds:"):
        return download_folder(dataset, download_from)
    # TFDS's own rule. To import it for this would take longer than opening the store.
    root = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    return Path(root, re.split("[:/]", dataset)[1])


def _from_store(config: DataConfig) -> FederatedData:
    assert config.data is not None
    with_defaults(config)  # refuses the settings of other data sets
    data = open_store(config.data)
    if config.task is not None and (config.task == "regression") != (data.num_classes is None):
        raise UsageError(f"{config.data} was not prepared for --task={config.task}.")
    return _from_prepared(data, config, f"the prepared data in {config.data}")


def _from_prepared(data: FederatedData, config: DataConfig, what: str) -> FederatedData:
    """Applies the settings that arrange data, and refuses those that only a source can follow."""
    unset = asdict(DataConfig(config.dataset, config.data, task=config.task, cache=config.cache))
    changed = {name: value for name, value in asdict(config).items() if value != unset[name]}
    off = {name for name, value in changed.items() if value in _OFF.get(name, ())}
    off |= {"num_classes"} if config.num_classes == data.num_classes else set()
    if config.tokenizer:
        if (
            subwords.read(Path(config.tokenizer).expanduser()).definition
            != data.preprocessing.tokenizer_json
        ):
            raise UsageError(
                f"The tokenizer of {config.tokenizer} did not make {what}. Load the raw text with "
                "that --tokenizer."
            )
        off |= {"tokenizer"}
    for_test_files = {"test_sets", "encoding", *TABLE_SETTINGS} if config.test_sets else set()
    if idle := sorted(set(changed) - _ARRANGING - for_test_files - off):
        raise UsageError(f"--{idle[0]} has no effect on {what}. Give it where the source is read.")
    given = {name: value for name, value in changed.items() if name in _ARRANGING}
    if data.has_clients and not set(given) - {"data_seed", "image_processor"} - off:
        if config.image_processor:
            return pictures.with_processor(data, config)
        return _with_raw_bytes(data, config.pixel_scale) if config.pixel_scale else data
    if len(data.splits) == 1 and data.server_test is None:
        # As from its source: Shakespeare, for one, is split in order and not at random.
        defaults = catalog.lookup(config.dataset).settings
        given = {name: defaults[name] for name in ("split", "split_by") if name in defaults} | given
    return rearrange(data, **given)


def _with_raw_bytes(data: FederatedData, pixel_scale: str) -> FederatedData:
    """Applies the pixel scale "raw" or "none" to data whose inputs are bytes."""
    x = data.splits["train"].fields["x"]
    if x.dtype != np.uint8 or data.preprocessing.tokenizer:
        return data
    fitted = data.preprocessing.with_scaling(*PIXEL_SCALES[pixel_scale])
    return replace(data, scaling=scaling_of(fitted), preprocessing=fitted)


def _refitting(data: FederatedData, given: DataConfig) -> DataConfig:
    """`given`, set to fit each standardization of `data` again on the new training rows."""
    fitted = data.preprocessing
    again = {
        "standardize": fitted.is_standardized and not given.pixel_scale,
        "whiten": np.ndim(fitted.scale or ()) == 2,
        "standardize_targets": fitted.target_std is not None,
    }
    unset: dict[str, Any] = {k: bool(v) for k, v in again.items() if getattr(given, k) is None}
    return replace(given, **unset) if any(again.values()) else given


def _with_test_file(data: FederatedData, name: str, path: str, config: DataConfig) -> FederatedData:
    new = read_new_data(path, data, config)
    fitted = replace(
        data.preprocessing,
        group_names=new.preprocessing.group_names,
        sensitive_names=new.preprocessing.sensitive_names,
    )
    data = replace(data, preprocessing=fitted, notes=tuple(dict.fromkeys(data.notes + new.notes)))
    return data.with_test_set(name, new.splits["train"])


def _fitted_before_split(data: FederatedData, given: DataConfig) -> str | None:
    """Names what was fitted on all of `data` and is not refitted under `given`, if anything."""
    known = data.preprocessing
    if known.tokenizer in ("tweet", "comment", "words"):
        return "vocabulary"
    if known.fill or any(one.categories or one.fill is not None for one in known.features or ()):
        return "categories or fill values"
    # Standardizing twice is the same as the second time alone.
    if given.standardize or given.whiten:
        return None
    is_replaced = given.pixel_scale and known.keeps_columns
    return "scaling" if known.is_standardized and not is_replaced else None

"""From a data set's settings, or from data in memory, to the Pool of its examples."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import catalog
from fedjax_sim.data.archives import unpacked
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import AUDIO_SETTINGS, DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.parts import SERVER, SPLIT_NAMES
from fedjax_sim.data.pool import Pool, join

Config = TypeVar("Config", bound=DataConfig)

_OWN_TEXT = "a table with --text_column"
# The settings that only some data sets have, each with those data sets.
_ONLY_FOR = {
    "variant": ("synthetic", "adult", "heart"),
    "id_columns": ("custom",),
    "text_column": ("custom",),
    "response_column": ("custom",),
    "tokenizer": ("shakespeare", "sent140", "reddit", "custom"),
    "vocabulary": ("sent140", "reddit", _OWN_TEXT),
    "vocab_size": ("sent140", "reddit", _OWN_TEXT),
    "sequence_length": ("shakespeare", "sent140", "reddit", _OWN_TEXT),
    "audio_column": ("spoken_digits", "custom"),
    **dict.fromkeys(AUDIO_SETTINGS, ("spoken_digits", "custom")),
    "num_features": ("synthetic",),
    "num_clusters": ("synthetic",),
    "latent_size": ("synthetic",),
    "generator_seed": ("synthetic",),
}


def with_defaults(config: Config) -> Config:
    """Returns `config` with its data set's default for each setting that is None."""
    kinds = {config.dataset, _OWN_TEXT} if config.reads_text else {config.dataset}
    for name, datasets in _ONLY_FOR.items():
        if getattr(config, name) is not None and kinds.isdisjoint(datasets):
            raise UsageError(f"--{name} is for {' and '.join(datasets)}, not {config.dataset}.")
    entry = catalog.lookup(config.dataset)
    defaults = {
        "task": entry.task,
        **entry.settings,
        **entry.variants.get(config.variant or "", {}),
    }
    if config.tokenizer or config.reads_text:  # these follow from the text, once it is read
        defaults |= {"task": None, "sequence_length": None}
    if config.image_processor:
        defaults["pixel_scale"] = None
    if config.size == "small":
        if entry.small is None:
            raise UsageError(
                f"--size=small is for LEAF's data sets. For {config.dataset} use --sample_fraction."
            )
        defaults.update(entry.small)
    return replace(config, **{k: v for k, v in defaults.items() if getattr(config, k) is None})


def read_pool(config: DataConfig) -> Pool:
    """Downloads, unpacks and reads the source. `config` is a result of `with_defaults`."""
    path, notes = None, list[str]()
    is_published = config.dataset in catalog.DATASETS.keys() - {"synthetic", "custom"}
    if config.download_from and (config.data is not None or not is_published):
        raise UsageError("--download_from has no effect, since nothing is downloaded.")
    if config.data is not None:
        path = Path(config.data).expanduser()
        if not path.exists():
            raise UsageError(f"--data: there is no file or folder {config.data}.")
    elif config.dataset == "custom":
        raise UsageError("--dataset=custom needs --data, a file or a folder.")
    elif is_published:
        from fedjax_sim.data.download import fetch

        path, notes = fetch(config.dataset, config.download_from)
    module, function = catalog.lookup(config.dataset).reader.split(":")
    read = getattr(importlib.import_module(f"fedjax_sim.data.{module}"), function)
    return read(path and unpacked(path), config).with_notes(*notes).with_note_on_empty_clients()


def as_pool(data: FederatedData) -> Pool:
    """Undoes the grouping of `data` by client and split, and records both for each example."""
    ids = data.client_ids.tolist()
    pools = {
        name: Pool(
            split.fields, Categorical.runs(ids, split.sizes) if data.has_clients else None
        ).in_part(SPLIT_NAMES.index(name))
        for name, split in data.splits.items()
        if name in SPLIT_NAMES
    }
    if data.server_test is not None:
        pools["server_test"] = Pool(data.server_test).in_part(SERVER)
    groups = None if data.groups is None else dict(zip(ids, np.asarray(data.groups), strict=True))
    return replace(
        join(pools.items()),
        groups=groups,
        num_classes=data.num_classes,
        preprocessing=replace(data.preprocessing, label_names=data.label_names),
    )

"""The way in: from settings to FederatedData."""

import importlib
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data import catalog
from fedjax_sim.data.assembly import assemble
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData


def load_data(
    dataset: str = "synthetic", data: str | os.PathLike[str] | None = None, **settings: Any
) -> FederatedData:
    """Loads a data set by name. `settings` are the fields of DataConfig, which are the flags.

    >>> data = load_data("synthetic", num_clients=20, split=(0.8, 0.2))
    >>> data.num_clients, sorted(data.splits)
    (20, ['test', 'train'])
    """
    return load(_config(dataset=dataset, data=data, **settings))


def load(config: DataConfig) -> FederatedData:
    """Generates, downloads or reads the data that `config` describes, and arranges it."""
    settled = _with_defaults(config)
    path = None if config.data is None else Path(config.data).expanduser()
    if path is not None and not path.exists():
        raise UsageError(f"--data: there is no file or folder {config.data}.")
    module, function = catalog.lookup(config.dataset).reader.split(":")
    read = getattr(importlib.import_module(f"fedjax_sim.data.{module}"), function)
    return assemble(read(path, settled), settled, config)


def _config(**settings: Any) -> DataConfig:
    for name in settings:
        check_choice("data setting", name, [setting.name for setting in fields(DataConfig)])
    return DataConfig(**settings)


def _with_defaults(config: DataConfig) -> DataConfig:
    entry = catalog.lookup(config.dataset)
    defaults = {"task": entry.task, **entry.settings}
    if config.size == "small":
        if entry.small is None:
            raise UsageError(
                f"--size=small is for LEAF's data sets. For {config.dataset} use --sample_fraction."
            )
        defaults.update(entry.small)
    return replace(config, **{k: v for k, v in defaults.items() if getattr(config, k) is None})

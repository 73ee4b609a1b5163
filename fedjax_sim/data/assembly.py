"""From a Pool to FederatedData: lay it out, fit on the training rows, and gather each split."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import checks
from fedjax_sim.data.config import PIXEL_SCALES, DataConfig
from fedjax_sim.data.federated import Column, FederatedData, Scaling, Split, offsets_of
from fedjax_sim.data.layout import arrange
from fedjax_sim.data.pool import SERVER, SPLIT_NAMES, TRAIN, Pool
from fedjax_sim.data.preprocessing import Preprocessing


def assemble(pool: Pool, config: DataConfig, given: DataConfig) -> FederatedData:
    """`config` has the data set's defaults filled in, and `given` only the user's settings."""
    if not len(pool):
        raise UsageError(f"{config.data} holds no examples.")
    pool, num_classes = _number_labels(pool, config)
    layout = arrange(pool, pool.fields["y"], config, given)
    fields, fitted = dict(pool.fields), pool.preprocessing
    fitted = _fit_scaling(fields["x"], layout.rows[layout.parts == TRAIN], config, fitted)
    splits = {}
    for part in np.unique(layout.parts):
        inside = layout.parts == part
        rows, clients = layout.rows[inside], layout.clients[inside]
        rows = rows[np.argsort(clients, kind="stable")].astype(np.min_scalar_type(len(pool)))
        sizes = np.bincount(clients, minlength=len(layout.client_ids))
        splits[SPLIT_NAMES[part]] = Split(_gather(fields, rows), offsets_of(sizes), rows)
    official = np.flatnonzero(pool.parts == SERVER)
    groups = None
    if pool.groups and layout.natural:
        groups = np.array([pool.groups.get(name, "") for name in layout.client_ids.tolist()])
    return FederatedData(
        client_ids=layout.client_ids,
        splits=splits,
        server_test=_gather(fields, official) if len(official) else None,
        num_classes=num_classes,
        label_names=fitted.label_names,
        scaling=scaling_of(fitted),
        groups=groups,
        preprocessing=fitted,
        notes=pool.notes + layout.notes,
    )


def scaling_of(fitted: Preprocessing) -> Scaling | None:
    if fitted.scale is None or fitted.shift is None:
        return None
    if len(fitted.scale) == 1:
        return Scaling(fitted.scale[0], fitted.shift[0])
    return Scaling(np.array(fitted.scale, np.float32), np.array(fitted.shift, np.float32))


def _number_labels(pool: Pool, config: DataConfig) -> tuple[Pool, int | None]:
    labels, names = pool.fields["y"], pool.preprocessing.label_names
    if config.task == "regression":
        return pool.with_fields(y=checks.as_numbers(labels, "y").astype(np.float32)), None
    labels = checks.as_classes(labels)
    count = (
        config.num_classes
        or pool.num_classes
        or (len(names) if names else max(2, int(labels.max()) + 1))
    )
    return pool.with_fields(y=labels), count


def _fit_scaling(
    x: Any, train: np.ndarray, config: DataConfig, fitted: Preprocessing
) -> Preprocessing:
    if x.dtype == np.uint8:
        scale, shift = PIXEL_SCALES[config.pixel_scale or "raw"]
        return replace(fitted, scale=(scale,), shift=(shift,))
    return fitted


def _gather(fields: Mapping[str, Any], rows: np.ndarray) -> dict[str, Column]:
    return {name: checks.as_numbers(column[rows], name) for name, column in fields.items()}

"""Prepares pictures as a checkpoint's image processor asks."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import resizing
from fedjax_sim.data.columns import Fields
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.prepare.features import with_picture_axes
from fedjax_sim.data.prepare.scaling import scaling_of


def fit(pool: Pool, config: DataConfig) -> Pool:
    """Records the resizing and the scaling.

    Pictures of one small size stay as they are, and the device enlarges each batch. Other files are
    resized as they are decoded.
    """
    assert config.image_processor is not None
    processor, x = resizing.read(Path(config.image_processor).expanduser()), pool.fields["x"]
    if getattr(x, "dtype", None) == np.uint8 and len(x.shape) > 2:
        pool = with_picture_axes(pool, x, config)
        x = pool.fields["x"]
    if getattr(x, "dtype", None) != np.uint8 or len(x.shape) != 4 or x.shape[3] not in (1, 3):
        raise UsageError(
            "A checkpoint for pictures needs picture files, or arrays of bytes (uint8) with the "
            "shape [examples, height, width] or [examples, height, width, 1 or 3]."
        )
    if x.shape[3] > len(processor.scale):
        raise UsageError("The checkpoint takes grey pictures, and these are in colour.")
    fitted, wanted = pool.preprocessing, processor.resizing
    if fitted.stored_resized and wanted != fitted.resizing:
        raise UsageError("These pictures were resized for another checkpoint. Give their files.")
    is_files = not isinstance(x, np.ndarray) and not x.resize
    if wanted and is_files and (np.prod(x.shape[1:3]) > np.prod(wanted.crop) or x.sizes_differ()):
        pool, fitted = pool.with_fields(x=x.processed(wanted)), replace(fitted, stored_resized=True)
    fitted = replace(fitted, resizing=wanted).with_scaling(processor.scale, processor.shift)
    return replace(pool, preprocessing=replace(fitted, scaling_chosen=True))


def with_processor(data: FederatedData, config: DataConfig) -> FederatedData:
    """The same for data that is prepared already, whose examples stay where they are."""
    trained = data.splits["train"].fields
    first = {name: trained[name][:1] for name in ("x", "y")}
    fitted = fit(Pool(first, preprocessing=data.preprocessing), config).preprocessing

    def with_axes(fields: Fields) -> Fields:
        x = fields["x"][..., None] if len(fields["x"].shape) == 3 else fields["x"]
        return {**fields, "x": fitted.with_channels_last(np.asanyarray(x))}

    return data.recoded(with_axes, preprocessing=fitted, scaling=scaling_of(fitted))

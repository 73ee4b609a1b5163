"""How a checkpoint wants its pictures resized and scaled, from its preprocessor_config.json."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import read_json_object, reading

_FILE = "preprocessor_config.json"
_LONGEST_SIDE = 4096
BY_AXIS = "Hh,nhwc,Ww->nHWc"  # for einsum on the first matrix, the pictures and the second


@dataclass(frozen=True)
class Resizing:
    """Resizes a picture, and then cuts out its centre.

    Attributes:
        size: The height and the width, or only the shorter side where the aspect ratio is kept.
        crop: The height and the width of the result.
        resample: The number of Pillow's filter, such as 2 for bilinear.
    """

    size: tuple[int, ...]
    crop: tuple[int, int]
    resample: int

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """The size of such a picture before it is cropped."""
        if len(self.size) == 2:
            return self.size[0], self.size[1]
        side, shorter = self.size[0], min(height, width)
        return side * height // shorter, side * width // shorter

    def window(self, height: int, width: int) -> tuple[slice, slice]:
        """The rows and the columns that are kept of such a picture, once it is resized."""
        pairs = zip(self.resized(height, width), self.crop, strict=True)
        rows, columns = (slice((all - kept) // 2, (all + kept) // 2) for all, kept in pairs)
        return rows, columns

    def keeps(self, height: int, width: int) -> bool:
        """Whether such a picture stays as it is."""
        return (height, width) == self.resized(height, width) == self.crop

    def matrices(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The same as linear maps, [crop height, height] and [crop width, width]."""
        (tall, wide), (rows, columns) = self.resized(height, width), self.window(height, width)
        return _filter(height, tall, self.resample)[rows], _filter(width, wide, self.resample)[
            columns
        ]

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Resizes pictures of [rows, height, width, channels] with values from 0 to 255."""
        rows, columns = self.matrices(*x.shape[1:3])
        return np.einsum(BY_AXIS, rows, x, columns, optimize=True).clip(0, 255)


class ImageProcessor(NamedTuple):
    """The model's input is `resized bytes * scale + shift`, with a value for each channel."""

    resizing: Resizing | None
    scale: np.ndarray
    shift: np.ndarray


def read(path: Path) -> ImageProcessor:
    """Reads a checkpoint's folder, or its preprocessor_config.json. The defaults are ViT's."""
    file = path / _FILE if path.is_dir() else path
    if not file.exists():
        raise UsageError(f"--image_processor: there is no file {file}.")
    saved = {name: value for name, value in read_json_object(file).items() if value is not None}
    steps = {name for name, value in saved.items() if name.startswith("do_") and value}
    known = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"}
    if unknown := sorted(steps - known | saved.keys() & {"crop_pct"}):
        raise UsageError(f"{file} asks for {unknown[0]}, which is not implemented.")
    with reading(file, TypeError, ValueError, KeyError):
        factor = float(saved.get("rescale_factor", 1 / 255)) if saved.get("do_rescale", True) else 1
        mean, std = np.zeros(3), np.ones(3)
        if saved.get("do_normalize", True):
            given = (np.array(saved.get(name, 0.5), float) for name in ("image_mean", "image_std"))
            mean, std = (np.full(one.shape or 3, one) for one in given)
        if mean.shape != std.shape or mean.shape not in ((1,), (3,)) or not (std > 0).all():
            raise ValueError("image_mean and image_std need a value for each channel")
        resizing = _resizing(saved) if saved.get("do_resize", True) else None
    if resizing is None and "do_center_crop" in steps:
        raise UsageError(f"{file} asks for a crop without a resize, which is not implemented.")
    return ImageProcessor(resizing, factor / std, -mean / std)


def _resizing(saved: dict[str, Any]) -> Resizing:
    size = _sides(saved.get("size", 224))
    crop = _sides(saved.get("crop_size", 224)) if saved.get("do_center_crop") else size
    if len(crop) != 2 or np.greater(crop, size).any():
        raise ValueError("its size and crop_size do not give all pictures one size")
    if (resample := saved.get("resample", 2)) not in range(6):
        raise ValueError(f"resample is {resample!r}, and no filter of Pillow's")
    return Resizing(size, (crop[0], crop[1]), int(resample))


def _sides(size: Any) -> tuple[int, ...]:
    if isinstance(size, dict):
        size = {name: side for name, side in size.items() if side is not None}
        names = ["shortest_edge"] if list(size) == ["shortest_edge"] else ["height", "width"]
        size = [size[name] for name in names]
    sides = tuple(map(int, size)) if isinstance(size, list) else (int(size), int(size))
    if len(sides) > 2 or not 0 < min(sides) <= max(sides) <= _LONGEST_SIDE:
        raise ValueError(f"a size must be one or two sides from 1 to {_LONGEST_SIDE}")
    return sides


@cache
def _filter(before: int, after: int, resample: int) -> np.ndarray:
    """Pillow's weights along one axis, [after, before], found by resizing an identity matrix."""
    from PIL import Image

    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.asarray(identity.resize((before, after), resample))

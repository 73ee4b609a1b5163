"""Images: a column of encoded images, which are decoded only when they are indexed."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedjax_sim.core import resources
from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import reading
from fedjax_sim.data.resizing import Resizing

# The last few cannot be decoded. They are listed so that they are refused, and not passed over.
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".dcm"),
)
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ERRORS = (SyntaxError, ValueError, Image.DecompressionBombError)
_LARGE = 64 * 64  # below this, decoding is Python's overhead and threads only slow it down


@dataclass(frozen=True, eq=False)
class Images:
    """Encoded images. Indexing by rows gives uint8 [rows, height, width, channels].

    Attributes:
        sources: Each image's path or its file's bytes, as an array of objects.
        image_shape: The height, width and channels (1 or 3) of each image.
        origin: Where the bytes came from, for messages.
        resize: Whether an image of another size is scaled to fit, or refused.
        resizing: How a checkpoint wants that done.
    """

    sources: np.ndarray
    image_shape: tuple[int, int, int]
    origin: str
    resize: bool = False
    resizing: Resizing | None = None
    dtype = np.dtype(np.uint8)

    @classmethod
    def like_first(cls, sources: np.ndarray, origin: str) -> "Images":
        """A column whose images must all have the size and the channels of the first."""
        if not len(sources):
            return cls(sources, (0, 0, 1), origin)
        return cls(sources, _shape(sources[0], f"the first image in {origin}"), origin)

    @classmethod
    def of_files(cls, files: Sequence[Path], origin: str) -> "Images":
        """A column with the size of the first of `files`, in colour if any of them is."""
        height, width, _ = _shape(files[0], files[0])
        channels = 3 if any(_shape(file, file)[2] == 3 for file in files) else 1
        return cls(np.array(files, object), (height, width, channels), origin)

    def resized(self, height: int, width: int) -> "Images":
        """The same images, scaled to this size as they are decoded."""
        return replace(self, image_shape=(height, width, self.image_shape[2]), resize=True)

    def processed(self, resizing: Resizing, channels: int | None = None) -> "Images":
        """The same images, resized and cropped as they are decoded."""
        channels = channels or max(shape[2] for shape in self._shapes)
        return replace(self, image_shape=(*resizing.crop, channels), resize=True, resizing=resizing)

    def sizes_differ(self) -> bool:
        """Whether the images have several sizes, or some are in colour and the first is grey."""
        return any(
            shape[:2] != self.image_shape[:2] or shape[2] > self.image_shape[2]
            for shape in self._shapes
        )

    @cached_property
    def _shapes(self) -> set[tuple[int, int, int]]:
        return {_shape(source, self._name(index)) for index, source in enumerate(self.sources)}

    def _name(self, index: int) -> Path | str:
        source = self.sources[index]
        return source if isinstance(source, Path) else f"image {index + 1} in {self.origin}"

    @classmethod
    def concatenate(cls, columns: Sequence["Images"]) -> "Images":
        """Joins columns of one image shape, in order."""
        sources = np.concatenate([column.sources for column in columns])
        return replace(columns[0], sources=sources, origin=f"{columns[0].origin} and its like")

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.sources), *self.image_shape

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: Any) -> np.ndarray:
        indices = np.arange(len(self))[rows]
        pixels = np.empty((len(indices), *self.image_shape), np.uint8)

        def fill(places: np.ndarray) -> None:
            for place in places.tolist():
                pixels[place] = self._decode(indices[place])

        workers = resources.cores() if self.image_shape[0] * self.image_shape[1] >= _LARGE else 1
        with ThreadPoolExecutor(workers) as threads:
            blocks = np.array_split(np.arange(len(indices)), 1 + len(indices) // 256)
            list(threads.map(fill, blocks))
        return pixels

    def _decode(self, index: int) -> np.ndarray:
        source, name = self.sources[index], self._name(index)
        height, width, channels = self.image_shape
        with reading(name, *_ERRORS), _open(source) as opened:
            if opened.mode.startswith(("I", "F")):
                raise UsageError(f"{name} has more than 8 bits a channel. Give it as an array.")
            if channels == 1 and opened.mode in ("RGB", "RGBA") and not self.resize:
                raise UsageError(f"{name} is in colour, and the first image is grey.")
            image = opened.convert("L" if channels == 1 else "RGB")
        if self.resizing is not None:
            size = image.height, image.width
            image = image.resize(self.resizing.resized(*size)[::-1], self.resizing.resample)
            return np.asarray(image)[self.resizing.window(*size)].reshape(self.image_shape)
        if self.resize:
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        elif image.size != (width, height):
            raise UsageError(
                f"{name} has the size {image.size}, not {(width, height)}. To train on pictures of "
                "several sizes, scale them with --image_size."
            )
        return np.asarray(image).reshape(self.image_shape)


def _shape(source: Path | bytes, name: Path | str) -> tuple[int, int, int]:
    with reading(name, *_ERRORS), _open(source) as image:
        return image.height, image.width, 1 if image.mode in ("1", "L", "LA") else 3


def _open(source: Path | bytes) -> Image.Image:
    return Image.open(source if isinstance(source, Path) else io.BytesIO(source), formats=_FORMATS)

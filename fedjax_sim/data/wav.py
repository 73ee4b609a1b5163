"""Decodes WAV files. Recordings is a column of them."""

import io
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.files import open_bytes, reading

# All but the first two are listed so that they are refused, and not passed over.
SUFFIXES = (".wav", ".wave", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff")
RATES = (4_000, 384_000)
MAX_BYTES = 2**28
# A program that records into a pipe cannot go back to its header, and puts a huge size there.
_UNKNOWN_SIZE = 0x7FFF0000
_MOST_CHUNKS = 1000
_SLACK = 1024  # bytes after the samples, as some recorders fill a last block
_CONVERT = "Save it as WAV with PCM or float samples."


class Sound(NamedTuple):
    """One channel of samples, whose full scale is -1 to 1, and their number in a second."""

    samples: np.ndarray
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


@dataclass(frozen=True, eq=False)
class Recordings:
    """A column of recordings, which are decoded one at a time.

    Attributes:
        sources: Each recording's path, or its file's bytes.
        names: What messages call each.
    """

    sources: Sequence[Path | bytes]
    names: Sequence[str]

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> "Recordings":
        return cls(files, [str(file) for file in files])

    @classmethod
    def concatenate(cls, columns: Sequence["Recordings"]) -> "Recordings":
        sources = list(chain.from_iterable(column.sources for column in columns))
        return cls(sources, list(chain.from_iterable(column.names for column in columns)))

    @property
    def files(self) -> list[Path]:
        return [source for source in self.sources if isinstance(source, Path)]

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[Sound]:
        return map(decode, self.sources, self.names)


def decode(source: Path | bytes, name: str) -> Sound:
    """The mean of the channels of a WAV file, which messages call `name`."""
    from scipy.io import wavfile  # slow to import

    if isinstance(source, Path):
        with reading(name), open_bytes(source) as stream:
            source = stream.read(MAX_BYTES + 1)
    _check_whole(source, name)
    # SciPy checks few fields of the header, and fails in these ways on the others.
    damage = (ValueError, TypeError, ArithmeticError, UnboundLocalError, struct.error)
    with reading(name, *damage), warnings.catch_warnings(action="ignore"):  # of tags that it skips
        try:
            rate, stored = wavfile.read(io.BytesIO(source))
        except ValueError as error:
            if "Unknown wave file format" not in str(error):
                raise
            raise UsageError(f"{name} is compressed. {_CONVERT}") from error
    if not RATES[0] <= rate <= RATES[1]:
        raise UsageError(f"{name} has {rate:,} samples a second, not {RATES[0]:,} to {RATES[1]:,}.")
    if not stored.size:
        raise UsageError(f"{name} has no samples. Record it again, or remove it.")
    if stored.dtype.kind == "f" and not (np.abs(stored) <= 2.0**64).all():
        raise UsageError(f"{name} has a missing or infinite sample.")
    samples = stored.reshape(len(stored), -1).mean(axis=1, dtype=np.float64)
    if stored.dtype.kind != "f":
        half = 2.0 ** (8 * stored.itemsize - 1)
        samples = samples / half - (stored.dtype.kind == "u")
    return Sound(samples, rate)


def _check_whole(content: bytes, name: str) -> None:
    """Refuses another format, and a file of which SciPy would return only a part."""
    if not content:
        raise UsageError(f"{name} is empty. Record it again, or remove it.")
    if len(content) > MAX_BYTES:
        raise UsageError(f"{name} is past the limit of {MAX_BYTES:,} bytes. Cut it into clips.")
    if content[:4] not in (b"RIFF", b"RIFX", b"RF64"):
        raise UsageError(f"{name} is no WAV file. {_CONVERT}")
    layout = ">4sI" if content.startswith(b"RIFX") else "<4sI"
    with reading(name, struct.error):
        start = 20  # of a chunk's content
        for _ in range(_MOST_CHUNKS):
            chunk, size = struct.unpack_from(layout, content, start - 8)
            if chunk == b"data":
                break
            start += size + size % 2 + 8
        else:
            raise struct.error("it has no samples among its first chunks")
        if content.startswith(b"RF64"):
            (size,) = struct.unpack_from("<Q", content, 28)
    if len(content) - start < size < _UNKNOWN_SIZE:
        raise UsageError(f"{name} is cut short: it has {len(content):,} of {start + size:,} bytes.")
    # A recorder that is stopped too early leaves a header that ends before the sound does.
    rest = content[start + size :]
    if len(rest) > _SLACK and not re.match(rb"\0?([A-Za-z_][\w ]{3}|ID3|TAG)", rest):
        raise UsageError(
            f"The header of {name} counts only {size:,} of {len(content) - start:,} bytes of "
            f"sound. {_CONVERT}"
        )

"""The Free Spoken Digit Dataset (Jackson et al.): six speakers say each digit 50 times."""

import re
import string
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import wav
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import stem, suffix, walk
from fedjax_sim.data.parts import TEST, TRAIN
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.readers import formats

_NAME = re.compile(r"([0-9])_(.+)_([0-9]+)")
_TEST_TAKES = range(5)


def read(path: Path, config: DataConfig) -> Pool:
    """Reads DIGIT_SPEAKER_TAKE.wav. The split is the official one unless another is asked for."""
    files = walk(path) if path.is_dir() else [path]
    files = [file for file in files if suffix(file) in wav.SUFFIXES]
    if not any(_NAME.fullmatch(stem(file)) for file in files):
        return formats.read_any(path, config)
    formats.refuse_table_settings(config, path)
    by_take: dict[tuple[int, str, int], Path] = {}
    for file in files:
        if not (name := _NAME.fullmatch(stem(file))):
            raise UsageError(f"{file} is not named DIGIT_SPEAKER_TAKE.wav, as the others are.")
        if (other := by_take.setdefault((int(name[1]), name[2], int(name[3])), file)) != file:
            raise UsageError(f"{other} and {file} are the same take. Keep one of them.")
    digits, speakers, takes = zip(*by_take, strict=True)
    parts = np.where(np.isin(takes, _TEST_TAKES), TEST, TRAIN).astype(np.int8)
    pool = Pool(
        {"x": wav.Recordings.of_files(files), "y": np.array(digits, np.int32)},
        Categorical.of(speakers),
        None if config.split or config.split_by else parts,
    )
    return pool.with_preprocessing(label_names=tuple(string.digits))

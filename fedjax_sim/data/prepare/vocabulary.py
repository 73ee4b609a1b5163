"""Builds a vocabulary from the training rows, or reads one from a file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import open_text, reading
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.tokens import BOS, EOS, PAD, UNK, word_ids

DEFAULT_VOCAB_SIZE = 10_000


def fit(pool: Pool, train: np.ndarray, config: DataConfig) -> Pool:
    """Reads a vocabulary or builds one from the rows `train`, and turns words into ids."""
    texts = {k: pool.fields[k] for k in ("x", "y") if isinstance(pool.fields[k], Categorical)}
    special = (PAD, UNK, BOS, EOS) if "y" in texts else (PAD, UNK)
    if config.vocabulary is None:
        words = _by_frequency(
            [Categorical(column.codes[train], column.names) for column in texts.values()]
        )
        size = config.vocab_size or DEFAULT_VOCAB_SIZE
    else:
        words = _read_words(Path(config.vocabulary).expanduser())
        size = config.vocab_size or len(words) + len(special)
    vocabulary = tuple(dict.fromkeys([*special, *words]))[:size]
    pool = pool.with_fields(
        **{name: word_ids(column, vocabulary) for name, column in texts.items()}
    )
    pool = pool.with_preprocessing(vocabulary=vocabulary, sequence_length=texts["x"].codes.shape[1])
    return replace(pool, num_classes=len(vocabulary)) if "y" in texts else pool


def _by_frequency(columns: Sequence[Categorical]) -> list[str]:
    """The words that occur, commonest first and ties in alphabetical order."""
    words = Categorical.concatenate(columns)
    counts = np.bincount(words.codes[words.codes >= 0], minlength=len(words.names)).tolist()
    ranked = sorted((-count, word) for count, word in zip(counts, words.names, strict=True))
    return [word for count, word in ranked if count]


def _read_words(file: Path) -> list[str]:
    if file.suffix.lower() in (".pck", ".pkl", ".pickle"):
        raise UsageError(
            f"{file} is a pickle, which can run code and is never opened. Give a text file with a "
            "word on each line, or leave --vocabulary out to build one from the training data."
        )
    with reading(file, UnicodeError), open_text(file) as lines:
        words = [line.split(maxsplit=1)[0].lower() for line in lines if line.strip()]
    if not words:
        raise UsageError(f"The vocabulary {file} has no words.")
    return words

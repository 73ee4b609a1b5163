"""Tokenizes a pool of raw text, and says what did not fit into an example."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import catalog, subwords, texts
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.texts import Ragged, Texts, Words

# The longest default `sequence_length`. Plain text loses nothing by a short one.
_LONGEST_WINDOW, _LONGEST_EXAMPLE = 128, 1024


def fit(pool: Pool, config: DataConfig) -> Pool:
    """Tokenizes raw text as `config` says. Words get their ids later, with the vocabulary."""
    next_token = isinstance(pool.fields["y"], Texts)
    if config.task is not None and (config.task == "next_token") != next_token:
        what = "text without labels, for --task=next_token" if next_token else "labels to predict"
        raise UsageError(f"--task={config.task} does not suit this data, which has {what}.")
    is_plain = next_token and pool.preprocessing.response_column is None
    longest = catalog.lookup(config.dataset).tokens or (
        _LONGEST_WINDOW if is_plain else _LONGEST_EXAMPLE
    )
    pool = pool.with_preprocessing(
        tokenizer="words", next_token=next_token, sequence_length=config.sequence_length
    )
    if config.tokenizer is None:
        return encode(pool, longest)
    saved = subwords.read(Path(config.tokenizer).expanduser())
    if saved.positions and (config.sequence_length or 0) > saved.positions:
        raise UsageError(
            f"--sequence_length is {config.sequence_length:,}, and the model of "
            f"{config.tokenizer} takes at most {saved.positions:,} tokens."
        )
    pool = pool.with_preprocessing(
        tokenizer="subword",
        tokenizer_json=saved.definition,
        end_id=saved.end_id,
        vocabulary=saved.vocabulary,
    )
    if next_token:
        pool = replace(pool, num_classes=len(saved.vocabulary))
    return encode(pool, min(longest, saved.positions or longest))


def encode(pool: Pool, longest: int = _LONGEST_EXAMPLE) -> Pool:
    """Tokenizes raw text as the pool's preprocessing says.

    If that has no `sequence_length`, an example gets the length of the longest, up to `longest`.
    """
    fitted, x, y = pool.preprocessing, pool.fields["x"], pool.fields["y"]
    tokenizer = fitted.new_tokenizer()

    def column(ids: np.ndarray) -> Any:
        return Categorical(ids, tuple(tokenizer.names)) if isinstance(tokenizer, Words) else ids

    if isinstance(y, Texts):
        ids, given = texts.prompted_texts(tokenizer, x.values, y.values)
        length = fitted.sequence_length or int(np.clip(ids.sizes.max() - 1, 2, longest))
        cut = texts.windows(ids, given, length)
        pool = _by_window(pool, cut.owners).with_notes(*_window_notes(cut, len(y), length))
        pool = pool.with_fields(x=column(cut.x), y=column(cut.y))
    else:
        ids = texts.whole_texts(tokenizer, x.values, closed=True)
        length = fitted.sequence_length or int(np.clip(ids.sizes.max(), 2, longest))
        pool = pool.with_notes(*_cut_notes(ids, length))
        pool = pool.with_fields(x=column(texts.first_tokens(ids, tokenizer.closing, length)))
    return pool.with_preprocessing(sequence_length=length)


def _by_window(pool: Pool, owners: np.ndarray) -> Pool:
    """Repeats each example for its windows, and keeps those of one text in one split."""
    if not len(owners):
        raise UsageError("No text has a token to predict.")

    def repeated(column: Any) -> Any:
        if isinstance(column, Categorical):
            return Categorical(column.codes[owners], column.names)
        return None if column is None else column[owners]

    units = owners
    if pool.clients is not None:
        # A client's only text, such as a role or a book, must be divided to be split at all.
        is_only = np.bincount(pool.clients.codes + 1)[pool.clients.codes + 1] == 1
        units = np.cumsum(is_only[owners] | (np.diff(owners, prepend=-1) > 0))
    return replace(
        pool,
        fields={name: repeated(one) for name, one in pool.fields.items() if name not in ("x", "y")},
        clients=repeated(pool.clients),
        parts=repeated(pool.parts),
        split_keys=repeated(pool.split_keys),
        ids={name: repeated(_shared(column)) for name, column in pool.ids.items()},
        units=units,
        shards=None,
    )


def _shared(ids: Categorical) -> Categorical:
    """Blanks ids that differ for every text, or a text's windows would look like a person's."""
    if np.bincount(ids.codes + 1)[1:].max(initial=0) > 1:
        return ids
    return Categorical(np.full_like(ids.codes, -1), ids.names)


def _window_notes(cut: texts.TokenWindows, count: int, length: int) -> list[str]:
    windows = np.bincount(cut.owners, minlength=count)
    notes = []
    if long := np.count_nonzero(windows > 1):
        notes.append(
            f"{long:,} of {count:,} texts are longer than --sequence_length={length}, and each is "
            "divided into several examples."
        )
    if cut.cut_prompts:
        notes.append(
            f"{cut.cut_prompts:,} of {count:,} prompts lose their start, to fit with their "
            f"responses into --sequence_length={length}."
        )
    if empty := np.count_nonzero(windows == 0):
        notes.append(f"Left out {empty:,} of {count:,} texts, which have no token to predict.")
    return notes


def _cut_notes(ids: Ragged, length: int) -> list[str]:
    if not (long := np.count_nonzero(ids.sizes > length)):
        return []
    return [
        f"{long:,} of {len(ids.sizes):,} texts are cut to --sequence_length={length}. The longest "
        f"has {ids.sizes.max():,} tokens."
    ]

"""Sent140: each Twitter user is a client, and the label says whether a tweet is positive."""

import html
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import tokens
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig, NewDataConfig
from fedjax_sim.data.files import suffix
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import discovery, formats, leaf_json, roles
from fedjax_sim.data.tables import cells, csv
from fedjax_sim.data.tables.table import Table
from fedjax_sim.data.texts import Texts

_PUBLISHED_COLUMNS = ("polarity", "id", "date", "query", "user", "text")
_DEFAULT_COLUMNS = roles.DefaultColumns(
    ("user", "client"), ("polarity", "target", "sentiment", "label", "y")
)
_TEXT_INDEX = 4  # among the six strings of an `x` in LEAF's JSON


def read(path: Path, config: DataConfig) -> Pool:
    """Reads Sentiment140's CSV with or without a header, a Parquet copy, or LEAF's JSON."""
    length = None if config.tokenizer else config.sequence_length
    found = discovery.find(path, config)
    if found.format == "json":
        formats.refuse_table_settings(config, path)
        pool = leaf_json.read(found.sources, lambda batch: _from_json(batch, length))
    else:
        formats.refuse_table_settings(
            config, path, "client_column", "label_column", "columns", "column_names"
        )
        wanted = [*roles.header_names(config, _DEFAULT_COLUMNS), "text"]
        as_published = replace(config, encoding=config.encoding or "latin-1")
        pool = join(
            (file, _from_table(table, config, length).in_part(part))
            for file, part in found.sources
            for table in formats.tables_in(
                file, as_published, wanted, headerless=_PUBLISHED_COLUMNS
            )
        )
        assumed = config.encoding is None and suffix(found.sources[0].file) in (
            *csv.SUFFIXES,
            *csv.TEXT_SUFFIXES,
            "",
        )
        if assumed and config.data is not None:
            pool = pool.with_notes(
                "Read as Latin-1, as published. A UTF-8 copy needs --encoding=utf-8."
            )
    pool = pool.with_preprocessing(tokenizer="tweet", label_names=("negative", "positive"))
    return pool.with_notes(*found.notes)


def _words(tweets: Sequence[str], length: int | None) -> Categorical | Texts:
    """The first `length` words of each tweet, or without a length its text for a tokenizer."""
    if length is None:
        return Texts([html.unescape(tweet).strip() for tweet in tweets])  # as &quot; is published
    return tokens.code_words(map(tokens.tweet_words, tweets), length)


def _from_json(batch: leaf_json.Batch, length: int | None) -> Pool:
    tweets = [x if isinstance(x, str) else x[_TEXT_INDEX] for x in leaf_json.values(batch, "x")]
    labels = leaf_json.values(batch, "y")
    if not set(labels) <= {0, 1}:
        raise ValueError("each y must be 0 or 1")
    fields = {"x": _words(tweets, length), "y": np.array(labels, np.int32)}
    return Pool(fields, leaf_json.owners(batch))


def _from_table(table: Table, config: DataConfig, length: int | None) -> Pool:
    defaults = _DEFAULT_COLUMNS.overridden_by(config)
    if table.find(*defaults.client) or not isinstance(config, NewDataConfig):
        table = roles.with_clients(table, table.require(*defaults.client, flag="client_column"))
    polarity = cells.numbers(table, table.require(*defaults.label, flag="label_column"))
    positive = 4 if (polarity > 1).any() else 1
    if (invalid := ~np.isin(polarity, (0, 2, positive))).any():
        raise UsageError(
            f"{table.where(int(invalid.argmax()))}: the polarity must be 0, 2 or 4, or else 0 or 1 "
            "throughout."
        )
    names = (config.columns,) if config.columns else ("text", "x")
    tweets = cells.text(table, table.require(*names, flag="columns"))
    fields = {"x": _words(tweets.to_pylist(), length), "y": (polarity == positive).astype(np.int32)}
    pool = Pool(fields, table.clients, notes=table.notes)
    if neutral := np.count_nonzero(polarity == 2):
        return pool.with_notes(f"{neutral:,} neutral tweets count as negative, as they do in LEAF.")
    return pool

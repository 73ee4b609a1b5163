"""Reddit: each author is a client, and an example is ten tokens of a comment with the next ones."""

import html
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import tokens
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import open_bytes, open_text, reading, suffix
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import discovery, formats, leaf_json, roles
from fedjax_sim.data.tables import cells
from fedjax_sim.data.tables.table import Table
from fedjax_sim.data.texts import to_predict

MAX_LINE_LENGTH = 2**24
SMALL_USERS = 819  # as in the experiment in LEAF's paper
_LEAST_WORDS, _LEAST_COMMENTS, _MOST_COMMENTS = 5, 5, 1000
_AUTOMATED_NAME = re.compile(
    r"\[deleted]|\[removed]|auto|bot|mod|mentioned|transcriber|^askreddit$|^imagesofnetwork$"
)
# LEAF drops any comment with the letters "bot", and with them every "both" and "bottle".
_AUTOMATED_TEXT = re.compile(
    r"\[ (deleted|removed) ]|\bbots?\b|thank you for participating"
    r"|thank(s| you) for your submission|your (submission|comment|post) has been removed"
    r"|downvote this comment if this is"
)


class _Comment(NamedTuple):
    author: str
    subreddit: str
    chunks: list[tuple[list[str], list[str]]]  # inputs and targets
    text: str | None = None  # as it was written, where that is wanted and known


def read(path: Path, config: DataConfig) -> Pool:
    """Reads Pushshift's JSON lines, LEAF's JSON, or an export."""
    formats.refuse_table_settings(config, path)
    length = None if config.tokenizer else config.sequence_length
    found = discovery.find(path, config, lines=_is_json_lines)
    if found.format == "lines":
        pool = _to_pool(_from_lines([file for file, _ in found.sources], length), length)
    elif found.format == "json":
        pool = leaf_json.read(found.sources, lambda batch: _to_pool(_from_json(batch), length))
    else:
        pool = join(
            (file, _to_pool(_from_table(table), length).in_part(part))
            for file, part in found.sources
            for table in formats.tables_in(file, config, ("client", "x", "y"))
        )
    if not len(pool):
        raise UsageError(
            f"No author in {path} has {_LEAST_COMMENTS} to {_MOST_COMMENTS:,} comments of at least "
            f"{_LEAST_WORDS} tokens that pass LEAF's filters."
        )
    if length is not None:
        # Each comment opens with <bos>, and all its chunks belong in one split.
        opens = pool.fields["x"].lookup({tokens.BOS: 1}, other=0, empty=0)[:, 0]
        pool = replace(pool, units=np.cumsum(opens)).with_preprocessing(tokenizer="comment")
    elif found.format != "lines":
        pool = pool.with_notes(
            "These comments come as lower-case words, which are joined by spaces for the tokenizer."
        )
    if config.data is None:
        pool = pool.with_notes("This is LEAF's subsample of Reddit. Give the full set with --data.")
    return (_small(pool, config) if config.size == "small" else pool).with_notes(*found.notes)


def _small(pool: Pool, config: DataConfig) -> Pool:
    assert pool.clients is not None
    names = pool.clients.names
    kept = np.sort(np.random.default_rng(config.data_seed).permutation(len(names))[:SMALL_USERS])
    index = {names[old]: new for new, old in enumerate(kept)}
    return replace(pool, clients=Categorical(pool.clients.lookup(index), tuple(index)))


def _is_json_lines(file: Path) -> bool:
    if suffix(file) == ".json":
        with reading(file), open_bytes(file) as stream:
            start = stream.read(2**16).lstrip().split(b"\n")[0]
        return b'"author":' in start.replace(b" ", b"") and b'"user_data"' not in start
    return suffix(file) in (".jsonl", ".ndjson") or file.name.startswith("RC_")


def _from_lines(files: Sequence[Path], length: int | None) -> Iterator[_Comment]:
    """The comments that pass LEAF's filters, by author and then by time."""
    by_author: dict[str, list[tuple[float, str, str]]] = defaultdict(list)
    for file in files:
        for author, subreddit, time, body in _records(file):
            if _AUTOMATED_NAME.search(author.lower()) or _AUTOMATED_NAME.search(subreddit.lower()):
                continue
            words = tokens.comment_words(body)
            if len(words) >= _LEAST_WORDS and not _AUTOMATED_TEXT.search(clean := " ".join(words)):
                by_author[author].append((time, subreddit, clean if length else body))
    for author, comments in by_author.items():
        if _LEAST_COMMENTS <= len(comments) <= _MOST_COMMENTS:
            for _, subreddit, text in sorted(comments):
                if length is None:
                    yield _Comment(author, subreddit, [], html.unescape(text))
                else:
                    yield _Comment(author, subreddit, tokens.comment_chunks(text.split(), length))


def _records(file: Path) -> Iterator[tuple[str, str, float, str]]:
    if file.suffix == ".zst":
        raise UsageError(f"Unpack {file} first, with `zstd -d --long=31`.")
    with reading(file, UnicodeError), open_text(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_LENGTH), ""), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                author, subreddit, body = (record[key] for key in ("author", "subreddit", "body"))
                time = float(record["created_utc"])
                if not all(isinstance(value, str) for value in (author, subreddit, body)):
                    raise TypeError
            except (ValueError, TypeError, KeyError, RecursionError):
                named = re.search(r'"author"\s*:\s*"([^"]{1,80})"', line)
                raise UsageError(
                    f"{file}, line {number}{f', client {named[1]!r}' if named else ''}: expected a "
                    "whole JSON object with author, subreddit, body and created_utc."
                ) from None
            yield author, subreddit, time, body


def _from_json(batch: leaf_json.Batch) -> Iterator[_Comment]:
    for author, examples in batch.items():
        for inputs, label in zip(examples["x"], examples["y"], strict=True):
            chunks = []
            for x, y in zip(inputs, label["target_tokens"], strict=True):
                # LEAF also gives <EOS> as an input, with nothing to predict after it.
                if targets := [word.lower() for word in y if word.lower() != tokens.PAD]:
                    chunks.append(([word.lower() for word in x[: len(targets)]], targets))
            yield _Comment(author, label["subreddit"], chunks)


def _from_table(table: Table) -> Iterator[_Comment]:
    roles.with_clients(table, table.require("client"))
    columns = (cells.text(table, table.require(name)) for name in ("client", "group", "x", "y"))
    for author, subreddit, x, y in zip(*(column.to_pylist() for column in columns), strict=True):
        yield _Comment(author, subreddit, [(x.split(), y.split())])


def _to_texts(comments: Iterable[_Comment]) -> Pool:
    authors, subreddits, texts = list[str](), list[str](), list[str]()
    for author, subreddit, chunks, text in comments:
        words = [word for _, targets in chunks for word in targets if word != tokens.EOS]
        if chunks and chunks[0][0][:1] != [tokens.BOS] and authors[-1:] == [author]:
            texts[-1] = " ".join([texts[-1], *words])  # an export has a row for each chunk
            continue
        authors.append(author)
        subreddits.append(subreddit)
        texts.append(" ".join(words) if text is None else text)
    ones = np.ones(len(texts), int)
    fields = {**to_predict(texts), "group": Categorical.runs(subreddits, ones)}
    return Pool(fields, Categorical.runs(authors, ones))


def _to_pool(comments: Iterable[_Comment], length: int | None) -> Pool:
    """The comments' chunks of `length` words, or without a length their text for a tokenizer."""
    if length is None:
        return _to_texts(comments)
    authors, subreddits, sizes = [], [], []

    def inputs_and_targets() -> Iterator[list[str]]:
        for comment in comments:
            authors.append(comment.author)
            subreddits.append(comment.subreddit)
            sizes.append(len(comment.chunks))
            for chunk in comment.chunks:
                if len(chunk[0]) > length:
                    raise UsageError(f"A chunk is longer than --sequence_length={length}.")
                yield from chunk

    words = tokens.code_words(inputs_and_targets(), length)
    fields = {
        "x": Categorical(words.codes[0::2], words.names),
        "y": Categorical(words.codes[1::2], words.names),
        "group": Categorical.runs(subreddits, sizes),
    }
    return Pool(fields, Categorical.runs(authors, sizes))

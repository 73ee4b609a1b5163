"""Shakespeare: each role is a client, and an example is 80 characters and the one after them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical, Column, Windows, offsets_of
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.files import Source, suffix
from fedjax_sim.data.pool import Pool, join
from fedjax_sim.data.readers import discovery, formats, leaf_json, roles
from fedjax_sim.data.sets import plays
from fedjax_sim.data.tables import cells
from fedjax_sim.data.tables.table import Table
from fedjax_sim.data.texts import to_predict
from fedjax_sim.data.tokens import ALPHABET, character_ids

_CLIENT = ("client", "character_id")
_PLAYS = 36
_LEAF_LENGTH = 80
_BLOCK_ROWS = 2**16


def read(path: Path, config: DataConfig) -> Pool:
    """Reads Gutenberg's text, LEAF's JSON, Hugging Face's table of windows or TFF's speeches."""
    formats.refuse_table_settings(config, path)
    length = _LEAF_LENGTH if config.tokenizer else config.sequence_length
    assert length is not None
    found = discovery.find(path, config, book=_is_book)
    if found.format == "book":
        if len(found.sources) > 1:
            raise UsageError(f"{path} has several text files. Give the book with --data.")
        pool = _from_book(found.sources[0].file, length, config)
    elif found.format == "json":
        pool = leaf_json.read(found.sources, lambda batch: _from_json(batch, length))
    else:
        pool = join(_from_tables(found.sources, config, length))
    if config.tokenizer:
        has_windows = isinstance(pool.fields["x"], Windows)
        return (_joined_windows(pool, path) if has_windows else pool).with_notes(*found.notes)
    return pool.with_notes(*found.notes).with_preprocessing(
        tokenizer="characters",
        vocabulary=tuple(ALPHABET),
        label_names=tuple(ALPHABET),
        sequence_length=length,
    )


def _is_book(file: Path) -> bool:
    return suffix(file) == ".txt" and not file.name.lower().startswith(("readme", "licen"))


def _from_book(file: Path, length: int, config: DataConfig) -> Pool:
    long_enough = [role for role in plays.read_roles(file) if len(role.text) > length]
    pool = _from_texts([(role.id, role.text) for role in long_enough], length, config)
    # A book that is cut between two plays looks whole.
    if (count := len({role.play for role in long_enough})) < _PLAYS:
        pool = pool.with_notes(f"{file.name} has only {count} of the edition's {_PLAYS} plays.")
    return replace(pool, groups={role.id: role.play for role in long_enough})


def _from_texts(texts: Sequence[tuple[str, str]], length: int, config: DataConfig) -> Pool:
    """Every window of each client's text, which is longer than `length`, or for a tokenizer all."""
    if config.tokenizer:
        return _raw_pool([(client, text.rstrip()) for client, text in texts])
    sizes = np.array([len(text) - length for _, text in texts], np.int64)
    tokens = character_ids("".join(text for _, text in texts))
    starts = np.arange(sizes.sum()) + length * np.repeat(np.arange(len(texts)), sizes)
    fields = {"x": Windows(tokens, starts, length), "y": tokens[starts + length]}
    return Pool(fields, Categorical.runs([client for client, _ in texts], sizes))


def _raw_pool(texts: Sequence[tuple[str, str]]) -> Pool:
    clients = Categorical.runs([client for client, _ in texts], [1] * len(texts))
    return Pool(to_predict([text for _, text in texts]), clients)


def _joined_windows(pool: Pool, path: Path) -> Pool:
    """The text that each client's windows in each split were cut from, with nothing twice."""
    assert pool.clients is not None
    x, y, letters = pool.fields["x"], pool.fields["y"], np.frombuffer(ALPHABET.encode(), np.uint8)
    parts = np.zeros(len(pool), np.int8) if pool.parts is None else pool.parts
    clients, owners = pool.clients, pool.clients.codes
    order = np.lexsort((parts, owners))
    changes = (np.diff(owners[order]) != 0) | (np.diff(parts[order]) != 0)
    groups, texts = np.split(order, np.flatnonzero(changes) + 1), list[tuple[str, str]]()
    # LEAF's sampler shuffles the windows of its last client, and then its splits share text.
    shuffled = {
        owners[rows[0]] for rows in groups if (x[rows[1:]][:, :-1] != x[rows[:-1]][:, 1:]).any()
    }
    if not (groups := [rows for rows in groups if owners[rows[0]] not in shuffled]):
        raise UsageError(
            f"The windows in {path} are shuffled, so its splits would share text. For a tokenizer, "
            "give the book, or windows in their order."
        )
    if shuffled:
        names = ", ".join(clients.names[code] for code in sorted(shuffled)[:5])
        pool = pool.with_notes(
            f"Left out {len(shuffled):,} clients whose windows are shuffled, such as {names}."
        )
    for rows in groups:
        client = clients.names[owners[rows[0]]]
        text = letters[np.concatenate([x[rows[0]], y[rows]])].tobytes().decode()
        if texts and texts[-1][0] == client:  # a later split may open with an earlier one's end
            shared = (
                size for size in range(x.length, -1, -1) if texts[-1][1].endswith(text[:size])
            )
            text = text[next(shared) :]
        texts.append((client, text))
    first_rows = [rows[0] for rows in groups]
    own_parts = None if pool.parts is None else parts[first_rows]
    return replace(_raw_pool(texts), parts=own_parts, groups=pool.groups, notes=pool.notes)


def _from_json(batch: leaf_json.Batch, length: int) -> Pool:
    x, y = leaf_json.values(batch, "x"), leaf_json.values(batch, "y")
    return Pool(_from_windows(x, y, length), leaf_json.owners(batch))


def _from_windows(x: Sequence[str], y: Sequence[str], length: int) -> dict[str, Column]:
    """Stores windows that were written out in full, but each run of overlapping ones once."""
    if set(map(len, x)) != {length} or set(map(len, y)) != {1}:
        raise ValueError(
            f"each x must have {length} characters (--sequence_length), and each y one"
        )
    windows = character_ids("".join(x)).reshape(-1, length)
    new = np.ones(windows.shape, bool)
    new[1:, :-1] = (windows[1:, :-1] != windows[:-1, 1:]).any(axis=1, keepdims=True)
    starts = offsets_of(new.sum(axis=1))[1:] - length
    return {"x": Windows(windows[new], starts, length), "y": character_ids("".join(y))}


def _from_tables(
    sources: Sequence[Source], config: DataConfig, length: int
) -> Iterator[tuple[Path, Pool]]:
    for file, part in sources:
        for table in formats.tables_in(file, config, (*_CLIENT, "x", "y"), keep_spaces=True):
            if table.clients is None:
                table = roles.with_clients(table, table.require(*_CLIENT))
            if table.find("snippets"):
                yield file, _from_speeches(table, length, config).in_part(part)
            else:
                yield file, _from_window_table(table, length).in_part(part)


def _from_speeches(table: Table, length: int, config: DataConfig) -> Pool:
    assert table.clients is not None
    speeches: dict[str, list[str]] = {name: [] for name in table.clients.names}
    for code, speech in zip(table.clients.codes, cells.text(table, "snippets"), strict=True):
        speeches[table.clients.names[code]] += speech.as_py().split()
    texts = [(client, " ".join(words)) for client, words in speeches.items()]
    return _from_texts([pair for pair in texts if len(pair[1]) > length], length, config)


def _from_window_table(table: Table, length: int) -> Pool:
    x, y = (cells.text(table, table.require(name), trim=False) for name in "xy")
    invalid = (pc.utf8_length(x).to_numpy() != length) | (pc.utf8_length(y).to_numpy() != 1)
    if invalid.any():
        raise UsageError(
            f"{table.where(int(invalid.argmax()))}: x must have {length} characters "
            "(--sequence_length), and y one."
        )
    if not len(table):
        raise UsageError(f"{table.origin} holds no examples.")
    blocks = (slice(start, start + _BLOCK_ROWS) for start in range(0, len(table), _BLOCK_ROWS))
    pools = (Pool(_from_windows(x[b].to_pylist(), y[b].to_pylist(), length)) for b in blocks)
    return replace(join((table.origin, pool) for pool in pools), clients=table.clients)

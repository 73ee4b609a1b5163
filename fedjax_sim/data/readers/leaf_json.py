"""LEAF's JSON, read one client at a time. `num_samples` is often wrong, and is ignored."""

import codecs
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import ijson
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical
from fedjax_sim.data.files import Source, open_bytes, reading
from fedjax_sim.data.parts import SERVER
from fedjax_sim.data.pool import NO_FIELDS, Pool, join

SUFFIXES = (".json",)
MAX_DEPTH = 32
MAX_CLIENT_BYTES = 2**28
_BATCH_BYTES = 2**21
_OPENING = re.compile(r'"([^"]{1,256})"\s*:\s*\{')

# Clients by id, each with its lists "x" and "y". A converter makes a Pool of such a batch, and
# raises ValueError, TypeError or LookupError if it cannot.
Batch = dict[str, dict[str, Any]]
Converter = Callable[[Batch], Pool]


def read(sources: Sequence[Source], convert: Converter) -> Pool:
    """Reads the shards `sources` through `convert`. A client may be in one file of each split."""
    files_of_clients: dict[tuple[int | None, str], Path] = {}

    def pools() -> Iterator[tuple[Path, Pool]]:
        for file, part in sources:
            pool = _read_file(file, convert).in_part(part)
            for client in pool.clients.names if pool.clients else ():
                if (first_file := files_of_clients.setdefault((part, client), file)) != file:
                    raise UsageError(f"Client {client!r} is in both {first_file} and {file}.")
            yield file, replace(pool, clients=None) if part == SERVER else pool

    return join(pools())


def values(batch: Batch, key: str) -> list[Any]:
    """Concatenates the lists under `key` of all clients in the batch."""
    return [value for examples in batch.values() for value in examples[key]]


def owners(batch: Batch) -> Categorical:
    """The client of each example in the batch."""
    return Categorical.runs(list(batch), [len(examples["y"]) for examples in batch.values()])


def numeric(batch: Batch, allow_missing: bool = False) -> Pool:
    """Converts a batch whose inputs are numbers. With `allow_missing`, null becomes NaN."""
    x = _array(values(batch, "x"), "x", allow_missing)
    if x.dtype.kind == "U":
        raise ValueError("x holds text. Write numbers without quotes, or choose its --dataset")
    fits = x.dtype.kind == "i" and np.abs(x).max(initial=0) < 2**31
    with np.errstate(over="ignore"):
        x = x.astype(np.int32 if fits else np.float32)
    if np.isinf(x).any():
        raise ValueError("a value of x is too large for float32")
    y = _array(labels := values(batch, "y"), "y", False)
    if y.dtype.kind == "U" and not all(isinstance(label, str) for label in labels):
        raise ValueError("y mixes numbers and text")
    fields = {"x": x, "y": Categorical.of(y) if y.dtype.kind == "U" else y}
    for name in ("group", "sensitive"):
        if any(name in examples for examples in batch.values()):
            fields[name] = Categorical.of(values(batch, name))
            if len(fields[name]) != len(y):
                raise ValueError(f"{name} and y differ in length")
    return Pool(fields, owners(batch))


def _array(rows: list[Any], name: str, allow_missing: bool) -> np.ndarray:
    try:
        array = np.array(rows)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length") from None
    if array.dtype.kind == "O":
        if not any(value is None for value in array.flat):
            raise ValueError(f"{name} holds objects. Choose the --dataset that it belongs to")
        if not allow_missing:
            raise ValueError(f"a value of {name} is missing" + ", see --impute" * (name == "x"))
        return array.astype(np.float32)
    return array


def _read_file(file: Path, convert: Converter) -> Pool:
    seen: dict[str, None] = {}
    with reading(file), open_bytes(file) as raw:
        stream = _LimitedStream(raw, file)
        pool = join(_batches(stream, seen, convert))
    users = _top_level(file, "users")
    if users is None and not seen:
        raise UsageError(f"{file} is not LEAF's JSON: it has no 'users' and no 'user_data'.")
    # An accented letter has two forms in Unicode, and the two lists may differ in that.
    spelled = {
        unicodedata.normalize("NFC", client): client for client in seen if not client.isascii()
    }
    users = [
        user if user in seen else spelled.get(unicodedata.normalize("NFC", user), user)
        for user in map(str, users or ())
    ]
    if absent := [user for user in users if user not in seen]:
        raise UsageError(f"{file} lists the client {absent[0]!r}, but has no 'user_data' for it.")
    groups = None
    if stream.has_hierarchies and (hierarchies := _top_level(file, "hierarchies")):
        if len(hierarchies) != len(users):
            raise UsageError(f"{file} has {len(hierarchies)} hierarchies for {len(users)} users.")
        groups = {user: str(group) for user, group in zip(users, hierarchies, strict=True)}
    index = {name: code for code, name in enumerate(dict.fromkeys([*users, *seen]))}
    codes = pool.clients.lookup(index) if pool.clients else np.empty(0, np.int32)
    return replace(pool, clients=Categorical(codes, tuple(index)), groups=groups)


def _batches(
    stream: "_LimitedStream", seen: dict[str, None], convert: Converter
) -> Iterator[tuple[str, Pool]]:
    file = stream.file
    batch: Batch = {}
    flushed_at = 0
    yield str(file), Pool(NO_FIELDS, Categorical.runs([], []))  # LEAF's filters can empty a shard
    for client, examples in _clients(stream, seen):
        if client in seen:
            raise UsageError(f"{file} has the client {client!r} twice.")
        seen[client] = None
        if not (
            isinstance(examples, dict) and all(isinstance(examples.get(k), list) for k in "xy")
        ):
            raise UsageError(f"{file}, client {client!r}: expected the lists 'x' and 'y'.")
        if len(examples["x"]) != len(examples["y"]):
            raise UsageError(
                f"{file}, client {client!r}: {len(examples['x'])} inputs for "
                f"{len(examples['y'])} labels."
            )
        if examples["y"]:
            batch[client] = examples
        if batch and stream.position - flushed_at > _BATCH_BYTES:
            yield _convert(file, batch, convert)
            batch, flushed_at = {}, stream.position
    if batch:
        yield _convert(file, batch, convert)


def _clients(stream: "_LimitedStream", seen: Collection[str]) -> Iterator[tuple[str, Any]]:
    try:
        for client, examples in ijson.kvitems(stream, "user_data", use_float=True):
            stream.begin_client()
            yield client, examples
    except (ijson.JSONError, UnicodeError, EOFError, OSError, zlib.error) as error:
        # The parser does not say where it was. It was in the first client that it did not finish.
        recent = b"".join(stream.recent).decode(errors="replace")
        begun = (re.sub(r"\\u([0-9a-f]{4})", _character, m[1]) for m in _OPENING.finditer(recent))
        unfinished = next((key for key in begun if key not in seen and key != "user_data"), None)
        place = f"{stream.file}" + (f" at client {unfinished!r}" if unfinished else "")
        if "lexical" in str(error) and re.search(r"[\[,]\s*-?(NaN|Infinity)", recent):
            raise UsageError(
                f"{place} has NaN or Infinity. JSON's missing value is null."
            ) from None
        with reading(place, ijson.JSONError, UnicodeError):
            raise


def _character(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16))


def _convert(file: Path, batch: Batch, convert: Converter) -> tuple[str, Pool]:
    errors = ValueError, TypeError, LookupError, AttributeError
    first = next(iter(batch))
    try:
        return f"{file}, client {first!r},", convert(batch)
    except errors:
        # Beside one example of the first client, so that a client unlike the others fails too.
        first_example = {k: v[:1] for k, v in batch[first].items() if isinstance(v, list)}
        for client, examples in batch.items():
            try:
                convert({first: first_example, client: examples})
            except errors as error:
                plain = isinstance(error, ValueError)
                cause = (
                    str(error).rstrip(".") if plain else "these are not this data set's examples"
                )
                raise UsageError(f"{file}, client {client!r}: {cause}.") from error
        raise


def _top_level(file: Path, key: str) -> list[Any] | None:
    """Reads a top-level list such as "users", and stops parsing once it has been found."""
    with reading(file, ijson.JSONError), open_bytes(file) as raw:
        found = next(ijson.items(_LimitedStream(raw, file, limited=False), key), None)
    if not isinstance(found, list | None):
        raise UsageError(f"{file}: {key!r} must be a list.")
    return found


class _LimitedStream:
    """A file for the parser, which refuses nesting or a client that would exhaust memory."""

    _STEPS = np.zeros(256, np.int8)
    _STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
    _OTHER_BYTES = bytes(set(range(256)) - set(b'[]{}"\\'))

    def __init__(self, raw: IO[bytes], file: Path, limited: bool = True) -> None:
        self.raw, self.file, self.limited = raw, file, limited
        self.position = self.client_began = self.depth = self.quotes = 0
        self.has_hierarchies = False
        self.tail = self.escape = b""
        self.recent: list[bytes] = []  # from a little before the client that is being read

    def begin_client(self) -> None:
        self.client_began = self.position
        del self.recent[:-2]

    def read(self, size: int) -> bytes:
        chunk = self.raw.read(size)
        if not self.position:
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
        self.position += len(chunk)
        if self.limited:
            self.recent.append(chunk)
        if self.limited and self.position - self.client_began > MAX_CLIENT_BYTES:
            raise UsageError(
                f"{self.file} has a client past the limit of {MAX_CLIENT_BYTES:,} bytes of JSON. "
                "Give such data as .npz or Parquet."
            )
        self.has_hierarchies |= b'"hierarchies"' in self.tail + chunk
        self.tail = chunk[-16:]
        self._follow_depth(chunk)
        return chunk

    def _follow_depth(self, chunk: bytes) -> None:
        unescaped = re.sub(rb"(?s)\\.", b"", self.escape + chunk)
        self.escape = b"\\" if unescaped.endswith(b"\\") else b""
        marks = np.frombuffer(unescaped.translate(None, self._OTHER_BYTES), np.uint8)
        if len(marks):
            quotes = self.quotes + np.cumsum(marks == ord('"'))
            depths = self.depth + np.cumsum(self._STEPS[marks] * (quotes % 2 == 0))
            if depths.max() > MAX_DEPTH:
                raise UsageError(f"{self.file} is nested deeper than the limit of {MAX_DEPTH}.")
            self.quotes, self.depth = int(quotes[-1]), int(depths[-1])

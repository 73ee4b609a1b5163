"""Writes a run folder as the run goes on."""

import csv
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedjax_sim.core.errors import UsageError
from fedjax_sim.records import files, integrity
from fedjax_sim.records.tensorboard import ScalarLog

TRAINING = "training"  # the phase of a row of costs; an evaluation's phase is its split
FINETUNED = "finetuned_"  # the prefix of the phase and the keys of scores taken after fine-tuning
BY_GROUP = "_by_group"  # the suffix of the phase of rows for a client's examples in one group

_FLUSH_SECONDS = 10
_FLUSH_ROWS = 500_000
_MOVE_AWAY = "Put the original back, or move it away to go on without its rows."
_COLUMNS = {
    "round": pa.int64(),
    "phase": pa.string(),
    "client": pa.string(),
    "group": pa.string(),
    "num_examples": pa.int64(),
    "delivered": pa.bool_(),
    "local_steps": pa.int64(),
    "examples_trained": pa.int64(),
    "flops": pa.float64(),
    "bytes_down": pa.int64(),
    "bytes_up": pa.int64(),
    "train_loss": pa.float64(),
}


def check_unused(folder: Path) -> None:
    """Refuses a folder that holds anything but hidden files, such as .gitkeep."""
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise UsageError(f"{folder} already exists and is not an empty folder. Choose another out.")


def check_metric_names(names: Iterable[str]) -> None:
    """Refuses a metric's name that could not be read back from a run folder's columns."""
    for name in names:
        if not (isinstance(name, str) and name.isprintable() and name and name == name.strip()):
            raise UsageError(
                f"A metric needs a printable name with no space at either end, not {name!r}."
            )
        if name in ("round", "phase", "client", "group", "num_examples", "delivered"):
            raise UsageError(
                f"A metric cannot be named {name!r}: the table of clients has a column of that "
                "name. Choose another name."
            )


class RunWriter:
    """Collects rows, and writes them every few seconds and on `flush`.

    Args:
        folder: Made if need be. A summary and a report in it are removed, since the run goes on.
        config: The content of config.json, but for the format version.
        client_ids: The names that client indices stand for.
        groups: Each client's group, if clients have groups.
        scores: The names of the task's metrics.
        last_kept: The folder's rows after this round are cut. A flush must have ended with it.
        tensorboard: Whether rounds are logged for TensorBoard too.
    """

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any],
        client_ids: np.ndarray,
        groups: np.ndarray | None,
        scores: Iterable[str],
        *,
        last_kept: int = -1,
        tensorboard: bool = False,
    ) -> None:
        scores = list(scores)
        check_metric_names(scores)
        self.folder = folder
        self._client_ids, self._groups = client_ids, groups
        self._types = _COLUMNS | dict.fromkeys(scores, pa.float64())
        self._header: list[str] = []
        self._rounds: list[Mapping[str, Any]] = []
        self._tables: list[tuple[int, str, Mapping[str, np.ndarray]]] = []
        self._pending = 0
        self._flushed = time.monotonic()
        self._listing = integrity.Listing(folder)
        kept = _read_rounds(folder / files.ROUNDS, last_kept)
        self._check_kept(kept, last_kept)
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._listing.withdraw()
            for name in (files.SUMMARY, files.REPORT, files.PARAMS):
                (folder / name).unlink(missing_ok=True)
            versioned = {"format_version": files.CONFIG_VERSION, **config}
            files.write_json(folder / files.CONFIG, versioned)
            (folder / files.CLIENTS).mkdir(exist_ok=True)
            self._drop_later_rounds(kept, last_kept)
            self._scalars = ScalarLog(folder / files.TENSORBOARD) if tensorboard else None
            if self._scalars:
                for row in kept:
                    self._scalars.add(row)

    def add_clients(self, round: int, phase: str, table: Mapping[str, np.ndarray]) -> None:
        """Adds rows by client to a round that `end_round` has yet to close."""
        self._tables.append((round, phase, table))
        self._pending += len(table["client"])

    def end_round(self, row: Mapping[str, Any]) -> None:
        """Adds a round's row of rounds.csv, and flushes if that is due."""
        self._rounds.append(dict(row))  # a copy, since a user's callback may change the row
        if self._scalars:
            with files.writing(self.folder):
                self._scalars.add(row)
        if self._pending > _FLUSH_ROWS or time.monotonic() > self._flushed + _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Writes the collected rows to rounds.csv and to a new file in clients/, and checksums."""
        with files.writing(self.folder):
            if self._tables:
                self._write_clients()
            if self._rounds:
                self._write_rounds()
            if self._scalars:
                self._scalars.flush()
            self._listing.publish()
        self._rounds, self._tables, self._pending = [], [], 0
        self._flushed = time.monotonic()

    def close(self) -> None:
        """Closes open files. Rows since the last flush are dropped."""
        if self._scalars:
            with suppress(OSError):  # a full disk, which the flush has reported
                self._scalars.close()

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Writes summary.json, which marks the run as ended."""
        with files.writing(self.folder):
            files.write_json(self.folder / files.SUMMARY, summary)
            self._listing.publish()

    def write_params(self, arrays: Mapping[str, Any]) -> None:
        """Writes the global model's named arrays to params.npz."""
        with files.writing(self.folder):
            write_arrays(self.folder / files.PARAMS, arrays)

    def write_client_params(self, models: Iterable[Mapping[str, Any]]) -> None:
        """Writes one file for each client's arrays, and the ids that the files' names stand for."""
        folder = self.folder / files.CLIENT_PARAMS
        with files.writing(self.folder):
            folder.mkdir(exist_ok=True)
            for index, arrays in enumerate(models):
                write_arrays(folder / f"{index}.npz", arrays)
            files.write_json(
                folder / files.CLIENT_IDS,
                {"format_version": files.FORMAT_VERSION, "client_ids": self._client_ids.tolist()},
            )

    def write_preprocessing(self, fitted: dict[str, Any]) -> None:
        """Writes preprocessing.json: what was fitted on the training rows."""
        with files.writing(self.folder):
            files.write_json(self.folder / files.PREPROCESSING, fitted)

    def _check_kept(self, kept: list[dict[str, str]], last_kept: int) -> None:
        """Finds lost rows in a folder that has no checksums."""
        path = self.folder / files.ROUNDS
        if last_kept > 0 and path.exists() and not (kept and float(kept[-1]["round"]) == last_kept):
            raise UsageError(f"{path} ends before round {last_kept}. {_MOVE_AWAY}")
        for table in self._client_files():
            try:
                schema = (
                    pq.read_schema(table) if _first_round(table) <= last_kept else pa.schema([])
                )
            except (OSError, ValueError) as error:
                raise UsageError(f"{table} is cut short or damaged. {_MOVE_AWAY}") from error
            self._types |= dict(zip(schema.names, schema.types, strict=True))
        for name in (files.ROUNDS, files.CLIENTS) if last_kept > 0 else ():
            if not (self.folder / name).exists():
                integrity.warn(
                    f"{self.folder / name} is missing, and starts after round {last_kept}."
                )

    def _drop_later_rounds(self, kept: list[dict[str, str]], last_kept: int) -> None:
        if kept:
            self._replace_rounds(list(kept[0]), kept)
        else:
            (self.folder / files.ROUNDS).unlink(missing_ok=True)
        for draft in (self.folder / files.CLIENTS).glob(f"{files.DRAFT}*"):
            draft.unlink()
        for path in self._client_files():
            if _first_round(path) > last_kept:
                path.unlink()

    def _client_files(self) -> list[Path]:
        return sorted(self.folder.glob(integrity.CLIENT_TABLES))

    def _write_rounds(self) -> None:
        path = self.folder / files.ROUNDS
        header = list(dict.fromkeys([*self._header, *(key for r in self._rounds for key in r)]))
        rows = [{name: _cell(value) for name, value in row.items()} for row in self._rounds]
        if header == self._header:
            with path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, header).writerows(rows)
            files.sync(path)
        else:  # new columns, as the first evaluation brings: the earlier rows need them too
            self._before_rewriting()
            self._replace_rounds(header, [*_read_rounds(path, math.inf), *rows])

    def _before_rewriting(self) -> None:
        """New checksums of the rewritten files would hide any damage that those have by now."""
        integrity.check(self.folder, integrity.HISTORY)
        self._listing.withdraw()

    def _replace_rounds(self, header: list[str], rows: Iterable[Mapping[str, Any]]) -> None:
        path = self.folder / files.ROUNDS
        with files.replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, header)
            writer.writeheader()
            writer.writerows(rows)
        self._header = header

    def _write_clients(self) -> None:
        parts, known = [], len(self._types)
        for phase in dict.fromkeys(phase for _, phase, _ in self._tables):
            rounds, tables = zip(*((r, t) for r, p, t in self._tables if p == phase), strict=True)
            columns: dict[str, Any] = {
                name: np.concatenate([table[name] for table in tables]) for name in tables[0]
            }
            clients = columns["client"]
            columns["round"] = np.repeat(rounds, [len(table["client"]) for table in tables])
            columns["phase"] = pa.repeat(phase, len(clients))
            columns["client"] = _texts(self._client_ids, clients)
            if self._groups is not None:
                columns["group"] = _texts(self._groups, clients)
            self._types |= {name: pa.float64() for name in columns if name not in self._types}
            parts.append(pa.table({k: pa.array(v, from_pandas=True) for k, v in columns.items()}))
        # Every file has every column, so that the folder reads as one table.
        if len(self._types) > known:
            self._before_rewriting()
            for path in self._client_files():
                self._write_table(path, [pq.read_table(path)])
        name = f"rounds-{self._tables[0][0]:09}-{self._tables[-1][0]:09}.parquet"
        self._write_table(self.folder / files.CLIENTS / name, parts)

    def _write_table(self, path: Path, parts: list[pa.Table]) -> None:
        parts = [pa.schema(self._types).empty_table(), *parts]
        table = pa.concat_tables(parts, promote_options="permissive").sort_by("round")
        with files.replacing(path) as draft:
            # Scores seldom repeat, so a dictionary of them would only take time.
            repeating = [one.name for one in table.schema if not pa.types.is_floating(one.type)]
            pq.write_table(table, draft, use_dictionary=repeating)


def _texts(names: np.ndarray, index: np.ndarray) -> pa.Array:
    """`names[index]`. Converting text is slow, so this converts the shorter of the two arrays."""
    return pa.array(names).take(index) if len(names) < len(index) else pa.array(names[index])


def _first_round(table: Path) -> int:
    return int(table.stem.split("-")[1])


def _read_rounds(path: Path, last: float) -> list[dict[str, str]]:
    """The rows of rounds.csv up to round `last`, as text. Later rows may be half written."""
    rows: list[dict[str, str]] = []
    if last < 0 or not path.exists():
        return rows
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(file):
                numbers = {name: float(cell or "nan") for name, cell in row.items()}
                if None in row.values():
                    raise ValueError("a row is cut short")
                if (round := int(numbers["round"])) <= last:
                    rows.append(row)
                if round >= last:
                    break
    except (OSError, ValueError, KeyError, TypeError, csv.Error):
        raise UsageError(
            f"{path} is no longer as the run wrote it, so no rounds can be added. {_MOVE_AWAY}"
        ) from None
    return rows


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes named arrays to an .npz file atomically."""
    with files.replacing(path) as draft:
        np.savez(draft, allow_pickle=False, **arrays)


def _cell(value: Any) -> Any:
    return "" if isinstance(value, float) and math.isnan(value) else value

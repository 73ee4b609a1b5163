"""Reads a run folder, whether the run has ended, is still going or was killed."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.records import files, integrity, sheets
from fedjax_sim.records.migration import migrated
from fedjax_sim.records.scores import ScoreNames

UNFINISHED = "unfinished"  # the status of a run without a summary


class RunFolder:
    """The records of one run. Each file but those of `clients` is read once.

    Attributes:
        config: The content of config.json.
        summary: The content of summary.json, which is empty until the run ends.
        score_names: The metrics and further test sets that config.json declares.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        check_kind("A run folder", folder, str | os.PathLike, "a path")
        self.folder = folder = Path(folder).expanduser()
        if not folder.exists():
            raise UsageError(f"{folder} does not exist.")
        if not (folder / files.CONFIG).is_file():
            raise UsageError(f"{folder} is not a run folder: it has no {files.CONFIG}.")
        self.config = read_json(folder / files.CONFIG)
        version = self.config.get("format_version")
        if isinstance(version, int) and version > files.CONFIG_VERSION:
            raise UsageError(
                f"{folder} has format version {version}, and this fedjax-sim reads up to "
                f"{files.CONFIG_VERSION}. Upgrade fedjax-sim."
            )
        if not isinstance(version, int) or not isinstance(self.config.get("settings"), dict):
            raise UsageError(f"{folder} is not a run folder: its {files.CONFIG} is not a run's.")
        if version == 1:
            fitted = folder / files.PREPROCESSING
            self.config = migrated(self.config, read_json(fitted) if fitted.exists() else {})
        self.score_names = ScoreNames.from_config(self.config)
        self._are_tables_checked = False
        ended = (folder / files.SUMMARY).exists()
        self.summary = read_json(folder / files.SUMMARY) if ended else {}
        if not ended:
            integrity.warn_if_changed(folder / files.SUMMARY)

    @property
    def settings(self) -> Mapping[str, Any]:
        """The run's settings, by the names of their flags."""
        return self.config["settings"]

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The defaults that the run began with, for settings whose default is now another."""
        return self.config.get("defaults", {})

    @property
    def defaults_used(self) -> Mapping[str, Any]:
        """Those of `defaults` that the run's flags or its algorithm did not override."""
        return {k: v for k, v in self.defaults.items() if self.settings.get(k) in (None, v)}

    @property
    def precision(self) -> str | None:
        """The precision of the run's products, whether it was a setting or the default."""
        return self.config.get("resolved", {}).get("precision")

    @property
    def objects(self) -> list[str]:
        """The settings that were given as Python objects, of which the folder has only names."""
        if "objects" in self.config:
            return self.config["objects"]
        # Version 1 has no list, and marks such a name only by its angle brackets.
        return [name for name, value in self.settings.items() if _has_brackets(value)]

    @property
    def shared_arrays(self) -> str:
        """Whether params.npz has "all" of the model's arrays or "some", or there are "none"."""
        return self.config.get("resolved", {}).get("shared_arrays", "all")

    @property
    def status(self) -> str:
        """The status in the summary, or "unfinished" for a run that is going or was killed."""
        return self.summary.get("status", UNFINISHED)

    def higher_is_better(self, key: str) -> bool:
        """The direction of a metric or of a column of `rounds`."""
        return self.score_names.higher_is_better(key)

    def rounds(self, columns: Sequence[str] | None = None) -> pa.Table:
        """rounds.csv in the order of rounds: `round` is int64, and the rest float64 or null."""
        for name in columns or ():
            check_choice("column", name, self._rounds.column_names)
        return self._rounds if columns is None else self._rounds.select(list(columns))

    def clients(
        self,
        columns: Sequence[str] | None = None,
        *,
        phase: str | None = None,
        rounds: Collection[int] | None = None,
    ) -> pa.Table:
        """The rows of clients/, or only those of one phase and of some rounds.

        Args:
            columns: The columns to read; by default all. A column that the run never wrote is null.
            phase: Such as "training" or "test".
            rounds: The rounds to read; by default all.
        """
        wanted = row_filter(phase, rounds)
        parts = []
        for path in self._client_tables():
            try:
                held = pq.read_schema(path).names
                chosen = None if columns is None else [n for n in held if n in (*columns, "round")]
                parts.append(pq.read_table(path, columns=chosen, filters=wanted))
            except (OSError, ValueError) as error:
                raise UsageError(f"Cannot read {path}: {error}") from error
        table = pa.concat_tables(parts or [pa.table({})], promote_options="permissive")
        return table if columns is None else select(table, columns)

    def _client_tables(self) -> list[Path]:
        if not self._are_tables_checked:
            integrity.check(self.folder, [integrity.CLIENT_TABLES])
            self._are_tables_checked = True
        return sorted(self.folder.glob(integrity.CLIENT_TABLES))

    @cached_property
    def _rounds(self) -> pa.Table:
        path, table = self.folder / files.ROUNDS, self._parse_rounds()
        last = table["round"][-1].as_py() if len(table) else 0
        if last < self.summary.get("rounds", 0):
            integrity.check(self.folder, [files.ROUNDS])
            if len(table):
                integrity.warn(f"{path} ends at round {last}, and the run went further.")
        integrity.warn_if_changed(path)
        return table

    def _parse_rounds(self) -> pa.Table:
        path = self.folder / files.ROUNDS
        text = sheets.read_text(path) if path.exists() else ""
        whole = text.rpartition("\n")[0]
        # A last line without a newline is half written, unless the summary counts its round: then
        # an editor has dropped the newline.
        if self.summary.get("rounds", -1) <= whole.count("\n") and self.status != "finished":
            text = whole
        if not text.strip():
            return pa.table({"round": pa.array([], pa.int64())})
        table = sheets.parse(text, path, "round").sort_by("round")
        if pc.count_distinct(table["round"]).as_py() < len(table):
            raise UsageError(f"{path} has more than one row for a round.")
        return table


def row_filter(phase: str | None, rounds: Collection[int] | None) -> pc.Expression:
    """Selects the rows of clients/ that have this phase and these rounds. None allows any."""
    wanted = pc.scalar(True) if phase is None else pc.field("phase") == phase
    if rounds is not None:
        wanted &= pc.field("round").isin(pa.array(sorted(rounds), pa.int64()))
    return wanted


def select(table: pa.Table, columns: Sequence[str]) -> pa.Table:
    """The named columns of a table. A column that the table lacks is filled with nulls."""
    missing = pa.nulls(len(table), pa.float64())
    return pa.table({n: table[n] if n in table.column_names else missing for n in columns})


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. Any failure is a UsageError that names the file."""
    try:
        content = json.loads(sheets.read_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds no JSON object.")
    if path.name in (files.CONFIG, files.SUMMARY):
        integrity.warn_if_changed(path)
    elif path.name == files.PREPROCESSING:
        integrity.check(path.parent, [path.name])
    return content


def _has_brackets(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_brackets, value.values()))
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")

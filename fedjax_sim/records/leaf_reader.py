"""Reads the metrics CSVs of LEAF's main.py as if they were a run folder."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedjax_sim.core import statistics
from fedjax_sim.core.errors import UsageError
from fedjax_sim.records import reader, scores, sheets
from fedjax_sim.records.leaf_metrics import SYS_COLUMNS
from fedjax_sim.records.writer import TRAINING

_ROUND = "round_number"
_TEXTS = ("client_id", "hierarchy", "set")
_COSTS = {"bytes_written": "bytes_up", "bytes_read": "bytes_down", "local_computations": "flops"}
_NAMES = {"client_id": "client", _ROUND: "round", "hierarchy": "group", "set": "phase"}
_NAMES |= {"num_samples": "num_examples", **_COSTS}


def stat_files(path: Path) -> list[Path]:
    """The stat files that a path stands for: those in a folder, or the one beside a sys file."""
    if path.is_dir():
        return sorted({*path.glob("*_stat.csv"), *path.glob("stat_*.csv")})
    return [_companion_file(path, "sys", "stat") or path]


class LeafMetrics:
    """A stat file and the sys file beside it, with the methods of a RunFolder.

    Attributes:
        notes: What a reader of the results must know about these files.
    """

    status = "finished"  # LEAF records none

    def __init__(self, stat: Path) -> None:
        self.folder = stat
        self.config: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}
        self.score_names = scores.ScoreNames()
        self.notes = ["LEAF weights a client by its training and test examples together."]
        text = sheets.read_text(stat)
        if not sheets.has_header(text, _ROUND):
            raise UsageError(
                f"{stat} is neither a run folder nor LEAF's stat file: it has no header with the "
                f"column {_ROUND}."
            )
        scored = _read(text, stat)
        if not len(scored):
            raise UsageError(f"{stat} has a header and no rows.")
        if "phase" not in scored.column_names:  # early LEAF scored only the test set
            scored = scored.append_column("phase", pa.repeat("test", len(scored)))
        if len(scored.group_by(["phase", "round", "client"]).aggregate([])) < len(scored):
            raise UsageError(f"{stat} scores a client twice in one round. Is it two runs' rows?")
        rows = _scores_by_round(scored, stat)
        tables = [scored]
        if sys := _companion_file(stat, "stat", "sys"):
            tables.append(self._read_costs(sys))
            for row in _costs_by_round(tables[-1]):
                rows.setdefault(row["round"], {}).update(row)
        else:
            self.notes.append(f"No sys file lies beside {stat.name}, so costs are unknown.")
        self._clients = pa.concat_tables(tables, promote_options="permissive")
        names = dict.fromkeys(["round", *(name for row in rows.values() for name in row)])
        types = pa.schema({name: pa.int64() if name == "round" else pa.float64() for name in names})
        self._rounds = pa.Table.from_pylist([rows[round] for round in sorted(rows)], types)

    def rounds(self) -> pa.Table:
        """The table that rounds.csv would hold for these files."""
        return self._rounds

    def clients(
        self,
        columns: Sequence[str],
        *,
        phase: str | None = None,
        rounds: Collection[int] | None = None,
    ) -> pa.Table:
        """The rows of both files, selected as by `RunFolder.clients`."""
        return reader.select(self._clients.filter(reader.row_filter(phase, rounds)), columns)

    def _read_costs(self, path: Path) -> pa.Table:
        text = sheets.read_text(path)
        table = _read(text, path, SYS_COLUMNS)
        if not len(table):
            self.notes.append(f"{path.name} has no rows, so costs are unknown.")
        sets = pc.unique(table["phase"]).to_pylist() if "phase" in table.column_names else []
        if other := [name for name in sets if name != "train"]:
            raise UsageError(
                f"{path} has a row of the set {other[0]!r}, not train. If it is a total, delete it."
            )
        restarts = np.flatnonzero(np.diff(table["round"].to_numpy()) < 0) + 1
        # LEAF gives this file no header, and adds each new run to its end.
        if len(restarts) and not sheets.has_header(text, _ROUND):
            table = table.slice(restarts[-1])
            self.notes.append(f"{path.name} holds {len(restarts) + 1} runs. The last one is used.")
        table = reader.select(table, ["client", "round", *_COSTS.values()])
        return table.append_column("phase", pa.repeat(TRAINING, len(table)))


def _companion_file(path: Path, kind: str, other: str) -> Path | None:
    """The file whose name has `other` in place of the last word `kind`, if it exists."""
    name, found = re.subn(rf"^(.*(?<![a-z])){kind}(?![a-z])", rf"\g<1>{other}", path.name)
    return path.with_name(name) if found and path.with_name(name).is_file() else None


def _read(text: str, path: Path, default_header: Sequence[str] | None = None) -> pa.Table:
    table = sheets.parse(text, path, _ROUND, _TEXTS, default_header)
    for name in ("client_id", "num_samples"):
        if name not in table.column_names:
            raise UsageError(f"{path} is not one of LEAF's metrics files: it has no column {name}.")
    if (negative := table[_ROUND].to_numpy() < 0).any():
        raise UsageError(f"{path}, row {negative.argmax() + 1} of the table: {_ROUND} is negative.")
    columns = {_NAMES.get(name, name): table[name] for name in table.column_names}
    if "phase" in columns:
        columns["phase"] = pc.utf8_lower(pc.utf8_trim_whitespace(columns["phase"]))
    for name in {"client", "group"} & set(columns):  # undoes sheets.as_text
        columns[name] = pc.replace_substring_regex(columns[name], r"^'(\s*[=+\-@])", r"\1")
    if "group" in columns:
        columns["group"] = pc.if_else(pc.equal(columns["group"], ""), None, columns["group"])
    return pa.table(columns)


def _scores_by_round(scored: pa.Table, path: Path) -> dict[int, dict[str, Any]]:
    """The columns that rounds.csv has for an evaluation, by round."""
    metrics = [name for name in scored.column_names if name not in _NAMES.values()]
    if not metrics:
        raise UsageError(f"{path} holds no scores. Give LEAF's stat file, with its sys file by it.")
    sizes = scored["num_examples"].to_numpy()
    if not np.all(valid := (sizes >= 0) & (sizes % 1 == 0)):
        raise UsageError(f"{path}, row {valid.argmin() + 1} of the table: num_samples is no count.")
    values = {name: scored[name].to_numpy() for name in metrics}
    if (outside := np.abs(values.get("accuracy", np.zeros(1)) - 0.5) > 0.5 + 1e-6).any():
        raise UsageError(
            f"{path}, row {outside.argmax() + 1} of the table: accuracy is "
            f"{values['accuracy'][outside.argmax()]:g}, and must be a share from 0 to 1. If the "
            "column is in percent, divide it by 100."
        )
    numbered = scored.select(["phase", "round"]).append_column("row", [np.arange(len(scored))])
    parts = numbered.group_by(["phase", "round"], use_threads=False).aggregate([("row", "list")])
    rows: dict[int, dict[str, Any]] = {}
    for phase, round, members in zip(*parts.select(["phase", "round", "row_list"]), strict=True):
        if phase.as_py() not in ("train", "val", "test"):
            raise UsageError(f"{path} has the set {phase.as_py()!r}, not train, val or test.")
        row = rows.setdefault(round.as_py(), {"round": round.as_py()})
        for name in metrics:
            key, own = f"{scores.prefix_of(phase.as_py())}_{name}", members.values.to_numpy()
            own = own[~np.isnan(values[name][own]) & (sizes[own] > 0)]
            if len(own):
                row[key] = np.average(values[name][own], weights=sizes[own])
                row |= statistics.describe(key, values[name][own], sizes[own].astype(int))
    return rows


def _costs_by_round(costs: pa.Table) -> list[dict[str, Any]]:
    exact = pc.ScalarAggregateOptions(skip_nulls=False)  # one unknown cost makes the sum unknown
    sums = costs.group_by("round").aggregate([(name, "sum", exact) for name in _COSTS.values()])
    return sums.rename_columns([n.removesuffix("_sum") for n in sums.column_names]).to_pylist()

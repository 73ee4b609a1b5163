"""The files that LEAF's main.py leaves: its two tables of metrics, and the final model."""

import csv
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.records.files import replacing
from fedjax_sim.records.sheets import as_text

_SHARED = ("client_id", "round_number", "hierarchy", "num_samples", "set")
STAT_COLUMNS = (*_SHARED, "accuracy", "loss")
SYS_COLUMNS = (*_SHARED, "bytes_written", "bytes_read", "local_computations")


class LeafFiles:
    """Starts NAME_stat.csv and NAME_sys.csv, and adds to them as the run goes on.

    An earlier run's files are kept, under the first free one of the suffixes .1, .2 and so on.

    Args:
        folder, name: LEAF's --metrics-dir and --metrics-name.
        checkpoint: The .npz file for the final model.
        client_ids, groups, sizes: The columns client_id, hierarchy and num_samples, [clients].
    """

    def __init__(
        self,
        folder: Path,
        name: str,
        checkpoint: Path,
        client_ids: np.ndarray,
        groups: np.ndarray | None,
        sizes: np.ndarray,
    ) -> None:
        self.stat, self.sys = (folder / f"{name}_{kind}.csv" for kind in ("stat", "sys"))
        self.checkpoint = checkpoint
        self._ids, self._sizes = [as_text(one) for one in client_ids.tolist()], sizes.tolist()
        self._groups = [""] * len(sizes) if groups is None else list(map(as_text, groups.tolist()))
        paths = (self.stat, self.sys, checkpoint)
        try:
            for path in paths:
                path.parent.mkdir(parents=True, exist_ok=True)
            self.earlier = _move_aside(paths)
            _append(self.stat, [STAT_COLUMNS])
            _append(self.sys, [SYS_COLUMNS])
        except OSError as error:
            raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from error

    def add_scores(self, round: int, split: str, table: Mapping[str, np.ndarray]) -> None:
        """Adds an evaluation's table by client to the stat file."""
        scores = (table[name].tolist() for name in ("accuracy", "loss"))
        self._add(self.stat, round, split, table["client"], *scores)

    def add_costs(self, round: int, table: Mapping[str, np.ndarray]) -> None:
        """Adds a round's table by client to the sys file. Unknown FLOPs are left empty."""
        flops = ["" if math.isnan(count) else int(count) for count in table["flops"]]
        sent = (table[name].tolist() for name in ("bytes_up", "bytes_down"))
        self._add(self.sys, round, "train", table["client"], *sent, flops)

    def write_model(self, arrays: Mapping[str, Any]) -> None:
        """Writes the final model's named arrays to the checkpoint file."""
        with replacing(self.checkpoint) as draft:
            np.savez(draft, allow_pickle=False, **arrays)
            _move_aside([self.checkpoint])  # a concurrent run may have ended meanwhile

    def _add(self, path: Path, round: int, split: str, clients: np.ndarray, *columns: Any) -> None:
        rows = (
            (self._ids[client], round, self._groups[client], self._sizes[client], split, *values)
            for client, *values in zip(clients.tolist(), *columns, strict=True)
        )
        _append(path, rows)


def _append(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _move_aside(paths: Sequence[Path]) -> list[Path]:
    """Gives the existing files the first numeric suffix that is free for all of them."""
    number = next(
        n for n in itertools.count(1) if not any(Path(f"{p}.{n}").exists() for p in paths)
    )
    return [path.rename(f"{path}.{number}") for path in paths if path.exists()]

"""What a run has counted so far. A checkpoint holds it beside the state, as progress.json."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.records import files
from fedjax_sim.records.reader import read_json

_COSTS = ("flops", "bytes_up", "bytes_down", "local_steps", "examples_trained")
_SUMMED = (*_COSTS, "simulated_seconds", "edge_bytes_up", "edge_bytes_down")
_CUMULATIVE = ("epsilon",)
_CLOCKS = ("compile_seconds", "train_seconds", "eval_seconds")


@dataclass
class Progress:
    """All that a run carries from round to round, other than its State."""

    round: int = 0
    totals: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(_COSTS, 0))
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_CLOCKS, 0.0))
    scores: dict[str, Any] = field(default_factory=dict)  # of this round, if it was evaluated
    best_round: int | None = None  # by the setting keep_best
    best_score: float | None = None
    class_accuracy: dict[str, list[float]] = field(default_factory=dict)  # the best, by split
    hparams: dict[str, float] = field(default_factory=dict)  # as they stood in this round

    def count(self, row: dict[str, Any]) -> None:
        """Adds a round's figures to the totals."""
        totals = self.totals
        for name in _SUMMED:
            if name in row:
                totals[name] = totals.get(name, 0) + row[name]
        for name in _CUMULATIVE:
            if name in row:
                totals[name] = row[name]

    def write(self, path: Path) -> None:
        files.write_json(path, {"format_version": files.FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> "Progress":
        saved = read_json(path)
        if saved.pop("format_version", None) != files.FORMAT_VERSION:
            raise UsageError(f"{path} is not of format version {files.FORMAT_VERSION}.")
        try:
            progress = cls(**saved)
        except TypeError as error:
            raise UsageError(f"Cannot read {path}: {error}.") from None
        progress.totals = {k: math.nan if v is None else v for k, v in progress.totals.items()}
        return progress

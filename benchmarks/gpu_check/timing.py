"""Times the entries of a part. They compile at the same time, and then take turns on the card."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.gpu_check.parts import Entry, Part
from benchmarks.gpu_check.processes import Child, Session
from benchmarks.workloads import WORKLOADS, Arrays, make_job

_TURNS = 3
_LIKE_LOSS = 0.15  # batches are shuffled differently, so the losses are alike and not equal


def measure(part: Part, session: Session) -> Iterator[dict[str, Any]]:
    """A row for each entry, with its median seconds for one round of one trial."""
    if session.tiny:
        part = _shrunk(part)
    with patch.dict(WORKLOADS, {part.name: part.workload}):
        job, _ = make_job(part.name, None, _TURNS)
    job.save(path := session.scratch / "job.npz")
    answers: dict[str, list[dict[str, float]]] = {name: [] for name in part.entries}
    faults: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        children = {
            name: stack.enter_context(
                session.start(_command(part, entry, path, session), _environment(entry))
            )
            for name, entry in part.entries.items()
        }

        def advance(names: Iterable[str], *, begun: bool = False) -> None:
            """Lets these entries take their next turn together, and notes their answers."""
            living = [name for name in names if name not in faults]
            for name in () if begun else living:
                _signal(children[name])
            for name in living:
                if line := children[name].process.stdout.readline():
                    answers[name].append(json.loads(line))
                else:
                    faults[name] = session.fault(children[name])

        advance(children, begun=True)
        advance(name for name, entry in part.entries.items() if not entry.autotunes)
        tuned = [name for name, entry in part.entries.items() if entry.autotunes]
        for name in [*tuned, *list(children) * (_TURNS + 1)]:  # and last, the loss
            advance([name])
    rows = {
        name: faults.get(name) or _figures(part, entry, answers[name])
        for name, entry in part.entries.items()
    }
    yield from _compared(part, rows)


def _shrunk(part: Part) -> Part:
    def arrays(folder: Path | None) -> Arrays:
        x, y, _ = part.workload.arrays(folder)
        rows = np.linspace(0, len(y) - 1, 2 * part.workload.cohort).astype(int)
        return x[rows], y[rows], np.full(part.workload.cohort, 2)

    entries = {
        name: entry._replace(whole_rounds=min(entry.whole_rounds, 10))
        for name, entry in part.entries.items()
    }
    return part._replace(workload=replace(part.workload, arrays=arrays), entries=entries)


def _command(part: Part, entry: Entry, job: Path, session: Session) -> list[str]:
    python = sys.executable if entry.system.startswith("ours") else session.peers_python
    system, rounds = entry.system, part.workload.rounds_per_turn
    if entry.whole_rounds:  # which reports after each of its runs
        system, rounds = f"{system}:{entry.whole_rounds}:{_TURNS}", 1
    return [python, "-m", "benchmarks.worker", system, str(job), str(rounds)]


def _environment(entry: Entry) -> dict[str, str]:
    flags = [os.environ.get("XLA_FLAGS", ""), entry.environment.get("XLA_FLAGS", "")]
    return {**entry.environment, "XLA_FLAGS": " ".join(flags).strip()}


def _signal(child: Child) -> None:
    with suppress(BrokenPipeError):  # it has ended, which its missing answer will show
        os.write(child.process.stdin.fileno(), b"\n")


def _figures(part: Part, entry: Entry, answers: list[dict[str, float]]) -> dict[str, Any]:
    _, first, *timed, last = answers
    rounds = entry.whole_rounds * entry.trials or part.workload.rounds_per_turn
    turns = [one["seconds"] / rounds for one in timed]
    return {
        "seconds_a_round": float(np.median(turns)),
        "turns": turns,
        "first_turn_seconds": first["seconds"],
        "loss": last["loss"],
    }


def _compared(part: Part, rows: dict[str, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The rows, each with its time over that of our defaults. An unlike loss is a fault."""
    ours = rows["ours"]
    for name, row in rows.items():
        same_rounds = not (part.entries["ours"].whole_rounds or part.entries[name].whole_rounds)
        if "loss" in row and "loss" in ours:
            row["times_ours"] = float(np.median(np.divide(row["turns"], ours["turns"])))
            is_unlike = same_rounds and abs(row["loss"] - ours["loss"]) > _LIKE_LOSS * ours["loss"]
            if is_unlike or not np.isfinite(row["loss"]):
                row["fault"] = "unlike loss"
        yield {"name": name} | row

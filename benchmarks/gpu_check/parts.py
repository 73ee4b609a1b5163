"""The timed parts of the check: for each, a workload and the systems that take turns on it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import WORKLOADS, Workload, generated


class Entry(NamedTuple):
    """A system, as `benchmarks.worker` names it.

    Attributes:
        autotunes: It times kernels in its first round, and must have the card to itself then.
        whole_rounds: If a turn is a whole run or sweep from its start, the rounds of each trial.
        trials: In such a turn.
    """

    system: str
    autotunes: bool = False
    environment: Mapping[str, str] = {}
    whole_rounds: int = 0
    trials: int = 1


class Part(NamedTuple):
    """`workload` is a variation of the one called `name`. The first entry has the defaults."""

    name: str
    workload: Workload
    entries: dict[str, Entry]


def _choices(*choices: str) -> dict[str, Entry]:
    return {one: Entry(f"ours_with:{one}", one == "deterministic=false") for one in choices}


def _usual(name: str, more: Mapping[str, Entry] = {}) -> Part:
    entries = {"ours": Entry("ours"), **more, "pytorch": Entry("pytorch", autotunes=True)}
    return Part(name, WORKLOADS[name], entries)


def _whole(
    name: str, workload: Workload, rounds: int, trials: int = 1, epochs: int = 1, scored: int = 0
) -> Part:
    """A job as users run it. It scores `scored` images every 10 rounds."""
    ours = Entry(f"ours_whole:{trials}:{epochs}:{scored}", whole_rounds=rounds, trials=trials)
    pytorch = Entry(f"pytorch:{epochs}:{scored}", autotunes=True)
    return Part(name, workload, {"ours": ours, "pytorch": pytorch})


def _blazefl(name: str) -> Part:
    arrays = partial(generated, np.full(100, 500), (32, 32, 3), 10)
    workload = replace(
        WORKLOADS[name], arrays=lambda _: arrays(), cohort=100, batch_size=50, rounds_per_turn=1
    )
    return _whole(name, workload, rounds=5, epochs=5)


_FORMS = _choices("convolutions=cudnn", "convolutions=patches")
_LOOPS = {
    "a whole train": Entry("ours_whole:1:1:0", whole_rounds=300),  # which fuses its rounds
    **_choices("inner_loops=false"),
    "synchronous dispatch": Entry("ours", environment={"PJRT_GPU_ENABLE_ASYNC_DISPATCH": "0"}),
    "loops in command buffers": Entry(
        "ours", environment={"XLA_FLAGS": "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL"}
    ),
}
_ARITHMETIC = _choices("precision=float32", "precision=tensorfloat32", "deterministic=false")
_CHUNKS = {f"chunk_size={size}": Entry(f"ours:{size}") for size in (1, 7, 35)}

TIMED = {
    "cnn35": _usual("cnn35", _FORMS | _ARITHMETIC | _CHUNKS),
    "logreg": _usual("logreg", _LOOPS),
    "pfl": _whole("cifar", replace(WORKLOADS["cifar"], rounds_per_turn=10), 100, scored=10_000),
    "sweep": _whole("logreg", replace(WORKLOADS["logreg"], cohort=10), 100, trials=64),
    "mlp": _usual("mlp"),
    "lstm": _usual("lstm"),
    "resnet": _usual("resnet", _FORMS),
    "lora1": _usual("lora1"),
    "lora4": _usual("lora4"),
    "blazefl_cnn": _blazefl("cifar"),
    "blazefl_resnet": _blazefl("resnet"),
}
ON_REQUEST = ("blazefl_cnn", "blazefl_resnet")

"""Whether a folder holds the run that is asked for, and how far that run has come."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedjax_sim.core.errors import UsageError
from fedjax_sim.engine.backend import hosts
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.records import files, integrity
from fedjax_sim.records.reader import RunFolder
from fedjax_sim.runs.folder.checkpoints import Checkpoints
from fedjax_sim.runs.folder.description import hparams_after
from fedjax_sim.runs.folder.progress import Progress
from fedjax_sim.runs.hparams import parse_hparams
from fedjax_sim.runs.settings.config import MAY_CHANGE, all_settings

# These are compared by what they resolve to, so that stating a default changes nothing.
_RESOLVED = ("task", "clients_per_round", "precision")
# What else is resolved and must stay. It can change while the settings read the same.
_DERIVED = (
    "algorithm",
    "hparams",
    "constants",
    "batches",
    "schedules",
    "fleet",
    "deadline",
    "guarantee",
)
# The settings in which the processes of one run may differ.
_OF_A_PROCESS = MAY_CHANGE - {"rounds", "deterministic", "debug"}
_ADVICE = "Give the same, or choose another out."


def find_run(folder: Path) -> RunFolder | None:
    """The run in a folder, or None if there is room for a new one. Anything else is refused."""
    if (folder / files.CONFIG).is_file():
        return RunFolder(folder)
    # A run that was killed as it began leaves at most its secret and hidden files.
    if folder.exists() and not (
        folder.is_dir() and {path.name for path in folder.glob("[!.]*")} <= {files.DP_SECRET}
    ):
        raise UsageError(
            f"{folder} already exists, and is neither empty nor a run folder. Choose another out."
        )
    return None


def check_settings(earlier: RunFolder, settings: Mapping[str, Any]) -> None:
    """Refuses settings that would give other results than the folder's. It needs no data.

    The clients' rate and optimizer are not compared while the data or the task is yet to set them.
    """
    now = dict(settings)
    # What the folder does not know came with a later release, and was then as its default is.
    before = {one.name: one.default for one in all_settings()} | dict(earlier.settings)
    for side in (before, now):
        side |= {k: v for k, v in earlier.defaults.items() if side.get(k) is None}
        if isinstance(side["hparams"], str):
            side["hparams"] = parse_hparams(side["hparams"])
    pending = [name for name in ("client_lr", "client_optimizer") if now[name] is None]
    _refuse(earlier, before, now, but=MAY_CHANGE.union(_RESOLVED, pending))


def check_data(earlier: RunFolder, now: str, advice: str = _ADVICE) -> None:
    """Refuses data whose fingerprint is not the folder's."""
    if (before := earlier.config.get("data_fingerprint")) != now:
        raise UsageError(
            f"{earlier.folder} holds a run on other data: the fingerprint was {before!s:.12}, and "
            f"is now {now:.12}. {advice}"
        )


def check_frozen(earlier: RunFolder, now: str | None, advice: str) -> None:
    """Refuses frozen weights whose fingerprint is not the folder's, which holds no copy of them."""
    if (before := earlier.config.get("resolved", {}).get("frozen")) != now:
        raise UsageError(
            f"{earlier.folder} holds a run on other frozen weights: the fingerprint was "
            f"{before or 'none'}, and is now {now or 'none'}. {advice}"
        )


def check_constants(earlier: RunFolder, now: Mapping[str, Any], advice: str) -> None:
    """Refuses an algorithm into which other values are built, such as those of a changed file."""
    before = earlier.config["resolved"].get("constants", {})
    recorded = {name: now.get(name) for name in before}
    _refuse(earlier, {"constants": before}, {"constants": recorded}, advice=advice)


def check_simulation(earlier: RunFolder, description: Mapping[str, Any]) -> None:
    """Refuses other data, and other values behind settings that are objects or defaults."""
    check_data(earlier, description["data_fingerprint"])
    then, resolved = earlier.config.get("resolved", {}), description["resolved"]
    if then.get("init_from") != resolved["init_from"]:
        own = f"its {files.INITIAL_PARAMS} as" if then.get("init_from") else "no"
        raise UsageError(
            f"{earlier.folder} holds a run that started from another model. To go on with it, give "
            f"{own} init_from. Otherwise choose another out."
        )
    check_frozen(earlier, resolved["frozen"], _ADVICE)
    names = [name for name in (*_RESOLVED, *_DERIVED) if name in then]
    advice, rounds = _ADVICE, earlier.settings.get("rounds")
    if then.get("fleet", resolved["fleet"]) != resolved["fleet"]:
        raise UsageError(f"{earlier.folder} holds a run on another fleet of devices. {advice}")
    if rounds != description["settings"]["rounds"]:  # as the noise for a privacy budget does
        advice = (
            f"If that follows from rounds, as under dp_epsilon, they must stay {rounds}. {advice}"
        )
    before, now = ({name: side.get(name) for name in names} for side in (then, resolved))
    _refuse(earlier, before, now, advice=advice)


def check_objects(earlier: RunFolder, description: Mapping[str, Any], advice: str) -> None:
    """Refuses objects that resolve to another algorithm or fleet than the folder's did."""
    then, names = earlier.config["resolved"], _DERIVED
    before = {name: then[name] for name in names if name in then}
    _refuse(
        earlier, before, {name: description["resolved"][name] for name in before}, advice=advice
    )


def check_processes(description: Mapping[str, Any]) -> None:
    """Refuses to be one of several processes that would mix unlike runs. All must call it."""
    shared = {
        **{name: v for name, v in description["settings"].items() if name not in _OF_A_PROCESS},
        **{
            name: description["resolved"][name]
            for name in ("chunk_size", "fleet", "constants", "init_from", "frozen")
        },
        "the data's fingerprint": description["data_fingerprint"][:12],
    }
    own = {name: json.dumps(value) for name, value in shared.items()}
    writers = json.loads(hosts.from_writer(json.dumps(own)))
    if differences := [
        f"{name} is {writers.get(name)} in process 0 and {value} here"
        for name, value in own.items()
        if writers.get(name) != value
    ]:
        raise UsageError(
            f"All processes need the same data and settings: {'; '.join(differences)}."
        )


def check_files(folder: Path) -> None:
    """Refuses a run folder whose rows or results have changed since they were written."""
    integrity.check(folder, integrity.HISTORY)
    if (summary := folder / files.SUMMARY).exists():
        advice = f"Delete {summary}, and the results are saved anew from the last checkpoint."
        integrity.check(folder, integrity.RESULTS, advice)


def has_ended(earlier: RunFolder, rounds: int) -> bool:
    """Whether the folder's summary is the answer already to a run of so many rounds."""
    done = earlier.summary.get("rounds", 0)
    if earlier.status == "diverged":
        return done < rounds
    return earlier.status == "finished" and done == rounds


def last_progress(earlier: RunFolder, rounds: int) -> Progress | None:
    """That of the checkpoint from which a run of so many rounds goes on, if there is one."""
    checkpoints = Checkpoints(earlier.folder)
    if not (saved := checkpoints.rounds()):
        if earlier.summary.get("rounds"):
            raise UsageError(
                f"{earlier.folder} holds a run of {earlier.summary['rounds']} rounds, and no "
                "checkpoint to go on from. Choose another out."
            )
        return None
    progress = checkpoints.progress(saved[-1])
    if rounds < progress.round or (rounds == progress.round and not progress.scores):
        raise UsageError(
            f"{earlier.folder} holds a run that has completed {progress.round} rounds. Give more "
            f"rounds than that, not {rounds}, or choose another out."
        )
    return progress


def check_schedules(
    earlier: RunFolder, progress: Progress, simulation: Simulation, advice: str = _ADVICE
) -> None:
    """Refuses a schedule that gave another number. The settings hold only its name."""
    for name, now in hparams_after(progress.round, simulation).items():
        before = progress.hparams.get(name)  # null if it was infinite
        if before is not None and not math.isclose(before, now, rel_tol=1e-6):
            raise UsageError(
                f"{earlier.folder} holds a run with another schedule: in round {progress.round} "
                f"{name} was {before:g}, and would now be {now:g}. {advice}"
            )


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With each hyperparameter under a name of its own, so that a message can single it out."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= {f"{inner} in {name}": one for inner, one in value.items()}
        else:
            flat[name] = value
    return flat


def _refuse(
    earlier: RunFolder,
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    but: frozenset[str] = frozenset(),
    advice: str = _ADVICE,
) -> None:
    def spelled(value: Any) -> str:
        return "not set" if value is None else json.dumps(value, ensure_ascii=False)

    # A trip through JSON makes tuples lists, and infinity null, as they are in the folder.
    before, now = (json.loads(json.dumps(files.strict(_flat(side)))) for side in (before, now))
    differences = [
        f"{name} was {spelled(before.get(name))} and is now {spelled(now.get(name))}"
        for name in now | before
        if name not in but and before.get(name) != now.get(name)
    ]
    if differences:
        raise UsageError(
            f"{earlier.folder} holds a run with other settings: {'; '.join(differences)}. {advice}"
        )

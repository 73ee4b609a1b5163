"""A run folder for a notebook: its metrics, its models, and their predictions."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_sim.core import trees
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.hub import hub_name
from fedjax_sim.core.settings import check_count
from fedjax_sim.core.task import Model, Task
from fedjax_sim.core.training import Training
from fedjax_sim.data import labels
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.engine.simulation import Simulation
from fedjax_sim.engine.state.state import State
from fedjax_sim.records import files
from fedjax_sim.records.reader import RunFolder, read_json
from fedjax_sim.runs.adapter import write_adapter
from fedjax_sim.runs.diagnostics import disparity
from fedjax_sim.runs.evaluation import Scoring
from fedjax_sim.runs.folder import resuming
from fedjax_sim.runs.folder.checkpoints import Checkpoints
from fedjax_sim.runs.folder.code import check_code, describe_code
from fedjax_sim.runs.folder.description import constants_of, describe
from fedjax_sim.runs.frozen import frozen_fingerprint, frozen_weights_in
from fedjax_sim.runs.model_files import read_model
from fedjax_sim.runs.names import names_code
from fedjax_sim.runs.new_scores import new_examples, score_model
from fedjax_sim.runs.predicting import Predictor, stand_in
from fedjax_sim.runs.settings.build import make_simulation, settings_of
from fedjax_sim.runs.settings.config import SETTING_NAMES, RunConfig, all_settings, declared
from fedjax_sim.runs.settings.options import RunOptions
from fedjax_sim.runs.settings.processes import Hosts
from fedjax_sim.runs.tasks import MODEL_SETTINGS, make_task, vocab_size

_NAME_CODE = {one.name for one in all_settings() if one.metadata["imports"]}
_SAME_BASE = "Give the run's own model to load_run as model=."
_ALSO_SETTINGS = ("decimal", "encoding", *labels.SETTINGS)  # among the fields of Preprocessing


def load_run(
    folder: str | os.PathLike[str],
    *,
    checkpoint: int | str = "last",
    allow_imports: bool = False,
    simulation: Simulation | None = None,
    **settings: Any,
) -> "LoadedRun":
    """Opens a run folder. Each part is read when it is first asked for, and nothing is written.

    Args:
        folder: A run's `out`.
        checkpoint: Whose models to give: "last", "best" (see `keep_best`), or a round.
        allow_imports: Import the `module:function` that the folder names for a model, an
            algorithm or a sampler. That runs the module's code, so trust the folder first.
        simulation: The one that `train` or `sweep` was given. Only its objects are taken.
        settings: What the folder cannot hold, as `train` was given it: `data` that has moved or
            was a FederatedData, and a `model`, `algorithm` or schedule that was an object.
    """
    for name in settings:
        check_choice("setting", name, SETTING_NAMES)
    return LoadedRun(folder, checkpoint, allow_imports, simulation, settings)


class LoadedRun(RunFolder):
    """What `load_run` returns. Only clients' models, `evaluate`, and `state` need the run's data.

    A `client` is a client's id as text, or its index as a number. Without one, a method uses the
    global model, and refuses to predict or score where that lacks the clients' own arrays.

    Attributes:
        config, summary: The content of config.json and summary.json.
        round: The round after which the models were saved, or None if there are none yet.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        checkpoint: int | str,
        allow_imports: bool,
        simulation: Simulation | None,
        given: Mapping[str, Any],
    ) -> None:
        super().__init__(folder)
        self._allow_imports, self._given = allow_imports, dict(given)
        if simulation is not None:  # the folder's own numbers and names hold, as a trial needs
            offered = settings_of(simulation) | vars(simulation.training)
            self._given = {k: offered[k] for k in self.objects if k in offered} | self._given
        self._from_simulation = simulation is not None
        if isinstance(self._given.get("task"), Task):
            self._given["model"] = self._given.pop("task")
        self._checkpoints = Checkpoints(self.folder)
        self.round = self._chosen(checkpoint)

    def __repr__(self) -> str:
        return f"LoadedRun({str(self.folder)!r}, status={self.status!r}, round={self.round})"

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """What was fitted on the training rows, with `label_names` and `feature_names`."""
        fitted = Preprocessing.from_dict(read_json(self.folder / files.PREPROCESSING))
        # The settings say the same as the file, which in format 1 does not hold these.
        unset = [name for name in _ALSO_SETTINGS if getattr(fitted, name) is None]
        values: dict[str, Any] = {name: self.settings.get(name) for name in unset}
        return replace(fitted, **values)

    @cached_property
    def simulation(self) -> Simulation:
        """The run's Simulation. It loads the data, and refuses any other than the run's."""
        simulation = self._build()
        if simulation.has_secret_noise and "dp_seed" in self.defaults:
            simulation.reseed_privacy(self.defaults["dp_seed"])
        resuming.check_data(self, simulation.data.fingerprint, "Give that data to load_run.")
        advice = "Give the run's own objects and files to load_run."
        resuming.check_frozen(self, frozen_fingerprint(simulation.task), _SAME_BASE)
        resuming.check_constants(self, constants_of(simulation), advice)
        if self._from_simulation:
            settings = self._config.settings()
            resuming.check_objects(self, describe(settings, simulation, None), advice)
            for round in self._checkpoints.rounds()[-1:]:
                progress = self._checkpoints.progress(round)
                resuming.check_schedules(self, progress, simulation, advice)
            check_code(self.folder, describe_code(settings, simulation), advice)
        return simulation

    @cached_property
    def state(self) -> State:
        """The checkpoint's State. `simulation` can step it, which leaves the folder as it is."""
        if self.round not in self._checkpoints.rounds():
            raise UsageError(f"{self.folder} has no checkpoint.")
        return self._checkpoints.restore(self.round or 0, self.simulation)

    def model(self, client: str | int | None = None) -> Model:
        """The global model, or the one that a client is evaluated with."""
        if client is None:
            return self._global_model
        ids = self.simulation.data.client_ids
        if isinstance(client, str):
            if not len(found := np.flatnonzero(ids == client)):
                raise UsageError(f"There is no client {client!r}. Ids read like {str(ids[0])!r}.")
            client = int(found[0])
        check_count("client", client, most=len(ids) - 1)
        return self.simulation.model(self.state, client)

    def evaluate(
        self, data: Any = None, client: str | int | None = None, **reading: Any
    ) -> dict[str, Any]:
        """Scores the checkpoint as the run did, by the names of the columns of rounds.csv.

        Args:
            data: New labelled data to score the global model on instead, with keys such as
                "test_accuracy" and "test_accuracy_p10". A file or a folder is read as the training
                data was, with the run's fitted preprocessing. It may also be a FederatedData. If
                the data is split, only its test examples are scored.
            client: Whose model is scored on that data.
            reading: Settings of `load_data` in which that file differs, such as `label_column`.
        """
        if data is None:
            if reading or client is not None:
                raise UsageError(f"{next(iter(reading), 'client')} has no effect without new data.")
            return Scoring(self._config.options, self.simulation)(self.state).scores
        own = {one.name for one in declared(DataConfig)} - {"data", "test_sets"}
        settings = {name: value for name, value in self.settings.items() if name in own}
        new = new_examples(data, self._reference, settings | reading)
        task = self._task("loss", "metrics")
        self._check_token_ids(task, vocab_size(new))
        if "disparity" in RunOptions(diagnostics=self.settings.get("diagnostics")).diagnostic_names:
            task = make_task(task, new, metrics=disparity(new))
        return score_model(task, self._whole_model(client), new, self.precision)

    def predict(self, rows: Any, client: str | int | None = None) -> np.ndarray:
        """For each raw row, its most likely class by name where classes have names, or its value.

        A multilabel task gives a row of zeros and ones. With `tokenizer` or `text_column`, a
        next_token task gives the token that follows each text.

        Args:
            rows: For a table, its file, a data frame or `{column: values}`. For text, also a list
                of strings, or a .txt file with one on each line. Otherwise an array shaped like
                the `x` that was read, or a file, a folder or a list of files with such arrays,
                pictures or WAV recordings.
            client: Whose model predicts.
        """
        return self._predictor.predict(self._whole_model(client), rows)

    def probabilities(self, rows: Any, client: str | int | None = None) -> np.ndarray:
        """For each raw row, the probability of each class, [rows, classes]."""
        return self._predictor.probabilities(self._whole_model(client), rows)

    def save_adapter(self, folder: str | os.PathLike[str], client: str | int | None = None) -> None:
        """Writes the global model or a client's as PEFT's adapter of the run's hf: model."""
        write_adapter(Path(folder).expanduser(), self._predictor.task, self._whole_model(client))

    def _whole_model(self, client: str | int | None) -> Model:
        if client is None and self.shared_arrays == "some":
            raise UsageError(f"Part of the model of {self.folder} is each client's. Name a client.")
        return self.model(client)

    def _build(self) -> Simulation:
        data, made_in_python = self._given.get("data"), "data" in self.objects
        if data is None and made_in_python:
            raise UsageError(
                f"The data of {self.folder} was made in Python. Give it to load_run as data=."
            )
        # The settings arrange an object only as they did in the run. Any other is the result.
        arranged = isinstance(data, FederatedData) and not made_in_python
        return make_simulation(self._config, data if arranged else None)

    def _check_token_ids(self, task: Task, needed: int | None) -> None:
        """Refuses whole numbers past the training data's largest, if the model looks them up."""
        examples = self.config["examples"]
        if needed and (known := examples["vocab_size"]) and needed > known:
            wider = stand_in(examples | {"vocab_size": needed}, self.preprocessing)
            given = {name: self._setting(name) for name in MODEL_SETTINGS}
            tasks = (task, make_task(self._setting("model"), wider, task.kind, **given))
            arrays = ((one.frozen, jax.eval_shape(one.init, jax.random.key(0))) for one in tasks)
            if len(set(map(trees.size, arrays))) > 1:
                raise UsageError(
                    f"The data has the token id {needed - 1}, and the model's end at {known - 1}."
                )

    def _chosen(self, checkpoint: int | str) -> int | None:
        saved = self._checkpoints.rounds()
        if checkpoint == "last":
            return self.summary.get("rounds", saved[-1] if saved else None)
        if checkpoint == "best":
            best = self._checkpoints.progress(saved[-1]).best_round if saved else None
            if best is None:
                raise UsageError(f"{self.folder} has no best checkpoint. Train with keep_best.")
            checkpoint = best
        if isinstance(checkpoint, str) or checkpoint not in saved:
            raise UsageError(
                f"checkpoint must be 'last', 'best' or one of {saved}, not {checkpoint!r}."
            )
        return checkpoint

    @cached_property
    def _global_model(self) -> Model:
        if self.shared_arrays == "none":
            raise UsageError(f"{self.folder} has no global model, only clients'. Name a client.")
        if self.round is None:
            raise UsageError(f"{self.folder} has saved no model yet.")
        final = self.round == self.summary.get("rounds")
        folder = self.folder if final else self._checkpoints.path(self.round)
        return read_model(
            folder / files.PARAMS, self._predictor.task, whole=self.shared_arrays == "all"
        )

    @cached_property
    def _reference(self) -> FederatedData:
        """Stands in for the training data where only its shapes and its coding matter."""
        if "examples" not in self.config:
            raise UsageError(f"{self.folder / files.CONFIG} does not describe the run's examples.")
        fitted = self.preprocessing
        if self.settings.get("loss"):  # with which `make_task` standardized no targets
            fitted = replace(fitted, target_mean=None, target_std=None)
        return stand_in(self.config["examples"], fitted)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._task(), self._reference, self.precision)

    def _task(self, *scores: str) -> Task:
        """The run's task without its data. `scores` names its settings "loss" and "metrics"."""
        given = {name: self._setting(name) for name in (*scores, *MODEL_SETTINGS)}
        kind = self.config["resolved"]["task"]
        task = make_task(self._setting("model"), self._reference, kind, **given)
        task = make_task(task, self._reference, base=frozen_weights_in(self._initial_params, task))
        resuming.check_frozen(self, frozen_fingerprint(task), _SAME_BASE)
        return task

    @property
    def _initial_params(self) -> Path | None:
        """The folder's copy of `init_from`, which is all that a loaded run needs of that."""
        has_copy = self.config["resolved"].get("init_from")
        return self.folder / files.INITIAL_PARAMS if has_copy else None

    @cached_property
    def _config(self) -> RunConfig:
        # A notebook is one process.
        left_out = {"init_from", "data", *(one.name for one in declared(Hosts))}
        if "training" in self._given:
            left_out.update(one.name for one in declared(Training))
        resolved = self.config["resolved"]
        settings = {name: self._setting(name) for name in self.settings.keys() - left_out}
        settings |= {
            "chunk_size": resolved["chunk_size"],
            "precision": self.precision,
            "debug": False,
            "init_from": self._initial_params,
        }
        if not isinstance(settings["model"], Task):
            settings["task"] = resolved["task"]
        # The recorded paths may be relative to another folder.
        settings["data"] = resolved.get("data", self.settings.get("data"))
        settings["test_sets"] = resolved.get("test_set_paths") or None
        factories = {"factories": self.defaults.get("factories", {})}
        return RunConfig.from_settings(settings | self._given).with_defaults(factories)

    def _setting(self, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        value = self.settings.get(name)
        if name in self.objects:
            raise UsageError(
                f"The {name} of {self.folder} was made in Python ({value}), and a folder holds no "
                f"code. Give it to load_run as {name}=, or give the run's simulation=."
            )
        if name == "model" and (given := hub_name(value)):  # whose path may have been relative
            return f"hf:{self.config['resolved'].get('checkpoint') or given}"
        if name in _NAME_CODE and names_code(str(value)) and not self._allow_imports:
            raise UsageError(
                f"The {name} of {self.folder} is {value!r}, and importing that runs its code. Give "
                f"it to load_run as {name}=, or allow_imports=True if you trust the folder."
            )
        return value

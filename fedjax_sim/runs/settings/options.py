"""The settings of a run that are not its Simulation's. Needs no JAX."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.schedules import at_round
from fedjax_sim.core.settings import check_count, check_number, setting
from fedjax_sim.core.training import MAX_STEPS, USUAL_RATE, Training
from fedjax_sim.data.config import parse_names

DIAGNOSTICS = ("class_accuracy", "forgetting", "sharpness", "disparity")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How long a simulation runs, where it starts, and what is evaluated and saved."""

    rounds: int = setting(100, "Rounds to train; 0 evaluates and saves the initial model.")
    init_from: str | os.PathLike[str] | Any = setting(
        None,
        "A run folder, a params.npz, or a PEFT adapter's folder or hf:NAME, whose model training "
        "starts from.",
    )
    eval_every: int = setting(10, "Rounds between evaluations; 0 evaluates only at the end.")
    eval_clients: int | None = setting(
        None, "Evaluate on a fixed sample of this many clients (default: on all)."
    )
    diagnostics: str | Sequence[str] | None = setting(
        None, f"More to measure at each evaluation, with commas: {', '.join(DIAGNOSTICS)}."
    )
    finetune_steps: int = setting(
        0, "Also score each client after this many steps on its own examples; 0 is off."
    )
    finetune_lr: float | None = setting(None, "The rate of those steps (default: client_lr).")
    finetune_batch_size: int | None = setting(None, "Their batch size (default: batch_size).")
    out: str | os.PathLike[str] | None = setting(
        None, "The run folder (default: a new one under runs/). The same command resumes it."
    )
    checkpoint_every: int | None = setting(
        None, "Rounds between checkpoints; 0 saves only at the end (default: about one a minute)."
    )
    keep_checkpoints: int = setting(2, "How many of the latest checkpoints are kept.")
    keep_best: str | None = setting(
        None, "Also keep the checkpoint with the best validation score, such as val_accuracy."
    )
    report: bool = setting(True, "Write report.html when the run has finished.")
    tensorboard: bool = setting(False, "Log every round for TensorBoard too.")
    data_seed: int = 0  # the data's own setting, which also draws the sample of eval_clients

    def __post_init__(self) -> None:
        for name in ("rounds", "eval_every", "checkpoint_every"):
            check_count(name, getattr(self, name))
        check_count("finetune_steps", self.finetune_steps, most=MAX_STEPS)
        check_count("keep_checkpoints", self.keep_checkpoints, least=1)
        check_count("eval_clients", self.eval_clients, least=1)
        check_count("finetune_batch_size", self.finetune_batch_size)
        check_number("finetune_lr", self.finetune_lr, positive=True)
        for name in ("finetune_lr", "finetune_batch_size"):
            if getattr(self, name) is not None and not self.finetune_steps:
                raise UsageError(f"{name} has no effect without finetune_steps.")
        for name in self.diagnostic_names:
            if name in ("conflicts", "divergence"):  # they see the updates, so they join the round
                raise UsageError(f"{name} is added to the algorithm: --algorithm=fedavg+{name}.")
            check_choice("diagnostic", name, DIAGNOSTICS)

    @property
    def diagnostic_names(self) -> list[str]:
        chosen = self.diagnostics
        return parse_names(chosen) if isinstance(chosen, str) else list(chosen or ())

    def finetuning(self, training: Training) -> Training | None:
        """How clients fine-tune in evaluation: as they train, but alike in every round."""
        if not self.finetune_steps:
            return None
        size = self.finetune_batch_size
        return replace(
            training,
            client_lr=self.finetune_lr or at_round(training.client_lr or USUAL_RATE, 0),
            batch_size=training.batch_size if size is None else size,
            local_steps=self.finetune_steps,
            local_epochs=None,
            lr_decay=None,
            lr_schedule=None,
            warmup_rounds=None,
        )

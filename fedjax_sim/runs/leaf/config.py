"""The settings of LEAF's main.py, with its presets. Needs no JAX."""

from dataclasses import dataclass
from typing import NamedTuple

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.core.training import Training

TIMES = ("small", "medium", "large")


class Preset(NamedTuple):
    models: dict[str, str]  # our name for each of LEAF's
    schedules: tuple[tuple[int, int], ...]  # (rounds, eval_every) for each of TIMES
    lr: float = 0.0003
    clip_norm: float | None = None


_LONG, _SHORT = ((30, 10), (100, 10), (400, 20)), ((6, 2), (8, 2), (20, 1))
PRESETS = {
    "sent140": Preset(
        {"stacked_lstm": "sent140_lstm", "bag_log_reg": "bag_logreg"}, ((10, 2), (16, 2), (24, 2))
    ),
    "femnist": Preset({"cnn": "leaf_cnn"}, _LONG),
    "shakespeare": Preset({"stacked_lstm": "leaf_lstm"}, _SHORT),
    "celeba": Preset({"cnn": "celeba_cnn"}, _LONG, lr=0.1),
    "synthetic": Preset({"log_reg": "leaf_logreg"}, _SHORT),
    "reddit": Preset({"stacked_lstm": "reddit_lstm"}, _SHORT, clip_norm=5.0),
}


@dataclass(frozen=True, kw_only=True)
class LeafConfig:
    """The flags of main.py. None takes the data set's preset."""

    dataset: str
    model: str
    time: str = "large"
    num_rounds: int | None = None
    eval_every: int | None = None
    clients_per_round: int = 2
    batch_size: int = 10
    num_epochs: int = 1
    minibatch: float | None = None
    lr: float | None = None
    seed: int = 0
    metrics_name: str = "metrics"
    metrics_dir: str = "metrics"
    use_val_set: bool = False

    def __post_init__(self) -> None:
        if ":" not in self.model:
            check_choice(f"-model of {self.dataset}", self.model, PRESETS[self.dataset].models)
        for name in ("num_rounds", "seed"):
            check_count(f"--{name.replace('_', '-')}", getattr(self, name))
        for name in ("eval_every", "clients_per_round", "batch_size", "num_epochs"):
            check_count(f"--{name.replace('_', '-')}", getattr(self, name), least=1)
        check_number("--minibatch", self.minibatch, positive=True)
        check_number("-lr", self.lr, positive=True)
        if self.minibatch is not None and self.num_epochs != 1:
            raise UsageError("Give --minibatch or --num-epochs, not both.")

    @property
    def model_name(self) -> str:
        """What `make_task` calls the model."""
        return PRESETS[self.dataset].models.get(self.model, self.model)

    @property
    def schedule(self) -> tuple[int, int]:
        """The rounds, and the rounds between evaluations."""
        rounds, every = PRESETS[self.dataset].schedules[TIMES.index(self.time)]
        return rounds if self.num_rounds is None else self.num_rounds, self.eval_every or every

    @property
    def training(self) -> Training:
        preset = PRESETS[self.dataset]
        return Training(
            client_lr=self.lr or preset.lr,
            batch_size=self.batch_size,
            local_epochs=self.num_epochs,
            clip_norm=preset.clip_norm,
        )

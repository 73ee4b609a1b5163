"""The training settings that all algorithms share, so that comparisons are fair."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.optimizer_rates import rates_of
from fedjax_sim.core.schedules import Schedule, at_round, check_schedule, factor
from fedjax_sim.core.settings import check_count, check_number, setting

TRACED = ("client_lr", "server_lr", "client_momentum", "weight_decay", "clip_norm")
MAX_EPOCHS, MAX_STEPS = 10**5, 10**7  # of one pass
USUAL_RATE = 0.05  # of SGD on the clients, unless the data calls for another
# The defaults of a method that is defined by plain gradient steps, whatever the task prefers.
BY_SGD = {"client_optimizer": "sgd"}


def scaled_rate(rate: float, factor: float) -> float:
    """A default rate under an algorithm's `rate_factor`, to two digits."""
    return rate if factor == 1 else float(f"{rate * factor:.2g}")


@dataclass(frozen=True, kw_only=True)
class Batches:
    """How a pass goes through a client's examples. The default is all of them as one batch.

    Each epoch is shuffled anew, for 128 epochs at least, and its short last batch is kept.

    Attributes:
        size: Examples in a batch; 0 is the whole epoch.
        epochs: The number of epochs.
        steps: A number of batches to take instead, over as many epochs as that needs.
        fraction: An epoch draws max(1, floor(fraction * n)) of the client's n examples.
    """

    size: int = 0
    epochs: int = 1
    steps: int | None = None
    fraction: float | None = None

    def __post_init__(self) -> None:
        check_count("The batch size", self.size)
        check_count("epochs", self.epochs, most=MAX_EPOCHS)
        check_count("steps", self.steps, most=MAX_STEPS)
        check_number("fraction", self.fraction, most=1, positive=True)


class PoissonBatches(Batches):
    """As many batches, each of which takes every example with the chance size / n, in secret.

    A batch may then be empty, or larger than `size`.
    """


@dataclass(frozen=True, kw_only=True)
class Training:
    """Local training and the server's step. An option that is None is off.

    The clients' optimizer, if None, is the algorithm's default, or else the task's, or else SGD. A
    rate that is None is likewise theirs, or else the optimizer's. That of SGD on the clients
    follows from the data, so a Simulation sets it.

    A rate may be a function of the round, such as an optax schedule. An optimizer is the name of
    one in optax, or a function from the learning rate to an optax optimizer. `augment` may be a
    function of (key, x). `fedjax-sim train --help` explains each field.
    """

    client_lr: float | Schedule | None = setting(
        None, "The clients' learning rate. An optimizer other than sgd has a default of its own."
    )
    batch_size: int = setting(10, "Examples in a batch; 0 is the client's whole set.")
    local_epochs: int | None = setting(None, "Passes over a client's data in a round (1).")
    local_steps: int | None = setting(None, "Batches in a round, instead of local_epochs.")
    client_optimizer: str | Callable[..., Any] | None = setting(
        None, "An optax optimizer's name (sgd, or adam for LoRA and pretrained models)."
    )
    client_momentum: float | None = setting(None, "SGD momentum, restarted in every round.")
    weight_decay: float | None = setting(None, "Adds this times the weights to each gradient.")
    clip_norm: float | None = setting(None, "Clips each batch's gradient to this global norm.")
    lr_decay: float | None = setting(None, "Multiplies client_lr by this after every round.")
    lr_schedule: str | None = setting(
        None, "A factor on client_lr: cosine, step:EVERY:FACTOR or multistep:ROUND,ROUND:FACTOR."
    )
    warmup_rounds: int | None = setting(None, "Rounds over which client_lr rises linearly.")
    augment: str | Callable[..., Any] | None = setting(
        None, "Augmentations of training images, from crop, flip and cutout, as crop,flip."
    )
    compute_dtype: str = setting(
        "float32", "float32, or bfloat16 for the products and convolutions of local training."
    )
    server_lr: float | Schedule | None = setting(
        None, "The server's learning rate (1, unless the algorithm or the optimizer has its own)."
    )
    server_lr_schedule: str | None = setting(None, "As lr_schedule, for server_lr.")
    server_warmup_rounds: int | None = setting(None, "As warmup_rounds, for server_lr.")
    server_optimizer: str | Callable[..., Any] = setting("sgd", "An optax optimizer's name.")

    def __post_init__(self) -> None:
        for name in ("client_lr", "clip_norm"):
            check_number(name, getattr(self, name), positive=True)
        for name in ("server_lr", "weight_decay"):
            check_number(name, getattr(self, name))
        check_number("client_momentum", self.client_momentum, most=1)
        check_number("lr_decay", self.lr_decay, most=1, positive=True)
        check_count("batch_size", self.batch_size)
        check_count("local_epochs", self.local_epochs, least=1, most=MAX_EPOCHS)
        check_count("local_steps", self.local_steps, least=1, most=MAX_STEPS)
        for side in ("", "server_"):
            schedule, warmup = f"{side}lr_schedule", f"{side}warmup_rounds"
            check_count(warmup, getattr(self, warmup))
            check_schedule(schedule, getattr(self, schedule), getattr(self, warmup))
        check_choice("compute_dtype", self.compute_dtype, ("float32", "bfloat16"))
        for name in ("client_optimizer", "server_optimizer"):
            wanted = "a name, or a function of the rate, such as optax.adam itself"
            check_kind(name, getattr(self, name) or "sgd", str | Callable, wanted)
        if self.local_epochs and self.local_steps:
            raise UsageError("Give local_epochs or local_steps, not both.")
        if self.client_momentum and self.client_optimizer not in (None, "sgd"):
            raise UsageError("client_momentum goes only with the client optimizer 'sgd'.")

    @property
    def batches(self) -> Batches:
        return Batches(size=self.batch_size, epochs=self.local_epochs or 1, steps=self.local_steps)

    def with_defaults(
        self, defaults: Mapping[str, Any], of_task: Mapping[str, Any] | None = None
    ) -> "Training":
        """These settings, with defaults for those not set.

        An algorithm's `defaults` come first, then those `of_task`, and last the optimizers' rates.
        """
        chosen = {"client_optimizer": "sgd", **(of_task or {})}
        preferred, rate = chosen["client_optimizer"], chosen.pop("client_lr", None)
        if "client_lr" in defaults or "client_momentum" in defaults:
            chosen["client_optimizer"] = "sgd"  # for which those are meant
        chosen |= defaults
        if self.client_momentum:
            chosen["client_optimizer"] = "sgd"
        if self.client_lr is None:
            rates = rates_of(self.client_optimizer or chosen["client_optimizer"])
            suits = rate is not None and rates == rates_of(preferred)
            chosen.setdefault("client_lr", rate if suits else rates.client_lr)
        if self.server_lr is None:
            chosen.setdefault("server_lr", rates_of(self.server_optimizer).server_lr)
        return replace(self, **{k: v for k, v in chosen.items() if getattr(self, k) is None})

    def factors(self, round: int) -> dict[str, float]:
        """The factor that decay, warm-up and a named schedule put on each rate in a round."""
        decay = 1.0 if self.lr_decay is None else self.lr_decay**round
        return {
            "client_lr": decay * factor(self.lr_schedule, self.warmup_rounds, round),
            "server_lr": factor(self.server_lr_schedule, self.server_warmup_rounds, round),
        }

    def hparams(self, round: int) -> dict[str, float]:
        """The numeric settings that are on, as they stand in a round, counted from 0.

        "lr_factor" is the factor that is in "client_lr" already, for hooks with rates of their own.
        """
        filled = self.with_defaults({}) if None in (self.client_lr, self.server_lr) else self
        given = {name: getattr(filled, name) for name in TRACED}
        given["client_lr"] = filled.client_lr or USUAL_RATE
        factors = self.factors(round)
        values = {
            name: at_round(value, round) * factors.get(name, 1.0)
            for name, value in given.items()
            if value is not None
        }
        return values | {"lr_factor": factors["client_lr"]}

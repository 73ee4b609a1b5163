"""The named data sets, each with its reader and its default settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice


@dataclass(frozen=True)
class Dataset:
    """One entry of the catalog.

    Attributes:
        reader: "module:function" in `fedjax_sim.data`, from a path and a DataConfig to a Pool.
            The function is imported on use, so that `--help` loads no file format's library.
        settings: The data set's defaults for the fields of DataConfig.
        small: What `size="small"` changes in `settings`, following LEAF's READMEs.
        variants: What each value of `variant` changes in `settings`.
        pooled: Whether the data set's files normally name no clients.
        tokens: The default `sequence_length` with a checkpoint's tokenizer.
        model, task, client_lr, clip_norm, batch_size, clients_per_round, rounds: The data set's
            defaults for training. A `client_lr` of None follows from the training rows.
    """

    reader: str
    model: str
    task: str = "multiclass"
    client_lr: float | None = 0.05
    clip_norm: float | None = None
    batch_size: int = 10
    clients_per_round: int = 10
    rounds: int = 100
    settings: Mapping[str, Any] = field(default_factory=dict)
    small: Mapping[str, Any] | None = None
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    pooled: bool = False
    tokens: int | None = None


_PIXELS = {"pixel_scale": "unit"}

DATASETS = {
    "synthetic": Dataset(
        "sets.synthetic:read",
        "logreg",
        client_lr=0.1,
        batch_size=5,
        settings={"split": "0.6,0.2,0.2"},
        small={},  # LEAF has one size of it
    ),
    "femnist": Dataset(
        "sets.images:read_femnist",
        "leaf_cnn",
        settings={"split": "0.9,0.1", "pixel_scale": "inverted", "num_classes": 62},
        small={"sample_fraction": 0.05},
    ),
    "shakespeare": Dataset(
        "sets.shakespeare:read",
        "leaf_lstm",
        client_lr=0.8,
        rounds=20,
        settings={"split": "0.9,0.1", "split_by": "order", "sequence_length": 80},
        small={"sample_fraction": 0.2},
        tokens=64,
    ),
    "sent140": Dataset(
        "sets.sent140:read",
        "bag_logreg",
        client_lr=1.0,
        batch_size=0,
        clients_per_round=100,
        rounds=200,
        # Most users wrote one tweet, and a split within users would drop them.
        settings={"split": "0.9,0.1", "split_by": "client", "sequence_length": 25},
        small={"sample_fraction": 0.05, "min_samples": 3},
        tokens=64,
    ),
    "celeba": Dataset(
        "sets.celeba:read",
        "celeba_cnn",
        client_lr=0.005,
        batch_size=5,
        settings={"split": "0.9,0.1", "min_samples": 5, "num_classes": 2, **_PIXELS},
        small={"sample_fraction": 0.05},
    ),
    "reddit": Dataset(
        "sets.reddit:read",
        "reddit_lstm",
        task="next_token",
        client_lr=5.65,
        clip_norm=5.0,
        batch_size=5,
        settings={"split": "0.6,0.2,0.2", "split_by": "order", "sequence_length": 10},
        small={},  # its reader keeps as many users as LEAF's subsample has
        tokens=32,
    ),
    "mnist": Dataset("sets.images:read_mnist", "mlp", settings=_PIXELS, pooled=True),
    "fashion_mnist": Dataset(
        "sets.images:read_fashion_mnist", "mlp", settings=_PIXELS, pooled=True
    ),
    "cifar10": Dataset(
        "sets.images:read_cifar", "fedavg_cnn", batch_size=50, settings=_PIXELS, pooled=True
    ),
    "cifar100": Dataset(
        "sets.images:read_cifar", "fedavg_cnn", batch_size=50, settings=_PIXELS, pooled=True
    ),
    "adult": Dataset(
        "sets.adult:read",
        "logreg",
        task="binary",
        client_lr=0.1,
        batch_size=64,
        rounds=20,
        settings={"standardize": True},
    ),
    "heart": Dataset(
        "sets.heart:read",
        "logreg",
        task="binary",
        batch_size=4,
        clients_per_round=4,
        rounds=15,
        settings={"standardize": True, "impute": "median"},
        # Their reader does both.
        variants={
            name: {"standardize": False, "impute": None} for name in ("flamby", "flamby_pooled")
        },
    ),
    "spoken_digits": Dataset(
        "sets.spoken_digits:read",
        "audio_cnn",
        clients_per_round=6,
        rounds=30,
        settings={"sample_rate": 8000, "clip_seconds": 1.0},
    ),
    "custom": Dataset("readers.formats:read_any", "logreg", client_lr=None),
}
_TFDS = Dataset("readers.tfds:read", "mlp", settings=_PIXELS, pooled=True)


def lookup(dataset: str) -> Dataset:
    """Returns the entry for a value of `--dataset`, or refuses an unknown name."""
    if dataset == "tfds:":
        raise UsageError("--dataset=tfds: needs a name, as in tfds:mnist.")
    if dataset.startswith("tfds:"):
        return _TFDS
    check_choice("data set", dataset, [*DATASETS, "tfds:NAME"])
    return DATASETS[dataset]


def training_defaults(dataset: str) -> Mapping[str, Any]:
    """A data set's defaults for training, by the names of their flags."""
    entry = lookup(dataset)
    names = ("model", "task", "client_lr", "clip_norm", "batch_size", "clients_per_round", "rounds")
    return {name: getattr(entry, name) for name in names}

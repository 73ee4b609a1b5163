"""DataConfig: every setting that decides what data a run sees. Each field is also a flag."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, get_args

from fedjax_sim.core.errors import UsageError, check_choice, check_kind
from fedjax_sim.core.settings import check_count, check_number, setting
from fedjax_sim.data import catalog
from fedjax_sim.data.checks import check_test_set_name
from fedjax_sim.data.columns import MAX_CLASSES
from fedjax_sim.data.features import Feature, column_key

TASKS = ("multiclass", "binary", "multilabel", "regression", "next_token")
PIXEL_SCALES: dict[str, tuple[Any, Any]] = {
    "unit": (1 / 255, 0.0),
    "inverted": (-1 / 255, 1.0),
    "signed": (2 / 255, -1.0),
    "raw": (1.0, 0.0),
    "none": (None, None),
}
# Each partition with the name of its argument, if it takes one.
PARTITIONS = {
    "natural": None,
    "iid": None,
    "dirichlet": "ALPHA",
    "dirichlet_capped": "ALPHA",
    "dirichlet_client": "ALPHA",
    "shards": "K",
    "classes": "K",
    "quantity": "ALPHA",
    "file": "PATH",
}
TABLE_SETTINGS = (
    *("client_column", "label_column", "group_column", "sensitive_column"),
    *("columns", "drop_columns", "categorical_columns", "decimal"),
    *("column_names", "sheets", "image_size", "text_column", "response_column", "audio_column"),
)
AUDIO_SETTINGS = ("sample_rate", "clip_seconds", "mel_bands")
_OF_NUMBERS = ("standardize", "whiten", "impute", "pixel_scale")
# Each setting with those that would have no effect beside it.
_EXCLUDED = {
    "tokenizer": ("vocabulary", "vocab_size", "image_processor", *_OF_NUMBERS),
    "text_column": ("columns", "image_processor", *_OF_NUMBERS),
    "response_column": ("label_column", "columns"),
    "audio_column": ("columns", "text_column", "response_column", "tokenizer", "image_processor"),
    "image_processor": ("standardize", "whiten", "pixel_scale"),
}
# The least and greatest value of each whole-numbered setting.
_RANGES = {
    "min_samples": (0, 2**62),
    "num_clients": (1, 10_000_000),
    "num_classes": (2, MAX_CLASSES),
    "padding_id": (-1, 1_000_000),
    "unknown_id": (-1, 1_000_000),
    "split_gap": (0, 2**31),
    "data_seed": (0, 2**63 - 1),
    "vocab_size": (3, 10_000_000),
    "sequence_length": (1, 8_192),
    "sample_rate": (4_000, 96_000),
    "mel_bands": (8, 128),
    "num_features": (1, 100_000),
    "num_clusters": (1, 1_000),
    "latent_size": (1, 1_000),
    "generator_seed": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class DataConfig:
    """What to load and how to arrange it. A setting left at None takes the data set's default."""

    dataset: str = setting("synthetic", f"One of {', '.join(catalog.DATASETS)}, or tfds:NAME.")
    data: str | None = setting(
        None, "A local file or folder. Without it the data set is generated or downloaded."
    )
    other_files: str | None = setting(
        None, "Further data in that folder, as in subfolders: refuse (the default), read or skip."
    )
    size: str = setting("full", "full, or small for LEAF's small version of one of its data sets.")
    variant: str | None = setting(
        None,
        "For synthetic: leaf, paper, fedprox:A,B or fedprox:iid. For adult: full or fcfl. For "
        "heart: full, flamby or flamby_pooled.",
    )
    task: str | None = setting(None, "multiclass, binary, multilabel, regression or next_token.")
    num_classes: int | None = setting(None, "The number of classes, if not the largest label + 1.")
    positive_label: str | None = setting(
        None, "A binary task's positive class (default: 1, true or yes, or else the rarer)."
    )
    padding_id: int | None = setting(
        None, "The token id that pads sequences, or -1 for none (default: found in the data)."
    )
    unknown_id: int | None = setting(
        None, "The id of unknown words, whose prediction is always wrong (default: none)."
    )

    column_names: str | None = setting(
        None, "The columns of a table without a header, with commas."
    )
    sheets: str | None = setting(
        None, "The sheets of a workbook, with commas (default: those with the expected columns)."
    )
    client_column: str | None = setting(None, "The column that names the client (default: client).")
    label_column: str | None = setting(
        None, "The column to predict, or several with commas (default: y)."
    )
    group_column: str | None = setting(None, "A column to group results by.")
    sensitive_column: str | None = setting(None, "The column of a sensitive attribute.")
    columns: str | None = setting(None, "The feature columns, with commas (default: all others).")
    drop_columns: str | None = setting(None, "Columns to leave out of the features.")
    id_columns: str | None = setting(
        None, "Columns of ids, which are no features, or none (default: those named like ids)."
    )
    categorical_columns: str | None = setting(
        None, "Columns to one-hot encode, beside those that hold no numbers at all."
    )
    impute: str | None = setting(None, "Fill in missing features: mean, median or zero.")
    standardize: bool | None = setting(
        None, "Give features mean 0 and deviation 1 in training (default: on for a table)."
    )
    whiten: bool | None = setting(
        None, "Also decorrelate the features (default: on for a standardized regression)."
    )
    standardize_targets: bool | None = setting(
        None, "Train a regression on standardized targets, and report in their units (default: on)."
    )
    decimal: str | None = setting(None, "The decimal mark in a CSV file: point or comma.")
    encoding: str | None = setting(
        None, "A CSV file's encoding (default: utf-8; sent140: latin-1)."
    )
    literal_cells: bool | None = setting(
        None,
        "Take a table's text as it stands: - and #REF! as categories, 1 and 1.0 as two ids, a row "
        "named Total as an example, and dates as unordered (default: off).",
    )
    image_size: str | None = setting(None, "Scale picture files to SIDE or HEIGHT,WIDTH pixels.")
    image_processor: str | None = setting(
        None,
        "hf:NAME or a checkpoint's folder, whose preprocessor_config.json resizes and scales "
        "pictures (default: that of an hf: model).",
    )
    channels_first: bool | None = setting(
        None, "Whether arrays are [channels, height, width] (default: if they have 1 or 3 there)."
    )
    pixel_scale: str | None = setting(
        None,
        "How a byte k reaches the model: unit (k/255), inverted (1 - k/255), signed (2k/255 - 1), "
        "raw (k as a float) or none (k as an integer, such as a token id).",
    )

    sample_fraction: float | None = setting(None, "Keep this share of the clients, each one whole.")
    min_samples: int | None = setting(None, "Keep clients with at least this many examples.")
    partition: str | None = setting(
        None,
        "How examples are assigned to clients: "
        + ", ".join(f"{name}:{arg}" if arg else name for name, arg in PARTITIONS.items())
        + ".",
    )
    num_clients: int | None = setting(None, "The number of clients to partition into or generate.")
    split: str | None = setting(None, "Fractions for train,test or train,val,test; 1 for no split.")
    split_by: str | None = setting(None, "example, client, order, group, or the name of a column.")
    stratify: bool = setting(False, "Keep each client's label mix in a split by example.")
    split_gap: int | None = setting(
        None, "Examples left out between the parts of a split in order."
    )
    split_duplicates: bool | None = setting(
        None, "Let the copies of one picture fall on both sides of a split (default: off)."
    )
    data_seed: int = setting(0, "Draws the sample of clients, the partition and the split.")

    test_sets: str | None = setting(
        None,
        "Further test sets as NAME:PATH, with commas. Each is read like the training data, and "
        "scored as NAME_test_accuracy and so on.",
    )

    text_column: str | None = setting(
        None, "A table's column of raw text, or several. Without a label, its tokens are predicted."
    )
    response_column: str | None = setting(
        None, "The column of responses to the prompts in --text_column. Only they are predicted."
    )
    tokenizer: str | None = setting(
        None,
        "hf:NAME, a checkpoint's folder or a tokenizer.json (default: that of an hf: model, or "
        "else words or characters).",
    )
    vocabulary: str | None = setting(
        None, "A text file with a word at the start of each line (default: built from training)."
    )
    vocab_size: int | None = setting(None, "The most token ids, with padding and unknown.")
    sequence_length: int | None = setting(None, "The number of tokens in an example of text.")

    audio_column: str | None = setting(None, "A table's column of WAV files, or of their paths.")
    sample_rate: int | None = setting(
        None, "Resample recordings to this rate (default: the files' lowest, at most 16000)."
    )
    clip_seconds: float | None = setting(
        None, "The length of an example of audio (default: the longest recording's, at most 10)."
    )
    mel_bands: int | None = setting(None, "The bands of a recording's log-mel features (40).")

    num_features: int | None = setting(None, "Synthetic data: the number of features.")
    num_clusters: int | None = setting(None, "Synthetic data: the number of clusters of clients.")
    latent_size: int | None = setting(None, "Synthetic data in the paper's form: the latent size.")
    generator_seed: int | None = setting(None, "Synthetic data: replaces the published seed.")

    download_from: str | None = setting(
        None, "The one source to download a data set from, such as tff for femnist."
    )
    cache: bool = setting(True, "Keep prepared data in the cache folder, and reuse it.")

    def __post_init__(self) -> None:
        for field in fields(DataConfig):
            self._check_type(field.name, get_args(field.type) or (field.type,))
        catalog.lookup(self.dataset)
        for name, choices in {
            "size": ("full", "small"),
            "other_files": ("refuse", "read", "skip"),
            "task": TASKS,
            "impute": ("mean", "median", "zero"),
            "decimal": ("point", "comma"),
            "pixel_scale": PIXEL_SCALES,
        }.items():
            if getattr(self, name) is not None:
                check_choice(f"--{name}", getattr(self, name), choices)
        for name, (least, most) in _RANGES.items():
            check_count(f"--{name}", getattr(self, name), least, most)
        check_number("--sample_fraction", self.sample_fraction, most=1, positive=True)
        check_number("--clip_seconds", self.clip_seconds, most=600, positive=True)
        try:
            "text".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding={self.encoding} is not a text encoding.") from None
        if self.split is not None:
            parse_split(self.split)
        if self.partition is not None:
            parse_partition(self.partition)
        parse_test_sets(self.test_sets)
        parse_image_size(self.image_size)
        keys = [column_key(name.strip()) for name in (self.column_names or "name").split(",")]
        if "" in keys or len(set(keys)) < len(keys):
            raise UsageError("--column_names must give each column a name of its own.")
        for name, others in _EXCLUDED.items():
            given = [other for other in others if getattr(self, other)]
            if getattr(self, name) and given:
                raise UsageError(f"--{given[0]} cannot be combined with --{name}.")

    @property
    def reads_text(self) -> bool:
        """Whether the source is a user's table of raw text."""
        asked = self.text_column or self.response_column or self.tokenizer
        return self.dataset == "custom" and bool(asked)

    @property
    def reads_raw_column(self) -> bool:
        """Whether the inputs are a table's text or recordings, and its other columns are none."""
        return self.reads_text or self.audio_column is not None

    def _check_type(self, name: str, types: tuple[Any, ...]) -> None:
        """Converts paths, lists and NumPy scalars to JSON's types, and refuses other types."""
        value = getattr(self, name)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, Mapping) and name == "test_sets":
            for path in value.values():
                wanted = "a path; FederatedData.with_test_set takes arrays"
                check_kind("Each of test_sets", path, str | os.PathLike, wanted)
            value = ",".join(f"{key}:{path}" for key, path in value.items()) or None
        elif isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        elif hasattr(value, "item") and not getattr(value, "ndim", 0):
            value = value.item()
        if name in ("positive_label", "image_size") and isinstance(value, int | float):
            value = f"{value:g}"
        if type(value) is int and float in types:
            value = float(value)
        if type(value) not in types:
            raise UsageError(f"--{name} must be of type {types[0].__name__}, not {value!r:.60}.")
        if value == "":
            raise UsageError(f"--{name} is empty.")
        object.__setattr__(self, name, value)


@dataclass(frozen=True)
class NewDataConfig(DataConfig):
    """The settings for reading new data for a trained model.

    Only the columns of the features, the label and a sensitive attribute must be there.

    Attributes:
        features: The columns that the training data was encoded from, if it was a table.
        usual_decimal: The training data's decimal mark, which holds unless a file shows another.
    """

    features: tuple[Feature, ...] | None = None
    usual_decimal: str | None = None


def parse_test_sets(text: str | None) -> dict[str, str]:
    """Parses the value of `--test_sets` into the path of each name."""
    paths: dict[str, str] = {}
    # A comma belongs to a path unless NAME: follows it.
    for entry in re.split(r",(?=[^,:/\\]*:)", text) if text else ():
        name, _, path = (part.strip() for part in entry.partition(":"))
        if not path:
            raise UsageError(f"--test_sets takes NAME:PATH, as in night:night.csv, not {entry!r}.")
        check_test_set_name(name)
        if name in paths:
            raise UsageError(f"--test_sets has the name {name!r} twice.")
        paths[name] = path
    return paths


def parse_image_size(text: str | None) -> tuple[int, int] | None:
    """Parses the value of `--image_size` into a height and a width."""
    if text is None:
        return None
    sides = re.fullmatch(r"([1-9]\d{0,3})(?:[,x] ?([1-9]\d{0,3}))?", text)
    if sides is None:
        raise UsageError(f"--image_size takes SIDE or HEIGHT,WIDTH, from 1 to 9999, not {text!r}.")
    return int(sides[1]), int(sides[2] or sides[1])


def parse_split(text: str) -> tuple[float, ...]:
    """Parses the value of `--split` into one to three fractions."""
    try:
        fractions = tuple(float(part) for part in text.split(","))
    except ValueError:
        fractions = ()
    if not (
        1 <= len(fractions) <= 3
        and min(fractions) > 0
        and math.isclose(sum(fractions), 1, abs_tol=1e-6)
    ):
        raise UsageError(
            "--split takes up to three positive fractions that sum to 1, such as 0.9,0.1 or "
            f"0.6,0.2,0.2, not {text!r}."
        )
    return fractions


def parse_partition(text: str) -> tuple[str, Any]:
    """Parses the value of `--partition` into a name and its argument, which may be None."""
    name, _, argument = text.partition(":")
    check_choice("--partition", name, PARTITIONS)
    kind = PARTITIONS[name]
    if kind is None and not argument:
        return name, None
    if kind == "PATH" and argument:
        return name, argument
    if kind in ("K", "ALPHA"):
        try:
            number = int(argument) if kind == "K" else float(argument)
        except ValueError:
            number = 0
        if 0 < number < 1e12:
            return name, number
    needs = {
        None: "takes no argument",
        "PATH": "needs a saved partition, as in file:clients.json",
        "K": f"needs a positive whole number, as in {name}:2",
        "ALPHA": f"needs a positive number, as in {name}:0.5",
    }
    raise UsageError(f"--partition={text}: {name} {needs[kind]}.")


def parse_names(text: str | None) -> list[str]:
    """Parses a comma-separated list of names. None gives an empty list."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]

"""Preprocessing: what was fitted on the training rows, in a form that JSON can hold."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Feature:
    """How one column of a table becomes part of `x`.

    A column with `categories` is one-hot, and all zeros where its value is missing or new. Any
    other is a number: `(value - mean) / std`, with `fill` in place of a missing value.
    """

    column: str
    categories: tuple[str, ...] | None = None
    fill: float | None = None
    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True)
class Preprocessing:
    """All that is needed to turn further raw rows into examples, and outputs into names.

    Attributes:
        label_names: The name of each class.
        group_names: The name of each value of the field "group".
        sensitive_names: The name of each value of the field "sensitive".
        features: The columns of a table that make up `x`, in order.
        fill: What replaces a missing value in each column of `x`, where that was an array.
        tokenizer: How text is cut up: "characters", "tweet" or "comment".
        vocabulary: The token of each id.
        sequence_length: The number of tokens in an example.
        scale, shift: The model's input is `x * scale + shift`. Each has one value, or one for
            each index of the last axis.
    """

    version: int = FORMAT_VERSION
    label_names: tuple[str, ...] | None = None
    group_names: tuple[str, ...] | None = None
    sensitive_names: tuple[str, ...] | None = None
    features: tuple[Feature, ...] | None = None
    fill: tuple[float, ...] | None = None
    tokenizer: str | None = None
    vocabulary: tuple[str, ...] | None = None
    sequence_length: int | None = None
    scale: tuple[float, ...] | None = None
    shift: tuple[float, ...] | None = None

    def to_dict(self) -> dict[str, Any]:
        """A dictionary for `json.dump`."""
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Preprocessing":
        """The inverse of `to_dict`, also after a trip through JSON."""
        if saved.get("version") != FORMAT_VERSION:
            raise UsageError(
                f"This preprocessing has format version {saved.get('version')}, and this release "
                f"reads version {FORMAT_VERSION}."
            )
        values = _with_tuples(saved)
        if values.get("features") is not None:
            values["features"] = tuple(Feature(**_with_tuples(one)) for one in values["features"])
        return cls(**values)

    def apply(self, raw: Any) -> np.ndarray:
        """The model's inputs for further raw rows, scaled and ready.

        Args:
            raw: For a table, a CSV or Parquet file or `{column: values}`. For text, a list of
                strings. Otherwise an array shaped like the `x` that was read.
        """
        from fedjax_sim.data.applying import apply

        return apply(self, raw)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A name for each column of `x`, such as "age" or "ward=B", where it came from a table."""
        names: list[str] = []
        for feature in self.features or ():
            if feature.categories is None:
                names.append(feature.column)
            else:
                names += [f"{feature.column}={value}" for value in feature.categories]
        return tuple(names)


def _with_tuples(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in saved.items()}

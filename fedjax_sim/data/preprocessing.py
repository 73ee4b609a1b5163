"""Preprocessing: what was fitted on the training rows, in a form that JSON can hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import tokens
from fedjax_sim.data.columns import as_numbers
from fedjax_sim.data.features import Feature

FORMAT_VERSION = 1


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
            values["features"] = tuple(
                Feature(**_with_tuples(feature)) for feature in values["features"]
            )
        return cls(**values)

    def apply(self, raw: Any) -> np.ndarray:
        """Converts further raw rows into the model's inputs, scaling included.

        Args:
            raw: For a table, a CSV or Parquet file or `{column: values}`. For text, a list of
                strings. Otherwise an array shaped like the `x` that was read.
        """
        if self.tokenizer is not None:
            return self._encode_texts([raw] if isinstance(raw, str) else raw)
        if self.features:
            from fedjax_sim.data.tables.features import encode_rows  # pyarrow is slow to import

            x = encode_rows(raw, self.features)
        else:
            x = as_numbers(raw, "x")
        if x.ndim == 1 or (x.dtype == np.uint8 and x.ndim == 3):
            x = x[..., None]
        x = self.fill_missing(x)
        if self.scale is not None and self.shift is not None:
            scale, shift = np.array([self.scale, self.shift], np.float32)
            x = x.astype(np.float32) * scale + shift
        return x

    def fill_missing(self, x: np.ndarray) -> np.ndarray:
        """Replaces each NaN in an array of inputs by its column's `fill`, if there is one."""
        if self.fill is None or math.prod(x.shape[1:]) != len(self.fill):
            return x  # the caller refuses a wrong shape, and says which is right
        return np.where(np.isnan(x), np.array(self.fill, np.float32).reshape(x.shape[1:]), x)

    def _encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """One row for each text: its end where the next token is predicted, else its start."""
        length = self.sequence_length
        assert length is not None and self.vocabulary is not None
        if self.tokenizer == "characters":
            ends = "".join(text[-length:].rjust(length) for text in texts)
            return tokens.character_ids(ends).reshape(-1, length)
        if self.tokenizer == "tweet":
            words = [tokens.tweet_words(text) for text in texts]
        else:
            words = [[tokens.BOS, *tokens.comment_words(text)][-length:] for text in texts]
        return tokens.word_ids(tokens.code_words(words, length), self.vocabulary)

    @property
    def keeps_columns(self) -> bool:
        """Whether no column of a table is one-hot encoded, imputed or standardized."""
        return all(feature == Feature(feature.column) for feature in self.features or ())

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

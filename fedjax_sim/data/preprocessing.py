"""Preprocessing: what was fitted on the training rows, in a form that JSON can hold."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import subwords, texts, tokens
from fedjax_sim.data.columns import Categorical, as_numbers
from fedjax_sim.data.config import PIXEL_SCALES
from fedjax_sim.data.features import Feature
from fedjax_sim.data.log_mel import LogMel
from fedjax_sim.data.resizing import Resizing

FORMAT_VERSION = 2
_TEXT_FILE = re.compile(r"(?i)\.(txt|csv|tsv|jsonl?|ndjson|parquet|xlsx)(\.(gz|bz2|xz))?$")


@dataclass(frozen=True)
class Preprocessing:
    """All that is needed to turn further raw rows into examples, and outputs into names.

    Attributes:
        label_names: The name of each class.
        group_names: The name of each value of the field "group".
        sensitive_names: The name of each value of the field "sensitive".
        features: The columns of a table that make up `x`, in order.
        fill: What replaces a missing value in each column of `x`, where that was an array.
        tokenizer: How text is cut up: "characters", "tweet", "comment", "words", or "subword" for a
            checkpoint's tokenizer.
        vocabulary: The token of each id.
        sequence_length: The number of tokens in an example.
        scale, shift: The model's input is `x * scale + shift`. Each has one value, or one for
            each index of the last axis. Where `scale` is a matrix, it is `x @ scale + shift`.
        scaling_chosen: False for arrays in memory and rows of integers, whose default scaling
            depends on the model.
        target_mean, target_std: A regression predicts `target_mean + target_std * outputs`.
        positive_label: The name of the positive one of two classes, once that is chosen.
        padding_id, unknown_id: Those token ids, once they are chosen. -1 stands for none.
        decimal, encoding: The decimal mark and the text encoding of the training files.
        layouts: The columns that a table without a header may have, if training's had none.
        image_size: The height and width to which picture files are scaled, if any.
        channels_first: Whether the training pictures came as [channels, height, width].
        numbered_labels: Whether the labels were whole numbers, which `label_names` spells.
        tokenizer_json, end_id: A checkpoint's whole tokenizer, and its token that ends a text.
        next_token: Whether "words" or "subword" tokens are predicted, and not a text's label.
        text_columns, response_column: The columns of a table of raw text.
        resizing: How a checkpoint wants pictures resized.
        stored_resized: Whether that was done as they were read, and not to each batch.
        log_mel: How recordings become features.
        audio_column: The column of a table of recordings.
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
    scale: tuple[Any, ...] | None = None
    shift: tuple[float, ...] | None = None
    scaling_chosen: bool = False
    target_mean: tuple[float, ...] | None = None
    target_std: tuple[float, ...] | None = None
    positive_label: str | None = None
    padding_id: int | None = None
    unknown_id: int | None = None
    decimal: str | None = None
    encoding: str | None = None
    layouts: tuple[tuple[str, ...], ...] | None = None
    image_size: tuple[int, int] | None = None
    channels_first: bool = False
    numbered_labels: bool = False
    tokenizer_json: str | None = field(default=None, repr=False)
    end_id: int | None = None
    next_token: bool = False
    text_columns: tuple[str, ...] | None = None
    response_column: str | None = None
    resizing: Resizing | None = None
    stored_resized: bool = False
    log_mel: LogMel | None = None
    audio_column: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """A dictionary for `json.dump`."""
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Preprocessing":
        """The inverse of `to_dict`, also after a trip through JSON."""
        if saved.get("version") not in range(1, FORMAT_VERSION + 1):
            raise UsageError(
                f"This preprocessing has format version {saved.get('version')}, and this release "
                f"reads versions up to {FORMAT_VERSION}."
            )
        values = {"scaling_chosen": True, **_with_tuples(saved), "version": FORMAT_VERSION}
        if values.get("features") is not None:
            values["features"] = tuple(
                Feature(**_with_tuples(feature)) for feature in values["features"]
            )
        if values.get("resizing") is not None:
            values["resizing"] = Resizing(**_with_tuples(values["resizing"]))
        if values.get("log_mel") is not None:
            values["log_mel"] = LogMel(**values["log_mel"])
        return cls(**values)

    def with_scaling(self, scale: Any, shift: Any) -> "Preprocessing":
        """A copy with this `scale` and `shift`, each a number or an array. None is no scaling."""
        if scale is None:
            return replace(self, scale=None, shift=None)
        scale, shift = np.atleast_1d(np.asarray(scale, float), np.asarray(shift, float))
        if scale.ndim == 1:
            scale, shift = np.broadcast_arrays(scale, shift)
        return replace(self, **_with_tuples({"scale": scale.tolist(), "shift": shift.tolist()}))

    def apply(self, raw: Any) -> np.ndarray:
        """Converts further raw rows into the model's inputs, scaling included.

        Args:
            raw: For a table, its file or `{column: values}`. For text, also a list of
                strings, or a .txt file with one on each line. For recordings, also a WAV file, a
                folder or a list of those. Otherwise an array shaped like the `x` that was read.
        """
        if self.tokenizer is not None:
            return self._encode_texts(self._texts_in(raw))
        if self.features:
            from fedjax_sim.data.tables.features import encode_rows  # pyarrow is slow to import

            x = encode_rows(raw, self.features, self.decimal, self.encoding, self.layouts)
        elif self.log_mel is not None:
            x = self._encode_recordings(raw, self.log_mel)
        else:
            x = self.with_channels_last(as_numbers(raw, "x"))
        if x.ndim == 1 or (x.dtype == np.uint8 and x.ndim == 3):
            x = x[..., None]
        x = self.fill_missing(x)
        if self.resizing is not None:
            x = x[..., None] if x.ndim == 3 else x
            if x.ndim != 4:
                raise UsageError(
                    f"Expected pictures as [rows, height, width, channels]: {x.shape}."
                )
            x = self.resizing.apply(x)
        if self.scale is not None and self.shift is not None:
            scale, shift = np.array(self.scale, np.float32), np.array(self.shift, np.float32)
            is_grey = x.ndim == 4 and (x.shape[-1], len(shift)) == (1, 3)
            if len(shift) not in (1, x.shape[-1]) and not is_grey:
                raise UsageError(
                    f"The rows have the shape {x.shape[1:]}, and the last axis of the training "
                    f"data's has length {len(shift)}."
                )
            x = x.astype(np.float32)
            x = (x @ scale if scale.ndim == 2 else x * scale) + shift
        return x

    def with_channels_last(self, x: np.ndarray) -> np.ndarray:
        """Moves the channels of further pictures to the last axis, as was done in training."""
        if self.channels_first and x.ndim == 4 and x.shape[-1] > x.shape[1]:
            return np.moveaxis(x, 1, -1)
        return x

    def fill_missing(self, x: np.ndarray) -> np.ndarray:
        """Replaces each NaN in an array of inputs by its column's `fill`, if there is one."""
        if self.fill is None or math.prod(x.shape[1:]) != len(self.fill):
            return x  # the caller refuses a wrong shape, and says which is right
        return np.where(np.isnan(x), np.array(self.fill, np.float32).reshape(x.shape[1:]), x)

    def new_tokenizer(self) -> texts.Tokenizer:
        """The tokenizer of "words" or of "subword"."""
        if self.tokenizer_json is None:
            return texts.Words(self.next_token)
        return subwords.Subwords(self.tokenizer_json, self.end_id)

    @property
    def batch_resizing(self) -> Resizing | None:
        """The resizing that stored pictures still need."""
        return None if self.stored_resized else self.resizing

    @property
    def predicts_words(self) -> bool:
        """Whether each label is a sequence of words, from a vocabulary that is built here."""
        return self.tokenizer == "comment" or (self.tokenizer == "words" and self.next_token)

    def _encode_recordings(self, raw: Any, log_mel: LogMel) -> np.ndarray:
        """The features of the recordings that `raw` names, or `raw` if it is such features."""
        is_table = isinstance(raw, Mapping) or hasattr(raw, "columns")
        is_many = np.iterable(raw) and not (is_table or isinstance(raw, str | bytes))
        given = list(raw) if is_many else [raw]
        if is_table or all(isinstance(one, str | os.PathLike) for one in given):
            from fedjax_sim.data.tables.recordings import read_recordings  # pyarrow is slow

            recordings = read_recordings(given, self.audio_column, self.encoding, self.layouts)
            x, notes = log_mel.apply(recordings)
            for note in notes:
                logging.getLogger(__name__).warning(note)
        else:
            x = as_numbers(raw, "x")
        if not x.size or x.shape[1:] != (log_mel.frames, log_mel.bands):
            raise UsageError(
                f"The model takes one or more WAV files, or their features as [rows, "
                f"{log_mel.frames}, {log_mel.bands}], and these rows have the shape {x.shape}."
            )
        return x

    def _texts_in(self, raw: Any) -> list[str]:
        """The texts that `raw` is or holds. One string is a path if it ends like a file's name."""
        is_prompt = self.response_column is not None  # whose closing space is part of it
        is_name = isinstance(raw, str) and _TEXT_FILE.search(raw)
        is_path = is_name and (os.path.isfile(raw) or not re.search(r"\s|://", raw))
        if is_path or isinstance(raw, os.PathLike | Mapping) or hasattr(raw, "columns"):
            from fedjax_sim.data.tables.texts import read_texts  # pyarrow is slow to import

            columns = self.text_columns or ("text",)
            return read_texts(raw, columns, not is_prompt, self.encoding, self.layouts)
        given = [raw] if isinstance(raw, str) or not np.iterable(raw) else list(raw)
        if given and all(isinstance(one, os.PathLike) for one in given):
            return [text for file in given for text in self._texts_in(file)]
        if others := [one for one in given if not isinstance(one, str)]:
            raise UsageError(f"The model takes text, and one of the rows is {others[0]!r:.60}.")
        return [one.strip() for one in given] if self.text_columns and not is_prompt else given

    def _encode_texts(self, given: Sequence[str]) -> np.ndarray:
        """One row for each text: its end where the next token is predicted, else its start."""
        length = self.sequence_length
        assert length is not None and self.vocabulary is not None
        if self.tokenizer == "characters":
            ends = "".join(text[-length:].rjust(length) for text in given)
            return tokens.character_ids(ends).reshape(-1, length)
        if self.tokenizer == "tweet":
            words = tokens.code_words(map(tokens.tweet_words, given), length)
        elif self.tokenizer == "comment":
            ends_of = ([tokens.BOS, *tokens.comment_words(text)][-length:] for text in given)
            words = tokens.code_words(ends_of, length)
        else:
            rows = self._token_rows(tokenizer := self.new_tokenizer(), given, length)
            if not isinstance(tokenizer, texts.Words):
                return rows
            words = Categorical(rows, tuple(tokenizer.names))
        return tokens.word_ids(words, self.vocabulary)

    def _token_rows(
        self, tokenizer: texts.Tokenizer, given: Sequence[str], length: int
    ) -> np.ndarray:
        ids = texts.whole_texts(tokenizer, given, closed=not self.next_token)
        if long := np.count_nonzero(ids.sizes > length):
            logging.getLogger(__name__).warning(
                f"{long:,} of {len(given):,} texts are longer than the {length} tokens of an "
                f"example, and lose their {'start' if self.next_token else 'end'}."
            )
        if self.next_token:
            return texts.last_tokens(ids, length)
        return texts.first_tokens(ids, tokenizer.closing, length)

    @property
    def keeps_columns(self) -> bool:
        """Whether no column of a table is one-hot encoded, imputed or standardized."""
        return all(feature == Feature(feature.column) for feature in self.features or ())

    @property
    def is_standardized(self) -> bool:
        """Whether the inputs are scaled by means and deviations of the training rows."""
        if self.resizing is not None:  # the scaling is the checkpoint's
            return False
        is_fixed = self.scale is None or (*self.scale, *(self.shift or ())) in PIXEL_SCALES.values()
        return not is_fixed or any((one.mean, one.std) != (0, 1) for one in self.features or ())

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
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {key: frozen(value) for key, value in saved.items()}

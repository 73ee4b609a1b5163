"""New labelled data for a trained model, coded as the model's training data was.

The training data is given as `reference`. Only its preprocessing, scaling, classes and the shapes
and types of its fields are used, so a stand-in with one example will do.
"""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import coding
from fedjax_sim.data.columns import Categorical, Column, as_classes, as_ids, offsets_of
from fedjax_sim.data.config import PIXEL_SCALES, DataConfig, NewDataConfig
from fedjax_sim.data.features import FeatureColumns, encode, unknown_categories
from fedjax_sim.data.federated import POOLED_CLIENT, FederatedData, Scaling, Split
from fedjax_sim.data.parts import SERVER, TEST
from fedjax_sim.data.pool import Pool
from fedjax_sim.data.prepare import tokenizing
from fedjax_sim.data.prepare.assembly import client_groups, gather
from fedjax_sim.data.prepare.layout import Layout, natural_layout
from fedjax_sim.data.preprocessing import Preprocessing
from fedjax_sim.data.sources import as_pool, read_pool, with_defaults
from fedjax_sim.data.store import is_store, open_store
from fedjax_sim.data.texts import Texts
from fedjax_sim.data.tokens import word_ids
from fedjax_sim.data.wav import Recordings

_DATASET_OF_TOKENIZER = {"characters": "shakespeare", "tweet": "sent140", "comment": "reddit"}
# The fields of Preprocessing that decide the stored `x`, each with its name in messages.
_INPUT_CODING = {
    "features": "feature columns, categories, means or fill values",
    "fill": "fill values",
    "tokenizer": "tokenizer",
    "vocabulary": "vocabulary",
    "tokenizer_json": "tokenizer",
    "log_mel": "sample rate, length and mel bands",
}


def read_new_data(
    path: str | os.PathLike[str], reference: FederatedData, config: DataConfig | None = None
) -> FederatedData:
    """Reads labelled examples, and codes them with what was fitted on `reference`.

    Args:
        path: A file, folder, archive or prepared store. If it comes split and has test examples,
            only those are read.
        reference: The training data.
        config: The settings that read the training data. They name the data set and the columns.

    Returns:
        Unsplit data: every example is in the split "train". It has the source's clients, or else
        `has_clients` is false.

    Raises:
        UsageError: A column is missing, a label is not one of the training data's classes, or the
            inputs have another shape.
    """
    location, what = Path(path).expanduser(), os.fspath(path)
    if not location.exists():
        raise UsageError(f"There is no file or folder {what}.")
    if is_store(location):
        stored = _match(open_store(location), reference, what)
        pool = replace(as_pool(stored), notes=())
    else:
        reading = _reading_config(what, reference, config or DataConfig("custom"))
        pool = read_pool(reading)
        if not len(pool):
            raise UsageError(f"{what} holds no examples.")
        pool = _encode(pool, reference, reading)
    layout = _scored_examples(pool, what)
    rows = layout.rows[np.argsort(layout.clients, kind="stable")]
    fields = gather(pool.fields, rows)
    fields["x"] = coding.code_inputs(fields["x"], reference.splits["train"].fields["x"], what)
    try:
        return FederatedData(
            client_ids=layout.client_ids,
            splits={"train": Split(fields, offsets_of(np.bincount(layout.clients)), rows)},
            num_classes=reference.num_classes,
            label_names=_class_names(reference),
            scaling=reference.scaling,
            groups=client_groups(pool, layout),
            preprocessing=pool.preprocessing,
            notes=pool.notes + layout.notes,
            has_clients=layout.natural,
        )
    except UsageError as error:
        raise UsageError(f"{what}: {error}") from None


def match_coding(data: FederatedData, reference: FederatedData) -> FederatedData:
    """Checks that a model that was trained on `reference` can score `data`.

    Returns:
        `data` with the class numbers and the scaling of `reference`. Classes are matched by name.

    Raises:
        UsageError: The inputs have another shape, preprocessing or scaling, or a label is not one
            of the training data's classes.
    """
    return _match(data, reference, "The given data")


def _match(data: FederatedData, reference: FederatedData, what: str) -> FederatedData:
    _check_input_coding(data, reference, what)
    data_names, names = _class_names(data), _class_names(reference)

    def recode(fields: Any) -> dict[str, Column]:
        if not len(fields["y"]):
            trained = reference.splits["train"].fields
            return {**fields, "x": trained["x"][:0], "y": trained["y"][:0]}
        y = fields["y"][:]
        if data_names and data_names != names:
            y = coding.name_classes(y, data_names)
            if names is None and coding.are_numerals(y.names):
                y = y.lookup({name: int(name) for name in y.names})
        # Equal names mean equal class numbers, which must not be looked up as names again.
        lookup = None if data_names == names else names
        x = coding.code_inputs(fields["x"], reference.splits["train"].fields["x"], what)
        return {**fields, "x": x, "y": reference.code_labels(y, what, lookup)}

    fitted = replace(
        reference.preprocessing,
        group_names=data.preprocessing.group_names,
        sensitive_names=data.preprocessing.sensitive_names,
    )
    return data.recoded(
        recode,
        num_classes=reference.num_classes,
        label_names=names,
        scaling=reference.scaling,
        preprocessing=fitted,
    )


def _check_input_coding(data: FederatedData, reference: FederatedData, what: str) -> None:
    used, fitted = data.preprocessing, reference.preprocessing
    for name, description in _INPUT_CODING.items():
        given, wanted = getattr(used, name), getattr(fitted, name)
        # Arrays need no record of a step that leaves complete numbers as they are.
        changes_nothing = name in ("fill", "log_mel") or (
            name == "features" and fitted.keeps_columns
        )
        if given != wanted and not (given is None and changes_nothing):
            raise UsageError(
                f"{what} was not prepared with the training data's {description}. Give the path "
                "of the raw examples instead, so that they are read as the training data was."
            )
    scale, shift = _scale_and_shift(data.scaling)
    # Pictures get the scale "unit" unasked, so that one says nothing against the training data's.
    is_default = (used.scale, used.shift) == tuple(zip(PIXEL_SCALES["unit"]))
    are_bytes = reference.splits["train"].fields["x"].dtype == np.uint8
    if ((scale != 1).any() or shift.any()) and not (is_default and are_bytes):
        pairs = zip((scale, shift), _scale_and_shift(reference.scaling), strict=True)
        if not all(np.array_equiv(given, wanted) for given, wanted in pairs):
            raise UsageError(
                f"{what} has another scaling than the training data. Load it with "
                "--nostandardize and --pixel_scale=raw, and it gets the training data's."
            )


def _scale_and_shift(scaling: Scaling | None) -> tuple[np.ndarray, np.ndarray]:
    scaling = scaling or Scaling(1.0)
    return np.asarray(scaling.scale, np.float32), np.asarray(scaling.shift, np.float32)


def _class_names(data: FederatedData) -> tuple[str, ...] | None:
    return data.label_names or data.preprocessing.label_names


def _reading_config(path: str, reference: FederatedData, config: DataConfig) -> NewDataConfig:
    """The settings for reading `path`: those of `config` that describe files, and no others."""
    fitted, dataset = reference.preprocessing, config.dataset
    if fitted.tokenizer is not None:
        dataset = _DATASET_OF_TOKENIZER.get(fitted.tokenizer, dataset)
        dataset = "custom" if fitted.text_columns else dataset
    elif dataset.startswith("tfds:") and not any(
        Path(path).expanduser().rglob("dataset_info.json")
    ):
        dataset = "custom"
    settings: dict[str, Any] = asdict(config) | {
        "dataset": dataset,
        "data": path,
        "size": "full",
        "task": "regression" if reference.num_classes is None else None,
        "impute": "zero" if fitted.fill else None,  # lets readers pass on missing values
        "sequence_length": fitted.sequence_length,
        "id_columns": config.id_columns if dataset == "custom" else None,
        "encoding": config.encoding or fitted.encoding,
    }
    if fitted.tokenizer == "subword":  # any name makes readers give raw text; `fitted` encodes it
        settings["tokenizer"] = "as in training"
    if fitted.text_columns:
        settings["text_column"] = config.text_column or fitted.text_columns
        settings["response_column"] = config.response_column or fitted.response_column
        settings["task"] = "next_token" if fitted.next_token else settings["task"] or "multiclass"
    if fitted.log_mel:
        settings["audio_column"] = config.audio_column or fitted.audio_column
    if dataset == "custom":
        settings["image_size"] = config.image_size or fitted.image_size
        settings["column_names"] = config.column_names or (fitted.layouts and fitted.layouts[0])
    reading = NewDataConfig(**settings, features=fitted.features, usual_decimal=fitted.decimal)
    return with_defaults(reading)


def _encode(pool: Pool, reference: FederatedData, config: NewDataConfig) -> Pool:
    """Turns the raw fields of `pool` into numbers, without fitting anything."""
    what, fitted = str(config.data), reference.preprocessing
    if isinstance(pool.fields["x"], Texts):
        encoded = tokenizing.encode(replace(pool, preprocessing=fitted))
        pool = replace(encoded, preprocessing=pool.preprocessing)
    if isinstance(pool.fields["x"], Recordings):
        if fitted.log_mel is None:
            raise UsageError(f"{what} holds recordings, and the model was not trained on any.")
        x, notes = fitted.log_mel.apply(pool.fields["x"])
        pool = pool.with_fields(x=x).with_notes(*notes)
    fields = {
        "x": _encode_inputs(pool.fields["x"], reference, what),
        "y": _encode_labels(pool, reference, config),
    }
    names = {}
    for role in ("group", "sensitive"):
        column, known = pool.fields.get(role), getattr(fitted, f"{role}_names")
        names[f"{role}_names"] = getattr(pool.preprocessing, f"{role}_names") or known
        if isinstance(column, Categorical):
            # New values, such as a new hospital, are numbered after those of the training data.
            values = tuple(dict.fromkeys([*(known or ()), *sorted(column.names)]))
            fields[role] = column.lookup({value: code for code, value in enumerate(values)})
            names[f"{role}_names"] = values
    pool = pool.with_notes(*_column_notes(pool.fields["x"], fitted, what))
    return replace(pool.with_fields(**fields), preprocessing=fitted).with_preprocessing(**names)


def _column_notes(x: Any, fitted: Preprocessing, what: str) -> Iterator[str]:
    """Tells of each way in which a table's columns may have been misread without an error."""
    if not isinstance(x, FeatureColumns):
        return
    if not fitted.features:
        yield f"The inputs of {what} are its columns in this order: {', '.join(x.columns):.200}."
    yield from unknown_categories(fitted.features or (), replace(x, origin=what))


def _encode_inputs(x: Any, reference: FederatedData, what: str) -> Any:
    fitted = reference.preprocessing
    if isinstance(x, Categorical):
        return word_ids(x, fitted.vocabulary or ())
    if fitted.resizing and fitted.stored_resized and hasattr(x, "processed"):
        return x.processed(fitted.resizing, reference.splits["train"].fields["x"].shape[-1])
    if isinstance(x, FeatureColumns):
        if fitted.features:
            return encode(fitted.features, x)
        # The training inputs were an array, whose features are known only by their order.
        if texts := [name for name, column in x.columns.items() if isinstance(column, Categorical)]:
            raise UsageError(
                f"The column {texts[0]!r} of {what} holds text, but the training inputs are "
                "numbers. Remove the column."
            )
        x = np.stack([np.asarray(column, np.float32) for column in x.columns.values()], axis=1)
    return fitted.fill_missing(fitted.with_channels_last(x)) if isinstance(x, np.ndarray) else x


def _encode_labels(pool: Pool, reference: FederatedData, config: NewDataConfig) -> Column:
    y, what, names = pool.fields["y"], str(config.data), _class_names(reference)
    if isinstance(y, Categorical) and reference.preprocessing.predicts_words:
        return word_ids(y, reference.vocabulary or ())
    if reference.preprocessing.next_token:
        return y
    source_names = pool.preprocessing.label_names
    if names and not isinstance(y, Categorical) and (y == np.floor(y)).all():
        if source_names and source_names == names[: len(source_names)]:
            return reference.code_labels(y, what, None)
        # A published set numbers its classes in one way, and a user's file may not.
        if source_names or config.dataset == "custom" or coding.are_numerals(names):
            y = coding.name_classes(as_classes(y), source_names)
    return reference.code_labels(y, what, names)


def _scored_examples(pool: Pool, what: str) -> Layout:
    """The test examples if the source has any, or else all, each with its client."""
    parts = np.zeros(len(pool), np.int8) if pool.parts is None else pool.parts
    chosen = next((parts == part for part in (TEST, SERVER) if part in parts), parts >= 0)
    if pool.clients is not None and (pool.clients.codes[chosen] >= 0).all():
        layout = natural_layout(pool.clients, np.zeros_like(parts))
        layout = layout.keep(chosen[layout.rows])
    else:
        rows = np.flatnonzero(chosen)
        layout = Layout(rows, np.zeros_like(rows), parts[rows], as_ids([POOLED_CLIENT]))
    if chosen.all():
        return layout
    return layout.with_notes(
        f"{what} comes split: only its {chosen.sum():,} test examples are used."
    )

"""What labels stand for: the positive one of two classes, and the ids of padding and unknown."""

from dataclasses import replace

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data import tokens
from fedjax_sim.data.columns import Fields
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData

SETTINGS = ("positive_label", "padding_id", "unknown_id")
NO_ID = -1
_AFFIRMATIVE = ("1", "true", "yes", "positive")


def with_settings(data: FederatedData, config: DataConfig) -> FederatedData:
    """Applies the `SETTINGS` of `config`. A binary task's positive class becomes class 1."""
    ids = {name: getattr(config, name) for name in ("padding_id", "unknown_id")}
    for name, value in ids.items():
        if value is None:
            continue
        if data.num_classes is None or len(data.splits["train"].fields["y"].shape) != 2:
            raise UsageError(f"--{name} needs a sequence of token ids as each example's label.")
        if name == "padding_id" and value != NO_ID and data.preprocessing.tokenizer == "subword":
            raise UsageError("--padding_id has no effect with a tokenizer: padding is no token.")
        if value >= data.num_classes:
            raise UsageError(f"--{name} is {value}, and the ids end at {data.num_classes - 1}.")
        data = replace(data, preprocessing=replace(data.preprocessing, **{name: value}))
    is_sequences = config.task == "next_token" and len(data.splits["train"].fields["y"].shape) == 2
    if is_sequences and data.vocabulary is None and data.preprocessing.padding_id is None:
        padding = special_ids(data)[0]
        found = "No id is" if padding == NO_ID else f"The id {padding} is"
        data = replace(data, notes=(*data.notes, f"{found} taken for padding; see --padding_id."))
    if config.positive_label is not None:
        return _with_positive_class(data, _class_named(data, config.positive_label))
    if config.task == "binary" and config.dataset == "custom" and _has_two_classes(data):
        return _with_positive_class(data, positive_class(data))
    return data


def class_names(data: FederatedData) -> tuple[str, ...]:
    """The names of two classes, which are their numbers where they have no others."""
    return data.label_names or ("0", "1")


def positive_class(data: FederatedData) -> int:
    """The number of the positive one of two classes.

    That is the chosen one, or the one named 1, true, yes or positive, or Y beside N, or else the
    rarer in training.
    """
    names = class_names(data)
    if data.preprocessing.positive_label in names:
        return names.index(data.preprocessing.positive_label)
    words = [name.casefold() for name in names]
    affirmative = [word in _AFFIRMATIVE or (word == "y" and "n" in words) for word in words]
    if sum(affirmative) == 1:
        return affirmative.index(True)
    return int(data.splits["train"].fields["y"][:].mean() <= 0.5)


def special_ids(data: FederatedData) -> tuple[int, int]:
    """The ids of padding and of unknown words in sequences of labels, each NO_ID if there is none.

    Unless they were chosen, they are those of a vocabulary that was built here. For other ids,
    there is no unknown word, and padding is the id that only ever fills the end of a sequence.
    """
    fitted = data.preprocessing
    padding, unknown = fitted.padding_id, fitted.unknown_id
    if fitted.tokenizer == "subword":
        return tokens.NO_TOKEN, NO_ID if unknown is None else unknown
    is_ours = fitted.predicts_words
    if padding is None:
        padding = tokens.PADDING if is_ours else _padding_in(data.splits["train"].fields)
    if unknown is None:
        unknown = tokens.UNKNOWN if is_ours else NO_ID
    return padding, unknown


def _padding_in(fields: Fields) -> int:
    """The one id that occurs only in runs that reach the end, or only the start, of a sequence."""
    x, y = fields["x"], fields["y"][:]
    both = np.concatenate([x[:], y]) if x.shape == y.shape and x.dtype.kind in "iu" else y
    for sequences in (both, both[:, ::-1]):
        before, after = sequences[:, :-1], sequences[:, 1:]
        repeats = before == after
        # Padding follows other tokens, is repeated, and is followed by nothing else.
        found = np.intersect1d(before[repeats], after[~repeats])
        if len(found := np.setdiff1d(found, before[~repeats])) == 1:
            return int(found[0])
    return NO_ID


def _has_two_classes(data: FederatedData) -> bool:
    return data.num_classes == 2 and len(data.splits["train"].fields["y"].shape) == 1


def _class_named(data: FederatedData, label: str) -> int:
    if not _has_two_classes(data):
        raise UsageError("--positive_label needs one of two classes as each example's label.")
    names = class_names(data)
    if label in names:
        return names.index(label)
    # A table's true and false are read as 1 and 0.
    alike = (label.casefold(), {"true": "1", "false": "0"}.get(label.casefold()))
    if len(found := [index for index, name in enumerate(names) if name.casefold() in alike]) != 1:
        raise UsageError(
            f"--positive_label is {label!r}, and the classes are {names[0]!r} and {names[1]!r}."
        )
    return found[0]


def _with_positive_class(data: FederatedData, positive: int) -> FederatedData:
    names = class_names(data)
    fitted = replace(data.preprocessing, positive_label=names[positive])
    if positive == 1:
        return replace(data, preprocessing=fitted)

    def swapped(fields: Fields) -> Fields:
        return {**fields, "y": 1 - np.asarray(fields["y"])}

    return data.recoded(
        swapped,
        label_names=names[::-1],
        preprocessing=replace(fitted, label_names=names[::-1]),
    )

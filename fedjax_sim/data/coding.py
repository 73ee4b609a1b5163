"""Gives further examples the shapes, types and class numbers of a model's training data.

In each function, `what` names the examples for messages, as in "The test set 'night'".
"""

import re
from collections.abc import Sequence

import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.columns import Categorical, Column, Windows, as_classes


def code_inputs(x: Column, trained: Column, what: str) -> Column:
    """Returns `x` with the shape and, where no value changes, the type of the inputs `trained`."""
    x = _reshape(x, trained, f"{what} has inputs")
    if isinstance(x, Windows) or x.dtype == trained.dtype:
        return x
    # Bytes are usually pixels from 0 to 255 and floats from 0 to 1, so mixing them is refused.
    if trained.dtype.kind == "f":
        if x.dtype == np.uint8:
            raise UsageError(
                f"{what} has inputs that are bytes, but the training inputs are floats. Convert "
                "the bytes to floats on the training data's scale."
            )
        return x.astype(trained.dtype)
    with np.errstate(invalid="ignore"):
        converted = x.astype(trained.dtype)
    if (converted == x).all():
        return converted
    if trained.dtype == np.uint8:
        raise UsageError(
            f"{what} has the input {x[converted != x][0]:g}, but the training inputs are bytes. "
            "Give whole numbers from 0 to 255."
        )
    return x


def code_targets(y: Column | Categorical, trained: Column, what: str) -> Column:
    """Returns the targets of a regression with the shape of the targets `trained`."""
    if isinstance(y, Categorical):
        raise UsageError(f"{what} has the label {y.names[0]!r}, but a regression needs numbers.")
    return _reshape(y[:].astype(np.float32), trained, f"{what} has targets")


def code_labels(
    y: np.ndarray | Categorical, trained: Column, class_names: Sequence[str] | None, what: str
) -> Column:
    """Returns each label's class number, with the shape of the labels `trained`.

    Text is looked up in `class_names`. So are numbers, if the classes are named by numbers (such as
    -1 and 1) and every label is one of those. Other numbers are class numbers already.
    """
    if not isinstance(y, Categorical):
        if y.dtype.kind == "f" and (fractional := y[y != np.floor(y)]).size:
            raise UsageError(f"{what} has the label {fractional[0]:g}, which is not a class.")
        y = as_classes(y)
        if not (are_numerals(class_names) and np.isin(y.astype(str), class_names or ()).all()):
            return _reshape(y, trained, f"{what} has labels")
        y = name_classes(y, None)
    numbers = {name: number for number, name in enumerate(class_names or ())}
    codes = y.lookup(numbers)
    if (codes < 0).any():
        known = ", ".join(map(repr, list(numbers)[:20])) + ", ..." * (len(numbers) > 20)
        raise UsageError(
            f"{what} has the label {y.names[y.codes[codes < 0][0]]!r}, which is not a class of the "
            f"training data. Its classes are {known or 'numbers without names'}."
        )
    return _reshape(codes, trained, f"{what} has labels")


def name_classes(y: np.ndarray, names: Sequence[str] | None) -> Categorical:
    """Turns whole-numbered labels into text: `names[label]`, or else the number itself."""
    names = names or ()
    distinct, codes = np.unique(y, return_inverse=True)
    texts = (names[label] if 0 <= label < len(names) else str(label) for label in distinct.tolist())
    return Categorical(codes.astype(np.int32).reshape(y.shape), tuple(texts))


def are_numerals(class_names: Sequence[str] | None) -> bool:
    """Whether there are class names, and each is a whole number."""
    return bool(class_names) and all(re.fullmatch(r"-?\d+", name) for name in class_names or ())


def _reshape(column: Column, trained: Column, subject: str) -> Column:
    """Adds or removes axes of length 1, such as a grey image's channel."""
    shape, wanted = column.shape[1:], trained.shape[1:]
    if shape == wanted:
        return column
    if [size for size in shape if size != 1] != [size for size in wanted if size != 1]:
        raise UsageError(
            f"{subject} of shape {shape}, but the training data's have shape {wanted}."
        )
    return column[:].reshape(len(column), *wanted)

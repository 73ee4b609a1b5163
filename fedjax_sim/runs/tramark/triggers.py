"""TraMark for runs: trigger sets cut from MNIST and fitted to the run's data."""

import inspect
import math
import os
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedjax_sim.algos import tramark as method
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.data.config import DataConfig
from fedjax_sim.data.federated import FederatedData
from fedjax_sim.data.loading import read_pool, with_defaults
from fedjax_sim.data.parts import SERVER, TEST, TRAIN
from fedjax_sim.engine.columns import decode
from fedjax_sim.models.spec import ModelSpec

Source = str | os.PathLike[str] | None

_METHOD = inspect.signature(method.tramark).parameters


class Digits(NamedTuple):
    """For each client i, the images of class i in their order in the source, uint8."""

    train: list[np.ndarray]
    test: list[np.ndarray]


def tramark(
    data: FederatedData,
    rounds: int,
    /,
    *,
    triggers: Source = None,
    num_triggers: int = 100,
    num_verification: int | None = None,
    alpha: float = 0.5,
    k: float = _METHOD["k"].default,
    injection_epochs: int = _METHOD["injection_epochs"].default,
    injection_batch_size: int = _METHOD["injection_batch_size"].default,
    injection_lr: float | Schedule = _METHOD["injection_lr"].default,
    injection_momentum: float | Schedule = _METHOD["injection_momentum"].default,
) -> Algorithm:
    """What `--algorithm=tramark` builds. Client i is marked with images of the digit i.

    Args:
        data: The run's data, which gives the images their size and scaling.
        rounds: The run's rounds.
        triggers: A local copy of MNIST, or other labelled images in its format. Without it MNIST
            is downloaded.
        num_triggers: Each client's triggers are the first so many training images of its digit.
        num_verification: The same for verification, from the test images. By default all.
        alpha: Watermarking begins in round floor(alpha * rounds), counted from 1.
        k, injection_epochs, injection_batch_size, injection_lr, injection_momentum: As in
            `fedjax_sim.tramark`.
    """
    check_count("num_triggers", num_triggers, least=1)
    check_count("num_verification", num_verification, least=1)
    check_number("alpha", alpha, most=1)
    if alpha is None or callable(alpha):
        raise UsageError("alpha must be a number from 0 to 1.")
    digits = read_digits(triggers, data)
    if (fewest := min(map(len, digits.train))) < (num_triggers or 0):
        raise UsageError(f"num_triggers is {num_triggers}, and one class has {fewest} images.")
    chosen = [images[: num_triggers or fewest] for images in digits.train]
    _check_foreign(chosen, data)
    return method.tramark(
        triggers=[as_inputs(images, data) for images in chosen],
        verification=[as_inputs(images[:num_verification], data) for images in digits.test],
        r0=max(1, math.floor(Fraction(str(alpha)) * rounds)),
        k=k,
        injection_epochs=injection_epochs,
        injection_batch_size=injection_batch_size,
        injection_lr=injection_lr,
        injection_momentum=injection_momentum,
    )


def read_digits(source: Source, data: FederatedData) -> Digits:
    """The images for the clients of `data`, once it is known that they can be marked with them."""
    _image_shape(data)
    if data.num_clients > min(10, data.num_classes or 0):
        raise UsageError(
            f"TraMark gives each client a digit and a class of its own, and there are "
            f"{data.num_clients} clients for 10 digits and {data.num_classes or 'no'} classes. "
            "Set --num_clients."
        )
    if source is not None and not (isinstance(source, str | os.PathLike) and _exists(source)):
        raise UsageError(f"triggers: there is no file or folder {source}.")
    try:
        pool = read_pool(with_defaults(DataConfig("mnist", os.fspath(source) if source else None)))
    except UsageError as error:
        raise UsageError(f"Cannot read TraMark's triggers (triggers=PATH): {error}") from None
    x, y = pool.fields["x"], pool.fields["y"]
    parts = np.full(len(y), TRAIN) if pool.parts is None else pool.parts
    if x.dtype != np.uint8:
        raise UsageError(f"The triggers in {source} must be stored as bytes, not {x.dtype}.")
    found = []
    for name, inside in (("training", parts == TRAIN), ("test", np.isin(parts, (TEST, SERVER)))):
        found.append([x[inside & (y == digit)] for digit in range(data.num_clients)])
        if not all(sizes := [len(images) for images in found[-1]]):
            raise UsageError(f"{source} has no {name} images of class {sizes.index(0)}.")
    return Digits(*found)


def as_inputs(images: np.ndarray, data: FederatedData) -> np.ndarray:
    """Grey images [n, 28, 28, 1], resized and scaled as the data's are."""
    height, width, channels = _image_shape(data)
    # Pillow resizes bytes in whole numbers, so the triggers' fingerprint is the same on any device.
    pictures = (Image.fromarray(image[..., 0]) for image in images)
    resized = [one.resize((width, height), Image.Resampling.BILINEAR) for one in pictures]
    channelled = np.array(resized)[..., None].repeat(channels, axis=-1)
    x = channelled.reshape(-1, *data.splits["train"].fields["x"].shape[1:])
    return np.asarray(decode({"x": x}, data.scaling)["x"])


def _exists(source: str | os.PathLike[str]) -> bool:
    return os.path.exists(os.path.expanduser(source))


def _image_shape(data: FederatedData) -> tuple[int, int, int]:
    x = data.splits["train"].fields["x"]
    shape = ModelSpec(input_shape=x.shape[1:], num_outputs=1).image_shape("--algorithm=tramark")
    if x.dtype != np.uint8:
        raise UsageError(
            f"--algorithm=tramark needs images stored as bytes, and the data's are {x.dtype}. From "
            "Python, fedjax_sim.tramark takes triggers of any kind."
        )
    return shape


def _check_foreign(chosen: list[np.ndarray], data: FederatedData) -> None:
    """Every model that has learned the main task would answer to such triggers alike."""
    triggers = {image.tobytes() for images in chosen for image in images}
    if any(image.tobytes() in triggers for image in np.asarray(data.splits["train"].fields["x"])):
        raise UsageError(
            "The triggers are among the training images, and they must lie outside the main task. "
            "Name other images with triggers=PATH."
        )

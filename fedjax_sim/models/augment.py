"""Random changes to training images, [rows, height, width, channels], made on the device."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_sim.core import keys
from fedjax_sim.core.errors import UsageError, check_choice

Augmentation = Callable[[jax.Array, jax.Array], jax.Array]


def crop(key: jax.Array, x: jax.Array, margin: int = 4, blank: ArrayLike = 0) -> jax.Array:
    """Pads each side with `margin` blank pixels, and cuts out the old size at a random place."""
    corners = jax.random.randint(key, (len(x), 2), 0, 2 * margin + 1)
    border = ((0, 0), (margin, margin), (margin, margin), (0, 0))
    inside = np.pad(np.ones((1, *x.shape[1:3], 1), bool), border)
    padded = jnp.where(inside, jnp.pad(x, border), jnp.asarray(blank, x.dtype))
    return jax.vmap(lambda image, at: jax.lax.dynamic_slice(image, (*at, 0), x.shape[1:]))(
        padded, corners
    )


def flip(key: jax.Array, x: jax.Array) -> jax.Array:
    """Mirrors half of the images left to right."""
    return jnp.where(jax.random.bernoulli(key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)


def cutout(key: jax.Array, x: jax.Array, side: int = 16) -> jax.Array:
    """Zeroes a square around a random pixel, cut off at the borders."""
    centres = jax.random.randint(key, (len(x), 2), 0, jnp.array(x.shape[1:3]))
    gaps = (jnp.arange(x.shape[axis + 1]) - centres[:, axis, None] for axis in (0, 1))
    rows, columns = ((gap >= -(side // 2)) & (gap < side // 2) for gap in gaps)
    return jnp.where((rows[:, :, None] & columns[:, None, :])[..., None], 0, x)


AUGMENTATIONS: dict[str, Augmentation] = {"crop": crop, "flip": flip, "cutout": cutout}


def augmentation(
    chosen: str | Augmentation, input_shape: tuple[int, ...], blank: ArrayLike = 0
) -> Augmentation:
    """The function (key, x) -> x for names such as "crop,flip", applied in that order.

    `blank` is what a stored 0 has become by scaling. The papers crop before they scale, so that is
    their padding; they cut out afterwards, with zeros.
    """
    if callable(chosen):
        return chosen
    names = [name.strip() for name in chosen.split(",")]
    for name in names:
        check_choice("augmentation", name, AUGMENTATIONS)
    if len(input_shape) != 3:
        raise UsageError(
            "augment needs images, as (height, width, channels). The data's examples have the "
            f"shape {input_shape}."
        )

    known = AUGMENTATIONS | {"crop": partial(crop, blank=blank)}

    def augment(key: jax.Array, x: jax.Array) -> jax.Array:
        for name in names:
            x = known[name](keys.derive(key, name), x)
        return x

    return augment

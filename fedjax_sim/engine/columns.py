"""The data's fields on the device, and how rows of them become a model's input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.core.alignment import ALIGNMENT
from fedjax_sim.data.federated import Column, Scaling, Windows
from fedjax_sim.data.resizing import BY_AXIS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceWindows:
    tokens: jax.Array
    starts: jax.Array
    length: int = field(metadata={"static": True})


Columns = dict[str, jax.Array | DeviceWindows]


def place(fields: Mapping[str, Column], sharding: Any) -> Columns:
    """Puts fields on the devices in their stored, compact form."""
    columns = {
        name: DeviceWindows(one.tokens, one.starts, one.length)  # type: ignore[arg-type]
        if isinstance(one, Windows)
        else one
        for name, one in fields.items()
    }
    return jax.device_put(columns, sharding)


def is_read_in_place(column: Column) -> bool:
    """Whether a column is a mapped file that `place` gives to a CPU device without a copy."""
    return (
        isinstance(column, np.memmap)
        and column.flags.c_contiguous
        and column.ctypes.data % ALIGNMENT == 0
        and column.dtype == jax.dtypes.canonicalize_dtype(column.dtype)
    )


def take(array: jax.Array, rows: jax.Array) -> jax.Array:
    """`array[rows]`. A row out of range, which only padding asks for, gives the nearest one."""
    return jnp.take(array, rows, axis=0, mode="clip")


def gather(columns: Columns, rows: jax.Array) -> dict[str, jax.Array]:
    """Some rows of each field, as stored."""
    return {
        name: take(one.tokens, take(one.starts, rows)[:, None] + jnp.arange(one.length))
        if isinstance(one, DeviceWindows)
        else take(one, rows)
        for name, one in columns.items()
    }


def decode(fields: Mapping[str, Any], scaling: Scaling | None) -> dict[str, jax.Array]:
    """Stored rows as a model takes them: x scaled, and narrow types widened."""
    decoded = {}
    for name, stored in fields.items():
        if name == "x" and scaling is not None:
            scale, shift = (jnp.asarray(term, float) for term in (scaling.scale, scaling.shift))
            x = jnp.asarray(stored, float)
            if scaling.resizing and not scaling.resizing.keeps(*x.shape[1:3]):
                rows, columns = scaling.resizing.matrices(*x.shape[1:3])
                x = jnp.einsum(BY_AXIS, rows, x, columns, precision="highest").clip(0, 255)
            x = jnp.matmul(x, scale, precision="highest") if scale.ndim == 2 else x * scale
            decoded[name] = x + shift
        else:
            real = jnp.issubdtype(stored.dtype, jnp.floating)
            decoded[name] = jnp.asarray(stored, float if real else int)
    return decoded

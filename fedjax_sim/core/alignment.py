"""NumPy arrays that a CPU device reads in place."""

import math

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64  # bytes


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An unset array at an address from which a CPU device takes it without a copy."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def aligned_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]` at such an address. The rows must be in range."""
    taken = aligned((len(rows), *array.shape[1:]), array.dtype)
    return np.take(array, rows, axis=0, out=taken, mode="clip")  # only "raise" would buffer

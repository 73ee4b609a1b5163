"""Models as .npz files of named arrays, such as a run's params.npz."""

import hashlib
from collections.abc import Container, Mapping
from pathlib import Path

import jax
import numpy as np

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Model, Params, Task
from fedjax_sim.records import files, integrity


def arrays_of(model: Model) -> dict[str, np.ndarray]:
    """A model's parameters and buffers on the host, as its file holds them."""
    return jax.device_get(model.params | model.buffers)


def read_arrays(path: Path, names: Container[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays in an .npz file: all, or those that have these names."""
    try:
        with path.open("rb") as stream:
            archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
            saved = {k: np.asarray(archive[k]) for k in archive if names is None or k in names}
    except Exception as error:  # damage to a header gives errors of many kinds
        raise UsageError(f"Cannot read {path} as an .npz file: {error}.") from error
    if path.name in (files.PARAMS, files.INITIAL_PARAMS):
        integrity.warn_if_changed(path)  # the archive's own checksums cover only its arrays
    return saved


def read_model(path: Path, task: Task, *, exact: bool = True, whole: bool = True) -> Model:
    """The model in a file: if `whole` with all the task's arrays, and if `exact` no others.

    The file's values for frozen weights, if it has any, are among the model's buffers.
    """
    return model_of(read_arrays(path), path, task, exact=exact, whole=whole)


def model_of(
    saved: Mapping[str, np.ndarray],
    path: Path,
    task: Task,
    *,
    exact: bool = True,
    whole: bool = True,
) -> Model:
    """As `read_model`, of arrays that have been read from `path`."""
    template = jax.eval_shape(task.init, jax.random.key(0))
    for name in sorted(task.frozen.keys() & saved.keys()):  # which a method may keep more precisely
        is_float32 = saved[name].dtype == np.float32
        dtype = saved[name].dtype if is_float32 else task.frozen[name].dtype
        template.buffers[name] = jax.ShapeDtypeStruct(task.frozen[name].shape, dtype)
    if not whole:
        template = Model(*({k: v for k, v in one.items() if k in saved} for one in template))
    needed, held = (
        {name: list(leaf.shape) for name, leaf in arrays.items()}
        for arrays in (template.params | template.buffers, saved)
    )
    for name in needed | (held if exact else {}):
        if needed.get(name) != held.get(name):
            raise UsageError(
                f"{path} is of another model: its {name} is {held.get(name, 'absent')}, and this "
                f"model's is {needed.get(name, 'absent')}."
            )

    def typed(name: str, dtype: np.dtype) -> np.ndarray:
        array = saved[name]
        # NumPy stores a type that it does not know, such as bfloat16, as bare bytes.
        if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:
            array = array.view(dtype)
        if not ((array.dtype == dtype or array.dtype.kind in "fiu") and np.isfinite(array).all()):
            raise UsageError(f"The array {name!r} in {path} must hold finite numbers.")
        return array.astype(dtype, copy=False)

    def filled(arrays: Params) -> Params:
        return {name: typed(name, like.dtype) for name, like in arrays.items()}  # type: ignore[misc]

    return Model(filled(template.params), filled(template.buffers))


def fingerprint(model: Model) -> str:
    """A hash of a model's arrays."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays_of(model).items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)  # with no copy
    return digest.hexdigest()[:16]

"""Turns a Flax NNX module, a Linen module or a plain function into pure functions of arrays."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from flax import linen, nnx, traverse_util

from fedjax_sim.core import keys
from fedjax_sim.core.task import Model, Params, flatten
from fedjax_sim.core.trees import Tree
from fedjax_sim.models.masking import batch_mask


class Network(NamedTuple):
    """A model as two pure functions, with no loss or metrics yet."""

    init: Callable[[jax.Array], Model]
    # (model, x, key, train) -> (what the model returns, its buffers afterwards)
    apply: Callable[[Model, jax.Array, jax.Array, bool], tuple[Any, Params]]


class Function(NamedTuple):
    """A model as plain functions.

    Attributes:
        init: key -> a pytree of parameters.
        apply: (params, x) -> outputs. If it has arguments named `key`, `train` or `mask`, it is
            given a random key, the mode, and which rows of x are real (None for all).
    """

    init: Callable[[jax.Array], Tree]
    apply: Callable[..., Any]


def from_function(function: Function) -> Network:
    shapes = jax.eval_shape(function.init, jax.random.key(0))
    names, structure = list(flatten(shapes)), jax.tree.structure(shapes)

    def apply(model: Model, x: jax.Array, key: jax.Array, train: bool) -> tuple[Any, Params]:
        params = jax.tree.unflatten(structure, [model.params[name] for name in names])
        offered = _modes(train) | {"key": lambda: key, "mask": lambda: _row_mask(x)}
        return function.apply(params, x, **_accepted(function.apply, offered)), {}

    return Network(lambda key: Model(flatten(function.init(key)), {}), apply)


def from_nnx(module: nnx.Module, rebuild: Callable[[nnx.Rngs], nnx.Module] | None) -> Network:
    """Adapts `module`. Its initial arrays are drawn by `rebuild`, or else are the ones it has."""
    graphs: dict[bool, Any] = {}
    for train in (True, False):
        clone = nnx.clone(module)
        clone.train() if train else clone.eval()
        for _, layer in nnx.iter_graph(clone):
            if isinstance(layer, nnx.BatchNorm):
                layer.__class__ = _masked(type(layer))
        graphs[train], *states = nnx.split(clone, nnx.Param, nnx.BatchStat, ...)
    params, buffers, constants = states
    own = Model(_named(params), _named(buffers))

    def init(key: jax.Array) -> Model:
        if rebuild is None:
            return own
        return Model(*map(_named, nnx.state(rebuild(nnx.Rngs(key)), nnx.Param, nnx.BatchStat)))

    def apply(model: Model, x: jax.Array, key: jax.Array, train: bool) -> tuple[Any, Params]:
        arrays = model.params | model.buffers

        def fill(path: tuple[Any, ...], variable: Any) -> Any:
            name = _name(path)
            if isinstance(variable, nnx.RngKey):
                return variable.replace(jax.random.split(keys.derive(key, name), variable.shape))
            return variable.replace(arrays[name]) if name in arrays else variable

        states = (nnx.map_state(fill, state) for state in (params, buffers, constants))
        live = nnx.merge(graphs[train], *states, copy=True)
        offered = _modes(train) | {"rngs": lambda: nnx.Rngs(key)}
        outputs = live(x, **_accepted(live.__call__, offered))
        return outputs, _named(nnx.state(live, nnx.BatchStat))

    return Network(init, apply)


def from_linen(module: linen.Module, x: jax.Array) -> Network:
    """Adapts `module`, which is initialized on the input `x`."""

    def in_mode(train: bool) -> tuple[linen.Module, dict[str, Any]]:
        """The module and its arguments. Linen modules take their mode in either place."""
        if arguments := _accepted(module.__call__, _modes(train)):
            return module, arguments
        return module.clone(**_accepted(type(module), _modes(train))), {}

    def variables(key: jax.Array) -> dict[tuple[str, ...], Any]:
        live, arguments = in_mode(True)
        streams = {"params": key, "dropout": keys.derive(key, "dropout")}
        return traverse_util.flatten_dict(live.init(streams, x, **arguments))

    def named(flat: dict[tuple[str, ...], Any], collection: str) -> Params:
        return {_name(path[1:]): value for path, value in flat.items() if path[0] == collection}

    def init(key: jax.Array) -> Model:
        drawn = variables(key)
        return Model(named(drawn, "params"), named(drawn, "batch_stats"))

    # Names cannot be split back into paths: some of Linen's own have a "/" in them.
    first = variables(jax.random.key(0))
    paths = [path for path in first if path[0] in ("params", "batch_stats")]
    constants = {path: value for path, value in first.items() if path not in paths}

    def apply(model: Model, x: jax.Array, key: jax.Array, train: bool) -> tuple[Any, Params]:
        live, arguments = in_mode(train)
        arrays = model.params | model.buffers
        flat = constants | {path: arrays[_name(path[1:])] for path in paths}
        with linen.intercept_methods(partial(_intercept_linen, train)):
            outputs, changed = live.apply(
                traverse_util.unflatten_dict(flat),
                x,
                # Linen falls back on "params" for any stream that it is not given.
                rngs={"params": keys.derive(key, "other"), "dropout": key},
                mutable=["batch_stats"],
                **arguments,
            )
        return outputs, named(traverse_util.flatten_dict(changed), "batch_stats")

    return Network(init, apply)


def _modes(train: bool) -> dict[str, Callable[[], Any]]:
    """The usual names of the argument that tells training from evaluation."""
    same = dict.fromkeys(("train", "training", "is_train", "is_training"), lambda: train)
    return same | dict.fromkeys(("deterministic", "use_running_average"), lambda: not train)


def _accepted(function: Callable[..., Any], offered: dict[str, Callable[[], Any]]) -> dict:
    wanted = inspect.signature(function).parameters
    return {name: value() for name, value in offered.items() if name in wanted}


def _row_mask(x: jax.Array) -> jax.Array | None:
    return batch_mask(x.reshape(len(x), -1)[:, 0])


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _named(state: nnx.State) -> Params:
    values = {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(state)}
    return {name: value for name, value in values.items() if value is not None}


def _with_mask(
    call: Callable[..., jax.Array],
    layer: Any,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
) -> jax.Array:
    running = layer.use_running_average if use_running_average is None else use_running_average
    return call(x, use_running_average, mask=mask if running else batch_mask(x, mask))


def _masked(base: type) -> type:
    """A subclass of an NNX BatchNorm that leaves padding out of its statistics."""

    def call(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        return _with_mask(base.__call__.__get__(self), self, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": call})


def _intercept_linen(
    train: bool, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    if (
        isinstance(context.module, linen.Dropout)
        and context.method_name == "__call__"
        and not train
    ):
        return args[0] if args else kwargs["inputs"]  # whatever the model calls its mode
    if isinstance(context.module, linen.BatchNorm) and context.method_name == "__call__":
        return _with_mask(call, context.module, *args, **kwargs)
    return call(*args, **kwargs)

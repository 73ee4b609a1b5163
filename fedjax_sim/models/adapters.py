"""Turns a Flax NNX module, a Linen module or a plain function into pure functions of arrays."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import linen, nnx, traverse_util

from fedjax_sim.core import keys
from fedjax_sim.core.task import Model, Params, flatten
from fedjax_sim.core.trees import Tree
from fedjax_sim.models.masking import batch_mask


class Network(NamedTuple):
    """A model without a purpose."""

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

    def variables(key: jax.Array) -> dict[str, Any]:
        streams = {"params": key, "dropout": keys.derive(key, "dropout")}
        return dict(module.init(streams, x, **_accepted(module.__call__, _modes(True))))

    def named(collections: Any, name: str) -> Params:
        return traverse_util.flatten_dict(collections.get(name, {}), sep="/")

    def init(key: jax.Array) -> Model:
        drawn = variables(key)
        return Model(named(drawn, "params"), named(drawn, "batch_stats"))

    constants = variables(jax.random.key(0))
    for trained in ("params", "batch_stats"):
        constants.pop(trained, None)

    def apply(model: Model, x: jax.Array, key: jax.Array, train: bool) -> tuple[Any, Params]:
        params, buffers = (traverse_util.unflatten_dict(arrays, sep="/") for arrays in model)
        with linen.intercept_methods(_mask_linen):
            outputs, changed = module.apply(
                {**constants, "params": params, "batch_stats": buffers},
                x,
                # Linen falls back on "params" for any stream that it is not given.
                rngs={"params": keys.derive(key, "other"), "dropout": key},
                mutable=["batch_stats"],
                **_accepted(module.__call__, _modes(train)),
            )
        return outputs, named(changed, "batch_stats")

    return Network(init, apply)


def _modes(train: bool) -> dict[str, Callable[[], Any]]:
    """The usual names of the argument that tells training from evaluation."""
    same = dict.fromkeys(("train", "training", "is_training"), lambda: train)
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


def _mask_linen(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if isinstance(context.module, linen.BatchNorm) and context.method_name == "__call__":
        return _with_mask(call, context.module, *args, **kwargs)
    return call(*args, **kwargs)

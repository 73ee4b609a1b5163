"""Turns a Flax NNX module, a Linen module or a plain function into pure functions of arrays."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util

from fedjax_sim.core import keys
from fedjax_sim.core.task import Model, Params, flatten
from fedjax_sim.core.trees import Tree
from fedjax_sim.models.masking import batch_mask, uses_running_statistics

_Flat = dict[
    tuple[str, ...], Any
]  # Linen's variables by their paths, which start with a collection
_LINEN_OWN = ("params", "batch_stats")


class Network(NamedTuple):
    """A model as two pure functions, with no loss or metrics yet."""

    init: Callable[[jax.Array], Model]
    # (model, x, key, train) -> (what the model returns, its buffers afterwards)
    apply: Callable[[Model, jax.Array, jax.Array, bool], tuple[Any, Params]]
    types: Model  # the dtype of each array, as the model declares it
    # Of an NNX module, the path and the Variable of each parameter, as a filter takes them.
    variables: Mapping[str, tuple[Any, Any]] = {}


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

    types = _types(Model(flatten(shapes), {}))
    return Network(lambda key: Model(flatten(function.init(key)), {}), apply, types)


def from_nnx(
    module: nnx.Module, rebuild: Callable[[nnx.Rngs], nnx.Module] | None, x: jax.Array, track: bool
) -> Network:
    """Adapts `module`. Its initial arrays are drawn by `rebuild`, or else are the ones it has.

    With `track`, any variable that changes in training on `x` is a buffer, as a BatchStat is.
    """
    changed = _changed_in_training(module, x) if track else set()
    is_buffer = nnx.Any(nnx.BatchStat, lambda path, _: _name(path) in changed)
    graphs: dict[bool, Any] = {}
    for train in (True, False):
        clone = nnx.clone(module)
        clone.train() if train else clone.eval()
        for _, layer in nnx.iter_graph(clone):
            if isinstance(layer, nnx.BatchNorm):
                layer.__class__ = _masked(type(layer))
        graphs[train], *states = nnx.split(clone, nnx.Param, is_buffer, ...)
    params, buffers, constants = states
    own = Model(_named(params), _named(buffers))
    params = jax.tree.map(_shape_of, params)  # so that `apply` keeps no weights alive
    variables = {_name(path): (path, leaf) for path, leaf in nnx.to_flat_state(params)}

    def init(key: jax.Array) -> Model:
        if rebuild is None:
            return own
        return Model(*map(_named, nnx.state(rebuild(nnx.Rngs(key)), nnx.Param, is_buffer)))

    def apply(model: Model, x: jax.Array, key: jax.Array, train: bool) -> tuple[Any, Params]:
        arrays = model.params | model.buffers

        def fill(path: tuple[Any, ...], variable: Any) -> Any:
            name = _name(path)
            if isinstance(variable, nnx.RngKey):
                return variable.replace(jax.random.split(keys.derive(key, name), variable.shape))
            if name not in arrays:
                return variable
            is_boxed = isinstance(variable, nnx.Variable)
            return variable.replace(arrays[name]) if is_boxed else arrays[name]

        states = (nnx.map_state(fill, state) for state in (params, buffers, constants))
        live = nnx.merge(graphs[train], *states, copy=True)
        outputs = _call(live, x, key, train)
        return outputs, _named(nnx.state(live, is_buffer))

    return Network(init, apply, _types(own), variables)


def _call(module: Any, x: jax.Array, key: jax.Array, train: bool) -> Any:
    offered = _modes(train) | {"rngs": lambda: nnx.Rngs(key)}
    return module(x, **_accepted(module.__call__, offered))


def _changed_in_training(module: nnx.Module, x: jax.Array) -> set[str]:
    """The names of the arrays outside Flax's own kinds that a training pass sets."""
    others, changed = nnx.Not((nnx.Param, nnx.BatchStat, nnx.RngState)), set[str]()

    def run(x: jax.Array) -> None:
        live = nnx.merge(*nnx.split(module), copy=True)
        live.train()
        before = _named(nnx.state(live, others))
        _call(live, x, jax.random.key(0), True)
        changed.update(_set_anew(before, _named(nnx.state(live, others))))

    if nnx.state(module, others):
        jax.eval_shape(run, x)
    return changed


def _set_anew(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    """The keys of the arrays that were replaced. A tuple, as `sow` extends, is no state."""
    arrays = (key for key, value in after.items() if isinstance(value, jax.Array))
    return [key for key in arrays if key in before and after[key] is not before[key]]


def from_linen(module: linen.Module, x: jax.Array, track: bool) -> Network:
    """Adapts `module`, which is initialized on the input `x`. `track` is as for `from_nnx`."""

    def in_mode(train: bool) -> tuple[linen.Module, dict[str, Any]]:
        """The module and its arguments. Linen modules take their mode in either place."""
        if arguments := _accepted(module.__call__, _modes(train)):
            return module, arguments
        return module.clone(**_accepted(type(module), _modes(train))), {}

    def variables(key: jax.Array) -> _Flat:
        live, arguments = in_mode(True)
        streams = {"params": key, "dropout": keys.derive(key, "dropout")}
        return traverse_util.flatten_dict(linen.meta.unbox(live.init(streams, x, **arguments)))

    def run(flat: _Flat, x: jax.Array, key: jax.Array, train: bool, mutable: Any) -> Any:
        live, arguments = in_mode(train)
        with linen.intercept_methods(partial(_intercept_linen, train)):
            outputs, changed = live.apply(
                traverse_util.unflatten_dict(flat),
                x,
                # Linen falls back on "params" for any stream that it is not given.
                rngs={"params": keys.derive(key, "other"), "dropout": key},
                mutable=mutable,
                **arguments,
            )
        return outputs, traverse_util.flatten_dict(linen.meta.unbox(changed))

    # Names cannot be split back into paths: some of Linen's own have a "/" in them.
    first = variables(jax.random.key(0))
    params, buffers = (
        {_name(path[1:]): path for path in first if path[0] == collection}
        for collection in _LINEN_OWN
    )
    others = {path: value for path, value in first.items() if path[0] not in _LINEN_OWN}

    def find_changed(x: jax.Array) -> None:
        _, after = run(first, x, jax.random.key(0), True, linen.DenyList("params"))
        buffers.update({_name(path): path for path in _set_anew(others, after)})

    if track and others:
        jax.eval_shape(find_changed, x)
    mutable = sorted({"batch_stats", *(path[0] for path in buffers.values())})
    constants = {path: value for path, value in others.items() if path not in buffers.values()}

    def named(flat: _Flat, paths: dict[str, tuple[str, ...]]) -> Params:
        return {name: flat[path] for name, path in paths.items()}

    def init(key: jax.Array) -> Model:
        drawn = variables(key)
        return Model(named(drawn, params), named(drawn, buffers))

    def apply(model: Model, x: jax.Array, key: jax.Array, train: bool) -> tuple[Any, Params]:
        arrays = model.params | model.buffers
        flat = constants | {path: arrays[name] for name, path in (params | buffers).items()}
        outputs, changed = run(flat, x, key, train, mutable)
        return outputs, named(changed, buffers)

    return Network(init, apply, _types(Model(named(first, params), named(first, buffers))))


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(jnp.shape(array), jnp.result_type(array))


def _types(model: Model) -> Model:
    return jax.tree.map(jnp.result_type, model)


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
    values = {
        _name(path): leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        for path, leaf in nnx.to_flat_state(state)
    }
    return {name: value for name, value in values.items() if value is not None}


def _with_mask(
    call: Callable[..., jax.Array],
    layer: Any,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
) -> jax.Array:
    if uses_running_statistics():  # even where the model asks for the batch's in evaluation
        if isinstance(layer, linen.Module):  # which refuses a mode in both a field and an argument
            object.__setattr__(layer, "use_running_average", None)
        return call(x, True, mask=mask)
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

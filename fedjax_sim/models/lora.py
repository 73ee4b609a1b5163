"""Low-rank adapters on the dense layers of any model (Hu et al., "LoRA", ICLR 2022).

The model is traced as if it had the matrices W + s A B. Each product x (W + s A B) in the trace is
then taken as x W + s (x A) B, so that no client has a matrix of its own, and a cohort under `vmap`
shares one product with W. Only where the model does something else with a matrix is the sum formed.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from fedjax_sim.core import jaxprs, keys
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import LORA_A, LORA_B, Lora, Model, Params
from fedjax_sim.models.adapters import Network

LORA_DEFAULTS = {"client_optimizer": "adam", "client_lr": 1e-3}
EVERY_LAYER = "all"


def with_lora(
    network: Network,
    shapes: Model,
    x: jax.Array,
    rank: int,
    alpha: float,
    targets: Sequence[str],
    head: Collection[str],
) -> tuple[Network, Lora, Callable[[jax.Array], Params]]:
    """Adds adapters to the layers whose names end in one of `targets`.

    Args:
        network: The model.
        shapes: Its abstract arrays.
        x: A batch of inputs.
        rank, alpha: As in `Lora`.
        targets: Endings of layers' names, or EVERY_LAYER for each dense one but the head.
        head: The names of the head's arrays.

    Returns:
        A network whose `apply` also takes adapters, their description, and a function that draws
        them from a key.
    """
    dense = _dense_matrices(network, shapes, x)
    kernels = {_layer(name): name for name in _chosen(shapes.params, dense, targets, head)}
    lora = Lora(rank, alpha, tuple(targets), kernels)
    sides = {}  # the numbers of inputs and of outputs
    for layer, name in kernels.items():
        if f"{layer}/{LORA_A}" in shapes.params:
            raise UsageError(f"The layer {layer} has an adapter already. Leave lora_rank out.")
        shape, axes = shapes.params[name].shape, dense.get(name, 1)
        sides[layer] = math.prod(shape[:axes]), math.prod(shape[axes:])
    if rank > (most := max(map(max, sides.values()))):
        raise UsageError(f"lora_rank is {rank}, and no adapted layer is wider than {most}.")

    def draw(key: jax.Array) -> Params:
        arrays = {}
        for layer, (inputs, outputs) in sides.items():
            own, bound = keys.derive(key, "lora", layer), inputs**-0.5
            arrays[f"{layer}/{LORA_A}"] = jax.random.uniform(
                own, (inputs, rank), float, -bound, bound
            )
            arrays[f"{layer}/{LORA_B}"] = jnp.zeros((rank, outputs))
        return arrays

    return network._replace(apply=partial(_apply, network.apply, lora)), lora, draw


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Adapted:
    """The matrix W + scale * A B, in `dtype`."""

    w: jax.Array  # [inputs..., outputs...]
    a: jax.Array
    b: jax.Array
    scale: float = field(metadata={"static": True})
    dtype: Any = field(metadata={"static": True})

    def whole(self) -> jax.Array:
        return (self.w + self.scale * (self.a @ self.b).reshape(self.w.shape)).astype(self.dtype)

    def after(self, x: jax.Array, product: JaxprEqn) -> jax.Array:
        """The result of an equation that multiplies `x` by this matrix."""
        (base,) = jaxprs.bind(product, [x, self.w.astype(self.dtype)])
        a = self.a.reshape(*self.w.shape[: _input_axes(product)], -1)
        narrow = lax.dot_general(x.astype(a.dtype), a, product.params["dimension_numbers"])
        return base + ((self.scale * narrow) @ self.b).reshape(base.shape).astype(base.dtype)


def _apply(
    apply: Callable[..., Any], lora: Lora, model: Model, x: jax.Array, key: jax.Array, train: bool
) -> Any:
    params, adapted = dict(model.params), {}
    for layer, name in lora.kernels.items():
        a, b = params.pop(f"{layer}/{LORA_A}"), params.pop(f"{layer}/{LORA_B}")
        adapted[name] = _Adapted(params[name], a, b, lora.scale, params[name].dtype)

    def run(matrices: list[jax.Array]) -> Any:
        given = dict(zip(adapted, matrices, strict=True))
        return apply(Model(params | given, model.buffers), x, key, train)

    traced, shapes = jax.make_jaxpr(run, return_shape=True)([params[name] for name in adapted])
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(traced, *adapted.values()))


def _evaluate(traced: Any, *args: Any) -> list[jax.Array]:
    """The results of a traced function, of whose arguments some are _Adapted."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))

    def read(atoms: Any) -> list[Any]:
        return [one.val if isinstance(one, Literal) else values[one] for one in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _results(equation, read(equation.invars)), strict=True))
    return [_whole(value) for value in read(jaxpr.outvars)]


def _results(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    if any(isinstance(one, _Adapted) for one in operands):
        matrix = operands[-1]
        if equation.primitive is primitives.jit_p:
            return _jitted(equation.params["jaxpr"])(*operands)
        if equation.primitive is lax.convert_element_type_p:
            return [replace(matrix, dtype=equation.params["new_dtype"])]
        axes = isinstance(matrix, _Adapted) and _input_axes(equation)
        if axes and math.prod(matrix.w.shape[:axes]) == len(matrix.a):
            return [matrix.after(_whole(operands[0]), equation)]
    return jaxprs.bind(equation, map(_whole, operands))


@lru_cache(maxsize=32)
def _jitted(traced: Any) -> Callable[..., list[jax.Array]]:
    """One function for all calls of a block, so that JAX transforms it once for all layers."""
    return jax.jit(partial(_evaluate, traced))


def _whole(value: Any) -> Any:
    return value.whole() if isinstance(value, _Adapted) else value


def _input_axes(equation: JaxprEqn) -> int:
    """How many first axes of its last operand a dense layer's product sums over, or else 0."""
    if equation.primitive is not lax.dot_general_p:
        return 0
    (_, axes), (_, batch_axes) = equation.params["dimension_numbers"]
    _, matrix = jaxprs.abstract(equation.invars)
    is_dense = not batch_axes and sorted(axes) == list(range(len(axes))) and len(axes) < matrix.ndim
    return len(axes) if is_dense else 0


def _multiplied(jaxpr: Jaxpr, names: Mapping[Var, str]) -> Iterator[tuple[str, int]]:
    """The name and the `_input_axes` of each of the named variables that is a dense matrix."""
    known = dict(names)
    for equation in jaxpr.eqns:
        given = [known.get(one) if isinstance(one, Var) else None for one in equation.invars]
        if not any(given):
            continue
        if equation.primitive is primitives.jit_p:
            inner = equation.params["jaxpr"].jaxpr
            pairs = zip(inner.invars, given, strict=True)
            yield from _multiplied(inner, {variable: name for variable, name in pairs if name})
        elif given[-1] and equation.primitive is lax.convert_element_type_p:
            known[equation.outvars[0]] = given[-1]
        elif given[-1] and (axes := _input_axes(equation)):
            yield given[-1], axes


def _dense_matrices(network: Network, shapes: Model, x: jax.Array) -> dict[str, int]:
    """The names of the dense layers' matrices, each with the number of its axes that are inputs."""
    names = sorted(shapes.params)  # the order of a trace's arguments
    trace = jax.make_jaxpr(lambda model: network.apply(model, x, jax.random.key(0), True))
    jaxpr = trace(shapes).jaxpr
    multiplied = dict(_multiplied(jaxpr, dict(zip(jaxpr.invars, names, strict=False))))
    # The product of a layer in a loop or under `remat` is in an inner program.
    named = {k: 1 for k, v in shapes.params.items() if v.ndim == 2 and _layer(k) != k}
    return {k: axes for k, axes in (named | multiplied).items() if not k.endswith((LORA_A, LORA_B))}


def _chosen(
    params: Params, dense: Collection[str], targets: Sequence[str], head: Collection[str]
) -> list[str]:
    """The names of the matrices that the targets stand for."""

    def matches(target: str, name: str) -> bool:
        if target == EVERY_LAYER:
            return name in dense and name not in head and not _layer(name).endswith("head")
        paths = [name, name.rpartition("/")[0]] if name in dense else [name]
        ending = "/" + target.replace(".", "/")
        is_matrix = name in dense or params[name].ndim == 2
        return is_matrix and any(f"/{path.replace('.', '/')}".endswith(ending) for path in paths)

    for target in targets:
        if not any(matches(target, name) for name in params):
            if target == EVERY_LAYER:
                raise UsageError(
                    "LoRA needs a dense layer beside the head, and this model has none. To adapt "
                    "the head or another matrix, name it in lora_targets."
                )
            endings = dict.fromkeys(_layer(name).rpartition("/")[2] for name in sorted(dense))
            raise UsageError(
                f"The LoRA target {target!r} matches no dense layer. The names of this model's end "
                f"in: {', '.join(endings) or 'nothing, since it has none'}."
            )
    return [name for name in params if any(matches(target, name) for target in targets)]


def _layer(matrix: str) -> str:
    return matrix.removesuffix("/kernel")

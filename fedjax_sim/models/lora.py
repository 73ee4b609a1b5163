"""Low-rank adapters on the dense layers of any model (Hu et al., "LoRA", ICLR 2022)."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Var, primitives

from fedjax_sim.core import keys
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import LORA_A, LORA_B, Lora, Model, Params
from fedjax_sim.models.adapters import Network
from fedjax_sim.models.matrices import Matrix, input_axes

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
        network: The model, which takes a Matrix in place of an array.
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


def _apply(apply: Callable[..., Any], lora: Lora, model: Model, *args: Any) -> Any:
    params: dict[str, Any] = dict(model.params)
    for layer, name in lora.kernels.items():
        a, b, w = params.pop(f"{layer}/{LORA_A}"), params.pop(f"{layer}/{LORA_B}"), params[name]
        params[name] = Matrix(w.w if isinstance(w, Matrix) else w, w.dtype, (a, lora.scale * b))
    return apply(Model(params, model.buffers), *args)


def _multiplied(jaxpr: Jaxpr, names: Mapping[Var, str]) -> Iterator[tuple[str, int]]:
    """The name and the `input_axes` of each of the named variables that is a dense matrix."""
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
        elif given[-1] and (axes := input_axes(equation)):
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

"""Finds the convolutions of a local step that may go through Fourier transforms.

The transforms turn an exact zero into rounding noise, and break ties. A forward pass cannot take
that, since ReLU and pooling compare its results. A backward pass is linear in its gradients, and so
is SGD, so there the noise stays as small as any rounding. Adam would divide by it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import compress

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params, primitives

from fedjax_sim.core import jaxprs
from fedjax_sim.engine.backend.cpu import spectral
from fedjax_sim.engine.backend.rewriting import Rule

_FEWEST_TAPS = 16
_SMOOTH = {
    *(lax.conv_general_dilated_p, lax.dot_general_p, lax.mul_p, lax.square_p, lax.neg_p),
    *(lax.add_p, primitives.add_jaxvals_p, lax.sub_p, lax.reduce_sum_p, lax.reduce_window_sum_p),
    *(lax.reshape_p, lax.transpose_p, lax.squeeze_p, lax.broadcast_in_dim_p, lax.rev_p),
    *(lax.slice_p, lax.split_p, lax.concatenate_p, lax.pad_p, lax.select_n_p),
}
_SMOOTH_IN_FIRST_OPERAND = {lax.div_p, lax.select_and_scatter_add_p}


def fourier_transforms(step: Jaxpr) -> Rule:
    """The rule for the wide convolutions of `step` whose rounding nothing in it can magnify."""
    harmless: dict[Var, bool] = {}
    _magnified_inputs(step, [False] * len(step.outvars), harmless)

    def rule(equation: JaxprEqn) -> Callable[..., jax.Array] | None:
        if equation.primitive is not lax.conv_general_dilated_p or not _is_wide(equation):
            return None
        return spectral.fourier_transforms(equation) if harmless.get(equation.outvars[0]) else None

    return rule


def _magnified_inputs(
    jaxpr: Jaxpr, outputs: Sequence[bool], harmless: dict[Var, bool]
) -> list[bool]:
    """For each input, whether its noise could be magnified, given that for each output.

    Notes in `harmless` the opposite for each convolution's result.
    """
    magnified = set(jaxprs.variables(compress(jaxpr.outvars, outputs)))
    for equation in reversed(jaxpr.eqns):
        primitive, count = equation.primitive, len(equation.invars)
        # A scalar, such as the norm that clips a gradient, is a sum that the noise hardly moves.
        results = [
            v in magnified and getattr(v.aval, "shape", None) != () for v in equation.outvars
        ]
        if primitive is lax.conv_general_dilated_p:  # one jitted function may be called many times
            (result,) = equation.outvars
            harmless[result] = harmless.get(result, True) and not results[0]
        if primitive is primitives.jit_p:
            operands = _magnified_inputs(equation.params["jaxpr"].jaxpr, results, harmless)
        elif primitive in _SMOOTH:
            operands = [any(results)] * count
        elif primitive in _SMOOTH_IN_FIRST_OPERAND:
            operands = [any(results), True]
        else:
            operands = [True] * count
            for inner in jaxprs_in_params(equation.params):
                _magnified_inputs(inner, [True] * len(inner.outvars), harmless)
        magnified.update(jaxprs.variables(compress(equation.invars, operands)))
    return [one in magnified for one in jaxpr.invars]


def _is_wide(equation: JaxprEqn) -> bool:
    """Whether a layer's kernel has many taps. In that kernel's gradient, they are the outputs."""
    layout = equation.params["dimension_numbers"]
    _, kernel, result = jaxprs.abstract([*equation.invars, *equation.outvars])
    sides = ((kernel, layout.rhs_spec), (result, layout.out_spec))
    return all(math.prod(one.shape[a] for a in spec[2:]) >= _FEWEST_TAPS for one, spec in sides)

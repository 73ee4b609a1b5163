"""FLOPs and memory of a function, from XLA's analysis of its HLO for the CPU.

The CPU is the target on every machine, because library calls on accelerators are not costed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params, primitives
from jax.interpreters.partial_eval import dce_jaxpr

from fedjax_sim.core import jaxprs

# Calls of code that XLA cannot analyse. `jax.lax` and `jax.extend` export none of these primitives,
# so they are matched by name, and a test traces each of them.
_EXTERNAL_CALLS = frozenset({"pure_callback", "io_callback", "ffi_call", "pallas_call"})
_RUNNING = (lax.cumsum_p, lax.cumprod_p, lax.cummax_p, lax.cummin_p, lax.cumlogsumexp_p)
# What JAX raises for an operation that only an accelerator has: a primitive without a rule for the
# CPU, such as cuDNN's attention; a Pallas kernel; and an external call that is not registered.
_NO_CPU_FORM = (NotImplementedError, ValueError, jax.errors.JaxRuntimeError)
# Branches whose costs differ by more than this share of the whole make the cost depend on data.
_BRANCH_TOLERANCE = 0.01


class Memory(NamedTuple):
    """The memory that one call of a compiled function uses."""

    traffic: float  # bytes read and written; NaN if a loop or an external call hides some
    peak: float  # bytes of arguments, results and scratch space


def count_flops(function: Callable[..., Any], *args: Any) -> float:
    """The FLOPs of one call on arguments of these shapes, or NaN where they cannot be known."""
    whole = jax.make_jaxpr(function)(*args).jaxpr
    traced = jaxprs.edit(whole, _as_costed)
    live, _ = dce_jaxpr(traced, [True] * len(traced.outvars), instantiate=True)
    if any(map(_has_unknown_cost, jaxprs.equations(live))):
        return math.nan
    spreads: list[float] = []
    flops = _count(live, spreads, 1)
    return flops if sum(spreads) <= _BRANCH_TOLERANCE * flops else math.nan


def measure_memory(function: Callable[..., Any], *args: Any) -> Memory:
    """The memory that one call moves and holds once it is compiled. NaN if it has no CPU form."""
    with jax.default_device(_cpu()):
        traced = jax.jit(function).trace(*args)
        try:
            compiled = traced.lower().compile()
        except _NO_CPU_FORM:
            return Memory(math.nan, math.nan)
    held: Any = compiled.memory_analysis()
    peak = held.argument_size_in_bytes + held.output_size_in_bytes + held.temp_size_in_bytes
    analysis: Any = compiled.cost_analysis()
    equations = jaxprs.equations(traced.jaxpr.jaxpr)
    hidden = any(one.primitive is lax.scan_p or _has_unknown_cost(one) for one in equations)
    return Memory(math.nan if hidden else analysis.get("bytes accessed", 0.0), peak)


def _has_unknown_cost(equation: JaxprEqn) -> bool:
    """Whether an equation is a loop of unknown length or a call of external code."""
    return equation.primitive is lax.while_p or equation.primitive.name in _EXTERNAL_CALLS


def _as_costed(equation: JaxprEqn) -> JaxprEqn:
    """The equation, or a stand-in where XLA would count other work than a client's."""
    if equation.primitive is primitives.random_bits_p:  # some 40 integer operations a dropout unit
        (bits,) = jaxprs.abstract(equation.outvars)
        return jaxprs.substitute(equation, lambda key: jax.numpy.zeros(bits.shape, bits.dtype))
    if equation.primitive in _RUNNING:  # XLA sums a window for each entry, where one step will do
        return jaxprs.substitute(equation, lambda x: lax.max(x, lax.rev(x, range(x.ndim))))
    return jaxprs.without_uncosted(equation)


def _cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]


def _analyse(function: Callable[..., Any], args: Any) -> float:
    """XLA's own count of FLOPs, which takes a loop's body once. NaN if a library does the work."""
    with jax.default_device(_cpu()):
        traced = jax.jit(function).trace(*args)
        try:
            lowered = traced.lower()
        except _NO_CPU_FORM:
            return math.nan
        if "custom_call @lapack" in lowered.as_text():
            return math.nan
        analysis: Any = lowered.cost_analysis()
    return float(analysis.get("flops", 0.0))


def _count(jaxpr: Jaxpr, spreads: list[float], repeats: int) -> float:
    """The FLOPs of one run of `jaxpr`, taking the costliest branch of each conditional.

    Args:
        jaxpr: The program.
        spreads: Receives, for each conditional, the FLOPs by which its branches differ in all.
        repeats: How often the loops around `jaxpr` run it.
    """

    def run(constants: Any, args: Any) -> Any:
        return jaxpr_as_fun(ClosedJaxpr(jaxpr, constants))(*args)

    args = (jaxprs.abstract(jaxpr.constvars), jaxprs.abstract(jaxpr.invars))
    return _analyse(run, args) + _uncounted(jaxpr, spreads, repeats)


def _uncounted(jaxpr: Jaxpr, spreads: list[float], repeats: int) -> float:
    """The FLOPs that `_analyse` leaves out of loops and conditionals, found without unrolling."""
    uncounted = 0.0
    for one in jaxpr.eqns:
        inner = list(jaxprs_in_params(one.params))
        if one.primitive is lax.scan_p:
            length = one.params["length"]
            uncounted += length * _count(inner[0], spreads, repeats * length) - _analyse_equation(
                one
            )
        elif one.primitive is lax.cond_p:
            branches = [_count(branch, spreads, repeats) for branch in inner]
            spreads.append(repeats * (max(branches) - min(branches)))
            uncounted += max(branches) - _analyse_equation(one)
        else:
            uncounted += sum(_uncounted(body, spreads, repeats) for body in inner)
    return uncounted


def _analyse_equation(equation: JaxprEqn) -> float:
    return _analyse(
        lambda *args: equation.primitive.bind(*args, **equation.params),
        jaxprs.abstract(equation.invars),
    )

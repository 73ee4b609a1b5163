"""Finds a model's hidden units: the axes of its arrays that can be cut short together.

It follows each axis through the traced forward pass. Axes that an operation pairs up, as a product
or a residual sum does, form a group. A group that touches neither the inputs nor the outputs is a
hidden layer's units.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Examples, Task

_GIVEN = "the data"  # the reason that an axis stays whole, where that is no operation
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "closed_call")


class Units(NamedTuple):
    """An axis of length outer * width * inner. Those two are 1 unless a map was flattened."""

    outer: int
    width: int
    inner: int


class Narrowing(NamedTuple):
    """How a model is made narrower."""

    axes: Mapping[str, Mapping[int, Units]]  # by an array's name, the axes that run over units
    readers: frozenset[str]  # the weights that multiply hidden units' outputs


class _Axis:
    """An axis of an array. `root` is the same for all axes of a group, and has their facts."""

    def __init__(self, size: int, *reasons: str, parts: Sequence["_Axis"] = ()) -> None:
        self.size, self.reasons, self.parts, self._parent = size, set(reasons), parts, self

    @property
    def root(self) -> "_Axis":
        while self._parent is not self._parent._parent:
            self._parent = self._parent._parent
        return self._parent

    def keep_whole(self, *reasons: str) -> None:
        self.root.reasons.update(reasons)
        for part in self.root.parts:
            part.keep_whole(*reasons)

    def join(self, other: "_Axis") -> None:
        a, b = self.root, other.root
        if a is b or 1 in (a.size, b.size):
            return
        if [one.size for one in a.parts] == [one.size for one in b.parts]:
            for pair in zip(a.parts, b.parts, strict=True):
                _Axis.join(*pair)
        elif a.parts and b.parts:
            b.keep_whole("reshape")
        b._parent, a.parts = a, a.parts or b.parts
        a.keep_whole(*a.reasons, *b.reasons)


class _Array(NamedTuple):
    axes: Sequence[_Axis]
    learnt: bool  # it depends on the model's arrays
    name: str | None = None  # set if it is one of those, at most rearranged


def find_units(task: Task, sample: Examples) -> Narrowing:
    """Raises a UsageError, whose text is only the reason, for a model that cannot be narrowed."""
    model = jax.eval_shape(task.init, sample.key)
    forward = jax.make_jaxpr(lambda m, task, e: task.apply(m, e, train=False).outputs)
    jaxpr = dce_jaxpr(forward(model, task, sample).jaxpr, [True], instantiate=True)[0]
    names = [*sorted(model.params), *sorted(model.buffers)]
    arrays = [
        _Array([_Axis(size) for size in var.aval.shape], True, name)  # type: ignore[attr-defined]
        for name, var in zip(names, jaxpr.invars, strict=False)
    ]
    read: list[tuple[str, _Axis]] = []
    for axis in _follow(jaxpr, arrays, read)[0].axes:
        axis.keep_whole(_GIVEN)
    found = {
        name: {at: units for at, axis in enumerate(array.axes) if (units := _units(axis, name))}
        for name, array in zip(names, arrays, strict=True)
    }
    readers = frozenset(name for name, axis in read if _units(axis, name))
    if not readers:
        raise UsageError("it has no hidden layer whose weights train")
    return Narrowing({name: axes for name, axes in found.items() if axes}, readers)


def _units(axis: _Axis, name: str) -> Units | None:
    parts = [part.root for part in axis.root.parts or [axis]]
    for part in parts:
        if part.size > 1 and part.reasons and _GIVEN not in part.reasons:
            raise UsageError(
                f"the units of {name} pass through the operation {min(part.reasons)!r}. Dense, "
                "convolutional, pooling and batch or layer normalization layers can be narrowed"
            )
    free = [at for at, part in enumerate(parts) if part.size > 1 and not part.reasons]
    if len(free) > 1:
        raise UsageError(f"an axis of {name} runs over the units of several layers")
    sizes = [part.size for part in parts]
    return next(
        (Units(math.prod(sizes[:n]), sizes[n], math.prod(sizes[n + 1 :])) for n in free), None
    )


def _follow(jaxpr: Jaxpr, given: Sequence[_Array], read: list[tuple[str, _Axis]]) -> list[_Array]:
    """The results of a program on these first arguments. Any other input is the data's."""
    known: dict[Var, _Array] = dict(zip(jaxpr.invars, given, strict=False))

    def of(atom: Any) -> _Array:
        found = known.get(atom) if isinstance(atom, Var) else None
        return found or _Array([_Axis(size, _GIVEN) for size in atom.aval.shape], False)

    for equation in jaxpr.eqns:
        inputs, name = list(map(of, equation.invars)), equation.primitive.name
        learnt = any(one.learnt for one in inputs)
        if name in _CALLS:
            results = _follow(next(iter(jaxprs_in_params(equation.params))), inputs, read)
        elif (axes := _result_axes(equation, inputs, read)) is not None:
            rearranged = name in ("convert_element_type", "transpose", "reshape", "copy")
            results = [_Array(axes, learnt, inputs[0].name if rearranged else None)]
        else:
            for axis in (axis for one in inputs for axis in one.axes):
                axis.keep_whole(name)
            shapes: Any = (one.aval.shape for one in equation.outvars)  # type: ignore[attr-defined]
            reason = name if learnt else _GIVEN
            results = [_Array([_Axis(size, reason) for size in one], learnt) for one in shapes]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(of, jaxpr.outvars))


def _result_axes(
    equation: JaxprEqn, inputs: Sequence[_Array], read: list[tuple[str, _Axis]]
) -> list[_Axis] | None:
    """Joins the axes that an operation pairs up, and gives its result's. None if it is unknown."""
    if len(equation.outvars) != 1 or not inputs or any(jaxprs_in_params(equation.params)):
        return None
    primitive, params, x = equation.primitive, equation.params, inputs[0].axes
    shape: Any = equation.outvars[0].aval.shape  # type: ignore[attr-defined]

    def contract(first: int, second: int) -> None:
        x[first].join(inputs[1].axes[second])
        read.extend((one.name, x[first]) for one in inputs if one.name)

    if primitive is lax.dot_general_p:
        (summed, batch), y = params["dimension_numbers"], inputs[1].axes
        for pair in zip(*summed, strict=True):
            contract(*pair)
        for first, second in zip(*batch, strict=True):
            x[first].join(y[second])
        rest = (_without(axes, *summed[at], *batch[at]) for at, axes in enumerate((x, y)))
        return [*(x[at] for at in batch[0]), *(axis for own in rest for axis in own)]
    if primitive is lax.conv_general_dilated_p and params["feature_group_count"] == 1:
        (image, kernel, out), w = params["dimension_numbers"], inputs[1].axes
        contract(image[1], kernel[1])
        for at in kernel[2:]:
            w[at].keep_whole(_GIVEN)
        kept = {out[0]: x[image[0]], out[1]: w[kernel[0]]}
        return [kept.get(at) or _Axis(size, _GIVEN) for at, size in enumerate(shape)]
    if primitive is lax.broadcast_in_dim_p:
        kept = dict(zip(params["broadcast_dimensions"], x, strict=True))
        return [
            kept[n] if n in kept and kept[n].size > 1 else _Axis(s) for n, s in enumerate(shape)
        ]
    if primitive is lax.transpose_p:
        return [x[at] for at in params["permutation"]]
    if primitive in (lax.reshape_p, lax.squeeze_p):
        return _reshaped([axis for axis in x if axis.size > 1], shape)
    if "window_dimensions" in params:
        spans = zip(x, params["window_dimensions"], shape, strict=True)
        return [
            a if (span, a.size) == (1, size) else _Axis(size, _GIVEN) for a, span, size in spans
        ]
    if primitive.name.startswith("reduce_") and "axes" in params:
        return _without(x, *params["axes"])
    return _elementwise([one.axes for one in inputs if one.axes], shape)


def _without(axes: Sequence[_Axis], *positions: int) -> list[_Axis]:
    return [axis for at, axis in enumerate(axes) if at not in positions]


def _reshaped(axes: list[_Axis], shape: Sequence[int]) -> list[_Axis] | None:
    """Axes may be merged, and not split."""
    result = []
    for size in shape:
        parts: list[_Axis] = []
        while axes and math.prod(part.size for part in parts) < size:
            parts.append(axes.pop(0))
        if math.prod(part.size for part in parts) != size:
            return None
        flat = [inner for part in parts for inner in part.root.parts or [part]]
        result.append(parts[0] if len(parts) == 1 else _Axis(size, parts=flat))
    return result


def _elementwise(operands: list[Sequence[_Axis]], shape: Sequence[int]) -> list[_Axis] | None:
    if any(len(axes) != len(shape) for axes in operands):
        return None
    pairs = [(axis, at) for axes in operands for at, axis in enumerate(axes)]
    if any(axis.size not in (1, shape[at]) for axis, at in pairs):
        return None
    result = [_Axis(size) for size in shape]
    for axis, at in pairs:
        axis.join(result[at])
    return result

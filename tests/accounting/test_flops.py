import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback, pallas
from jax.extend.core import Primitive

from fedjax_sim.accounting.flops import count_flops, measure_memory
from fedjax_sim.core import jaxprs

MATRIX, PRODUCT = jax.ShapeDtypeStruct((50, 50), "float32"), 2 * 50**3


def power(a, times, **options):
    return lax.scan(lambda b, _: (b @ a, None), a, length=times, **options)[0]


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda a: power(a, 10_000), 10_000),
        (lambda a: power(a, 7, unroll=3), 7),
        (lambda a: lax.fori_loop(0, 4, lambda i, b: jax.jit(lambda b: power(b, 5))(b), a), 20),
        (lambda a: (power(a, 9), a @ a)[1], 1),
        (lambda a: lax.cond(a[0, 0] > 0, lambda: power(a, 3), lambda: a @ a @ a @ a), 3),
    ],
    ids=["long", "unrolled", "nested", "unused", "like branches"],
)
def test_loops_of_known_length_are_counted(function, products):
    assert count_flops(function, MATRIX) == pytest.approx(products * PRODUCT, rel=1e-3)


def loop_of_unknown_length(a):
    return lax.while_loop(lambda b: b[0, 0] < 9, lambda b: b @ a, a)


def pallas_square(a):
    def kernel(source, target):
        target[...] = source[...] @ source[...]

    return pallas.pallas_call(kernel, out_shape=MATRIX, interpret=True)(a)


# The last four are recognized by name, so a case fails if JAX changes that name.
UNKNOWN_COSTS = {
    "while": loop_of_unknown_length,
    "unlike branches": lambda a: lax.cond(a[0, 0] > 0, lambda: a @ a, lambda: a),
    "lapack": jnp.linalg.cholesky,
    "pure_callback": lambda a: jax.pure_callback(np.linalg.inv, MATRIX, a),
    "io_callback": lambda a: io_callback(np.linalg.inv, MATRIX, a),
    "ffi_call": lambda a: jax.ffi.ffi_call("never_called", MATRIX)(a),
    "pallas_call": pallas_square,
}


@pytest.mark.parametrize("case", UNKNOWN_COSTS)
def test_a_cost_that_cannot_be_known_is_not_guessed(case):
    assert np.isnan(count_flops(UNKNOWN_COSTS[case], MATRIX))


def test_drawing_random_bits_is_not_arithmetic():
    def dropout(key, a):
        return jnp.where(jax.random.bernoulli(jax.random.fold_in(key, 1), shape=a.shape), a, 0)

    assert 0 < count_flops(dropout, jax.random.key(0), MATRIX) <= 10 * 50**2


def test_an_uncosted_change_is_computed_and_not_counted():
    def cube_at_the_cost_of_a_square(a):
        return jaxprs.uncosted(a @ a, a @ a @ a)

    assert count_flops(cube_at_the_cost_of_a_square, MATRIX) == PRODUCT
    assert jax.jit(cube_at_the_cost_of_a_square)(np.array([[2.0]])).item() == 8


@pytest.mark.parametrize(
    ("function", "known"),
    [(lambda a: a + 1, True), (lambda a: power(a, 3), False), (loop_of_unknown_length, False)],
    ids=["no loop", "scan", "while"],
)
def test_memory_traffic_is_known_only_without_loops(function, known):
    traffic, peak = measure_memory(function, MATRIX)
    read_and_written = 2 * 4 * 50**2
    assert traffic == pytest.approx(read_and_written, rel=0.01) if known else np.isnan(traffic)
    assert peak >= read_and_written


@pytest.mark.parametrize("running", [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin])
@pytest.mark.parametrize("steps", [16, 1024])
def test_a_running_total_costs_one_operation_for_each_entry(running, steps):
    x = jax.ShapeDtypeStruct((8, steps), "float32")
    assert count_flops(lambda x: running(x, axis=1), x) == 8 * steps


ONLY_ON_A_GPU = {
    "pallas": lambda a: pallas.pallas_call(lambda x, out: out.__setitem__(..., x[...]), MATRIX)(a),
    "external call": UNKNOWN_COSTS["ffi_call"],
    "no rule for the CPU": lambda a: gpu_primitive().bind(a),
}


def gpu_primitive():
    """As cuDNN's attention is one. JAX refuses to trace that without a GPU."""
    primitive = Primitive("only_on_a_gpu")
    primitive.def_abstract_eval(lambda a: a)
    return primitive


@pytest.mark.parametrize("case", ONLY_ON_A_GPU)
def test_an_operation_that_only_an_accelerator_has_makes_costs_unknown(case):
    def step(a):
        return lax.map(ONLY_ON_A_GPU[case], (a @ a)[None])

    assert np.isnan([count_flops(step, MATRIX), *measure_memory(step, MATRIX)]).all()

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import fedjax_sim as fs
from fedjax_sim.core import jaxprs
from fedjax_sim.engine.backend.cpu import spectral
from fedjax_sim.engine.backend.cpu.staging import staged
from fedjax_sim.engine.backend.platforms import backend_for
from fedjax_sim.engine.backend.rewriting import rewritten
from tests import support
from tests.support import assert_close


def accelerated(function, platform, fourier=False):
    return rewritten(function, [spectral.faster] * fourier + list(backend_for(platform).rules))


NHWC = ("NHWC", "HWIO", "NHWC")
CONVOLUTIONS = {
    "same": ((2, 6, 7, 3), (3, 3, 3, 4), {"padding": "SAME"}),
    "strided": ((2, 9, 8, 2), (3, 2, 2, 3), {"window_strides": (2, 3)}),
    "dilated": ((1, 9, 9, 2), (3, 3, 2, 2), {"rhs_dilation": (2, 1), "padding": [(2, 0), (1, 3)]}),
    "transposed": ((2, 3, 4, 2), (3, 3, 2, 3), {"lhs_dilation": (2, 2), "padding": [(2, 2)] * 2}),
    "grouped": ((2, 5, 5, 4), (3, 3, 2, 6), {"feature_group_count": 2}),
    "nchw": ((2, 3, 6, 5), (4, 3, 2, 2), {"dimension_numbers": ("NCHW", "OIHW", "NCHW")}),
    "1d": (
        (2, 41, 3),
        (4, 3, 2),
        {"window_strides": (2,), "dimension_numbers": ("NWC", "WIO", "NWC")},
    ),
    "tiny": ((3, 2, 2, 4), (3, 3, 4, 5), {"padding": "SAME"}),
    "tiny strided": ((3, 4, 3, 2), (3, 3, 2, 5), {"window_strides": (2, 2), "padding": "SAME"}),
    "tiny, with outputs that meet nothing": (
        (2, 3, 1, 2),
        (4, 3, 2, 1),
        {
            "lhs_dilation": (1, 3),
            "rhs_dilation": (2, 1),
            "padding": [(3, 1), (-1, 2)],
            "dimension_numbers": ("NCHW", "OIHW", "NCHW"),
        },
    ),
}


def primitives(function, *args):
    return {one.primitive.name for one in jaxprs.equations(jax.make_jaxpr(function)(*args).jaxpr)}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_and_both_its_gradients_are_unchanged(case, platform):
    *shapes, options = CONVOLUTIONS[case]
    options = {"window_strides": (1, 1), "padding": "VALID", "dimension_numbers": NHWC} | options
    args = [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in shapes]
    convolve = partial(lax.conv_general_dilated, precision="highest", **options)
    plain = jax.value_and_grad(lambda x, kernel: jnp.square(convolve(x, kernel)).sum(), (0, 1))
    fast = accelerated(plain, platform)
    for ours, theirs in zip(
        *(jax.tree.leaves(jax.jit(f)(*args)) for f in (fast, plain)), strict=True
    ):
        assert_close(ours, theirs)
    if platform == "cpu" and not case.startswith("tiny"):
        assert "optimization_barrier" in primitives(fast, *args)
    elif case != "grouped":
        assert "conv_general_dilated" not in primitives(fast, *args)


@pytest.mark.parametrize(
    ("window", "padding"), [((2, 2), "VALID"), ((2, 2), "SAME"), ((3, 2), [(1, 1), (1, 0)])]
)
def test_pooling_and_its_gradient_are_unchanged_even_among_ties(window, padding):
    x = np.random.default_rng(0).integers(-2, 1, size=(2, 7, 9, 3)).astype("float32")

    def plain(x):
        pooled, back = jax.vjp(lambda x: nnx.max_pool(x, window, window, padding), x)
        return pooled, back(jnp.arange(1.0, pooled.size + 1).reshape(pooled.shape))

    def in_a_loop(x):
        return lax.map(plain, x[None])

    fast = accelerated(in_a_loop, "cpu")
    assert_close(jax.jit(fast)(x), jax.jit(in_a_loop)(x), 0)
    assert not primitives(fast, x) & {"reduce_window_max", "select_and_scatter_add"}


@pytest.mark.parametrize(("inputs", "units"), [(60, 5), (1024, 1030)])
def test_a_dense_layers_gradients_are_unchanged(inputs, units):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype("float32") for shape in ((10, inputs), (inputs, units)))
    fast = accelerated(jax.grad(lambda x, w: jnp.square(x @ w).sum() / 2, (0, 1)), "cpu")
    with jax.default_matmul_precision("float32"):
        assert_close(jax.jit(fast)(x, w)[0], x @ w @ w.T)
        assert_close(jax.jit(fast)(x, w)[1], x.T @ (x @ w))
    assert ("pad" if units > 1000 else "optimization_barrier") in primitives(fast, x, w)


@pytest.mark.parametrize("seed", range(8))
def test_a_convolution_by_fourier_transforms_equals_a_numpy_loop(seed, monkeypatch):
    monkeypatch.setattr(spectral, "_WORTHWHILE", np.inf)
    rng = np.random.default_rng(seed)
    sides, taps, padding = (
        rng.integers(5, 17, 2),
        rng.integers(1, 6, 2),
        rng.integers(5, size=(2, 2)),
    )
    x, kernel = (rng.normal(size=s).astype("float32") for s in ((2, *sides, 3), (*taps, 3, 4)))
    padded = np.pad(x.astype(float), [(0, 0), *padding, (0, 0)])
    rows, columns = padded.shape[1:3] - taps + 1
    expected = sum(
        padded[:, i : i + rows, j : j + columns] @ kernel[i, j] for i, j in np.ndindex(*taps)
    )

    def convolve(x, kernel):
        if seed % 2:
            x, kernel = x.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1)
        layout = ("NCHW", "OIHW", "NHWC") if seed % 2 else NHWC
        return lax.conv_general_dilated(x, kernel, (1, 1), padding.tolist(), None, None, layout)

    fast = accelerated(convolve, "cpu", fourier=True)
    assert "conv_general_dilated" not in primitives(fast, x, kernel)
    with jax.default_matmul_precision("float32"):
        assert_close(jax.jit(fast)(x, kernel), expected, 2e-6)


def test_fourier_transforms_serve_wide_kernels_and_only_on_request():
    def direct(taps, **options):
        convolve = partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME")
        fast = accelerated(partial(convolve, dimension_numbers=NHWC), "cpu", **options)
        args = jnp.zeros((41, 14, 14, 32)), jnp.zeros((taps, taps, 32, 64))
        return "conv_general_dilated" in primitives(fast, *args)

    assert [direct(5, fourier=True), direct(3, fourier=True), direct(5)] == [False, True, True]


@pytest.mark.parametrize("units", [7, 2**15], ids=["no large matrix", "a large matrix"])
def test_a_staged_function_equals_its_vmap(units):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype("float32") for shape in ((3, 4, 32), (32, units)))
    pieces = {"x": x, "late": x[..., 0] > 0}

    def both(w):
        def function(piece):
            scaled, hidden = w / jnp.abs(w).max(), jnp.tanh(piece["x"])
            outputs = (hidden @ scaled).max(axis=1) + hidden.sum(axis=1)
            return jnp.where(piece["late"], outputs, scaled[0, 0]), piece["x"], 2.0

        return staged(function, pieces), jax.vmap(function)(pieces)

    assert_close(*jax.jit(both)(w))
    (loop,) = (one for one in jax.make_jaxpr(both)(w).eqns if one.primitive.name == "scan")
    inside = {one.primitive.name for one in jaxprs.equations(loop.params["jaxpr"].jaxpr)}
    assert "tanh" in inside
    assert ("dot_general" in inside) == (units == 7)


class UsersCnn(nnx.Module):
    def __init__(self, spec, rngs):
        self.first, self.second = (
            nnx.Conv(2, 3, (3, 3), rngs=rngs),
            nnx.Conv(3, 2, (3, 3), rngs=rngs),
        )
        self.head = nnx.Linear(18, spec.num_outputs, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(jnp.tanh(self.second(jnp.tanh(self.first(x)))), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


def test_a_users_cnn_trains_alike_on_the_fast_and_the_plain_path():
    data = support.federation((4, 8, 6, 12), shape=(6, 6, 2))
    task = fs.make_task(UsersCnn, data)
    modes = {"debug": True}, {"chunk_size": 1}, {"chunk_size": 2, "devices": jax.devices()[:2]}
    plain, *fast = (
        sim.model(support.run(sim, 2)[0])
        for sim in (support.simulate(fs.fedavg(), data, task, **mode) for mode in modes)
    )
    for model in fast:
        assert_close(model, plain)


def test_a_row_that_is_not_finite_spoils_no_other_rows_product():
    x, w = np.ones((4, 1024), "float32"), np.ones((1024, 1024), "float32")
    x[0, 0] = np.inf
    found = jax.jit(accelerated(lambda x, w: jnp.einsum("bi,oi->bo", x, w), "cpu"))(x, w)
    assert found[:, 0].tolist() == [np.inf, 1024, 1024, 1024]

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import fedjax_sim as fs
from fedjax_sim.core import jaxprs
from fedjax_sim.engine.backend.cpu import spectral
from fedjax_sim.engine.backend.cpu.blockwise import map_blocks
from fedjax_sim.engine.backend.gpu.convolutions import grouped
from fedjax_sim.engine.backend.platforms import backend_for
from fedjax_sim.engine.backend.rewriting import rewritten
from tests import support
from tests.support import assert_close


def accelerated(function, platform, fourier=False):
    return rewritten(
        function, [spectral.fourier_transforms] * fourier + list(backend_for(platform).rules)
    )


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
    return {one.primitive for one in jaxprs.equations(jax.make_jaxpr(function)(*args).jaxpr)}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_and_both_its_gradients_are_unchanged(case):
    *shapes, options = CONVOLUTIONS[case]
    options = {"window_strides": (1, 1), "padding": "VALID", "dimension_numbers": NHWC} | options
    args = [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in shapes]
    convolve = partial(lax.conv_general_dilated, precision="highest", **options)
    plain = jax.value_and_grad(lambda x, kernel: jnp.square(convolve(x, kernel)).sum(), (0, 1))
    expected = jax.tree.leaves(jax.jit(plain)(*args))
    fast = jax.jit(accelerated(plain, "cpu"))
    for ours, theirs in zip(jax.tree.leaves(fast(*args)), expected, strict=True):
        assert_close(ours, theirs)
    if case.startswith("tiny"):
        assert lax.conv_general_dilated_p not in primitives(fast, *args)
    else:
        assert lax.optimization_barrier_p in primitives(fast, *args)


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_both_gpu_forms_give_each_lane_its_own_convolution(case):
    *shapes, options = CONVOLUTIONS[case]
    options = {"window_strides": (1, 1), "padding": "VALID", "dimension_numbers": NHWC} | options
    rng = np.random.default_rng(0)
    args = [rng.normal(size=(3, *shape)).astype("float32") for shape in shapes]
    convolve = partial(lax.conv_general_dilated, precision="highest", **options)
    lanes = jax.vmap(jax.value_and_grad(lambda x, k: jnp.square(convolve(x, k)).sum(), (0, 1)))
    forms = [rewritten(lanes, [partial(grouped, form)]) for form in ("cudnn", "patches")]
    expected, *found = jax.jit(lambda *args: [one(*args) for one in (lanes, *forms)])(*args)
    assert_close(found, [expected] * 2)
    convolves = [lax.conv_general_dilated_p in primitives(one, *args) for one in forms]
    assert convolves == [True, case == "grouped"]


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

    fast = jax.jit(accelerated(in_a_loop, "cpu"))
    assert_close(fast(x), jax.jit(in_a_loop)(x), 0)
    replaced = {lax.reduce_window_max_p, lax.select_and_scatter_add_p}
    assert primitives(in_a_loop, x) >= replaced
    assert not primitives(fast, x) & replaced


@pytest.mark.parametrize(("inputs", "units"), [(60, 5), (128, 130)])
def test_a_dense_layers_gradients_are_unchanged(inputs, units):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype("float32") for shape in ((10, inputs), (inputs, units)))
    fast = accelerated(jax.grad(lambda x, w: jnp.square(x @ w).sum() / 2, (0, 1)), "cpu")
    with jax.default_matmul_precision("float32"):
        assert_close(jax.jit(fast)(x, w)[0], x @ w @ w.T)
        assert_close(jax.jit(fast)(x, w)[1], x.T @ (x @ w))
    if units > 100:  # only the sum of outer products adds
        assert lax.add_p in primitives(fast, x, w)
    else:
        assert lax.optimization_barrier_p in primitives(fast, x, w)


@pytest.mark.parametrize(("rows", "inputs"), [(10, 1024), (3, 1100)])
def test_a_small_batch_times_a_large_matrix_is_unchanged(rows, inputs):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype("float32") for shape in ((rows, inputs), (inputs, 1030)))
    plain = jax.grad(lambda x, w: jnp.square(x @ w).sum() / 2)
    fast = accelerated(plain, "cpu")
    assert_close(jax.jit(fast)(x, w), x.astype(float) @ w @ w.T)
    assert primitives(fast, x, w) - primitives(plain, x, w) >= {lax.dynamic_slice_p, lax.pad_p}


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
    assert lax.conv_general_dilated_p not in primitives(fast, x, kernel)
    with jax.default_matmul_precision("float32"):
        assert_close(jax.jit(fast)(x, kernel), expected, 2e-6)


def test_fourier_transforms_serve_wide_kernels_and_only_on_request():
    def direct(taps, **options):
        convolve = partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME")
        fast = accelerated(partial(convolve, dimension_numbers=NHWC), "cpu", **options)
        args = jnp.zeros((41, 14, 14, 32)), jnp.zeros((taps, taps, 32, 64))
        return lax.conv_general_dilated_p in primitives(fast, *args)

    assert [direct(5, fourier=True), direct(3, fourier=True), direct(5)] == [False, True, True]


@pytest.mark.parametrize(
    ("optimizer", "taps", "direct"),
    [
        (optax.sgd(0.1, momentum=0.9), 5, 2),
        (optax.chain(optax.clip(1.0), optax.sgd(0.1)), 5, 5),
        (optax.adam(0.1), 5, 5),
        (optax.sgd(0.1), 3, 5),
    ],
    ids=["linear", "compares", "divides", "a narrow kernel"],
)
def test_only_gradients_go_through_fourier_transforms(optimizer, taps, direct, monkeypatch):
    """Blank margins and zero biases give exact zeros and ties, which noise would change."""
    monkeypatch.setattr(spectral, "_WORTHWHILE", np.inf)
    rng = np.random.default_rng(0)
    x = np.pad(rng.normal(size=(3, 3, 4, 2)), [(0, 0), (0, 13), (0, 12), (0, 0)]).astype("float32")
    params = [(rng.normal(size=(taps, taps, 2, 2)).astype("float32"), jnp.zeros(2))] * 2

    @jax.jit
    def layer(x, kernel, bias):
        x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=NHWC) + bias
        return nnx.max_pool(nnx.relu(x), (2, 2), (2, 2))

    def step(params):
        grads = jax.grad(lambda p: layer(layer(x, *p[0]), *p[1]).mean())(params)
        return optimizer.update(grads, optimizer.init(params))[0]

    fast = backend_for("cpu").accelerate_training(step)
    left = [one.primitive for one in jaxprs.equations(jax.make_jaxpr(fast)(params).jaxpr)]
    assert left.count(lax.conv_general_dilated_p) == direct
    if direct < 5:
        assert_close(jax.jit(fast)(params), jax.jit(step)(params))


@pytest.mark.parametrize("units", [7, 2**15], ids=["no large matrix", "a large matrix"])
def test_a_function_mapped_over_blocks_equals_its_vmap(units):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype("float32") for shape in ((3, 4, 32), (32, units)))
    blocks = {"x": x, "late": x[..., 0] > 0}

    def both(w):
        def function(block):
            scaled, hidden = w / jnp.abs(w).max(), jnp.tanh(block["x"])
            outputs = (hidden @ scaled).max(axis=1) + hidden.sum(axis=1)
            return jnp.where(block["late"], outputs, scaled[0, 0]), block["x"], 2.0

        return map_blocks(function, blocks), jax.vmap(function)(blocks)

    assert_close(*jax.jit(both)(w))
    (loop,) = (one for one in jax.make_jaxpr(both)(w).eqns if one.primitive is lax.scan_p)
    inside = {one.primitive for one in jaxprs.equations(loop.params["jaxpr"].jaxpr)}
    assert lax.tanh_p in inside
    assert (lax.dot_general_p in inside) == (units == 7)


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


@cache
def users_cnn_by_hand():
    """The data, the task, and the weights after one round of FedAvg with no kernel rewrites."""
    sizes = (4, 8, 6, 12)
    data = support.federation(sizes, shape=(6, 6, 2))
    task = fs.make_task(UsersCnn, data)
    sim = support.simulate(fs.fedavg(), data, task)
    initial = sim.model(sim.init())

    @jax.jit
    @jax.grad
    def gradient(params, x, y):
        examples = fs.Examples({"x": x, "y": y}, jax.random.key(0))
        return fs.Batch.of(task, [examples]).loss(initial._replace(params=params))

    def train(client):
        params = jax.device_get(initial.params)
        for x, y in support.batches(sim, 0, client):
            grads = jax.device_get(gradient(params, x, y))
            params = jax.tree.map(lambda p, g: p - sim.training.client_lr * g, params, grads)
        return params

    trained = map(train, range(len(sizes)))
    return data, task, jax.tree.map(lambda *p: np.average(p, axis=0, weights=sizes), *trained)


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_a_users_cnn_trains_as_in_a_loop_without_rewrites(chunk_size):
    data, task, expected = users_cnn_by_hand()
    sim = support.simulate(fs.fedavg(), data, task, chunk_size=chunk_size)
    assert_close(sim.model(support.run(sim, 1)[0]).params, expected)


def test_a_cnn_is_evaluated_blockwise_only_if_it_is_large_and_stable():
    def forward(activation, x, kernel, weights):
        x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=NHWC)
        return nnx.max_pool(activation(x), (2, 2), (2, 2)).reshape(len(x), -1) @ weights

    def is_blockwise(activation, units):
        shapes = (1, 14, 14, 32), (5, 5, 32, 64), (3136, units)
        args = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
        traced = jax.make_jaxpr(partial(forward, activation))(*args).jaxpr
        return backend_for("cpu").blockwise_forward(list(jaxprs.equations(traced))) is not None

    assert is_blockwise(nnx.relu, 2048)
    assert not is_blockwise(nnx.relu, 64)
    assert not is_blockwise(jnp.sign, 2048)

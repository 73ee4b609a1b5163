"""Other float types, annotated parameters and optimizers with extra arguments train as usual."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import fedjax_sim as fs
from tests import support
from tests.support import CLASSES, FEATURES, assert_close, run, simulate, slow


def change(model, training, algorithm=None, rounds=1):
    """How far some rounds move each array."""
    data = support.federation((3, 13))
    sim = simulate(algorithm or fs.fedavg(), data, fs.make_task(model, data), training=training)
    return fs.trees.sub(sim.model(run(sim, rounds)[0]), sim.model(sim.init()))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.float16)])
def test_steps_too_small_for_a_narrow_type_are_kept(dtype):
    def model(dtype):
        def apply(w, x):
            assert w.dtype == dtype
            return x.astype(dtype) @ w

        return fs.Function(lambda key: jnp.ones((FEATURES, CLASSES), dtype), apply)

    training = fs.Training(client_lr=1e-4, batch_size=4)
    assert_close(change(model(dtype), training), change(model(jnp.float32), training), 0.02)


def normed():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.BatchNorm(6, rngs=rngs), nnx.Linear(6, CLASSES, rngs=rngs))


@pytest.mark.parametrize(
    ("algorithm", "momentum"), [(fs.fedavg(), 0.9), slow(fs.scaffold(), 0), slow(fs.fedadam(), 0)]
)
@jax.default_matmul_precision("float32")
def test_64_bit_jax_trains_as_32_bit_does(algorithm, momentum):
    model, training = normed(), fs.Training(client_lr=0.1, batch_size=5, client_momentum=momentum)
    wanted = change(model, training, algorithm, 2)
    with jax.enable_x64():
        assert_close(change(model, training, algorithm, 2), wanted, 1e-3)


@pytest.mark.parametrize("summed", [False, slow(True)])
@jax.default_matmul_precision("float32")
def test_polyak_steps_by_the_loss_over_the_squared_gradient(summed):
    data = support.federation((3,))
    task = fs.make_task("logreg", data, summed_loss=summed)
    training = fs.Training(client_lr=100.0, client_optimizer=optax.polyak_sgd)
    sim = simulate(fs.fedavg(), data, task, training=training)
    w = support.matrix(sim.model(sim.init()).params)
    loss, grad = support.softmax_loss_and_gradient(w, *support.examples(data, 0))
    assert_close(
        support.matrix(sim.model(run(sim, 1)[0]).params), w - loss * grad / np.sum(grad**2)
    )


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        ({"client_optimizer": optax.lbfgs}, "client_optimizer .* 'value_fn'"),
        ({"server_optimizer": optax.polyak_sgd}, "server_optimizer .* 'value'"),
    ],
)
def test_an_optimizer_that_needs_more_is_refused_at_once(settings, missing):
    with pytest.raises(fs.UsageError, match=missing):
        simulate(fs.fedavg(), training=fs.Training(**settings))


def test_a_parameter_of_whole_numbers_is_refused():
    model = fs.Function(lambda key: {"table": jnp.ones((6, 3), int)}, lambda p, x: x @ p["table"])
    with pytest.raises(fs.UsageError, match="'table' is of type int32"):
        fs.make_task(model, support.federation())


def linen_dense(annotate):
    draw = linen.initializers.lecun_normal()
    draw = linen.with_partitioning(draw, (None, "model")) if annotate else draw
    return linen.Dense(CLASSES, kernel_init=draw)


def nnx_dense(annotate):
    draw = nnx.initializers.lecun_normal()
    draw = nnx.with_partitioning(draw, (None, "model")) if annotate else draw
    return lambda spec, rngs: nnx.Linear(FEATURES, CLASSES, kernel_init=draw, rngs=rngs)


@pytest.mark.parametrize("model", [slow(linen_dense), slow(nnx_dense)])
def test_partitioning_annotations_change_nothing(model):
    training = fs.Training(client_lr=0.1, batch_size=4)
    assert_close(change(model(True), training), change(model(False), training), 0)

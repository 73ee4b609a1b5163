import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fedjax_sim.accounting.flops import count_flops
from fedjax_sim.core import jaxprs
from fedjax_sim.models.lstm import Lstm
from tests.support import assert_close

INPUTS, UNITS = 3, 5


def plain(params, x, forget_bias, np):
    """The textbook loop, in NumPy or in jax.numpy."""

    def sigmoid(z):
        return 1 / (1 + np.exp(-z))

    kernel = np.concatenate([params["input_kernel"], params["recurrent_kernel"]])
    c = h = np.zeros((x.shape[1], UNITS))
    outputs = []
    for now in x:
        i, g, f, o = np.split(np.concatenate([now, h], 1) @ kernel + params["bias"], 4, 1)
        c = sigmoid(f + forget_bias) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        outputs.append(h)
    return np.stack(outputs)


def layer(forget_bias=1.0):
    """The layer as a function of random parameters, and those."""
    graph, state = nnx.split(Lstm(INPUTS, UNITS, nnx.Rngs(0), forget_bias=forget_bias))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda a: rng.normal(size=a.shape), nnx.to_pure_dict(state))
    return lambda params, x: nnx.merge(graph, params)(x), params


@pytest.mark.parametrize("forget_bias", [0.0, 1.0])
def test_matches_a_numpy_lstm(forget_bias):
    apply, params = layer(forget_bias)
    x = np.random.default_rng(1).normal(size=(80, 4, INPUTS))
    assert_close(jax.jit(apply)(params, x), plain(params, x, forget_bias, np))


@pytest.mark.parametrize("length", [1, 4])
def test_gradients_match_autodiff_of_the_plain_form_for_each_client_under_vmap(length):
    apply, params = layer()
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda a: np.stack([a, rng.normal(size=a.shape)]), params)
    x, weights = rng.normal(size=(2, length, 4, INPUTS)), rng.normal(size=(length, 4, UNITS))

    def gradients(apply):
        one = jax.grad(lambda params, x: (apply(params, x) * weights).sum(), argnums=(0, 1))
        return jax.tree.leaves(jax.jit(jax.vmap(one))(params, x))

    expected = gradients(lambda params, x: plain(params, x, 1.0, jnp))
    for ours, theirs in zip(gradients(apply), expected, strict=True):
        assert_close(ours, theirs)


def test_a_gradient_of_its_gradient_matches_finite_differences():
    layer, x = Lstm(2, 3, nnx.Rngs(0)), jnp.ones((3, 2, 2))

    @jax.jit
    @jax.value_and_grad
    def squared_slope(x):
        return jnp.sum(jax.grad(lambda x: layer(x).sum())(x) ** 2)

    above, below = squared_slope(x + 0.01)[0], squared_slope(x - 0.01)[0]
    assert_close(squared_slope(x)[1].sum(), (above - below) / 0.02, 1e-2)


def test_time_loops_hold_no_product_but_the_recurrent_one():
    apply, params = layer()
    gradient = jax.grad(lambda params, x: apply(params, x).sum(), argnums=(0, 1))
    traced = jax.make_jaxpr(gradient)(params, np.zeros((7, 2, INPUTS))).jaxpr
    loops = [one for one in jaxprs.equations(traced) if one.primitive.name == "scan"]
    widths = []
    for loop in loops:
        inside = jaxprs.equations(loop.params["jaxpr"].jaxpr)
        products = [one for one in inside if one.primitive.name == "dot_general"]
        assert {one.outvars[0].aval.shape[0] for one in products} == {2}
        widths.append([one.outvars[0].aval.shape[1] for one in products])
    # The backward loop, a CPU's forward loop, and an accelerator's.
    assert sorted(widths) == [[UNITS], [UNITS] * 4, [4 * UNITS]]


def test_an_accelerators_form_has_the_same_outputs_and_gradients(monkeypatch):
    apply, params = layer()
    x = np.random.default_rng(1).normal(size=(5, 4, INPUTS))

    def results():
        loss = jax.value_and_grad(lambda *args: jnp.square(apply(*args)).sum(), argnums=(0, 1))
        return jax.jit(loss)(params, x)

    expected = results()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    assert_close(results(), expected)


def test_forward_flops_grow_with_every_time_step():
    apply, params = layer()
    short, middle, long = (count_flops(apply, params, np.zeros((n, 2, INPUTS))) for n in (2, 3, 80))
    assert middle - short >= 2 * 2 * (INPUTS + UNITS) * 4 * UNITS
    assert long == short + 78 * (middle - short)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.flatten_util import ravel_pytree

import fedjax_sim as fs
from tests import support
from tests.support import assert_close, batches, examples, run, simulate


class NnxNormed(nnx.Module):
    def __init__(self, spec, rngs):
        self.dense = nnx.Linear(spec.num_features, 5, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(5, momentum=0.8, rngs=rngs)
        self.head = nnx.Linear(5, spec.num_outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.norm(self.dense(x))))


class LinenNormed(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(5, use_bias=False, name="dense")(x)
        x = linen.BatchNorm(not train, momentum=0.8, name="norm")(x)
        return linen.Dense(support.CLASSES, name="head")(jnp.tanh(x))


def by_hand(arrays, x, statistics=None):
    """That model's logits, and the mean and variance that it normalized with."""
    hidden = x @ arrays["dense/kernel"]
    mean, variance = statistics or (hidden.mean(0), hidden.var(0))
    hidden = (hidden - mean) / jnp.sqrt(variance + 1e-5) * arrays["norm/scale"]
    logits = jnp.tanh(hidden + arrays["norm/bias"]) @ arrays["head/kernel"] + arrays["head/bias"]
    return logits, (mean, variance)


def mean_loss(arrays, x, y, statistics=None):
    logits, used = by_hand(arrays, x, statistics)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), used


@pytest.mark.parametrize("model", [NnxNormed, support.slow(LinenNormed())], ids=["nnx", "linen"])
@jax.default_matmul_precision("float32")
def test_stock_batch_norm_on_short_last_batches_matches_an_unpadded_loop(model):
    sizes = (3, 7, 15)  # no batch of two, whose variance is mostly rounding in float32
    data = support.federation(sizes)
    sim = simulate(fs.fedavg(), data, fs.make_task(model, data), chunk_size=3)
    start, trained = sim.model(sim.init()), []
    for client in range(3):
        params, buffers = start
        for batch in batches(sim, 0, client):
            grads, used = jax.jit(jax.grad(mean_loss, has_aux=True))(params, *batch)
            params = {name: params[name] - 0.1 * grads[name] for name in params}
            names = zip(("norm/mean", "norm/var"), used, strict=True)
            buffers = {name: 0.8 * buffers[name] + 0.2 * value for name, value in names}
        trained.append(fs.Model(params, buffers))
    expected = jax.tree.map(lambda *arrays: np.average(arrays, 0, sizes), *trained)
    state, (metrics,) = run(sim, 1)
    params = sim.model(state).params
    assert_close(ravel_pytree(params)[0], ravel_pytree(expected.params)[0])
    assert_close(params, expected.params, 1e-4)  # normalizing a few rows magnifies rounding
    assert_close(sim.model(state).buffers, expected.buffers)
    assert metrics["bytes_up"] == 3 * 4 * fs.trees.size(expected)

    running = expected.buffers["norm/mean"], expected.buffers["norm/var"]
    loss, _ = mean_loss(expected.params, *examples(data, 1, "test"), running)
    assert sim.evaluate(state).by_client["loss"][1] == pytest.approx(float(loss), rel=1e-4)


def test_local_batch_norm_stays_on_the_client_and_costs_no_bytes():
    data = support.federation((3, 7, 14))
    sim = simulate(fs.fedper(personal="norm"), data, fs.make_task(NnxNormed, data))
    state, (metrics,) = run(sim, 1)
    assert metrics["bytes_up"] == metrics["bytes_down"] == 3 * 4 * (6 * 5 + 5 * 3 + 3)
    assert not sim.model(state).buffers
    assert not np.allclose(*(sim.model(state, client).buffers["norm/mean"] for client in (0, 1)))


class NnxDropout(nnx.Module):
    def __init__(self, rngs=None):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(x)


class NnxDropoutGivenKeys(NnxDropout):
    def __call__(self, x, rngs):
        return self.dropout(x, rngs=rngs)


class LinenDropout(linen.Module):
    @linen.compact
    def __call__(self, x, deterministic):
        return linen.Dropout(0.5)(x, deterministic)


class LinenDropoutByField(linen.Module):
    train: bool = False

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, deterministic=not self.train)(x)


class LinenDropoutAlways(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, deterministic=False)(x)


def plain_dropout(params, x, key, train):
    return 2 * x * jax.random.bernoulli(key, shape=x.shape) if train else x


@pytest.mark.parametrize(
    "model",
    [
        lambda spec, rngs: NnxDropout(rngs),
        lambda spec, rngs: NnxDropoutGivenKeys(),
        LinenDropout(),
        LinenDropoutByField(),
        LinenDropoutAlways(),
        fs.Function(lambda key: {}, plain_dropout),
    ],
    ids=["nnx", "nnx with rngs", "linen", "linen field", "linen without a mode", "function"],
)
def test_dropout_follows_the_key_in_training_and_is_off_in_evaluation(model):
    ones = np.ones((4, 100), "float32")
    task = fs.make_task(model, fs.FederatedData.from_arrays(ones, ones, np.arange(4)))

    def outputs(seed, train):
        given = fs.Examples({"x": jnp.asarray(ones)}, jax.random.key(seed))
        return np.asarray(task.apply(task.init(given.key), given, train=train).outputs)

    assert set(outputs(0, True).ravel()) == {0, 2}
    assert (outputs(0, True) == outputs(0, True)).all()
    assert 0.35 < (outputs(0, True) == outputs(1, True)).mean() < 0.65
    assert (outputs(0, False) == 1).all()


def test_every_step_of_every_client_and_round_has_its_own_key():
    def draw(carry, batch, client):
        count, draws = carry
        value = batch.mean(lambda e: jnp.full(len(e.y), jax.random.uniform(e.key)))
        return count + 1, draws.at[count].set(value)

    algorithm = fs.Algorithm(
        name="keys",
        init_server=lambda model, context: model,
        broadcast=lambda server, client: None,
        passes=(fs.Pass(begin=lambda _, client: (0, jnp.zeros(2)), step=draw),),
        end=lambda c, client: fs.Upload(None, 1, metrics={"first": c[1][0], "second": c[1][1]}),
        update=lambda server, uploads, context: (server, {}),
        global_model=lambda server, context: server,
    )
    _, history = run(simulate(algorithm, training=fs.Training(local_steps=2)), 2)
    assert len({v for m in history for k in ("first", "second") for v in m.by_client[k]}) == 16


def test_a_built_nnx_module_keeps_its_weights_and_is_not_changed():
    data = support.federation()
    module = NnxNormed(fs.ModelSpec(input_shape=(6,), num_outputs=3), nnx.Rngs(7))
    sim = simulate(fs.fedavg(), data, fs.make_task(module, data), seed=3)
    assert_close(sim.model(sim.init()).params["head/kernel"], module.head.kernel[...], 0)
    assert type(module.norm) is nnx.BatchNorm


@pytest.mark.slow
def test_linear_regression_reaches_the_least_squares_solution():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 3))
    y = x @ [1, -2, 0.5] + rng.normal(size=40)
    data = fs.FederatedData.from_arrays(x, y, np.arange(40) ** 2 % 5)
    model = fs.Function(lambda key: jnp.zeros(3), lambda w, x: x @ w)
    sim = simulate(fs.fedsgd(), data, fs.make_task(model, data))
    state, _ = run(sim, 150)
    solution = np.linalg.lstsq(x, y)[0]
    assert_close(sim.model(state).params["params"], solution)
    scores, errors = sim.evaluate(state, "train"), x @ solution - y
    assert scores["train_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
    assert scores["train_mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)


def test_leafs_logreg_steps_on_the_summed_loss_of_sigmoid_outputs():
    data = support.federation((3,))
    sim = simulate(fs.fedavg(), data, fs.make_task("leaf_logreg", data))
    w, (x, y) = support.matrix(sim.model(sim.init()).params), examples(data, 0)
    x = np.column_stack([x, np.ones(3)])
    s = 1 / (1 + np.exp(-x @ w))
    p = np.exp(s) / np.exp(s).sum(axis=1, keepdims=True)
    expected = w - 0.1 * x.T @ ((p - np.eye(3)[y]) * s * (1 - s))
    assert_close(support.matrix(sim.model(run(sim, 1)[0]).params), expected)


@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [
        ("logreg", "binary", "has 3 classes"),
        ("leaf_cnn", None, "needs images"),
        ("lgreg", None, "Did you mean 'logreg'"),
        ("no_such_module:build", None, "Cannot load the model"),
        (fs.Function(lambda key: {}, lambda params, x: x), None, r"needs \(2, 3\)"),
        (fs.Function(lambda key: jnp.ones((4, 3)), lambda w, x: x @ w), None, "fails on a batch"),
        (LinenNormed, None, "give an instance"),
        (lambda rngs: None, None, r"takes \(spec, rngs\)"),
        (7, None, "This is a int"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, kind, message):
    with pytest.raises(fs.UsageError, match=message):
        fs.make_task(model, support.federation(), kind)


def test_a_loss_a_metric_or_labels_of_the_wrong_shape_are_refused():
    data = support.federation()
    with pytest.raises(fs.UsageError, match="one number for each example"):
        fs.make_task("logreg", data, loss=lambda outputs, examples: outputs.mean())
    with pytest.raises(fs.UsageError, match="metric 'top'"):
        fs.make_task("logreg", data, metrics={"top": fs.Metric.of_means(lambda o, e: o.max())})
    column = fs.FederatedData.from_arrays(np.ones((3, 2)), [[0], [1], [2]], [0, 0, 1])
    with pytest.raises(fs.UsageError, match=r"shape \[examples\]"):
        fs.make_task("logreg", column)


def test_linen_variables_with_a_slash_in_their_names_reach_their_layer():
    class Normalized(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.WeightNorm(linen.Dense(support.CLASSES, use_bias=False))(x)

    task = fs.make_task(Normalized(), support.federation())
    given = fs.Examples({"x": jnp.eye(support.FEATURES)}, jax.random.key(0))
    params = task.init(given.key).params
    params |= {name: jnp.array([1.0, 2, 3]) for name in params if name.endswith("scale")}
    outputs = task.apply(fs.Model(params, {}), given, train=False).outputs
    assert_close(np.linalg.norm(outputs, axis=0), np.array([1, 2, 3]), 1e-3)


def test_a_bfloat16_model_without_master_weights_is_charged_two_bytes_a_parameter():
    data = support.federation()
    module = nnx.Linear(6, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    sim = simulate(fs.fedavg(), data, fs.make_task(module, data, master_weights=False))
    state, history = run(sim, 2)
    assert sim.model(state).params["kernel"].dtype == jnp.bfloat16
    assert history[1]["bytes_up"] == 4 * 21 * 2


class NnxCounting(nnx.Linear):
    def __init__(self):
        super().__init__(6, 3, rngs=nnx.Rngs(0))
        self.steps, self.constant = nnx.Variable(jnp.array(0)), nnx.Variable(jnp.ones(6))

    def __call__(self, x):
        self.steps[...] += 1
        return super().__call__(x * self.constant[...])


class LinenCounting(linen.Module):
    @linen.compact
    def __call__(self, x):
        steps = self.variable("own", "steps", lambda: 0)
        if not self.is_initializing():
            steps.value += jnp.array(1)
        return linen.Dense(3)(x * self.variable("own", "constant", jnp.ones, 6).value)


@pytest.mark.parametrize(("model", "name"), [(NnxCounting, "steps"), (LinenCounting, "own/steps")])
def test_any_variable_that_training_changes_is_averaged(model, name):
    data = support.federation((3, 7))
    sim = simulate(fs.fedavg(), data, fs.make_task(model(), data))
    assert_close(sim.model(run(sim, 1)[0]).buffers, {name: (3 * 1 + 7 * 2) / 10})

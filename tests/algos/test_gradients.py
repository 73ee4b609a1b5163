"""Gradients through the methods' hooks, at the points where a plain formula would give NaN."""

from dataclasses import replace
from functools import cache

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.core.algorithm import Each
from fedjax_sim.core.context import Population

ROWS, FEATURES, ROUNDS = 4, 3, 2
IDLE = 2  # the client that takes no step


@cache
def task(kind):
    """A model without biases, so that zero inputs give zero features and zero gradients."""
    rng = np.random.default_rng(0)
    shapes = {"w": (FEATURES,)} if kind == "binary" else {"body": (FEATURES, 3), "head": (3, 3)}
    params = {
        name: jnp.asarray(rng.normal(size=shape) / 2, float) for name, shape in shapes.items()
    }

    def apply(model, examples, *, train):
        x, params = examples.x, model.params
        if kind == "binary":
            return fs.Forward(x @ params["w"], {}, {})
        hidden = jnp.tanh(x @ params["body"])
        narrow = jnp.tanh(x[:, :2] @ params["body"][:2, :2])
        maps = tuple(a[:, None, None] for a in (x, hidden, x[:, :2], narrow))
        return fs.Forward(hidden @ params["head"], {}, {"features": hidden, "last_stage": maps})

    def loss(outputs, examples):
        if kind == "binary":
            return jax.nn.softplus((1 - 2 * examples.y) * outputs)
        return -(jax.nn.one_hot(examples.y, 3) * jax.nn.log_softmax(outputs)).sum(axis=1)

    return fs.Task(kind=kind, init=lambda key: fs.Model(params, {}), apply=apply, loss=loss)


def fields():
    """Four clients' examples. The last client's are zeros, and so is everyone's last feature."""
    x = np.random.default_rng(1).normal(size=(4, ROWS, FEATURES)).astype("float32")
    x[-1], x[..., -1] = 0, 0
    y, sensitive = np.tile([0, 1, 1, 0], (4, 1)), np.tile([0, 0, 1, 1], (4, 1))
    return {"x": x, "y": y, "sensitive": sensitive}


def client_round(algorithm, server, context, index, own, state):
    """One client's upload. Steps beyond its budget are computed and discarded, as under vmap."""
    client = context.client(index, jnp.array(ROWS), jnp.where(index == IDLE, 0, 2))
    seen = replace(client, down=algorithm.broadcast(server, client), state=state)
    examples, carry = fs.Examples(own, client.key), None
    for one in algorithm.passes:

        def step(carry, number, one=one):
            if one.per_example:
                row = jax.tree.map(lambda column: column[number][None], own)
                new, _ = one.step(carry, fs.Examples(row, client.key, state=jnp.zeros(1)), seen)
            else:
                new = one.step(carry, fs.Batch.of(context.task, [examples]), seen)
            return fs.trees.where((number < client.steps) | (one.name != "train"), new, carry), None

        carry, _ = jax.lax.scan(step, one.begin(carry, seen), jnp.arange(2))
    upload = algorithm.end(carry, seen)
    return upload._replace(message=algorithm.receive(upload.message, client))


def trained(algorithm, task, training, hparams, params):
    """The global parameters after some rounds of the contract, without the engine."""
    data, clients, key = fields(), jnp.arange(4), jax.random.key(0)
    first = fs.Context(
        task=task,
        training=training,
        population=Population(4, 4, 4 * ROWS),
        round=jnp.array(0),
        hparams=hparams,
        key=key,
        sample=fs.Examples({name: column[0, :1] for name, column in data.items()}, key),
    )

    def round(carry, number):
        (server, states), context = carry, replace(first, round=number)
        uploads = jax.vmap(lambda *own: client_round(algorithm, server, context, *own))(
            clients, data, states
        )
        weights = 1.0 * uploads.weight
        total, metrics = jax.tree.map(
            lambda rows: jnp.tensordot(weights, rows, 1), (uploads.message, uploads.metrics)
        )
        each = Each(uploads.message, weights, clients) if algorithm.needs_each else None
        arrived = fs.Uploads(total, weights.sum(), jnp.array(4), metrics, metrics, each)
        return (algorithm.update(server, arrived, context)[0], uploads.state), None

    model = fs.Model(params, {})
    states = jax.vmap(lambda _: algorithm.init_client(model, first))(clients)
    start = (algorithm.init_server(model, first), states)
    (server, _), _ = jax.lax.scan(round, start, jnp.arange(ROUNDS))
    return algorithm.global_model(server, first).params


def differentiated(algorithm, kind="multiclass", **settings):
    """A compiled (hparams, initial parameters) -> (a score, its gradient), and its arguments."""
    training = fs.Training(client_lr=0.3, server_lr=0.5, **settings).with_defaults({})
    hparams = {
        name: jnp.float32(v) for name, v in (training.hparams(0) | algorithm.hparams).items()
    }

    def score(point):
        params = trained(algorithm, task(kind), training, *point)
        return sum(jnp.sin(leaf).sum() for leaf in params.values())

    return jax.jit(jax.value_and_grad(score)), (hparams, task(kind).init(None).params)


SMOOTH = {
    "clipping": (fs.fedavg, {"clip_norm": 0.2, "client_momentum": 0.5, "weight_decay": 0.1}),
    "adam": (fs.fedavg, {"client_optimizer": "adam"}),
    "fedadam": (lambda: fs.fedadam(form="code", b2=0.9, tau=0.05) + fs.scaffold(), {}),
    "fedsam": (lambda: fs.fedsam(eta=0.2) + fs.fedgh() + fs.fedinit(), {}),
    "fednova": (lambda: fs.fednova() + fs.fedprox(mu=4.0), {}),
    "fednova with momentum": (fs.fednova, {"client_momentum": 0.5}),
    "moon": (lambda: fs.moon() + fs.fedntd() + fs.qfedavg(), {}),
    "fedalign": (fs.fedalign, {}),
    "privacy": (lambda: fs.privacy(clip=0.05, noise=0.1, rate=1) + fs.faults("flip"), {}),
    "robust": (lambda: fs.robust("median") + fs.compression(top_k=0.7), {}),
    "mocha": (lambda: fs.mocha(block=5), {"kind": "binary"}),
    "fcfl": (lambda: fs.fcfl(eps=0.9), {"kind": "binary"}),
}
QUICK = ("clipping", "fedadam", "privacy")  # each case compiles a backward pass of its own


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in SMOOTH]
)
def test_a_gradient_through_two_rounds_matches_finite_differences(name):
    factory, settings = SMOOTH[name]
    function, point = differentiated(factory(), **settings)
    _, gradient = function(point)
    chex.assert_tree_all_finite(gradient)
    hparams, params = fs.trees.zeros_like(point)
    for direction in ((point[0], params), (hparams, point[1])):
        step = fs.trees.scale(3e-3, direction)
        above, below = (function(move(point, step))[0] for move in (fs.trees.add, fs.trees.sub))
        slope = fs.trees.dot(gradient, direction)
        assert float(slope) == pytest.approx(float(above - below) / 6e-3, rel=5e-3, abs=1e-3)


@pytest.mark.slow
def test_fednovas_gradient_at_mu_0_is_the_limit_from_above():
    function, (hparams, params) = differentiated(fs.fednova() + fs.fedprox())
    at_zero, beside = (function((hparams | {"mu": jnp.float32(mu)}, params))[1] for mu in (0, 0.01))
    assert float(at_zero[0]["mu"]) == pytest.approx(float(beside[0]["mu"]), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [fs.mocha(block=1), fs.fcfl(stage1_rounds=0)])
def test_a_step_that_is_solved_on_the_host_leaves_the_gradient_finite(algorithm):
    function, point = differentiated(algorithm, "binary")
    _, gradient = function(point)
    chex.assert_tree_all_finite(gradient)
    assert fs.trees.norm(gradient) > 0

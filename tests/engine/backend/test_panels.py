import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters.partial_eval import dce_jaxpr

import fedjax_sim as fs
from fedjax_sim.core import jaxprs
from fedjax_sim.engine.backend.cpu import panels
from tests import support
from tests.support import assert_close


@pytest.fixture(autouse=True)
def narrow_panels(monkeypatch):
    for name, value in {
        "_WIDTH": 4,
        "_COLUMNS": (8, 12),
        "LARGE_MATRIX": 48,
        "SMALL_BATCH": 5,
    }.items():
        monkeypatch.setattr(panels, name, value)


def descent(forward):
    def step(w, x):
        gradient, back = jax.grad(lambda w, x: jnp.sin(forward(w, x)).sum(), (0, 1))(w, x)
        return w - 0.1 * gradient * (1 + back.mean())

    return step


# Each step, and whether it runs without the whole matrix.
STEPS = {
    "x @ w": (descent(lambda w, x: x @ w), True),
    "w @ x": (descent(lambda w, x: w @ x.T), True),
    "x @ w.T, in a jit": (descent(jax.jit(lambda w, x: x @ w.T)), True),
    "a sequence": (descent(lambda w, x: jnp.stack([x, x**2]) @ w), True),
    "scaled by row and by column": (descent(lambda w, x: x @ (w * x[:1] * x[1][:, None])), False),
    "a scalar product": (lambda w, x: w * (x[0] @ x[1]), True),
    "an embedding": (descent(lambda w, x: w[x.argmax(1)] * x), False),
    "its own transpose": (lambda w, x: w + w.T + w @ w.T + w.T @ w, False),
    "a norm": (lambda w, x: w / jnp.linalg.norm(w), False),
    "untouched": (lambda w, x: w, True),
}


@pytest.mark.parametrize("case", STEPS)
def test_a_step_gives_the_same_panel_by_panel(case):
    (step, apart), rng = STEPS[case], np.random.default_rng(0)
    w, x = (jnp.asarray(rng.normal(size=shape), "float32") for shape in ((12, 12), (5, 12)))
    cut = panels.split(w)
    assert [part.shape for part in cut.parts] == [(12, 4)] * 3
    with jax.default_matmul_precision("float32"):
        assert_close(panels.joined(jax.jit(panels.by_panel(step))(cut, x)), jax.jit(step)(w, x))
    if apart:
        live, _ = dce_jaxpr(jax.make_jaxpr(panels.by_panel(step))(cut, x).jaxpr, [True] * 3)
        made = [v.aval.shape for one in jaxprs.equations(live) for v in one.outvars]
        assert w.shape not in made


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (fs.scaffold, {}),
        support.slow(fs.fedsam, {"client_momentum": 0.9, "weight_decay": 0.01, "clip_norm": 1.0}),
    ],
)
def test_a_model_in_panels_trains_as_with_whole_matrices(algorithm, settings, monkeypatch):
    def init(key):
        return {"a": jax.random.normal(key, (6, 12)) / 3, "b": jnp.eye(12, 3)}

    data = support.federation()
    task = fs.make_task(fs.Function(init, lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"]), data)
    training = fs.Training(client_lr=0.1, batch_size=4, **settings)

    def train():
        sim = support.simulate(algorithm(), data, task, training=training, chunk_size=1)
        return support.run(sim, 2)[0].server

    packed, split = [], panels.split
    monkeypatch.setattr(panels, "split", lambda tree: tree)
    expected = train()
    monkeypatch.setattr(panels, "split", lambda tree: packed.append(split(tree)) or packed[-1])
    assert_close(train(), expected)
    leaves = jax.tree.leaves(packed, is_leaf=lambda node: isinstance(node, panels.Panels))
    assert any(isinstance(leaf, panels.Panels) for leaf in leaves)

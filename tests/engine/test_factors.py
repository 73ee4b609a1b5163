"""Large matrices held as factors give the results of `debug=True`, where they are held whole."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from fedjax_sim.engine.factors import history, training
from fedjax_sim.engine.sizing import Sizing
from tests.support import (
    assert_close,
    devices,
    federation,
    on_four_devices,
    run,
    run_together,
    simulate,
    slow,
)

SIZES = (2, 4, 6, 10, 14)
M, N = 160, 144  # the factors of up to 75 rows are smaller than such a matrix
TRAINING = fs.Training(client_lr=0.1, batch_size=4)


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    """Makes a matrix of M x N count as large, and notes the rows that a step adds to each."""
    monkeypatch.setattr(training, "LARGE_MATRIX", M * N)
    monkeypatch.setattr(CpuBackend, "history_block", 8)
    found, prove = [], training.FactoredPass._prove

    def noting(self):
        proved = prove(self)
        found[:] = proved.values()
        return proved

    monkeypatch.setattr(training.FactoredPass, "_prove", noting)
    return found


LAYERS = {
    "x @ w": lambda w, h: h @ w,
    "w.T @ x, in a jit": jax.jit(lambda w, h: (w.T @ h.T).T),
    "used twice, on a sequence": lambda w, h: (
        jnp.tanh(jnp.stack([h, h**2], 1) @ w @ w.T) @ (w / 2)
    ).mean(1),
    "an embedding": lambda w, h: h @ w + w[h.argmax(1)],
    "normalized": lambda w, h: h @ w / jnp.linalg.norm(w, axis=0),
    "in a loop": lambda w, h: jax.lax.map(lambda row: row @ w, h),
}


@cache
def task(layer="x @ w"):
    def init(key):
        shapes = {"first": (6, M), "w": (M, N), "head": (N, 3)}
        return {k: jax.random.normal(key, shape) / shape[0] ** 0.5 for k, shape in shapes.items()}

    def apply(p, x):
        return jnp.tanh(LAYERS[layer](p["w"], jnp.tanh(x @ p["first"]))) @ p["head"]

    return fs.make_task(fs.Function(init, apply), federation(SIZES))


def make(algorithm=None, layer="x @ w", settings=(), **options):
    chosen = replace(TRAINING, **dict(settings))
    options = {"chunk_size": 2, "clients_per_round": 3, "training": chosen} | options
    return simulate(algorithm or fs.fedavg(), federation(SIZES), task(layer), **options)


def assert_as_in_debugging(build):
    """The model's change and the clients' state agree, and so do the loss and the costs."""
    results = []
    for sim in (build(), build(debug=True)):
        state, row = sim.step(start := sim.init())
        change = jax.tree.map(np.subtract, sim.model(state), sim.model(start))
        states = [sim.client_state(state, client) for client in row.by_client["client"]]
        results.append(((change, states), dict(row)))
    (arrays, row), (expected_arrays, expected_row) = results
    assert_close(arrays, expected_arrays, 1e-4)
    assert row == pytest.approx(expected_row, rel=1e-4)


@pytest.mark.parametrize("seed", [0, 1, slow(2)])
def test_uneven_clients_epochs_dropouts_and_chunks(seed, kept, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(CpuBackend, "history_block", (8, None, 1)[seed])
    monkeypatch.setattr(Sizing, "_inner_steps", lambda *args: (1, 4, 3)[seed])
    settings = {"batch_size": int(rng.choice([2, 4])), "local_epochs": int(rng.integers(2, 5))}
    options = {"chunk_size": (1, 3, 2)[seed], "clients_per_round": len(SIZES)}
    fleet = fs.Fleet(dropout=0.2)
    assert_as_in_debugging(partial(make, settings=settings, fleet=fleet, seed=seed, **options))
    assert kept == [settings["batch_size"]]


# Each case, and for each matrix that is held as factors, the rows that a step adds to them.
@pytest.mark.parametrize(
    ("algorithm", "layer", "settings", "rows"),
    [
        (fs.fedprox(mu=1.0), "w.T @ x, in a jit", {"weight_decay": 0.2, "clip_norm": 0.5}, [4]),
        (fs.fedavg(), "x @ w", {"client_momentum": 0.9}, []),
        slow(fs.fedinit(), "used twice, on a sequence", {"local_steps": 2}, [24]),
        slow(fs.ditto(), "x @ w", {}, [4]),  # its own model is pulled toward another matrix
        slow(fs.fedsam(), "x @ w", {}, [4]),
        slow(fs.fedper(personal="^w$"), "x @ w", {}, [4]),
        slow(fs.fedavg() + fs.robust("median"), "x @ w", {}, [4]),
        slow(fs.fedavg() + fs.privacy(clip=0.01, noise=0.0, rate=1.0), "x @ w", {}, [4]),
        slow(fs.fedavg(), "normalized", {}, []),
    ],
    ids=lambda one: getattr(one, "name", str(one)),
)
def test_factors_are_kept_only_where_a_step_allows(algorithm, layer, settings, rows, kept):
    cohort = len(SIZES) if algorithm.guarantee else 3
    assert_as_in_debugging(partial(make, algorithm, layer, settings, clients_per_round=cohort))
    assert kept == rows


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [fs.lg_fedavg(head="head"), fs.ditto()], ids=lambda a: a.name)
def test_a_constant_in_the_state_of_a_client_that_runs_alone(algorithm, kept):
    assert_as_in_debugging(partial(make, algorithm, chunk_size=1))
    assert kept == [4]


@pytest.mark.parametrize(
    ("algorithm", "layer", "settings", "options"),
    [
        (fs.scaffold(), "x @ w", {}, {}),
        (fs.fedavg(), "an embedding", {}, {}),
        (fs.fedavg(), "in a loop", {}, {}),
        (fs.fedavg(), "x @ w", {"local_epochs": 5}, {}),
        (fs.fedavg(), "x @ w", {"compute_dtype": "bfloat16"}, {}),
        (fs.fedavg(), "x @ w", {}, {"differentiable": True}),
    ],
    ids=lambda one: getattr(one, "name", str(one)),
)
def test_other_rounds_hold_whole_matrices(algorithm, layer, settings, options, kept):
    sim = make(algorithm, layer, settings, chunk_size=1, **options)
    inputs = jax.tree.map(lambda a: a[0], sim.inputs([0]))
    jax.eval_shape(lambda: sim.round(sim.fixed(), sim.init(), inputs))
    assert kept == []


@pytest.mark.slow
def test_a_carry_whose_type_changes_in_the_first_step(kept):
    (inner,) = (fedavg := fs.fedavg()).passes
    counting = fs.Pass(
        begin=lambda previous, client: (inner.begin(previous, client), 0),
        step=lambda carry, *rest: (inner.step(carry[0], *rest), (carry[1] + 1) / 2),
    )
    algorithm = replace(fedavg, passes=(counting,), end=lambda carry, c: fedavg.end(carry[0], c))
    sim = make(algorithm)
    assert_close(run(sim, 1)[0].server, run(make(debug=True), 1)[0].server)


@pytest.mark.slow
def test_a_plan_with_more_steps_gets_more_room_or_whole_matrices(kept):
    fast, plain = make(), make(debug=True)
    for steps, rows in ((7, [4]), (19, [])):
        kept.clear()
        plan = fast.plan(0)._replace(steps=np.array([steps, 0, 2]))
        assert_close(*(sim.step(sim.init(), plan)[0].server for sim in (fast, plain)))
        assert kept == rows
    # Those plans leave no mark on a later round, so a resumed run rounds as an unbroken one.
    assert fast.inputs([0]).cohort.room == make().inputs([0]).cohort.room


def test_a_client_that_diverges_and_is_not_delivered_does_no_harm(kept):
    data = federation(SIZES)
    x = data.splits["train"].fields["x"].copy()
    x[:2] = 1e30  # whose square is not finite

    def apply(p, x):
        return (x**2 @ p["first"]) @ p["w"] @ p["head"] / 100

    start = task().init(jax.random.key(0)).params
    train = replace(data.splits["train"], fields=data.splits["train"].fields | {"x": x})
    spoiled = replace(data, splits={"train": train})
    model = fs.make_task(fs.Function(lambda key: start, apply), data)
    sim = simulate(fs.fedavg(), spoiled, model, training=TRAINING, chunk_size=2)
    both = fs.Plan(np.array([0, 3]), np.array([1, 3]), np.array([False, True]))
    state, row = sim.step(sim.init(), both)
    assert not np.isfinite(row.by_client["train_loss"][0])
    alone = fs.Plan(*(column[1:] for column in both))
    assert_close(state.server, sim.step(sim.init(), alone)[0].server)
    assert kept == [4]


@pytest.mark.parametrize("count", [slow(1), on_four_devices(2)])
def test_trials_and_a_scan_over_rounds_on_any_devices(count, kept):
    sim = make(devices=devices(count), clients_per_round=5)
    scanned, _ = jax.lax.scan(partial(sim.round, sim.fixed()), sim.init(), sim.inputs(range(2)))
    assert kept == [4]
    assert_close(scanned.server, run(make(debug=True, clients_per_round=5), 2)[0].server)
    kept.clear()
    trials = [sim.variant(sim.algorithm, replace(TRAINING, client_lr=0.3), seed) for seed in (1, 2)]
    states, _ = run_together(trials, 1)
    assert kept == [4]
    for trial, state in zip(trials, states, strict=True):
        plain = make(training=trial.training, seed=trial.seed, debug=True, clients_per_round=5)
        assert_close(state.server, run(plain, 1)[0].server)


def test_a_chunk_makes_no_matrix_for_each_client(monkeypatch):
    def scratch():
        sim = make(chunk_size=5, clients_per_round=5, settings={"local_steps": 1})
        inputs = jax.tree.map(lambda a: a[0], sim.inputs([0]))
        compiled = jax.jit(sim.round).lower(sim.fixed(), sim.init(), inputs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    with_factors = scratch()
    monkeypatch.setattr(training, "LARGE_MATRIX", np.inf)
    assert with_factors < 5 * 4 * M * N < scratch()


@pytest.mark.parametrize("block", [None, 1, 7])
def test_a_history_is_read_as_far_as_it_is_filled(block):
    rng = np.random.default_rng(0)
    room = history.empty((35, 4), 19, 3, block)
    x = rng.normal(size=(2, 35)).astype("float32")

    @jax.jit
    def products(factors, steps):
        filled = history.Filled(steps, block)
        total = history.add_to(jnp.ones((35, 4)), factors, filled)
        return total, history.multiply(x, factors, filled, None)

    for steps in range(20):
        factors = jax.tree.map(lambda a: rng.normal(size=a.shape).astype("float32"), room)
        factors.weights[steps:] = 0
        expected = np.einsum("srm,srn,sr->mn", *factors)
        assert_close(products(factors, steps), (1 + expected, x @ expected))

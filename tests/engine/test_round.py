"""The round as a pure function, under JAX's transformations."""

from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_sim as fs
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from tests.support import assert_close, federation, logreg, run, simulate, slow


def scan(sim, rounds, model=None, **hparams):
    inputs = sim.inputs(range(rounds), **hparams)
    return jax.lax.scan(partial(sim.round, sim.fixed()), sim.init(model), inputs)


def everything(sim, state):
    clients = [sim.client_state(state, client) for client in range(sim.data.num_clients)]
    return state.server, clients, sim.example_state(state)


def binary():
    data = federation(classes=2)
    return data, fs.make_task("logreg", data, "binary")


@pytest.mark.usefixtures("one_and_four_devices")
def test_a_scan_over_20_rounds_equals_20_steps():
    sim = simulate(fs.scaffold(), clients_per_round=3, chunk_size=2)
    stepped, history = run(sim, 20)
    scanned, outputs = scan(sim, 20)
    assert scanned.round == 20
    assert_close(everything(sim, scanned), everything(sim, stepped))
    assert_close(outputs.metrics["train_loss"], np.array([one["train_loss"] for one in history]))
    assert not outputs.diverged.any()
    for clients, metrics in zip(outputs.by_client["client"], history, strict=True):
        assert sorted(clients[clients >= 0].tolist()) == metrics.by_client["client"].tolist()
    assert_close(sim.step(scanned)[0].server, sim.step(stepped)[0].server)


@pytest.mark.parametrize(
    "algorithm",
    [fs.scaffold(), slow(fs.fedgh()), fs.fedavg() + fs.robust("median")],
    ids=lambda one: one.name,
)
def test_a_scan_follows_cohorts_that_vary_in_size_or_deliver_nothing(algorithm):
    sim = simulate(algorithm, clients_per_round=2, sampler="poisson", fleet=fs.Fleet(dropout=0.3))
    stepped, history = run(sim, 12)
    delivered = [one["delivered"] for one in history]
    assert 0 in delivered and max(one["clients"] for one in history) > 2
    scanned, outputs = scan(sim, 12)
    assert outputs.metrics["delivered"].tolist() == delivered
    assert np.isnan(outputs.metrics["train_loss"]).tolist() == [not one for one in delivered]
    assert_close(everything(sim, scanned), everything(sim, stepped))


def test_a_round_leaves_its_state_as_it_is_and_reports_divergence():
    sim = simulate(fs.scaffold())
    state, _ = run(sim, 2)
    before = jax.device_get(state)
    inputs = jax.tree.map(lambda a: a[0], sim.inputs([2]))
    first, second = (sim.round(sim.fixed(), state, inputs) for _ in range(2))
    chex.assert_trees_all_equal(first, second)
    chex.assert_trees_all_equal(state, before)
    wild = jax.tree.map(lambda a: a[0], sim.inputs([2], client_lr=np.inf))
    assert sim.round(sim.fixed(), state, wild)[1].diverged


def test_a_jitted_vmap_over_rates_equals_a_simulation_for_each():
    """The rates reach the state of each example, which lanes write to one shared table."""
    data, task = binary()
    rates, schedule = (0.01, 0.1), optax.linear_schedule(1.0, 0.5, 3)

    def mocha(rate):
        return simulate(fs.mocha(lambda_=rate), data, task, clients_per_round=7, chunk_size=3)

    sim = mocha(1.0)
    together = jax.jit(jax.vmap(lambda rate: scan(sim, 3, **{"lambda": rate})[0]))(np.array(rates))
    for at, rate in enumerate(rates):
        alone = sim.variant(fs.mocha(lambda_=rate), sim.training, 0)
        own = jax.tree.map(lambda a, at=at: a[at], together)
        assert_close(sim.example_state(own), alone.example_state(run(alone, 3)[0]), 1e-4)

    sim = simulate(fs.fedavg(), training=fs.Training(server_lr=schedule, lr_decay=0.5))
    models = jax.jit(jax.vmap(lambda r: sim.model(scan(sim, 3, client_lr=r)[0])))(np.array(rates))
    for at, rate in enumerate(rates):
        alone = sim.variant(sim.algorithm, replace(sim.training, client_lr=rate), 0)
        assert_close(jax.tree.map(lambda a, at=at: a[at], models), alone.model(run(alone, 3)[0]))


def test_hypergradients_match_finite_differences():
    """SCAFFOLD divides by its steps, so an empty lane is NaN, and must not reach the gradient."""
    data = federation()
    with jax.enable_x64():
        task = fs.make_task(fs.Function(lambda key: jnp.zeros((6, 3)), lambda w, x: x @ w), data)
        options = {"clients_per_round": 3, "chunk_size": 2, "fleet": fs.Fleet(dropout=0.3)}
        sim = simulate(fs.scaffold() + fs.fedprox(), data, task, differentiable=True, **options)
        held_out = data.splits["val"].fields

        @jax.jit
        @jax.value_and_grad
        def loss(point):
            model = fs.Model({"params": point["model"]}, {})
            hparams = {name: point[name] for name in ("client_lr", "server_lr", "mu")}
            w = sim.model(scan(sim, 5, model, **hparams)[0]).params["params"]
            logits = held_out["x"] @ w
            return optax.softmax_cross_entropy_with_integer_labels(logits, held_out["y"]).mean()

        rng = np.random.default_rng(0)
        point = {"client_lr": 0.1, "server_lr": 0.8, "mu": 0.5, "model": rng.normal(size=(6, 3))}
        point = jax.tree.map(np.asarray, point)
        _, gradient = loss(point)
        for name, value in point.items():
            direction = rng.normal(size=value.shape)
            up, down = (loss(point | {name: value + h * direction})[0] for h in (1e-6, -1e-6))
            slope = float(up - down) / 2e-6
            assert abs(slope) > 1e-3
            assert np.vdot(gradient[name], direction) == pytest.approx(slope, rel=1e-6)


def test_a_differentiable_round_equals_a_step_with_microbatches():
    data = federation(sizes=(3, 4, 5, 30))
    sim = simulate(fs.fedsgd(), data, clients_per_round=3, differentiable=True)
    assert sim.engine.program.routes[0].microbatch < 30
    assert_close(scan(sim, 4)[0].server, run(sim, 4)[0].server)


def test_rounds_with_other_numbers_are_traced_once():
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def rounds(fixed, state, inputs):
        return jax.lax.scan(partial(sim.round, fixed), state, inputs)[0]

    sim, compiled = simulate(fs.scaffold()), jax.jit(rounds)
    state = compiled(sim.fixed(), sim.init(), sim.inputs(range(3)))
    state = compiled(sim.fixed(), state, sim.inputs(range(3, 6), client_lr=0.1))
    assert_close(state.server, run(sim, 6)[0].server)


def test_what_cannot_be_traced_is_refused_with_the_reason(monkeypatch):
    with pytest.raises(fs.UsageError, match="debug runs clients in a Python loop"):
        simulate(fs.fedavg(), debug=True).inputs(range(2))
    monkeypatch.setattr(CpuBackend, "state_share", 0)
    with pytest.raises(fs.UsageError, match=r"clients' state is too large.*step or train"):
        simulate(fs.scaffold()).inputs(range(2))
    monkeypatch.setattr(CpuBackend, "split_share", 0)
    with pytest.raises(fs.UsageError, match="its data is too large"):
        simulate(fs.fedavg()).fixed()


def test_wrong_arguments_get_a_message():
    built_in = fs.compose(fs.Part(name="mine", hparams={"pull": 1.0}))
    sim, data = simulate(built_in), federation()
    fixed, state, inputs = sim.fixed(), sim.init(), sim.inputs(range(2))
    other = fs.Model({"head/kernel": np.zeros((6, 4))}, {})
    for call, message in [
        (lambda: sim.inputs(2), "as in range"),
        (lambda: sim.inputs([]), "at least one round"),
        (lambda: sim.inputs([0], clients_lr=1), "Did you mean 'client_lr'"),
        (lambda: sim.inputs([0], client_lr=np.ones(2)), "one for each of the 1 rounds"),
        (lambda: sim.inputs([0], pull=2.0), r"never reads context.hparams\['pull'\]"),
        (lambda: sim.round(fixed, state, inputs), "these have a round axis"),
        (lambda: sim.round(state, fixed, inputs), "fixed must be"),
        (lambda: sim.step(sim.step(state)), "state must be a State"),
        (lambda: sim.step(state, [0, 1]), "plan must be a Plan"),
        (lambda: sim.init(other), "initial model does not fit"),
        (lambda: sim.init(other.params), "model must be a Model"),
        (lambda: fs.Simulation("logreg", data, fs.fedavg()), "task must be a Task"),
        (lambda: fs.Simulation(logreg(data), data, fs.fedavg), "not the function fedavg"),
        (lambda: fs.Simulation(logreg(data), data, fs.fedavg(), {"a": 1}), "must be a Training"),
        (lambda: simulate(fs.fedavg(), devices=2), "devices must be a list"),
    ]:
        with pytest.raises(fs.UsageError, match=message):
            call()

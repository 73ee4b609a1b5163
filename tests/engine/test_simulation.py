import contextlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.data.federated import Scaling, Split, Windows
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from tests import support
from tests.support import assert_close, on_four_devices, run, simulate, slow

UNEVEN = (1, 2, 3, 5, 8, 9, 10, 13, 21, 34, 55, 140)


class Smooth(nnx.Module):
    def __init__(self, spec, rngs):
        self.hidden = nnx.Linear(spec.num_features, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8, spec.num_outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(jnp.tanh(self.hidden(x))))


def outcome(**options):
    data = support.federation(UNEVEN)
    sim = simulate(fs.scaffold(), data, fs.make_task(Smooth, data), clients_per_round=9, **options)
    state, history = run(sim, 3)
    clients = [sim.client_state(state, client) for client in range(len(UNEVEN))]
    return jax.device_get((state.server, clients)), history


@pytest.fixture(scope="module")
def baseline():
    return outcome(chunk_size=1, devices=support.devices(1))


@pytest.mark.parametrize(
    "options",
    [
        {"chunk_size": 4},
        slow({"chunk_size": 9}),
        pytest.param({"chunk_size": 1}, marks=[pytest.mark.four_devices, pytest.mark.slow]),
        on_four_devices({"chunk_size": 2}),
        slow({"debug": True}),
    ],
    ids=["chunk 4", "chunk 9", "4 devices", "4 devices of 2", "plain"],
)
def test_chunks_devices_and_the_plain_mode_change_results_by_rounding_only(baseline, options):
    (server, clients), history = outcome(**options)
    assert_close(server, baseline[0][0])
    assert_close(clients, baseline[0][1])
    for ours, theirs in zip(history, baseline[1], strict=True):
        assert_close(ours.by_client["train_loss"], theirs.by_client["train_loss"])
        for name in ("client", "flops", "bytes_up", "bytes_down", "local_steps"):
            assert ours.by_client[name].tolist() == theirs.by_client[name].tolist()


def test_a_rerun_is_bit_identical_and_another_seed_is_not(baseline):
    assert_close(outcome(chunk_size=1)[0], baseline[0], 0)
    assert outcome(chunk_size=1, seed=1)[1][0]["train_loss"] != baseline[1][0]["train_loss"]


def test_state_on_the_host_gives_the_same_bits_as_on_the_device(baseline, monkeypatch):
    monkeypatch.setattr(CpuBackend, "state_share", 0)
    assert_close(outcome(chunk_size=1)[0], baseline[0], 0)


@contextlib.contextmanager
def counting_compilations():
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("devices", [1, on_four_devices(4)])
def test_fifty_rounds_of_uneven_cohorts_compile_nothing_after_the_first(devices):
    training = fs.Training(batch_size=4, lr_decay=0.99)
    data, devices = support.federation(UNEVEN), support.devices(devices)
    sim = simulate(fs.scaffold(), data, training=training, clients_per_round=5, devices=devices)
    state = sim.init()
    with counting_compilations() as first:
        state, _ = sim.step(state)
        sim.evaluate(state)
    with counting_compilations() as later:
        steps = set()
        for _ in range(49):
            state, metrics = sim.step(state)
            steps.add(metrics["local_steps"])
        sim.evaluate(state)
    assert len(steps) > 10
    assert 1 <= len(first) <= 8
    assert later == []


@pytest.mark.slow
def test_cohorts_of_random_size_compile_a_few_times_only():
    def any_number(generator, sizes, count):
        return generator.choice(len(sizes), generator.integers(len(sizes) + 1), replace=False)

    sim = simulate(fs.fedavg(), support.federation(UNEVEN), sampler=any_number, chunk_size=2)
    state, _ = sim.step(sim.init(), fs.Plan([0, 1, 2], [1, 1, 1], [True] * 3))
    with counting_compilations() as later:
        for _ in range(50):
            state, _ = sim.step(state)
    assert len(later) <= 3


def test_algorithms_that_share_a_seed_share_model_and_cohorts():
    a, b = simulate(fs.fedavg()), simulate(fs.scaffold(option=1))
    assert_close(a.model(a.init()), b.model(b.init()), 0)
    cohorts = [[sim.plan(round).clients.tolist() for round in range(5)] for sim in (a, b)]
    assert cohorts[0] == cohorts[1]
    assert len(set(map(tuple, cohorts[0]))) > 1


def test_state_is_kept_only_for_delivered_clients_and_a_used_state_is_refused():
    sim = simulate(fs.scaffold(), chunk_size=3)
    start = sim.init()
    state, _ = sim.step(start, fs.Plan([2, 5], [1, 4], [True, False]))
    changed = [fs.trees.norm(sim.client_state(state, client)) > 0 for client in range(7)]
    assert np.flatnonzero(changed).tolist() == [2]
    with pytest.raises(fs.UsageError, match="used up"):
        sim.step(start)


def test_the_plain_mode_has_real_unpadded_values_and_names_a_failing_client():
    seen = []

    def spy(forward, examples, local):
        seen.append((int(local.index), len(examples.y)))
        if float(examples.x.sum()) != 0 and local.index == 4:
            raise ZeroDivisionError
        return 0 * examples.y

    sim = simulate(fs.compose(fs.Part(name="spy", loss=lambda *a: 0 * a[1].y)), debug=True)
    plain = simulate(fs.fedavg(), debug=True)
    assert_close(*(s.model(run(s, 1)[0]) for s in (sim, plain)))

    def concrete_only(forward, examples, local):
        return (
            0 * examples.y
            if isinstance(examples.y, jax.core.Tracer)
            else spy(forward, examples, local)
        )

    sim = simulate(fs.compose(fs.Part(name="spy", loss=concrete_only)), debug=True)
    sim.step(sim.init(), fs.Plan([3], [2], [True]))
    assert seen == [(3, 4), (3, 3)]
    with pytest.raises(ZeroDivisionError, match="client 'c4' in round 1"):
        sim.step(sim.init(), fs.Plan([4], [1], [True]))


def test_a_loss_that_is_not_finite_stops_the_step_and_leaves_the_state_usable():
    sim = simulate(fs.scaffold(), training=fs.Training(client_lr=lambda r: 3e38 if r else 0.1))
    state, _ = run(sim, 1)
    with pytest.raises(fs.DivergedError, match="round 2"):
        sim.step(state)
    assert all(np.isfinite(fs.trees.norm(sim.client_state(state, i))) for i in range(7))


def test_compact_columns_train_as_their_expanded_form_does():
    rng = np.random.default_rng(0)
    windows = Windows(rng.integers(256, size=60).astype("uint8"), rng.integers(55, size=30), 5)
    y, offsets = rng.integers(3, size=30).astype("uint8"), np.array([0, 7, 30])

    def trained(x, scaling):
        split = Split({"x": x, "y": y}, offsets)
        data = fs.FederatedData(np.array(["a", "b"]), {"train": split}, None, 3, scaling=scaling)
        sim = simulate(fs.fedavg(), data)
        state, _ = run(sim, 2)
        return sim.model(state), sim.evaluate(state, "train")["train_loss"]

    expanded = 1 - windows[np.arange(30)].astype("float32") / 255
    assert_close(trained(windows, Scaling(-1 / 255, 1.0)), trained(expanded, None))


def test_clients_without_training_examples_are_evaluated_but_never_drawn():
    data = support.federation()
    train = data.splits["train"]
    held_out = Split(train.fields, np.array([0, 0, 4, 8, 15, 27, 70, 70]))
    sim = simulate(fs.fedavg(), replace(data, splits=data.splits | {"train": held_out}))
    assert {c for round in range(20) for c in sim.plan(round).clients} == {1, 2, 3, 4, 5}
    assert len(sim.evaluate(sim.init()).by_client["client"]) == 7


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (fs.Plan([1, 1], [1, 1], [True, True]), "distinct"),
        (fs.Plan([7], [1], [True]), "from 0 to 6"),
        (fs.Plan([1], [-1], [True]), "negative"),
        (fs.Plan([1, 2], [1], [True]), "same length"),
    ],
)
def test_a_wrong_plan_is_refused(plan, message):
    sim = simulate(fs.fedavg(), debug=True)
    with pytest.raises(fs.UsageError, match=message):
        sim.step(sim.init(), plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients_per_round": 8}, "only 7 clients"),
        ({"training": fs.Training(client_optimizer="adm")}, "Did you mean 'adam'"),
        ({"training": fs.Training(server_optimizer="x")}, "Unknown server_optimizer"),
        ({"training": fs.Training(augment="crop")}, "augment needs images"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_wrong_settings_are_refused_before_any_compiling(options, message):
    support.logreg(support.federation())
    with counting_compilations() as compiled, pytest.raises(fs.UsageError, match=message):
        simulate(fs.fedavg(), **options)
    assert compiled == []

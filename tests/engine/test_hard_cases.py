"""The contract carries the hard cases with no help from the engine. Each is a small sketch."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from tests import support
from tests.support import SIZES, assert_close, examples, gradient, matrix, run, simulate


@pytest.fixture(params=["vmap", support.on_four_devices("devices"), "plain"])
def mode(request):
    """The options of each way to run a cohort."""
    if request.param == "devices":
        return {"chunk_size": 2, "devices": support.devices(2)}
    return {"chunk_size": 3} if request.param == "vmap" else {"debug": True}


def sketch(**hooks):
    """An algorithm on the bare contract whose server state starts as {"model": ...}."""
    defaults = {
        "name": "sketch",
        "init_server": lambda model, context: {"model": model},
        "broadcast": lambda server, client: None,
        "passes": (fs.Pass(begin=lambda _, client: None, step=lambda carry, batch, client: None),),
        "end": lambda carry, client: fs.Upload(None, 1.0),
        "update": lambda server, uploads, context: (server, {}),
        "global_model": lambda server, context: server["model"],
    }
    return fs.Algorithm(**defaults | hooks)


def plan(sim, clients, delivered):
    steps = [-(-SIZES[client] // sim.training.batch_size) for client in clients]
    return fs.Plan(clients, steps, delivered)


def test_state_for_each_example_is_gathered_scattered_and_kept_only_if_delivered(mode):
    def add_feature(carry, batch, client):
        return carry, batch.state + batch.x[:, 0]

    visit = fs.Pass(begin=lambda _, client: None, step=add_feature, per_example=True)
    algorithm = sketch(init_example=lambda context: 1.0, passes=(visit,))
    sim = simulate(algorithm, **mode)
    two_epochs = plan(sim, [0, 3, 4, 6, 5], [True, True, False, True, True])
    state, _ = sim.step(sim.init(), two_epochs._replace(steps=2 * np.array(two_epochs.steps)))
    state, _ = sim.step(state, plan(sim, [3, 1], [True, True]))
    visits = np.repeat([2, 1, 0, 3, 0, 2, 2], SIZES)
    assert_close(sim.example_state(state), 1 + visits * sim.data.splits["train"].fields["x"][:, 0])


def test_the_server_can_have_each_delivered_update_and_use_the_host(mode):
    def update(server, uploads, context):
        each = uploads.each
        median = jax.pure_callback(
            lambda v: np.median(np.float64(v)).astype("float32"), uploads.weight, each.messages
        )
        server = jax.tree.map(lambda leaf: leaf + median, server)
        return server, {"median": median, "first": each.clients[0], "weights": each.weights.sum()}

    algorithm = sketch(
        end=lambda _, client: fs.Upload(1.0 * client.size, 2.0), update=update, needs_each=True
    )
    sim = simulate(algorithm, **mode)
    _, metrics = sim.step(sim.init(), plan(sim, [6, 0, 3, 4, 2], [False, True, True, True, True]))
    assert (metrics["median"], metrics["first"], metrics["weights"]) == (5.5, 0, 8)
    assert np.isnan(sim.costs()["server_flops_per_round"])


def test_a_cohort_whose_updates_cannot_all_be_held_is_refused():
    huge = sketch(end=lambda _, client: fs.Upload(jnp.zeros((10**6, 10**6)), 1.0), needs_each=True)
    with pytest.raises(fs.UsageError, match="holds all 4 updates of a cohort at once"):
        simulate(huge)
    hoarder = sketch(
        init_client=lambda model, context: jnp.zeros((10**6, 10**6)),
        end=lambda _, client: fs.Upload(None, 1.0, client.state),
    )
    with pytest.raises(fs.UsageError, match="holds all 4 client states"):
        simulate(hoarder)


def test_the_server_can_hold_a_model_for_each_client():
    def own(server, client):
        bias = server["biases"][client.index]
        return fs.Model(server["model"].params | {"head/bias": bias}, {})

    biases = 100.0 * jnp.eye(3)[jnp.arange(len(SIZES)) % 3]
    algorithm = sketch(
        init_server=lambda model, context: {"model": model, "biases": biases},
        broadcast=own,
        end=lambda _, c: fs.Upload(None, 1.0, metrics={"got": c.down.params["head/bias"].argmax()}),
        client_model=own,
    )
    sim = simulate(algorithm, chunk_size=2)
    state, (metrics,) = run(sim, 1)
    assert metrics.by_client["got"].tolist() == (metrics.by_client["client"] % 3).tolist()
    assert metrics["bytes_down"] == 4 * 21 * 4
    always_own = [np.mean(examples(sim.data, i, "test")[1] == i % 3) for i in range(len(SIZES))]
    assert_close(sim.evaluate(state).by_client["accuracy"], np.array(always_own))


def test_a_pass_can_read_another_split_and_hand_its_carry_on():
    def summing(**options):
        return fs.Pass(
            begin=lambda previous, client: jnp.zeros(()) if previous is None else 10 * previous,
            step=lambda total, batch, client: total + batch.sum(lambda e: e.x[:, 0]),
            **options,
        )

    algorithm = sketch(
        passes=(summing(name="first", split="val", batches=fs.Batches()), summing()),
        end=lambda total, client: fs.Upload(None, 1.0, metrics={"total": total}),
    )
    sim = simulate(algorithm, chunk_size=4, clients_per_round=7)
    _, (metrics,) = run(sim, 1)
    sums = {s: [examples(sim.data, i, s)[0][:, 0].sum() for i in range(7)] for s in sim.data.splits}
    assert_close(metrics.by_client["total"], 10 * np.array(sums["val"]) + sums["train"])


def test_one_pooled_client_keeps_its_optimizer_state_and_sends_nothing():
    algorithm = sketch(
        init_server=fs.descent.start,
        broadcast=lambda descent, client: descent,
        passes=(fs.Pass(begin=lambda _, client: client.down, step=fs.descent.step),),
        end=lambda descent, client: fs.Upload((descent.model, descent.optimizer), 1.0),
        update=lambda d, up, context: (d._replace(model=up.sum[0], optimizer=up.sum[1]), {}),
        global_model=lambda descent, context: descent.model,
        pooled=True,
    )
    sim = simulate(algorithm, training=fs.Training(batch_size=0, client_momentum=0.5))
    w, velocity = matrix(sim.model(sim.init()).params), 0
    state, history = run(sim, 3)
    fields = sim.data.splits["train"].fields
    for _ in range(3):
        velocity = 0.5 * velocity + gradient(w, fields["x"], fields["y"])
        w = w - 0.1 * velocity
    assert_close(matrix(sim.model(state).params), w)
    assert history[0]["bytes_up"] == history[0]["bytes_down"] == 0
    assert len(sim.evaluate(state).by_client["client"]) == len(SIZES)


def test_cohorts_may_have_any_size_and_an_empty_one_may_still_update(mode):
    def poisson(generator, sizes, count):
        return np.flatnonzero(generator.random(len(sizes)) < 0.2)

    def update(server, uploads, context):
        return server | {"updates": server["updates"] + 1}, {"sum": uploads.sum}

    algorithm = sketch(
        init_server=lambda model, context: {"model": model, "updates": 0},
        end=lambda _, client: fs.Upload(1.0 * client.size, 1.0),
        update=update,
        updates_when_empty=True,
    )
    state, history = run(simulate(algorithm, sampler=poisson, **mode), 12)
    assert {0, 1, 2} <= {metrics["clients"] for metrics in history}
    assert [m["sum"] for m in history] == [m.by_client["num_examples"].sum() for m in history]
    assert state.server["updates"] == 12


def test_a_message_is_costed_as_sent_and_summed_as_received():
    def end(_, client):
        return fs.Upload(jnp.full(5, client.size, jnp.uint8), 1.0)

    algorithm = sketch(
        end=end,
        receive=lambda message, client: message / 2,
        update=lambda server, uploads, context: (server, {"sum": uploads.sum[0]}),
    )
    _, (metrics,) = run(simulate(algorithm, clients_per_round=7), 1)
    assert (metrics["sum"], metrics["bytes_up"]) == (sum(SIZES) / 2, 7 * 5)


def test_fine_tuning_in_evaluation_matches_a_numpy_loop_and_leaves_the_state_alone():
    sim = simulate(fs.fedavg(), chunk_size=3)
    state, _ = run(sim, 1)
    w = matrix(sim.model(state).params)
    tuned = sim.evaluate(state, finetune=fs.Training(client_lr=0.3, batch_size=0, local_steps=2))
    for client in range(len(SIZES)):
        y = w
        for _ in range(2):
            y = y - 0.3 * gradient(y, *examples(sim.data, client))
        loss, _ = support.softmax_loss_and_gradient(y, *examples(sim.data, client, "test"))
        assert tuned.by_client["loss"][client] == pytest.approx(loss, rel=1e-4)
    assert np.array_equal(matrix(sim.model(state).params), w)


def test_a_missing_capability_or_split_is_refused():
    with pytest.raises(fs.UsageError, match="needs a model that offers features"):
        simulate(sketch(needs=frozenset({"features"})))
    on_val = sketch(passes=(replace(sketch().passes[0], split="val"),))
    unsplit = replace(support.federation(), splits={"train": support.federation().splits["train"]})
    with pytest.raises(fs.UsageError, match="needs a 'val' split"):
        simulate(on_val, unsplit)


def test_client_state_that_changes_shape_is_refused():
    growing = sketch(
        init_client=lambda model, context: {"h": jnp.zeros(2)},
        end=lambda _, client: fs.Upload(None, 1.0, {"h": jnp.zeros(3)}),
    )
    with pytest.raises(fs.UsageError, match=r"h goes from float32\[2\] to float32\[3\]"):
        simulate(growing)

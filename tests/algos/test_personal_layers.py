"""The methods that divide a model into a body and a head, against NumPy loops."""

from functools import partial

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from tests.algos import loops
from tests.algos.loops import sgd, vector
from tests.algos.test_conformance import normalized
from tests.algos.two_layers import IS_HEAD, WIDTH, features, gradient, logits, loss, two_layers
from tests.support import (
    CLASSES,
    SIZES,
    assert_close,
    batches,
    examples,
    federation,
    on_four_devices,
    run,
    simulate,
)

pytestmark = pytest.mark.slow
ROUNDS, EVERYONE = 3, range(len(SIZES))


def on_two_layers(algorithm, **training):
    training = fs.Training(batch_size=4, **training)
    return simulate(
        algorithm, task=two_layers(federation()), training=training, clients_per_round=3
    )


def start(sim):
    context = sim.engine.program.context(sim.stepper.scalars(0), {})
    return vector(context.draw_model().params)


def only(mask, y, steps, decay=0.0, momentum=0.0):
    """SGD in which the other entries escape weight decay and momentum too."""
    return sgd(y, steps, lambda *at: mask * (gradient(*at) + decay * at[0]), momentum=momentum)


def adapting(sim, client, epochs):
    return batches(sim, ROUNDS, client, "adapt", epochs)


def federate(sim, personal, train):
    """The last state; the NumPy loop's global model; and the models of the clients that trained."""
    w, own = start(sim), {}
    for round in range(ROUNDS):
        clients = sim.plan(round).clients
        for i in clients:
            own[i] = train(np.where(personal, own.get(i, w), w), round, i)
        w = np.where(personal, w, loops.by_size(sim)(w, [own[i] for i in clients], clients))
    assert own.keys() == loops.visitors(sim, ROUNDS)
    return run(sim, ROUNDS)[0], w, {i: np.where(personal, y, w) for i, y in own.items()}


def assert_scored_with(sim, state, models):
    assert_close([vector(sim.model(state, i).params) for i in EVERYONE], models, 1e-4)
    losses = [loss(model, *examples(sim.data, i, "test")) for i, model in enumerate(models)]
    assert_close(sim.evaluate(state).by_client["loss"], np.array(losses), 1e-4)


def test_fedrep_trains_the_head_and_then_the_body_and_a_new_client_fits_a_head():
    sim = on_two_layers(
        fs.fedrep(head_epochs=2, adapt_rounds=3), weight_decay=0.1, client_momentum=0.5
    )
    alone = partial(only, decay=0.1, momentum=0.5)

    def train(y, round, i):
        y = alone(IS_HEAD, y, batches(sim, round, i, "personal", 2))
        return alone(~IS_HEAD, y, batches(sim, round, i))

    state, w, own = federate(sim, IS_HEAD, train)
    new = {i: alone(IS_HEAD, w, adapting(sim, i, 3)) for i in EVERYONE}
    assert_scored_with(sim, state, list((new | own).values()))


def test_fedbabu_keeps_its_head_to_the_bit_and_fine_tunes_everything():
    sim = on_two_layers(fs.fedbabu(adapt_rounds=2), weight_decay=0.1)
    state, w, _ = federate(sim, False, lambda y, *at: only(~IS_HEAD, y, batches(sim, *at), 0.1))
    trained = vector(sim.model(state).params)
    assert_close(trained, w, 1e-4)
    assert (trained == vector(sim.model(sim.init()).params))[IS_HEAD].all()
    assert_scored_with(sim, state, [only(True, w, adapting(sim, i, 2), 0.1) for i in EVERYONE])

    headless = on_two_layers(fs.fedrep(head_epochs=0), weight_decay=0.1)
    assert_close(vector(headless.model(run(headless, ROUNDS)[0]).params), trained[~IS_HEAD])


def test_fedbabu_draws_a_head_in_place_of_zeros():
    sim = on_two_layers(fs.fedbabu())
    model = sim.model(sim.init())
    first = sim.init(model.updated({"head/kernel": 0 * model.params["head/kernel"]}))
    moved = sim.model(sim.step(first)[0]).params["body"] - model.params["body"]
    assert np.abs(moved).max() > 1e-3


@pytest.mark.parametrize("devices", ["one", on_four_devices("four")])
def test_lg_fedavg_shares_the_head_and_a_new_client_fits_a_body(devices):
    sim = on_two_layers(fs.lg_fedavg(adapt_rounds=2))
    state, w, own = federate(sim, ~IS_HEAD, lambda y, *at: only(True, y, batches(sim, *at)))
    new = {i: only(~IS_HEAD, w, adapting(sim, i, 2)) for i in EVERYONE}
    assert_scored_with(sim, state, list((new | own).values()))


def test_fedbn_keeps_the_norms_arrays_and_a_new_client_measures_its_own_statistics():
    task, data = normalized()
    sim = simulate(fs.fedbn(), data, task, training=fs.Training(batch_size=0), clients_per_round=2)
    order = [f"layers/{name}" for name in ("0/scale", "0/bias", "1/kernel", "1/bias")]
    first = sim.engine.program.context(sim.stepper.scalars(0), {}).draw_model()
    w = np.concatenate([np.ravel(first.params[name]) for name in order]).astype(float)
    is_norm, own, means = np.arange(len(w)) < 12, {}, {}

    def objective(y, x, labels):
        x = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 1e-5) * y[:6] + y[6:12]
        return loops.cross_entropy(x @ y[12:30].reshape(6, 3) + y[30:], labels)

    def step(i, mask):
        y, (x, labels) = np.where(is_norm, own.get(i, w), w), examples(data, i)
        own[i] = y - 0.1 * mask * gradient(y, x.astype(float), labels, objective)
        means[i] = 0.99 * means.get(i, 0) + 0.01 * x.mean(axis=0)

    for round in range(2):
        for i in (clients := sim.plan(round).clients):
            step(i, True)
        w = np.where(is_norm, w, loops.by_size(sim)(w, [own[i] for i in clients], clients))
    state, _ = run(sim, 2)
    assert len(own) < data.num_clients and sim.model(state).buffers == {}
    for i in range(data.num_clients):
        if i not in own:
            step(i, is_norm)
        model = sim.model(state, i)
        found = np.concatenate([np.ravel(model.params[name]) for name in order])
        assert_close(
            (found, model.buffers["layers/0/mean"]), (np.where(is_norm, own[i], w), means[i]), 1e-4
        )


def test_fedbn_without_a_batch_norm_is_fedavg():
    loops.follow(sim := simulate(fs.fedbn()))
    assert sim.shared_arrays == "all"


def test_fedproto_shares_the_means_of_the_classes_held_and_predicts_the_nearest():
    sim = on_two_layers(fs.fedproto(lambda_=2.0, adapt_rounds=1))
    first, own, prototypes = start(sim), {}, {}

    def objective(y, x, labels):
        pairs = zip(features(y, x), labels, strict=True)
        pull = [np.mean((f - prototypes[c]) ** 2) if c in prototypes else 0 for f, c in pairs]
        return loss(y, x, labels) + 2 * np.mean(pull)

    def train(i, steps):
        own[i] = sgd(own.get(i, first), steps, partial(gradient, objective=objective))

    state = sim.init()
    for round in range(ROUNDS):
        sent, held = {}, []
        for i in sim.plan(round).clients:
            train(i, batches(sim, round, i))
            x, labels = examples(sim.data, i)
            held.append(len(set(labels)))
            for c in set(labels):
                sent.setdefault(c, []).append(features(own[i], x[labels == c]).mean(axis=0))
        prototypes |= {c: np.mean(means, axis=0) for c, means in sent.items()}
        state, metrics = sim.step(state)
        assert metrics.by_client["bytes_up"].tolist() == [4 * WIDTH * one for one in held]
        assert metrics["bytes_down"] == 3 * 4 * WIDTH * CLASSES
    assert sim.shared_arrays == "none" and min(held) < CLASSES
    c = np.array([prototypes[label] for label in range(CLASSES)])
    assert_close(state.server.parts["fedproto"], c, 1e-4)
    for i in EVERYONE:
        if i not in own:
            train(i, adapting(sim, i, 1))
        found, (x, _) = vector(sim.model(state, i).params), examples(sim.data, i, "test")
        assert_close(found[~IS_HEAD], own[i][~IS_HEAD], 1e-4)
        distances = np.square(features(own[i], x)[:, None] - c).sum(axis=2)
        assert_close(jax.nn.softmax(logits(found, x)), jax.nn.softmax(-distances / 2), 1e-4)


def test_fedproto_keeps_a_class_that_the_cohort_lacks():
    sim = on_two_layers(fs.fedproto())
    state, _ = run(sim, ROUNDS)
    before, (label,) = np.array(state.server.parts["fedproto"]), examples(sim.data, 0)[1]
    state, _ = sim.step(state, fs.Plan(np.array([0]), np.array([1]), np.array([True])))
    changed = (state.server.parts["fedproto"] != before).any(axis=1)
    assert changed.tolist() == [one == label for one in range(CLASSES)] and before.any(axis=1).all()


def test_fedrod_balances_the_shared_model_and_adds_a_personal_head():
    sim = on_two_layers(fs.fedrod(gamma=0.7, adapt_rounds=2))
    heads = dict.fromkeys(EVERYONE, 0)

    def personal_step(y, i, batch):
        heads[i] = heads[i] - 0.1 * IS_HEAD * gradient(y + heads[i], *batch)

    def train(y, round, i):
        counts = np.bincount(examples(sim.data, i)[1], minlength=CLASSES)

        def balanced(y, x, labels):
            return loops.cross_entropy(
                logits(y, x) + 0.7 * np.log(np.maximum(counts, 1e-8)), labels
            )

        for batch in batches(sim, round, i):
            personal_step(y, i, batch)
            y = y - 0.1 * gradient(y, *batch, balanced)
        return y

    state, w, seen = federate(sim, False, train)
    assert_close(vector(sim.model(state).params), w, 1e-4)
    for i in EVERYONE - seen.keys():
        for batch in adapting(sim, i, 2):
            personal_step(w, i, batch)
    assert_scored_with(sim, state, [w + heads[i] for i in EVERYONE])


def test_fedrod_with_equal_class_counts_trains_fedavgs_model():
    x = np.random.default_rng(0).normal(size=(24, 6)).astype("float32")
    data = fs.FederatedData.from_arrays(x, np.arange(24) % 3, np.arange(24) // 6)
    ours, plain = (simulate(one, data, two_layers(data)) for one in (fs.fedrod(), fs.fedavg()))
    assert_close(*(sim.model(run(sim, 2)[0]) for sim in (ours, plain)))


@pytest.mark.parametrize("name", ["fedrep", "fedbabu", "lg_fedavg"])
def test_a_model_without_a_body_or_a_head_is_refused(name):
    with pytest.raises(fs.UsageError, match="matches all of: head/bias, head/kernel"):
        simulate(getattr(fs, name)())
    with pytest.raises(fs.UsageError, match="matches none of: body"):
        on_two_layers(getattr(fs, name)(head="tail"))

"""Minibatch SGD, centralized and local-only training, and Reptile."""

from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.core import keys
from fedjax_sim.data.federated import Split
from tests.algos import loops
from tests.algos.loops import LR, ROUNDS, Knob, equally, follow, regrouped, sgd, vector
from tests.support import (
    SIZES,
    assert_close,
    batches,
    examples,
    federation,
    gradient,
    logreg,
    matrix,
    run,
    simulate,
    softmax_loss_and_gradient,
)

EVERYTHING = [0, sum(SIZES)]


def initial(sim):
    return matrix(sim.model(sim.init(), 0).params)


@pytest.mark.parametrize(
    ("f", "drawn"),
    [(1, (1, 4, 7, 30, 100)), (0.29, (1, 1, 2, 8, 28)), (1e-9, (1, 1, 1, 1, 1))],
    ids=["fedsgd", "floor", "uniform"],
)
def test_a_round_of_minibatch_sgd_is_one_step_on_the_union_of_the_drawn_examples(f, drawn):
    sim = simulate(fs.minibatch_sgd(f=f), federation((1, 4, 7, 30, 100)), clients_per_round=3)
    state, w = sim.init(), initial(sim)
    for round in range(ROUNDS):
        union = []
        for i in sim.plan(round).clients:
            x, y = examples(sim.data, i)
            order = keys.shuffles(0, round, "train", *np.array([[i], [0], [len(y)]]))
            union.append((x[order[: drawn[i]]], y[order[: drawn[i]]]))
        w = w - LR * gradient(w, *map(np.concatenate, zip(*union, strict=True)))
        state, _ = sim.step(state)
        assert_close(matrix(sim.model(state).params), w)


@pytest.mark.parametrize("offsets", [np.cumsum([0, *SIZES]), [0, 60, 70]], ids=["seven", "two"])
def test_centralized_with_a_full_batch_is_fedsgd_with_everyone_on_any_partition(offsets):
    sim = simulate(
        fs.centralized(),
        regrouped(federation(), offsets),
        logreg(federation()),
        training=fs.Training(batch_size=0),
    )
    w = initial(sim)
    for _ in range(ROUNDS):
        grads = [gradient(w, *examples(federation(), i)) for i in range(len(SIZES))]
        w = w - LR * np.average(grads, axis=0, weights=SIZES)
    assert_close(matrix(sim.model(run(sim, ROUNDS)[0]).params), w)


@pytest.mark.slow
def test_centralized_is_fedavg_on_one_client_except_that_its_momentum_carries_over():
    momentum = Knob(0.0)
    training = fs.Training(batch_size=8, client_momentum=momentum)
    sim = simulate(fs.centralized(), training=training)
    single = simulate(fs.fedavg(), regrouped(sim.data, EVERYTHING), sim.task, training=training)
    (state, history), (expected, expected_history) = run(sim, 3), run(single, 3)
    assert_close(sim.model(state), single.model(expected))
    assert history[-1]["train_loss"] == pytest.approx(expected_history[-1]["train_loss"], rel=1e-5)
    assert history[-1]["bytes_up"] == history[-1]["bytes_down"] == 0

    momentum.value = 0.9
    stream = [batch for round in range(3) for batch in batches(single, round, 0)]
    state, _ = run(sim, 3)
    assert_close(matrix(sim.model(state).params), sgd(initial(sim), stream, momentum=0.9))


@pytest.mark.slow
def test_local_on_one_client_is_centralized_and_both_keep_adams_step_count():
    data, task = regrouped(federation(), EVERYTHING), logreg(federation())
    training = fs.Training(batch_size=8, client_optimizer="adam", lr_decay=0.5)
    alone = simulate(fs.local(rates=None), data, task, training=training)
    pooled = simulate(fs.centralized(), data, task, training=training)
    state, _ = run(pooled, 3)
    assert_close(alone.model(run(alone, 3)[0], 0), pooled.model(state))
    (count,) = (leaf for leaf in jax.tree.leaves(state.server) if leaf.dtype == np.int32)
    assert count == 3 * 9


@pytest.mark.slow
def test_local_chooses_each_clients_rate_on_its_validation_examples_and_sends_nothing():
    rates, training = (0.01, 0.1, 0.5), fs.Training(batch_size=4, client_momentum=0.5)
    sim = simulate(fs.local(rates=rates), training=training, clients_per_round=3)
    state, history = run(sim, 3)
    assert all(m["bytes_up"] == m["bytes_down"] == 0 for m in history)
    assert sim.shared_arrays == "none"
    winners, seen = {}, loops.visitors(sim, 3)
    for i in range(len(SIZES)):
        stream = [b for t in range(3) if i in sim.plan(t).clients for b in batches(sim, t, i)]
        models = [sgd(initial(sim), stream, lr=rate, momentum=0.5) for rate in rates]
        x, labels = examples(sim.data, i, "val")
        errors = [np.sum(loops.logits(y, x).argmax(axis=1) != labels) for y in models]
        losses = [softmax_loss_and_gradient(y, x, labels)[0] for y in models]
        *_, best = min(zip(errors, losses, range(len(rates)), strict=True))
        assert_close(matrix(sim.model(state, i).params), models[best])
        winners[i] = rates[best]
    assert len({winners[i] for i in seen}) > 1
    last = history[-1].by_client
    assert_close(last["chosen_lr"], np.array([winners[i] for i in last["client"]]))

    # Another client's data, and anyone's test data, leave a client's model exactly as it is.
    changed, train, test = min(seen), sim.data.splits["train"], sim.data.splits["test"]
    x = train.fields["x"].copy()
    x[train.offsets[changed] : train.offsets[changed + 1]] *= -1
    splits = sim.data.splits | {
        "train": Split(train.fields | {"x": x}, train.offsets),
        "test": Split(test.fields | {"x": -test.fields["x"]}, test.offsets),
    }
    data = replace(sim.data, splits=splits)
    other = simulate(sim.algorithm, data, sim.task, training=training, clients_per_round=3)
    after, _ = run(other, 3)
    for i in range(len(SIZES)):
        same = np.array_equal(
            *(matrix(m.params) for m in (sim.model(state, i), other.model(after, i)))
        )
        assert same == (i != changed)


@pytest.mark.slow
def test_local_passes_over_a_rate_that_diverges_and_falls_back_on_client_lr_without_validation():
    data, task = loops.bowls(((1.0, 2.0), (-3.0, 0.0)), (30, 30))
    whole = data.splits["val"].fields
    first_only = Split({name: rows[:30] for name, rows in whole.items()}, np.array([0, 30, 30]))
    data = replace(data, splits=data.splits | {"val": first_only})
    training = fs.Training(client_lr=0.02, batch_size=1)
    sim = fs.Simulation(task, data, fs.local(rates=(1e3, 0.01, 1)), training, chunk_size=1)
    state, (metrics,) = run(sim, 1)
    assert_close(metrics.by_client["chosen_lr"], np.array([1, 0.01]))
    assert_close(vector(sim.model(state, 0).params), np.array([1.0, 2.0]))


@pytest.mark.slow
def test_local_reproduces_leafs_accuracy_on_synthetic():
    data = fs.load_data("synthetic")
    task, training = fs.make_task("leaf_logreg", data), fs.Training(batch_size=5)
    sim = fs.Simulation(task, data, fs.local(), training)
    state, (metrics,) = run(sim, 1)
    assert metrics["clients"] == 1000
    assert 0.855 <= sim.evaluate(state)["test_accuracy"] <= 0.89


def test_reptile_takes_five_steps_on_every_client_and_anneals_its_step_size():
    start, end = Knob(2.0), Knob(0.5)
    sim = simulate(fs.reptile(e_start=start, e_end=end, T=2))
    five = simulate(fs.fedavg(), training=fs.Training(batch_size=4, local_steps=5))

    def check(step_sizes):
        state, w = sim.init(), initial(sim)
        for round, e in enumerate(step_sizes):
            ys = [sgd(w, batches(five, round, i)) for i in sim.plan(round).clients]
            w = w + e * (np.mean(ys, axis=0) - w)
            state, metrics = sim.step(state)
            assert metrics.by_client["local_steps"].tolist() == [5] * 4
            assert_close(matrix(sim.model(state).params), w)

    check([2.0, 1.25, 0.5, 0.5])
    start.value = end.value = 1.0  # FedAvg with equal weights
    check([1.0] * 3)


@pytest.mark.slow
def test_reptile_with_one_full_batch_is_fedsgd_and_evaluation_changes_nothing():
    sim = simulate(fs.reptile(e_start=1.5), training=fs.Training(batch_size=0, local_steps=1))
    state, w, _ = follow(sim, lambda w, i, steps: sgd(w, steps, lr=1.5 * LR), equally)
    before = jax.tree.map(np.copy, state.server)
    tuned = sim.evaluate(state, finetune=fs.Training(batch_size=4, local_steps=5))
    chex.assert_trees_all_equal(before, state.server)
    test, untuned = sim.data.splits["test"].fields, sim.evaluate(state)
    correct = loops.logits(w, test["x"]).argmax(axis=1) == test["y"]
    assert untuned["test_accuracy"] == pytest.approx(correct.mean())
    assert tuned["test_loss"] < untuned["test_loss"]

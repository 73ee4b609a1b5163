"""pFedMe, Per-FedAvg and IFCA against NumPy loops, and what an adaptation may depend on."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.data.federated import Split
from tests.algos import loops
from tests.algos.loops import LR, ROUNDS, follow, sgd
from tests.algos.test_personalization import assert_evaluated_with
from tests.support import (
    SIZES,
    assert_close,
    batches,
    examples,
    federation,
    gradient,
    matrix,
    run,
    simulate,
    softmax_loss_and_gradient,
)

pytestmark = pytest.mark.slow
EVERYONE = range(len(SIZES))


@pytest.mark.parametrize(("form", "lr_p"), [("paper", None), ("code", 0.2)])
def test_pfedme_follows_its_personal_model_and_scores_one_from_the_last_global_model(form, lr_p):
    algorithm = fs.pfedme(lambda_=3.0, lr_p=lr_p, J=3, form=form)
    sim = simulate(algorithm, training=fs.Training(batch_size=4, server_lr=2.0))

    def train(w, steps):
        y = theta = w
        for batch in steps:
            for _ in range(3):
                theta = theta - (lr_p or 1 / 13) * (gradient(theta, *batch) + 3 * (theta - y))
            y = y - LR * 3 * (y - theta)
        return {"code": y, "paper": theta}

    def combine(w, ys, clients):
        return (1 - 2) * w + 2 * loops.by_size(sim)(w, ys, clients)

    state, w, _ = follow(sim, lambda w, i, steps: train(w, steps)["code"], combine)
    own = [train(w, batches(sim, ROUNDS, i, "adapt"))[form] for i in EVERYONE]
    assert_evaluated_with(sim, state, own)


def test_pfedme_steps_on_the_moreau_envelope_of_a_bowl():
    sim = simulate(fs.pfedme(lambda_=3.0, J=60), *loops.bowls(((1.0, -2.0),), (4,)))
    first = sim.model(state := sim.init()).params["y"]
    expected = first - LR * 3 / (3 + 1) * (first - np.array([1, -2]))
    assert_close(sim.model(sim.step(state)[0]).params["y"], expected)


@pytest.mark.parametrize(("a", "exact"), [(0.3, False), (0.3, True), (0.0, True)])
def test_per_fedavg_steps_from_the_adapted_point_and_scores_after_one_step(a, exact):
    sim = simulate(fs.per_fedavg(a=a, exact=exact))

    def train(y, i, steps):
        for at, second in enumerate(steps):
            first, third = (steps[(at + more) % len(steps)] for more in (1, 2))
            v = gradient(y - a * gradient(y, *first), *second)
            curvature = (gradient(y + 1e-5 * v, *third) - gradient(y - 1e-5 * v, *third)) / 2e-5
            y = y - LR * (v - exact * a * curvature)
        return y

    state, w, _ = follow(sim, train if a else loops.plain)
    assert_evaluated_with(
        sim, state, [w - a * gradient(w, *examples(sim.data, i)) for i in EVERYONE]
    )


def test_per_fedavgs_exact_step_on_one_batch_is_the_gradient_through_the_inner_step():
    sim = simulate(fs.per_fedavg(a=0.3, exact=True), training=fs.Training(batch_size=0))

    def train(w, i, steps):
        def after_a_step(y):
            return softmax_loss_and_gradient(y - 0.3 * gradient(y, *steps[0]), *steps[0])[0]

        return w - LR * loops.numeric_gradient(after_a_step, w)

    follow(sim, train)


def stacked(state):
    params = state.server.model.params
    return np.concatenate([params["head/kernel"], params["head/bias"][:, None]], 1).astype(float)


def test_ifca_averages_within_the_clusters_that_clients_pick_by_their_training_examples():
    sim = simulate(fs.ifca(k=3) + fs.fedprox(mu=0.5))
    models = stacked(state := sim.init())
    assert len({one.tobytes() for one in models}) == 3

    def pick(i):
        return np.argmin([softmax_loss_and_gradient(w, *examples(sim.data, i))[0] for w in models])

    def train(w, steps):
        return sgd(w, steps, lambda y, *batch: gradient(y, *batch) + 0.5 * (y - w))

    empty = 0
    for round in range(ROUNDS):
        picks = {i: pick(i) for i in sim.plan(round).clients}
        state, metrics = sim.step(state)
        assert metrics.by_client["cluster"].tolist() == list(picks.values())
        for j in range(3):
            ys = [train(models[j], batches(sim, round, i)) for i in picks if picks[i] == j]
            assert metrics[f"cluster_{j}_size"] == len(ys)
            models[j], empty = np.mean(ys, axis=0) if ys else models[j], empty + (not ys)
        assert_close(stacked(state), models)
    assert empty and len(set(map(pick, EVERYONE))) > 1
    assert_evaluated_with(sim, state, [models[pick(i)] for i in EVERYONE])


def test_ifca_with_one_cluster_is_fedavg_with_equal_weights():
    equal = fs.compose(fs.Part(name="equal", weight=lambda local: 1.0))
    ours, plain = simulate(fs.ifca(k=1)), simulate(equal)
    assert_close(stacked(run(ours, 3)[0])[0], matrix(plain.model(run(plain, 3)[0]).params))


def test_ifca_starts_every_cluster_from_a_given_model_and_still_divides_the_clients():
    sim = simulate(fs.ifca(k=2), clients_per_round=7)
    given = sim.task.init(jax.random.key(5))
    state = sim.init(given)
    assert_close(stacked(state), np.stack([matrix(given.params)] * 2), 0)
    assert set(sim.step(state)[1].by_client["cluster"]) == {0, 1}


@pytest.mark.parametrize("algorithm", [fs.ifca(k=3), fs.pfedme() + fs.fedbuff(concurrency=5)])
def test_a_held_out_client_adapts_on_what_it_sets_aside_and_never_on_test_labels(algorithm):
    data = fs.load_data(num_clients=10, split="0.7,0.3", split_by="client")
    task = fs.make_task("logreg", data)
    with pytest.raises(fs.UsageError, match="set_aside"):
        (sim := simulate(algorithm, data, task)).evaluate(sim.init())
    data = fs.set_aside(data)
    test = data.splits["test"]
    wrong = Split({**test.fields, "y": (test.fields["y"] + 1) % 5}, test.offsets)
    models = []
    for one in (data, replace(data, splits={**data.splits, "test": wrong})):
        sim = simulate(algorithm, one, task)
        state, _ = run(sim, 1)
        models.append([matrix(sim.model(state, i).params) for i in np.flatnonzero(test.sizes)])
    assert_close(*models, 0)
    assert np.ptp(models[0], axis=0).max() > 0


def test_an_adaptation_has_the_runs_undecayed_rate_whatever_fine_tuning_has():
    training = fs.Training(batch_size=4, lr_decay=1e-3)
    sim = simulate(fs.pfedme(J=1, form="code", lr_p=0.05), training=training)
    state, _ = run(sim, 3)
    w, own = matrix(sim.model(state).params), matrix(sim.model(state, 1).params)
    assert_close(own, w - LR * 15 * 0.05 * gradient(w, *examples(sim.data, 1)))
    tuned = sim.evaluate(state, finetune=fs.Training(client_lr=0.5, batch_size=0), clients=[1])
    after = own - 0.5 * gradient(own, *examples(sim.data, 1))
    loss, _ = softmax_loss_and_gradient(after, *examples(sim.data, 1, "test"))
    assert tuned["test_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_sweep_tells_adaptations_apart_and_a_loaded_run_predicts_with_them(tmp_path):
    settings = {"data": federation(), "model": "mlp", "rounds": 1, "algorithm": "fedbabu"}
    found = fs.sweep(grid={"adapt_rounds": [0, 3]}, out=tmp_path, report=False, **settings)
    runs = [fs.load_run(row.trials[0].folder, data=federation()) for row in found.rows]
    none, some = sorted(runs, key=lambda one: str(one.settings["hparams"]))
    assert none.summary["test_loss"] == pytest.approx(none.summary["global_model_test_loss"])
    assert some.summary["test_loss"] != pytest.approx(none.summary["test_loss"], rel=0.01)
    x, y = examples(federation(), 2, "test")
    chances = some.probabilities(x, client=2)[np.arange(len(y)), y]
    logged = some.clients(["loss"], phase="test", rounds=[1])["loss"].to_numpy()
    assert -np.log(chances).mean() == pytest.approx(logged[2], rel=1e-4)


def test_a_sweep_scores_the_held_out_clients_of_all_arms_on_the_same_examples(tmp_path):
    settings = {"num_clients": 10, "split_by": "client", "split": "0.6,0.2,0.2", "rounds": 0}
    settings |= {"arms": {"fedavg": {}, "per_fedavg": {}}, "out": tmp_path}
    with pytest.raises(fs.UsageError, match="scored on different examples"):
        fs.sweep(**settings)
    runs = (
        fs.load_run(row.trials[0].folder)
        for row in fs.sweep(finetune_fraction=0.5, **settings).final
    )
    plain, adapted = (one.clients(["num_examples"], phase="test") for one in runs)
    assert plain == adapted

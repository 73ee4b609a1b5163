"""Mime's poll, AFL's mixture, and FedDF's distillation on public data, against NumPy loops."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import softmax

import fedjax_sim as fs
from fedjax_sim.core import keys
from tests.algos import loops
from tests.algos.loops import LR, follow, sgd
from tests.support import (
    SIZES,
    assert_close,
    batches,
    examples,
    federation,
    gradient,
    logreg,
    matrix,
    on_four_devices,
    run,
    run_together,
    simulate,
    slow,
    softmax_loss_and_gradient,
)


def pooled_gradient(sim, w, clients):
    whole = [gradient(w, *examples(sim.data, i)) for i in clients]
    return np.average(whole, axis=0, weights=loops.sizes(sim, clients))


@pytest.mark.parametrize("options", [slow({"fleet": fs.Fleet(dropout=0.3)}), on_four_devices({})])
def test_mime_corrects_each_step_by_the_gradient_of_this_rounds_cohort(options):
    sim = simulate(fs.mime(momentum=0.5), **options)
    w, s = matrix(sim.model(sim.init()).params), 0

    def corrected(y, *batch):
        return gradient(y, *batch) - gradient(w, *batch) + c + 0.5 * s

    for round in range(4):
        clients = sim.plan(round).clients[sim.plan(round).delivered]
        c = pooled_gradient(sim, w, clients)
        ys = [sgd(w, batches(sim, round, i), corrected) for i in clients]
        w, s = loops.by_size(sim)(w, ys, clients), 0.5 * s + c
    scanned, _ = jax.lax.scan(partial(sim.round, sim.fixed()), sim.init(), sim.inputs(range(4)))
    (fused, _), _ = run_together([sim, sim.variant(fs.mime(), sim.training, 1)], 4)
    for state in (run(sim, 4)[0], scanned, fused):
        assert_close(matrix(sim.model(state).params), w)


@pytest.mark.slow
def test_mime_with_one_step_is_momentum_sgd_on_the_pooled_cohort_whatever_the_batch():
    sim, s = simulate(fs.mime(), training=fs.Training(batch_size=1, local_steps=1)), 0

    def combine(w, ys, clients):
        nonlocal s
        s = 0.9 * s + pooled_gradient(sim, w, clients)
        return w - LR * s

    follow(sim, combine=combine)


def projected(point):
    return np.maximum(point - brentq(lambda t: np.maximum(point - t, 0).sum() - 1, -9, 99), 0)


@pytest.mark.slow
@pytest.mark.parametrize("lr_l", [0.0, 0.3])
def test_afl_ascends_on_the_simplex_and_scores_the_mean_of_its_iterates(lr_l):
    assert_close(projected(np.array([0.9, 0.6, -1])), np.array([0.65, 0.35, 0]))
    sim = simulate(fs.afl(lr_l=lr_l), clients_per_round=None)
    w, mix, iterates = matrix(sim.model(state := sim.init()).params), np.full(7, 1 / 7), []
    for _ in range(4):
        pairs = [softmax_loss_and_gradient(w, *examples(sim.data, i)) for i in range(len(SIZES))]
        losses, gradients = map(np.array, zip(*pairs, strict=True))
        w, mix = w - LR * np.tensordot(mix, gradients, 1), projected(mix + lr_l * losses)
        iterates.append(w)
        state, _ = sim.step(state)
        assert_close(state.server.parts["afl"].weights, mix, 1e-4)
        assert_close(matrix(sim.model(state).params), np.mean(iterates, axis=0))
    assert (mix == 0).any() == (lr_l > 0)
    with pytest.raises(fs.UsageError, match="needs all 7 clients"):
        simulate(fs.afl())


PUBLIC = np.random.default_rng(1).normal(size=(20, 6)).astype("float32")


def distilling(steps=3, **options):
    algorithm = fs.feddf(distill_steps=steps, distill_lr=0.02, distill_batch_size=8)
    return simulate(
        algorithm, fs.with_public(federation(), PUBLIC), logreg(federation()), **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 3])
def test_feddf_distils_the_mean_of_the_logits_by_adam_along_a_cosine(steps):
    sim, rounds = distilling(steps), iter(range(9))

    def combine(w, ys, clients):
        w, m, v = loops.by_size(sim)(w, ys, clients), 0, 0
        key = keys.derive(jax.random.key(0), "round", next(rounds), "feddf")
        for t, own in enumerate(jax.random.split(key, steps)):
            x = PUBLIC[np.asarray(jax.random.randint(keys.derive(own, "rows"), (8,), 0, 20))]
            target = softmax(np.mean([loops.logits(y, x) for y in ys], axis=0), axis=1)

            def divergence(y, x=x, target=target):
                return np.sum(target * np.log(target / softmax(loops.logits(y, x), axis=1))) / 8

            g = loops.numeric_gradient(divergence, w)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            direction = m / (1 - 0.9 ** (t + 1)) / (np.sqrt(v / (1 - 0.999 ** (t + 1))) + 1e-8)
            w = w - 0.02 * (1 + np.cos(np.pi * t / steps)) / 2 * direction
        return w

    follow(sim, combine=combine, tolerance=1e-3)


@pytest.mark.slow
def test_feddf_does_not_move_a_model_that_is_its_own_ensemble():
    sim = distilling(clients_per_round=1)
    idle = sim.plan(0)._replace(steps=np.array([0]))
    assert_close(sim.model(sim.step(sim.init(), idle)[0]), sim.model(sim.init()), 0)


def test_public_examples_leave_the_clients_and_are_in_no_test_set():
    def rows(data, *names):
        return {row.tobytes() for name in names for row in data.splits[name].fields["x"]}

    before = federation()
    moved = fs.with_public(before, fraction=0.9)
    assert len(moved.splits["public"]) == 63 and (moved.splits["train"].sizes == 1).all()
    assert rows(moved, "train", "public") == rows(before, "train")
    assert not rows(moved, "public") & rows(moved, "train", "val", "test")

    leaked = before.splits["test"].fields["x"]
    given = fs.with_public(before, np.concatenate([leaked[:3], PUBLIC]))
    assert rows(given, "public") == {row.tobytes() for row in PUBLIC}
    assert "Another 3 are left out" in given.notes[-1] and given.num_examples == before.num_examples
    with pytest.raises(fs.UsageError, match="No public example is left"):
        fs.with_public(before, leaked)
    with pytest.raises(fs.UsageError, match="Call with_public last"):
        fs.rearrange(given, partition="iid")
    with pytest.raises(fs.UsageError, match="needs public data"):
        simulate(fs.feddf())

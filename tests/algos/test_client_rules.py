"""The methods that change local training: FedSAM, FedInit, FedNTD, MOON and FedAlign."""

import math
from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.fedalign import lipschitz
from fedjax_sim.algos.fedntd import distillation
from fedjax_sim.algos.moon import contrast
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.shapes import Shapes
from tests.algos.formulas import (
    encoder_task,
    moon_gradient,
    not_true_gradient,
    ntd_gradient,
    random_init,
    sam_gradient,
    unpack,
)
from tests.algos.loops import Knob, cross_entropy, equally, follow, numeric_gradient, sgd, vector
from tests.support import SIZES, assert_close, federation, gradient, matrix, simulate


@pytest.mark.parametrize("eta", [None, 0.2])
def test_fedsam_follows_the_gradient_at_the_perturbed_point_and_rho_0_is_fedavg(eta):
    rho = Knob(0.5)
    training = fs.Training(batch_size=4, weight_decay=0.1)
    sim = simulate(fs.fedsam(rho=rho, eta=eta), training=training)

    def decayed(grad):
        return lambda w, i, steps: sgd(w, steps, lambda y, *batch: grad(y, *batch) + 0.1 * y)

    follow(sim, decayed(partial(sam_gradient, rho=0.5, eta=eta)))
    rho.value = 0
    follow(sim, decayed(gradient))


def test_fedsam_on_a_quadratic_perturbs_by_rho_and_survives_a_zero_gradient():
    (part,), visited = fs.fedsam().parts, []

    def gradient_at(model):  # of |y|^2 / 2
        visited.append(vector(model.params))
        return fs.Gradient(model.params, 0.0, len(visited), {"calls": len(visited)})

    y = {"a": jnp.array([3.0, 0.0]), "b": jnp.array([4.0])}
    local = SimpleNamespace(hparams={"rho": 0.5})
    found = part.gradient(gradient_at, fs.Model(y, {}), local)
    assert np.linalg.norm(visited[1] - visited[0]) == pytest.approx(0.5, rel=1e-5)
    assert_close(vector(y) - 0.1 * vector(found.grads), vector(y) * (1 - 0.1 * (1 + 0.5 / 5)))
    assert (found.loss, found.buffers) == (1, {"calls": 1})
    flat = part.gradient(gradient_at, fs.Model(fs.trees.zeros_like(y), {}), local)
    assert not visited[-1].any() and not vector(flat.grads).any()


@cache
def relaxed(rule):
    beta = Knob(0.0)
    return beta, simulate(fs.fedinit(beta=beta, rule=rule) + fs.divergence(), clients_per_round=3)


@pytest.mark.parametrize("rule", ["code", "paper"])
def test_fedinit_starts_away_from_the_last_model_and_divergence_is_of_trained_models(rule):
    beta, sim = relaxed(rule)
    beta.value = 0.4
    last, divergences = [matrix(sim.model(sim.init()).params)] * len(SIZES), []

    def train(w, i, steps):
        start = w + 0.4 * (w - last[i])
        last[i] = sgd(start, steps)
        return last[i] if rule == "paper" else w + last[i] - start

    def combine(w, ys, clients):
        w = np.mean(ys, axis=0)
        divergences.append(np.mean([np.sum((last[i] - w) ** 2) for i in clients]))
        return w

    state, _, history = follow(sim, train, combine)
    for i in range(len(SIZES)):
        assert_close(matrix(sim.client_state(state, i).parts["fedinit"]), last[i])
    assert_close([m["divergence"] for m in history], divergences, 1e-4)
    assert history[0]["bytes_up"] == history[0]["bytes_down"] == 3 * 21 * 4

    follow(sim, combine=equally, rounds=1)
    beta.value = 0
    follow(sim, combine=equally)


@pytest.mark.slow
def test_fedinits_two_rules_coincide_when_everyone_takes_part():
    everyone, models = fs.Plan(range(7), [-(-n // 4) for n in SIZES], [True] * 7), []
    for beta, sim in map(relaxed, ("code", "paper")):
        beta.value, state = 0.4, sim.init()
        for _ in range(3):
            state, _ = sim.step(state, everyone)
        models.append(matrix(sim.model(state).params))
        last = [matrix(sim.client_state(state, i).parts["fedinit"]) for i in range(7)]
        assert_close(np.mean(last, axis=0), models[-1])  # so the next starts' mean is w
    assert_close(*models)


def test_fedntd_distils_the_global_model_and_beta_0_is_fedavg():
    beta = Knob(2.0)
    sim = simulate(fs.fedntd(beta=beta, tau=3.0), federation(classes=5))
    follow(sim, lambda w, i, steps: sgd(w, steps, partial(ntd_gradient, w=w, beta=2, tau=3)))
    beta.value = 0
    follow(sim)


@pytest.mark.slow
def test_fedntd_on_two_classes_is_fedavg():
    follow(simulate(fs.fedntd(beta=5.0), federation(classes=2)))


def test_the_not_true_terms_gradient_spares_the_true_logit():
    student, teacher = np.random.default_rng(0).normal(size=(2, 4, 4)).astype("float32")
    labels = np.arange(4)
    found = jax.jit(jax.grad(lambda z: distillation(z, teacher, labels, 2.0).sum()))(student)
    assert not found.diagonal().any()
    assert_close(found, not_true_gradient(student, teacher, labels, 2.0))


def term_and_gradient(algorithm, task, data, **known):
    """The mean of a part's loss term on client 6, and its gradient, at the global model."""
    (part,), model = algorithm.parts, task.init(jax.random.key(1))
    local = SimpleNamespace(task=task, received=model, hparams=algorithm.hparams, **known)
    batch = fs.Batch.of(task, [fs.Examples(data.splits["train"].client(6), jax.random.key(2))])
    return jax.jit(lambda: batch.gradient(model, lambda *args: part.loss(*args, local)))()


def test_the_not_true_term_vanishes_at_the_first_step_even_with_dropout():
    def apply(w, x, key, train):
        return (x * jax.random.bernoulli(key, 0.5, x.shape) if train else x) @ w

    task = fs.make_task(
        fs.Function(lambda key: jax.random.normal(key, (6, 3)), apply), federation()
    )
    found = term_and_gradient(fs.fedntd(), task, federation())
    assert abs(found.objective) < 1e-6 and np.abs(vector(found.grads)).max() < 1e-6


def test_moon_contrasts_with_the_clients_last_model_and_mu_0_or_round_1_is_fedavg():
    mu, previous = Knob(3.0), {}
    sim = simulate(fs.moon(mu=mu, tau=0.5), task=encoder_task())

    def train(w, i, steps, mu=3.0):
        grad = partial(moon_gradient, w=w, previous=previous.get(i, w), mu=mu, tau=0.5)
        previous[i] = sgd(w, steps, grad)
        return previous[i]

    follow(sim, train, read=vector)
    follow(sim, partial(train, mu=0), read=vector, rounds=1)
    mu.value = 0
    follow(sim, partial(train, mu=0), read=vector, rounds=2)


def test_moons_term_is_mu_ln_2_with_no_gradient_on_a_first_visit():
    algorithm, task = fs.moon(mu=3.0), encoder_task()
    new = algorithm.parts[0].init_client({}, SimpleNamespace(task=task, key=jax.random.key(0)))
    found = term_and_gradient(algorithm, task, federation(), state=new)
    assert found.objective == pytest.approx(3 * math.log(2), rel=1e-6)
    assert np.abs(vector(found.grads)).max() < 1e-6


def test_moons_term_ignores_the_scale_of_features_and_survives_zeros():
    z, z_g, z_p = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
    term = jax.jit(jax.value_and_grad(lambda z: contrast(z, z_g, z_p, 0.5).sum()))
    assert_close([term(scale * z)[0] for scale in (1e-3, 50)], [term(z)[0]] * 2)
    assert np.isfinite(term(0 * z)[1]).all()


STAGES = {"first": (1, 8), "head": (4, 3), "last": (8, 4)}


def staged(params, x, numpy, detach):
    """Two stages of 1 x 1 convolutions on 3 x 3 images. The last has stride 2."""
    before = numpy.tanh(x @ params["first"])
    after = numpy.tanh(before[:, ::2, ::2] @ params["last"])
    narrow = detach(before)[..., :2]
    maps = (before, after, narrow, numpy.tanh(narrow[:, ::2, ::2] @ params["last"][:2, :1]))
    return {"outputs": after.mean(axis=(1, 2)) @ params["head"], "last_stage": maps}


@cache
def staged_task():
    data = federation(shape=(3, 3, 1))
    apply = partial(staged, numpy=jnp, detach=jax.lax.stop_gradient)
    return data, fs.make_task(fs.Function(random_init(**STAGES), apply), data)


def top_singular_value(before, after):
    """From 3 x 3 to 2 x 2, adaptive pooling averages overlapping windows of 2 x 2."""
    windows = [before[:, r : r + 2, c : c + 2].mean(axis=(1, 2)) for r in (0, 1) for c in (0, 1)]
    x = np.stack(windows, axis=2) @ after.reshape(len(after), 4, -1) / 4
    square, v = x @ x.transpose(0, 2, 1), np.ones((*x.shape[:2], 1))
    for _ in range(10):
        v = square @ v
        norm = np.linalg.norm(v, axis=1, keepdims=True)
        v = v / norm
    return np.sqrt(norm.ravel())


def align_gradient(y, x, labels, mu):
    frozen = staged(unpack(y, STAGES), x, np, lambda maps: maps)["last_stage"]
    target = top_singular_value(*frozen[:2])

    def terms(y):
        found = staged(unpack(y, STAGES), x, np, lambda maps: frozen[0])
        lip = np.mean((top_singular_value(*found["last_stage"][2:]) - target) ** 2)
        return np.array([cross_entropy(found["outputs"], labels), lip])

    ce, lip = terms(y)
    return numeric_gradient(lambda y: terms(y) @ [1, mu * ce / lip], y)


@pytest.mark.slow
def test_fedalign_rescales_its_term_by_the_loss_and_mu_0_is_fedavg():
    mu = Knob(0.45)
    training = fs.Training(batch_size=8, client_momentum=0.9, clip_norm=0.5)
    sim = simulate(fs.fedalign(mu=mu), *staged_task(), training=training, clients_per_round=3)

    def clipped(*args):
        g = align_gradient(*args, mu=mu.value)
        return g * min(1, 0.5 / np.linalg.norm(g))

    for mu.value in (0.45, 0):
        follow(sim, lambda w, i, steps: sgd(w, steps, clipped, momentum=0.9), read=vector, rounds=3)


@pytest.mark.slow
def test_fedaligns_term_is_mu_times_the_loss_and_moves_only_the_last_stage():
    data, task = staged_task()
    found = term_and_gradient(fs.fedalign(mu=0.45), task, data)
    assert found.objective == pytest.approx(0.45 * float(found.loss), rel=1e-5)
    assert [name for name, g in found.grads.items() if g.any()] == ["last"]


def test_the_lipschitz_estimate_is_a_singular_value_and_survives_a_dead_feature_map():
    before, after = np.random.default_rng(0).random((2, 3, 2, 2, 5), dtype="float32")
    after[0] = 0
    x = np.einsum("nhwc,nhwd->ncd", before, after) / 4
    estimate = jax.jit(jax.value_and_grad(lambda a: lipschitz(before, a) @ np.array([1, 2, 3])))
    value, slope = estimate(after)
    assert value == pytest.approx(np.linalg.norm(x, 2, axis=(1, 2)) @ [1, 2, 3], rel=1e-5)
    assert np.isfinite(slope).all()


@pytest.mark.slow
def test_flops_follow_the_method_on_leafs_cnn():
    data = federation(sizes=(50, 50), shape=(28, 28, 1), classes=10)
    task = fs.make_task("leaf_cnn", data)

    def flops(algorithm):
        costs = Shapes(Program.on(data, algorithm, task, fs.Training(client_optimizer="sgd"))).costs
        return costs.flops([np.array([5])], [np.array([50])])[0]

    base = flops(fs.fedavg())
    assert 1.95 < flops(fs.fedsam()) / base < 2.1
    assert 1.3 < flops(fs.fedntd()) / base < 1.37

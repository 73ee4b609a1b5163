"""Combining methods with `+`, from Python and by name, and the combinations that are refused."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import optax
import pytest

import fedjax_sim as fs
from fedjax_sim.runs.settings.algorithms import make_algorithm
from fedjax_sim.runs.settings.build import with_training_defaults
from fedjax_sim.runs.settings.config import RunConfig
from tests.algos import loops
from tests.algos.formulas import (
    encoder_task,
    fair_step,
    harmonized_means,
    moon_gradient,
    nearest,
    normalized,
    ntd_gradient,
    sam_gradient,
)
from tests.algos.loops import LR, ROUNDS, follow, sgd, vector
from tests.doc_tables import VARIANTS
from tests.support import (
    SIZES,
    assert_close,
    batches,
    examples,
    federation,
    gradient,
    matrix,
    simulate,
)


def named(chosen, hparams=None, personal=None):
    return make_algorithm(chosen, hparams, {"personal": personal})


def test_a_start_a_gradient_a_term_an_aggregation_and_optax_optimizers_combine():
    training = fs.Training(
        batch_size=4,
        client_optimizer=partial(optax.sgd, momentum=0.5),
        server_optimizer=partial(optax.sgd, momentum=0.8),
    )
    algorithm = fs.fedinit(beta=0.3) + fs.fedsam(rho=0.2) + fs.fedprox(mu=1.0) + fs.fedgh()
    sim = simulate(algorithm, training=training, clients_per_round=3)
    state = sim.init()
    w = matrix(sim.model(state).params)
    last, m = [w] * len(SIZES), 0

    def grad(y, x, labels):
        return sam_gradient(y, x, labels, rho=0.2) + (y - w)

    for round in range(ROUNDS):
        deltas = []
        for i in sim.plan(round).clients:
            start = w + 0.3 * (w - last[i])
            last[i] = sgd(start, batches(sim, round, i), grad, momentum=0.5)
            deltas.append(last[i] - start)
        state, _ = sim.step(state)
        step = matrix(sim.model(state).params) - w
        m = nearest(0.8 * m + harmonized_means(np.array(deltas), np.ones(3)), step)
        assert_close(step, m, 1e-4)
        w = w + m


@pytest.mark.slow
def test_scaffold_takes_fedinits_start_and_fednovas_normalization():
    sim = simulate(named("fednova+scaffold+fedinit", "beta=0.3"))
    first = matrix(sim.model(sim.init()).params)
    last, variates, c = [first] * len(SIZES), np.zeros((len(SIZES), *first.shape)), 0

    def train(w, i, steps):
        start = w + 0.3 * (w - last[i])
        last[i] = sgd(start, steps, lambda y, *batch: gradient(y, *batch) - variates[i] + c)
        variates[i] += (start - last[i]) / (len(steps) * LR) - c
        return w + last[i] - start

    def combine(w, ys, clients):
        nonlocal c
        c = variates.mean(axis=0)
        return normalized(w, ys, clients, np.ones_like)

    follow(sim, train, combine)


def test_fedinit_and_fedntd_each_have_their_own_beta():
    sim = simulate(named("fedntd+fedinit", "fedinit.beta=0.3,tau=2,fedntd.beta=4"))
    assert sim.algorithm.hparams == {"fedntd.beta": 4, "tau": 2, "fedinit.beta": 0.3}
    last = [matrix(sim.model(sim.init()).params)] * len(SIZES)

    def train(w, i, steps):
        start = w + 0.3 * (w - last[i])
        last[i] = sgd(start, steps, partial(ntd_gradient, w=w, beta=4, tau=2))
        return w + last[i] - start

    follow(sim, train, loops.equally)


def test_clashing_names_reach_the_right_hooks_on_clients_and_on_the_server():
    algorithm = fs.moon(mu=3.0, tau=0.5) + fs.fedprox(mu=1.0) + fs.fedadagrad(tau=0.05, form="code")
    sim = simulate(algorithm, task=encoder_task(), training=fs.Training(server_lr=0.1))
    previous, v = {}, 0

    def train(w, i, steps):
        grad = partial(moon_gradient, w=w, previous=previous.get(i, w), mu=3, tau=0.5)
        previous[i] = sgd(w, steps, lambda y, *batch: grad(y, *batch) + (y - w))
        return previous[i]

    def combine(w, ys, clients):
        nonlocal v
        d = loops.by_size(sim)(w, ys, clients) - w
        v = v + d**2
        return w + 0.1 * d / (np.sqrt(v) + 0.05)

    follow(sim, train, combine, read=vector)


@pytest.mark.slow
def test_qfedavg_with_fedsgd_is_q_fedsgd():
    def one_gradient(w, i, steps):
        return w - LR * gradient(w, *examples(federation(), i))

    follow(simulate(named("qfedavg+fedsgd", "q=5")), one_gradient, partial(fair_step, q=5))


@pytest.mark.slow
def test_diagnostics_are_logged_by_a_run_and_change_neither_its_model_nor_its_costs(tmp_path):
    def train(algorithm):
        rows = []
        settings = {"model": "logreg", "rounds": 2, "clients_per_round": 4, "batch_size": 4}
        out, data = tmp_path / algorithm, federation()
        summary = fs.train(
            data=data, algorithm=algorithm, out=out, client_lr=LR, callback=rows.append, **settings
        )
        return [summary[name] for name in ("test_loss", "flops", "bytes_up", "bytes_down")], rows

    (bare, _), (measured, rows) = train("fedavg"), train("fedavg+conflicts+divergence")
    assert measured[0] == pytest.approx(bare[0], rel=1e-6) and measured[1:] == bare[1:]
    sim = simulate(fs.fedavg())
    w = matrix(sim.model(sim.init()).params)
    for round, row in enumerate(rows):
        clients = sim.plan(round).clients
        ys = np.array([sgd(w, batches(sim, round, i)) for i in clients])
        conflicts = [np.sum(a * b) < 0 for a, b in combinations(ys - w, 2)]
        w = loops.by_size(sim)(w, ys, clients)
        assert row["conflict_share"] == pytest.approx(np.mean(conflicts))
        assert row["divergence"] == pytest.approx(np.sum((ys - w) ** 2) / 4, rel=1e-4)


FEDOPT = ("fedavgm", "fedadagrad", "fedadam", "fedyogi")
REFUSED = {
    "fedsgd+minibatch_sgd": "both set the batch plan",
    "fedsgd+reptile": "both set the batch plan",
    "minibatch_sgd+reptile": "both set the batch plan",
    "minibatch_sgd+fedinit": "both set the clients' weights",
    "minibatch_sgd+qfedavg": "both set the clients' weights",
    "minibatch_sgd+scaffold": "only if clients count equally",
    "scaffold+qfedavg": "only if clients count equally",
    "fedgh+qfedavg": "both set how updates are aggregated",
    "fednova+qfedavg": "derives the length of the server's step",
    "reptile+qfedavg": "derives the length of the server's step",
    "ditto+fedper": "whole personal model",
} | {f"{a}+{b}": "both set the server's optimizer" for a, b in combinations(FEDOPT, 2)}
REFUSED |= {
    f"{method}+{other}": reason
    for method, others, reason in [
        ("ffa_lora", ["fedex_lora"], "both set which arrays the server holds frozen"),
        ("fedsa_lora", ["ffa_lora", "fedex_lora"], "A is all that it shares|a plain mean"),
        ("fedsa_lora", ["fedper"], "both set which parameters stay on the client"),
        ("fedsa_lora", ["ditto"], "whole personal model"),
        ("fedex_lora", ["fedgh", "qfedavg"], "both set how updates are aggregated"),
        (
            "fedex_lora",
            [*FEDOPT, "diloco", "fedinit", "fednova", "reptile", "fedper"],
            "plain mean",
        ),
        ("feddyn", ["fedinit", "fednova"], "sums the plain changes"),
        ("feddyn", ["fedgh", "qfedavg", "fedex_lora"], "both set how updates are aggregated"),
        ("feddyn", ["minibatch_sgd"], "both set the clients' weights"),
        ("fedexp", ["feddyn", "fedgh", "fednova"], "extrapolates the plain updates"),
        ("fedexp", ["qfedavg", "fedex_lora"], "extrapolates|derives the length|a plain mean"),
        ("fedlc", ["fedrs"], "both set how the model's outputs are changed"),
        ("apfl", ["fedper", "fedsa_lora"], "mixes a whole personal model"),
        ("apfl", ["ditto"], "both set the model that a client is evaluated with"),
        ("diloco", ["mimelite", "apfl"], "defaults for client_optimizer"),
        ("diloco", FEDOPT, "both set the server's optimizer"),
        ("diloco", ["minibatch_sgd"], "both set the clients' weights"),
        ("diloco", ["fedsgd", "scaffold", "fednova", "qfedavg"], "defaults for client_optimizer"),
        ("diloco", ["fedper", "fedsa_lora"], "for the shared arrays only"),
    ]
    for other in others
}


def test_these_pairs_are_refused_with_their_reasons_and_any_pair_alike_in_either_order():
    def outcome(a, b):
        try:
            return named(f"{a}+{b}").name == f"{a}+{b}"
        except fs.UsageError:
            return None

    for pair, reason in REFUSED.items():
        for chosen in (pair, "+".join(pair.split("+")[::-1])):
            with pytest.raises(fs.UsageError, match=reason):
                named(chosen)
    for a, b in combinations(VARIANTS, 2):
        assert outcome(a, b) is outcome(b, a) is not False


@pytest.mark.parametrize(
    ("chosen", "hparams", "reason"),
    [
        ("local+fedprox", None, "local defines its own round"),
        ("fedprox+centralized", None, "centralized defines its own round"),
        ("fedinit+fednova", "rule=paper", "both set what a client sends"),
        ("fedprox+fedprox", "mu=1", "fedprox is given twice"),
        ("fedprox+moon", "mu=1", r"write fedprox\.mu or moon\.mu"),
        ("fedprox+moon", "fedprox.tau=1", "no hyperparameter 'fedprox.tau'. It has: mu, tau"),
        ("fedprox", "mu=1,fedprox.mu=2", "fedprox's mu twice"),
        ("fedprox", "mu=none", "mu must be a number"),
        ("ditto", "mu=1", r"It has: lambda\."),
        ("ditto", "lambda=-1", "lambda must be a finite number"),
        ("minibatch_sgd", "f=10", "f must be a finite number above 0 and at most 1"),
        ("minibatch_sgd", "f=none", "f must be one number"),
        ("local", "rates=0.1,fast", "Each of rates must be a finite number"),
        ("local", "rates=0.1,none", "rates must be one or more numbers"),
        ("reptile", "e_end=0", "give both or neither"),
        ("fedinit", "rule=papers", "Did you mean 'paper'"),
        ("fedyogi", "form=optax", "Unknown form"),
        ("fedadam", "b2=1", "b2 must be below 1"),
        ("fedadam", "tau=0", "tau must be a finite number above 0"),
    ],
)
def test_bad_names_and_hyperparameters_are_refused(chosen, hparams, reason):
    with pytest.raises(fs.UsageError, match=reason):
        named(chosen, hparams)


@pytest.mark.parametrize(
    ("chosen", "training", "reason"),
    [
        ("fednova", {"client_optimizer": "adam"}, "only for the client optimizer 'sgd'"),
        ("fednova", {"client_momentum": 1.0}, "client_momentum below 1"),
        ("fednova+fedprox", {"client_momentum": 0.9}, "not for both together"),
        ("scaffold+fedinit", {"client_momentum": 0.9}, "Use option=1"),
        ("fedadam", {"server_optimizer": "adam"}, "brings its own server optimizer"),
        ("centralized", {"server_optimizer": "adam"}, "takes no server_optimizer"),
        ("local", {"server_optimizer": "adam"}, "takes no server_optimizer"),
        ("moon", {}, "needs a model that offers features"),
        ("fedalign+fedprox", {}, "needs a model that offers last_stage"),
    ],
)
def test_training_settings_and_models_that_a_method_cannot_use_are_refused(
    chosen, training, reason
):
    with pytest.raises(fs.UsageError, match=reason):
        simulate(named(chosen), training=fs.Training(**training))


def test_fedntd_refuses_a_task_without_classes():
    with pytest.raises(fs.UsageError, match="This regression task"):
        simulate(fs.fedntd(), *loops.bowls(((1.0, 2.0), (-3.0, 0.0)), (30, 30)))


def test_an_empty_personal_pattern_is_refused():
    with pytest.raises(fs.UsageError, match="personal is empty"):
        named("fedavg", None, "")


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 1),
        ({"algorithm": "fedavgm"}, 1),
        ({"algorithm": "fedadagrad"}, 0.01),
        ({"algorithm": "fedprox + fedadam"}, 0.01),
        ({"algorithm": fs.fedyogi() + fs.fedprox()}, 0.01),
        ({"algorithm": "fedadam", "server_lr": 1.0}, 1),
    ],
)
def test_a_run_of_an_adaptive_method_has_a_small_server_rate_unless_it_is_given(settings, rate):
    config = with_training_defaults(RunConfig.from_settings(settings))
    assert config.training.server_lr == config.settings()["server_lr"] == rate


def watermarking():
    patterns = np.eye(2)[:, None]
    return fs.tramark(triggers=patterns, verification=patterns, r0=1)


@pytest.mark.parametrize(
    ("changed", "other"),
    [
        (fs.fedavg, fs.fedprox),
        (fs.fedprox, watermarking),
        (watermarking, fs.fedprox),
        (partial(fs.compression, bits=1), fs.fedprox),
        (partial(fs.compression, bits=1), partial(fs.robust, "median")),
    ],
)
def test_adding_does_not_undo_a_replaced_field(changed, other):
    mine = replace(changed(), full_participation=True)
    for a, b in ((mine, other()), (other(), mine)):
        with pytest.raises(fs.UsageError, match="would undo its replaced full_participation"):
            a + b


def test_a_stage_keeps_a_methods_replaced_field_and_a_new_name_is_no_obstacle():
    mine = replace(fs.fedavg(), full_participation=True)
    assert (mine + fs.compression(bits=1) + fs.robust("median")).full_participation
    assert (replace(fs.fedavg(), name="mine") + fs.fedprox()).name == "mine+fedprox"


def test_hyperparameters_by_name():
    assert named("ditto", "lambda=2").hparams == {"lambda": 2}
    assert named("fedsam+fedprox", "eta=0.2, fedprox.mu=3").hparams == {
        "rho": 0.1,
        "eta": 0.2,
        "mu": 3,
    }
    assert named("fedprox", None, "bias").name == "fedprox+fedper"
    assert len(named("local", "rates=0.1").passes) == 1

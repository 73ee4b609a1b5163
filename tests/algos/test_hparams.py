"""An algorithm's own defaults, and copies of an algorithm with other hyperparameters."""

from dataclasses import fields, replace
from functools import partial

import chex
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.compose.composite import fields_of
from tests.support import run, simulate

PATTERNS = np.eye(2)[:, None]
tramark = partial(fs.tramark, triggers=PATTERNS, verification=PATTERNS, r0=1)
privacy = partial(fs.privacy, clip=1.0, noise=1.0, rate=4 / 7)


def preferring(name, **defaults):
    return fs.compose(fs.Part(name=name, defaults=defaults))


@pytest.mark.parametrize("method", [fs.fedadagrad, fs.fedadam, fs.fedyogi])
def test_an_adaptive_method_keeps_its_server_rate_under_any_name_and_in_any_combination(method):
    stages = fs.faults("flip") + fs.compression(bits=2) + fs.robust("median")
    for algorithm in (
        replace(method(), name="mine"),
        fs.fedprox() + method(),
        stages + method() + fs.fedsam(),
        (method() + privacy()).with_hparams(tau=0.1),
    ):
        assert algorithm.defaults == {"server_lr": 0.01}
    assert replace(fs.fedavgm(), name=method.__name__).defaults == {}


def test_defaults_are_merged_checked_and_read_only():
    a, b = preferring("a", server_lr=0.5), preferring("b", server_lr=0.5, local_steps=2)
    assert (tramark() + a + b).defaults == {"server_lr": 0.5, "local_steps": 2}
    with pytest.raises(TypeError):
        a.defaults["server_lr"] = 1
    with pytest.raises(fs.UsageError, match="different defaults for server_lr"):
        a + fs.fedadam()
    with pytest.raises(fs.UsageError, match="Did you mean 'server_lr'"):
        preferring("a", serverlr=0.5)
    with pytest.raises(fs.UsageError, match="cannot have a default for batch_size"):
        preferring("a", batch_size=2)
    with pytest.raises(fs.UsageError, match="server_lr must be a finite number"):
        preferring("a", server_lr=-1)


TUNABLE = [
    (fs.fedprox, "mu", "mu", -1),
    (fs.ditto, "lambda_", "lambda_", -1),
    (fs.mocha, "lambda_", "lambda", 0),
    (fs.fcfl, "eps", "eps", 2),
    (fs.fedadam, "b2", "b2", 1),
    (fs.fedyogi, "tau", "tau", 0),
    (fs.fedavgm, "momentum", "momentum", 2),
    (fs.fedalign, "mu", "mu", -1),
    (fs.fedinit, "beta", "beta", np.inf),
    (fs.fedntd, "tau", "tau", 0),
    (fs.fedsam, "rho", "rho", "large"),
    (fs.moon, "tau", "tau", 0),
    (fs.qfedavg, "q", "q", None),
    (fs.reptile, "e_start", "e_start", -1),
    (tramark, "injection_momentum", "injection_momentum", 2),
    (partial(fs.robust, "krum"), "trim", "robust_trim", 0.5),
    (partial(fs.faults, "flip"), "fraction", "fault_fraction", 2),
    (privacy, "clip", "dp_clip", 0),
    (privacy, "noise", "dp_noise", -1),
    (privacy, "noise", "dp_noise", lambda round: 1.0),
    (lambda mu=1: fs.moon(mu=mu) + fs.fedprox() + privacy(), "mu", "moon.mu", None),
    (lambda mu=1: tramark() + fs.fedprox(mu=mu) + fs.faults("flip"), "mu", "mu", -1),
]


@pytest.mark.parametrize(("factory", "argument", "name", "bad"), TUNABLE)
def test_a_copy_is_what_the_factory_builds_and_refuses_what_it_refuses(
    factory, argument, name, bad
):
    original, built = factory(), factory(**{argument: 0.375})
    copy = original.with_hparams(**{name: 0.375})
    assert (copy.name, copy.hparams, copy.guarantee) == (built.name, built.hparams, built.guarantee)
    assert original.hparams == factory().hparams != copy.hparams
    for field in fields(fs.Algorithm):
        if field.name not in ("hparams", "guarantee"):
            assert getattr(copy, field.name) is getattr(original, field.name)
    for refused in (partial(factory, **{argument: bad}), partial(copy.with_hparams, **{name: bad})):
        with pytest.raises(fs.UsageError, match=r"must be"):
            refused()


@pytest.mark.slow
def test_a_private_copy_trains_and_is_accounted_as_one_built_with_its_values():
    copy = (fs.fedprox() + privacy()).with_hparams(mu=2.0, dp_clip=0.1, dp_noise=3.0)
    built = fs.fedprox(mu=2.0) + privacy(clip=0.1, noise=3.0)
    results = []
    for sim in map(simulate, (copy, built)):
        state, history = run(sim, 2)
        results.append((sim.model(state), history[-1]["epsilon"]))
    chex.assert_trees_all_equal(*results)


def test_new_values_outlast_a_later_addition():
    changed = (fs.fedprox() + privacy()).with_hparams(mu=2.0, dp_noise=3.0) + fs.moon()
    assert changed.hparams["fedprox.mu"] == 2 and changed.hparams["moon.mu"] == 1
    assert changed.hparams["dp_noise"] == changed.guarantee.noise == 3
    marked = (tramark() + fs.fedprox()).with_hparams(mu=2.0, injection_lr=0.5) + fs.fedsam()
    assert marked.hparams["mu"] == 2 and marked.hparams["injection_lr"] == 0.5


def test_a_copy_keeps_replaced_fields_and_they_still_block_additions():
    for fields_ in ({"full_participation": True}, {"hparams": {"mu": 0.1, "extra": 1.0}}):
        mine = replace(fs.fedprox(), name="mine", **fields_)
        copy = mine.with_hparams(mu=2.0)
        assert (copy.name, copy.full_participation) == ("mine", mine.full_participation)
        assert copy.hparams == {**mine.hparams, "mu": 2.0}
        with pytest.raises(fs.UsageError, match="would undo its replaced"):
            copy + fs.fedsam()


def test_a_guarantee_that_no_stage_derives_is_never_changed():
    private = privacy() + fs.fedprox()
    bare = fs.Algorithm(**fields_of(private))
    for algorithm in (
        bare,
        bare + fs.faults("flip"),
        replace(fs.fedprox(), guarantee=bare.guarantee),
    ):
        with pytest.raises(fs.UsageError, match="could void the guarantee"):
            algorithm.with_hparams(mu=0.0)


def test_unknown_names_and_values_that_are_no_numbers_are_refused():
    with pytest.raises(fs.UsageError, match=r"'mu'\. It has: fedprox\.mu, moon\.mu, tau\."):
        (fs.fedprox() + fs.moon()).with_hparams(mu=1.0)
    with pytest.raises(fs.UsageError, match=r"'option'\. It has none"):
        fs.scaffold().with_hparams(option=1)
    with pytest.raises(fs.UsageError, match="decay must be a finite number"):
        fs.compose(fs.Part(name="mine", hparams={"decay": 1.0})).with_hparams(decay="fast")
    with pytest.raises(fs.UsageError, match="lambda is given twice"):
        fs.ditto().with_hparams(lambda_=1.0, **{"lambda": 2.0})


def test_a_hook_with_the_wrong_arguments_or_an_undeclared_hyperparameter_is_named():
    with pytest.raises(fs.UsageError, match=r"correction of mine .* of \(params, local\)"):
        fs.Part(name="mine", correction=lambda params: params)
    with pytest.raises(fs.UsageError, match=r"update of fedavg .* \(server, uploads, context\)"):
        replace(fs.fedavg(), update=lambda server, uploads: server)
    part = fs.Part(name="mine", hparams={"mu": 1}, weight=lambda local: local.hparams["nu"])
    with pytest.raises(fs.UsageError, match=r"^A hook reads hparams\['nu'\].* mu"):
        simulate(fs.compose(part))

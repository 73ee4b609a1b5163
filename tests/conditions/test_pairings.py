"""Stacks of conditions on methods. `tests.doc_tables` traces every single pairing."""

from itertools import permutations

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.catalog import ALGORITHMS
from tests.algos.loops import vector
from tests.algos.test_conformance import linear
from tests.support import assert_close, federation, simulate


def test_the_order_of_a_sum_does_not_matter():
    terms = (fs.fedprox(), fs.robust("median"), fs.faults("flip"), fs.compression(bits=2))
    names = {(a + b + c + d).name for a, b, c, d in permutations(terms)}
    assert names == {"fedprox+faults(flip)+compression(bits=2)+robust(median)"}
    assert (fs.faults("labels") + fs.mocha()).name == (fs.mocha() + fs.faults("labels")).name
    for a, b, c in permutations((fs.fedprox(), fs.robust("median"), fs.fedgh())):
        with pytest.raises(fs.UsageError, match="both set how updates are aggregated"):
            a + b + c
    with pytest.raises(fs.UsageError, match="not the function fedprox"):
        fs.robust("median") + fs.fedprox


@pytest.mark.slow
def test_a_stack_of_stages_conforms():
    stack = fs.faults("labels") + fs.compression(top_k=0.5) + fs.robust("trimmed_mean")
    fs.check_algorithm(stack + fs.fedper(personal="bias"), *linear(), bytes_up=9 * 4 + 6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fedavg", "fedprox", "fedsam", "fedadam"])
def test_a_stage_changes_nothing_when_neutral_and_the_result_when_active(name):
    # Privacy and the robust rules count clients equally, as FedAvg does where sizes are equal.
    method, data = ALGORITHMS[name](), federation((8,) * 5)
    base = simulate(method, data, clients_per_round=5)

    def result(sim, cohort=None):
        """How far two rounds move the model, with everyone or with the first `cohort` clients."""
        state = first = sim.init()
        for round in range(2):
            plan = cohort and sim.plan(round)._replace(delivered=np.arange(5) < cohort)
            state, _ = sim.step(state, plan)
        return vector(sim.model(state).params) - vector(sim.model(first).params)

    def results(*stacks, **options):
        """Stacks that differ only in traced numbers share a compilation."""
        sim = simulate(method + stacks[0], data, clients_per_round=5, **options)
        return [result(sim.variant(method + one, sim.training, 0)) for one in stacks]

    def with_privacy(fraction=0.0, clip=1e9, noise=0.0):
        stack = fs.faults("labels", fraction=fraction) + fs.compression(rotate=True, keep=1)
        return stack + fs.privacy(clip=clip, noise=noise, rate=1)

    def with_a_rule(fraction=0.0, trim=0.0):
        stack = fs.faults("flip", fraction=fraction) + fs.compression(top_k=1)
        return stack + fs.robust("trimmed_mean", trim=trim)

    def planned(**options):
        sim = base.variant(method, base.training, 0)
        other = simulate(method, data, **{"clients_per_round": 5} | options)
        sim.stepper.planner = other.stepper.planner
        return result(sim)

    plain = result(base)
    labels = (with_privacy(fraction=0.4), with_privacy(clip=0.05), with_privacy(clip=9, noise=1))
    neutral, *active = results(with_privacy(), *labels)
    also_neutral, *more = results(with_a_rule(), with_a_rule(fraction=0.4), with_a_rule(trim=0.2))
    for one in (fs.compression(keep=0.5, bits=3), fs.compression(top_k=0.2)):
        more += results(one)
    # These rules have no neutral setting, but the median of two and Krum's pick of one are means.
    for rule, few, fault, idle in (("median", 2, "scale", 1), ("krum", 1, "noise", 0)):
        sound, faulty = (
            method + fs.robust(rule) + fs.faults(fault, fraction=1, scale=scale)
            for scale in (idle, 2)
        )
        sim = simulate(sound, data, clients_per_round=5)
        mean = result(base, few)
        assert_close(result(sim, few), mean, 1e-3)
        attacked = result(sim.variant(faulty, sim.training, 0), few)
        assert np.linalg.norm(attacked - mean) > 0.01 * np.linalg.norm(mean)
        more.append(result(sim))
    more += [planned(fleet=fs.Fleet(dropout=0.5)), planned(sampler="poisson", clients_per_round=3)]
    patient = planned(fleet=fs.Fleet("lognormal", dropout=0, deadline=1e9), sampler="poisson")
    for unchanged in (neutral, also_neutral, patient):
        assert_close(unchanged, plain, 1e-3)
    assert min(np.linalg.norm(one - plain) for one in active + more) > 0.01 * np.linalg.norm(plain)

"""FedBuff and FedAsync, against a simulation that goes from one event to the next."""

import chex
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.core import trees
from tests.algos.loops import LR, sgd
from tests.support import (
    SIZES,
    assert_close,
    batches,
    federation,
    gradient,
    matrix,
    run,
    run_together,
    simulate,
    slow,
)

BYTES = 4 * 21
UNEVEN = fs.Fleet("lognormal", flops_per_second=1e3, download_bytes_per_second=50)


def lasting(*seconds, **options):
    """A fleet on which the clients' rounds take so long, all of it in the download."""
    speeds = {"flops_per_second": 1e30, "upload_bytes_per_second": 1e30}
    return fs.Fleet(download_bytes_per_second=BYTES / np.array(seconds), **speeds, **options)


def charges(sim, rounds):
    return [sim.plan(round).charges for round in range(rounds)]


def events(sim, rounds, step, limit=np.inf, rho=0.0):
    """Yields the clock, the model and the buffer's stalenesses after each of the server's steps.

    Everyone is at work unless its update waits in the buffer, so that nothing is left to chance.
    `step` is (w, [(staleness, downloaded model, trained model)]) -> the next w.
    """
    everyone, speeds = range(sim.data.num_clients), sim.hardware.speeds
    flops = sim.stepper.planner.attempts(np.array(everyone), np.ones(len(SIZES), bool), np.inf)
    seconds = flops["flops"] / speeds[0] + BYTES / speeds[1] + BYTES / speeds[2]
    w, version, buffer = matrix(sim.model(sim.init()).params), 0, {}
    working = {i: (seconds[i], 0, w) for i in everyone}
    while version < rounds:
        i = min(working, key=lambda i: (working[i][0], i))
        clock, downloaded, old = working.pop(i)
        if version - downloaded <= limit:

            def pulled(y, x, labels, old=old):
                return gradient(y, x, labels) + rho * (y - old)

            buffer[i] = version - downloaded, old, sgd(old, batches(sim, version, i), pulled)
        if len(buffer) == sim.clients_per_round:
            w, version = step(w, list(buffer.values())), version + 1
            yield clock, w, {i: one[0] for i, one in buffer.items()}
            buffer = {}
        for i in set(everyone) - {*working, *buffer}:
            working[i] = clock + seconds[i], version, w


def assert_follows(sim, expected):
    state, clock, stalest = sim.init(), 0, 0
    first = matrix(sim.model(state).params)
    for time, w, staleness in expected:
        state, metrics = sim.step(state)
        clock += metrics["simulated_seconds"]
        rows = {k: v[metrics.by_client["delivered"]] for k, v in metrics.by_client.items()}
        assert dict(zip(rows["client"], rows["staleness"], strict=True)) == staleness
        assert metrics["staleness"] == pytest.approx(np.mean(list(staleness.values())))
        assert clock == pytest.approx(time)
        assert_close(matrix(sim.model(state).params) - first, w - first, 1e-4)
        stalest = max(stalest, metrics["max_staleness"])
    return stalest


def buffered(w, arrivals):
    return w + np.mean([(y - old) / np.sqrt(1 + tau) for tau, old, y in arrivals], axis=0)


@pytest.mark.parametrize("limit", [None, slow(2)])
def test_fedbuff_matches_the_events(limit, one_and_four_devices):
    method = fs.fedbuff(concurrency=7, max_staleness=limit)
    sim = simulate(method, clients_per_round=3, fleet=UNEVEN)
    stalest = assert_follows(sim, events(sim, 25, buffered, limit or np.inf))
    assert stalest == 2 if limit else stalest > 7  # older than the server has slots


@pytest.mark.parametrize(
    ("weight", "s"),
    [
        ({"staleness": "hinge", "b": 3, "c": 2}, lambda tau: 1 if tau <= 3 else 1 / (2 * tau - 5)),
        slow({}, lambda tau: (1 + tau) ** -0.5),
    ],
)
def test_fedasync_matches_the_events(weight, s):
    def mixed(w, arrivals):
        ((tau, _, y),) = arrivals
        return (1 - 0.6 * s(tau)) * w + 0.6 * s(tau) * y

    sim = simulate(fs.fedasync(rho=0.5, **weight), clients_per_round=None, fleet=UNEVEN)
    assert assert_follows(sim, events(sim, 30, mixed, rho=0.5)) > 3


@pytest.mark.slow
def test_a_robust_rule_and_a_server_optimizer_take_the_weighted_updates():
    velocity = 0

    def step(w, arrivals):
        nonlocal velocity
        deltas = [(y - old) / np.sqrt(1 + tau) for tau, old, y in arrivals]
        velocity = 0.9 * velocity + np.median(deltas, axis=0)
        return w + velocity

    method = fs.fedavgm() + fs.robust("median") + fs.fedbuff() + fs.compression(keep=1)
    sim = simulate(method, clients_per_round=3, fleet=UNEVEN)
    assert_follows(sim, events(sim, 10, step))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "cohort"),
    [(fs.fedbuff(concurrency=3), 3), (fs.fedasync(concurrency=1, alpha=1, rho=0), 1)],
)
def test_without_staleness_it_is_fedavg(method, cohort):
    data = federation((8,) * 6)
    sims = [simulate(one, data, clients_per_round=cohort) for one in (method, fs.fedavg())]
    assert_close(*(sim.model(run(sim, 5)[0]) for sim in sims))


def test_three_clients_by_hand():
    """They take 2, 3 and 7 seconds, and the buffer holds two updates."""
    fleet, data = lasting(2, 3, 7), federation((4, 4, 4))
    sim = simulate(fs.fedbuff(concurrency=3), data, clients_per_round=2, fleet=fleet)
    _, rows = run(sim, 4)
    # The first two arrive at 2 and 3, and again at 5 and 6. Then come the third at 7 and the first
    # at 8, and last the second at 9 and the first at 10.
    assert [row["simulated_seconds"] for row in rows] == [3, 3, 2, 2]
    assert [row.by_client["client"].tolist() for row in rows] == [[0, 1], [0, 1], [0, 2], [0, 1]]
    assert [row.by_client["staleness"].tolist() for row in rows] == [[0, 0], [0, 0], [0, 2], [0, 1]]
    assert {(row["bytes_down"], row["bytes_up"]) for row in rows} == {(2 * BYTES, 2 * BYTES)}
    assert rows[-1].by_client["update_share"].tolist() == [4 / 8, 3 / 8]

    strict = simulate(fs.fedbuff(max_staleness=1), data, clients_per_round=2, fleet=fleet)
    table, totals = charges(strict, 3)[2]
    assert (table["client"].tolist(), table["delivered"].tolist()) == ([0, 1, 2], [1, 1, 0])
    assert (totals["simulated_seconds"], table["bytes_up"].sum()) == (3, 3 * BYTES)


def test_staleness_settles_at_the_concurrency_over_the_buffer():
    sim = simulate(fs.fedasync(concurrency=5), federation((4,) * 5), clients_per_round=1)
    assert [one.totals["staleness"] for one in charges(sim, 15)] == [0, 1, 2, 3] + [4] * 11
    data, fleet = federation((4,) * 300), fs.Fleet("lognormal:0.3")
    sim = simulate(fs.fedbuff(concurrency=60), data, clients_per_round=5, fleet=fleet)
    found = charges(sim, 600)[100:]
    assert np.mean([one.totals["staleness"] for one in found]) == pytest.approx(59 / 5, rel=0.03)
    # The slots are never short of work, and every client gets some.
    worked = sum(one.by_client["simulated_seconds"].sum() for one in found)
    clock = sum(one.totals["simulated_seconds"] for one in found)
    assert worked / clock == pytest.approx(60, rel=0.03)
    assert len({i for one in found for i in one.by_client["client"]}) == 300


def test_clients_work_only_while_they_are_online(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("client,start,end\nc0,10,15\nc1,12,14\nc1,20,30\n")
    fleet = lasting(2, 3, availability=trace)
    sim = simulate(fs.fedasync(), federation((4, 4)), clients_per_round=1, fleet=fleet)
    found = charges(sim, 3)
    # c0 ends at 12 and 14. c1 leaves at 14 and c0 at 15, both at work, and c1 next ends at 23.
    assert [one.totals["simulated_seconds"] for one in found] == [12, 2, 9]
    assert found[2].by_client["client"].tolist() == [1, 1, 0]
    assert found[2].by_client["simulated_seconds"].tolist() == [3, 2, 1]
    assert found[2].by_client["bytes_up"].tolist() == [BYTES, 0, 0]


def test_lost_updates_are_charged_and_fill_no_buffer():
    sim = simulate(fs.fedbuff(concurrency=4), clients_per_round=2, fleet=fs.Fleet(dropout=0.25))
    arrived = np.concatenate([one.by_client["delivered"] for one in charges(sim, 300)])
    assert arrived.sum() == 600 and arrived.mean() == pytest.approx(0.75, abs=0.04)
    hopeless = simulate(fs.fedbuff(), clients_per_round=2, fleet=fs.Fleet(dropout=1))
    for _ in range(2):
        with pytest.raises(fs.UsageError, match="does not fill"):
            hopeless.plan(0)


def test_memory_follows_the_limit_or_the_concurrency():
    def models(**settings):
        server = simulate(fs.fedbuff(**settings)).engine.shapes.initial.server
        return trees.nbytes(server) / BYTES - 1

    assert (models(concurrency=6), models(concurrency=6, max_staleness=2)) == (6, 3)


@pytest.mark.slow
def test_fused_rounds_and_trials_equal_steps():
    method = fs.scaffold() + fs.fedbuff(concurrency=4)
    sim = simulate(method, clients_per_round=2, fleet=fs.Fleet("lognormal", dropout=0.2))
    trials = [
        sim,
        sim.variant(method.with_hparams(e=1.0), fs.Training(client_lr=LR, batch_size=4), 1),
    ]
    for trial, state, rows in zip(trials, *run_together(trials, 12), strict=True):
        expected, history = run(trial, 12)
        assert_close(trial.model(state), trial.model(expected))
        chex.assert_trees_all_close(
            *([one.by_client for one in both] for both in (rows, history)), rtol=1e-4
        )


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (lambda: fs.fedbuff(concurrency=8), {}, "concurrency is 8, but only 7 clients"),
        (lambda: fs.fedbuff() + fs.privacy(clip=1, noise=1, rate=0.5), {}, "accounting is for"),
        (lambda: fs.fedbuff(staleness="hinge", e=1), {}, "e has no effect"),
        (lambda: fs.fedbuff() + fs.fedasync(), {}, "two methods that set the structure"),
        (fs.fedbuff, {"sampler": "oort"}, "uniform or size"),
        (fs.fedbuff, {"fleet": fs.Fleet("equal", deadline=1)}, "deadline cannot be combined"),
        (fs.fedbuff, {"fleet": fs.Fleet(over_selection=2)}, "over_selection cannot be combined"),
    ],
)
def test_refusals(method, options, message):
    with pytest.raises(fs.UsageError, match=message):
        simulate(method(), **options)


def test_only_its_own_plan_can_be_given():
    sim = simulate(fs.fedbuff())
    with pytest.raises(fs.UsageError, match="takes no other plan"):
        sim.step(sim.init(), fs.Plan([0], [1], [True]))

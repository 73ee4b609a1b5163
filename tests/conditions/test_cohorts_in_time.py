"""Availability, over-selection, and samplers that keep state."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_sim as fs
from fedjax_sim.algos.selectors import oort_scores
from fedjax_sim.core.availability import Availability
from fedjax_sim.engine.plan.stragglers import Stragglers
from tests.structures.test_asynchronous import BYTES, charges, lasting
from tests.support import (
    examples,
    federation,
    matrix,
    run,
    simulate,
    softmax_loss_and_gradient,
)

SECONDS = "simulated_seconds"


def trace(folder, rows, header="client,start,end"):
    (file := folder / "trace.csv").write_text("\n".join([header, *rows.split()]) + "\n")
    return file


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 8), st.integers(0, 8)), max_size=8),
    st.integers(0, 10**6),
)
def test_intervals_agree_with_a_walk_through_the_seconds(intervals, clock):
    periods, clients = np.array([8.0, 8, 11]), np.arange(3)
    found = Availability.of(*np.array(intervals, int).reshape(-1, 3).T, periods)
    stays, waits = found.stays(clients, clock), found.waits(clients, clock)
    for i in clients:
        ahead = [
            any(who == i and a <= (clock + t) % periods[i] < b for who, a, b in intervals)
            for t in range(30)
        ]
        assert stays[i] == (ahead.index(False) if False in ahead else np.inf)
        if not ahead[0]:
            assert waits[i] == (ahead.index(True) if True in ahead else np.inf)


def test_a_trace_by_hand(tmp_path):
    """The clients take 2, 3 and 7 seconds."""
    file = trace(tmp_path, "c0,5,10 c1,5,9 c2,8,12 c0,40,50")
    sim = simulate(fs.fedavg(), federation((4, 4, 4)), fleet=lasting(2, 3, 7, availability=file))
    _, rows = run(sim, 3)
    # At 5 two come online. At 8 all start, and c1 leaves at 9 and c2 at 12. Then none until 40.
    assert [row[SECONDS] for row in rows] == [5 + 3, 4, 28 + 2]
    assert [(row["clients"], row["delivered"]) for row in rows] == [(2, 2), (3, 1), (1, 1)]
    assert rows[1].by_client[SECONDS].tolist() == [2, 1, 4]
    assert (rows[1]["bytes_down"], rows[1]["bytes_up"]) == (3 * BYTES, BYTES)


@pytest.mark.parametrize("neutral", ["trace", "day_night:1", "over_selection"])
def test_always_online_and_a_factor_of_one_change_nothing(neutral, tmp_path):
    file = trace(tmp_path, " ".join(f"c{i},0,0.0001e1 c{i},0.001,0.003" for i in range(7)))
    more = {"availability": file if neutral == "trace" else neutral}
    more = {"over_selection": 1} if neutral == "over_selection" else more
    fleets = (fs.Fleet("lognormal", flops_per_second=1e3, **own) for own in ({}, more))
    plain, timed = (simulate(fs.fedavg(), fleet=fleet) for fleet in fleets)
    for round in range(5):
        np.testing.assert_array_equal(timed.plan(round), plain.plan(round))
        seconds = plain.stepper.planner.whole_seconds[plain.plan(round).clients]
        assert timed.plan(round).charges.totals[SECONDS] == seconds.max()


def test_by_day_and_night_each_client_is_online_for_its_share():
    data = federation((1,) * 200)
    found = fs.Fleet(availability="day_night:0.25:100").equip(data).availability
    online = np.array([found.stays(np.arange(200), t) > 0 for t in range(100, 200)])
    assert set(online.sum(axis=0)) == {25}
    assert online.sum(axis=1).min() > 30


def test_over_selection_by_hand():
    """Of four clients with 3 steps of 1, 2, 3 and 4 seconds, the first two count."""
    data = federation((12,) * 4)
    planner = simulate(fs.fedavg(), data, fleet=fs.Fleet("equal")).stepper.planner
    flops = planner.attempts(np.arange(1), np.ones(1, bool), np.inf)["flops"][0]
    links = {"download_bytes_per_second": BYTES, "upload_bytes_per_second": BYTES * 2}
    fleet = fs.Fleet(flops_per_second=flops / 3 / np.array([3, 1, 4, 2]), over_selection=2, **links)
    sim = simulate(fs.fedavg(), data, clients_per_round=2, fleet=fleet)
    _, (row,) = run(sim, 1)
    assert (row[SECONDS], row["clients"], row["delivered"]) == (pytest.approx(7.5), 4, 2)
    assert (row["bytes_down"], row["bytes_up"]) == (4 * BYTES, 2 * BYTES)
    assert row.by_client["client"].tolist() == [1, 3, 0, 2]
    assert row.by_client["local_steps"].tolist() == [3, 3, 2, 1]
    assert np.isnan(row.by_client["train_loss"]).tolist() == [False, False, True, True]


def test_more_clients_never_lengthen_a_round():
    fleet = fs.Fleet("lognormal", over_selection=1.1)
    sim = simulate(fs.fedavg(), federation((4,) * 30), clients_per_round=10, fleet=fleet)
    assert {len(one.by_client["client"]) for one in charges(sim, 3)} == {11}
    timed = Stragglers(sim.stepper.planner.tariff).timed
    plans = (fs.Plan(np.arange(n), np.ones(n, int), np.ones(n, bool)) for n in range(10, 30))
    seconds = [timed(plan, np.inf, 10).totals[SECONDS] for plan in plans]
    assert seconds == sorted(seconds, reverse=True) and seconds[-1] < seconds[0] / 2


def test_power_of_choice_takes_the_worst_and_charges_every_candidate():
    fleet = lasting(*range(1, 8))
    sim = simulate(fs.fedavg(), clients_per_round=2, sampler="power_of_choice:7", fleet=fleet)
    state = sim.init()
    for _ in range(3):
        w = matrix(sim.model(state).params)
        losses = [softmax_loss_and_gradient(w, *examples(sim.data, i))[0] for i in range(7)]
        state, row = sim.step(state)
        table = row.by_client
        assert set(table["client"][table["delivered"]]) == set(np.argsort(losses)[-2:])
        assert (row["bytes_down"], row["bytes_up"]) == (7 * BYTES, 2 * BYTES + 7 * 4)
        assert row[SECONDS] == pytest.approx(7)  # the slowest download, and no second one
        each = table["flops"][2:] / table["num_examples"][2:]
        assert (each >= 2 * 18).all() and (each < 4 * 21).all()


@pytest.mark.slow
def test_power_of_choice_without_a_choice_is_the_size_sampler():
    choosing, plain = (simulate(fs.fedavg(), sampler=one) for one in ("power_of_choice:4", "size"))
    for round, row in enumerate(run(choosing, 4)[1]):
        assert row.by_client["client"].tolist() == plain.plan(round).clients.tolist()


def test_oorts_scores():
    utility = np.array([2.0] * 25 + [4.0] * 74 + [1e6])  # the last is capped
    scores = oort_scores(utility, np.array([9] * 99 + [1]), 10)
    bonus = np.sqrt(0.1 * np.log(10))
    assert scores[[0, 50, 99]] == pytest.approx([bonus / 3, 1 + bonus / 3, 1 + bonus])


def test_oort_prefers_quick_clients_explores_and_relaxes_its_pace():
    selector, seconds = fs.oort(), np.repeat([1.0, 2.0], 100)
    state, counts = selector.init(200), np.zeros(200)
    for round in range(60):
        pool = fs.Pool(
            generator=np.random.default_rng(round),
            round=round,
            clock=0.0,
            count=10,
            clients=np.arange(200),
            sizes=np.full(200, 5),
            seconds=seconds,
            losses=lambda clients: [np.array([1.0, 7.0])] * len(clients),
        )
        unseen = state["last_round"] == 0
        chosen = selector.choose(state, pool)
        assert len(set(chosen)) == 10
        if round in (0, 1, 10):
            assert unseen[chosen].sum() == {0: 10, 1: 9, 10: 5}[round]
        counts[chosen[~unseen[chosen]]] += 1
        state = selector.update(state, {"client": chosen, "examples_trained": np.full(10, 2)}, pool)
    assert counts[:100].sum() > 10 * counts[100:].sum()
    assert set(state["utility"][state["last_round"] > 0]) == {2 * 5}
    assert state["percentile"] == 20


def test_a_selector_sees_the_round_the_clock_and_the_reports(tmp_path):
    seen = []

    def choose(state, pool):
        seen.append((pool.round, pool.clock, pool.clients.tolist()))
        return pool.clients[np.argsort(state["visits"][pool.clients], kind="stable")[:1]]

    def update(state, reports, pool):
        state["visits"][reports["client"]] += 1
        return state | {"loss": float(reports["train_loss"][0])}

    def init(count):
        return {"visits": np.zeros(count, int), "loss": 0.0}

    selector = fs.Selector(name="in turn", init=init, choose=choose, update=update)
    fleet = lasting(2, 3, 7, availability=trace(tmp_path, "c0,1,99 c1,1,99 c2,6,99"))
    sim = simulate(fs.fedavg(), federation((4, 4, 4)), sampler=selector, fleet=fleet)
    first = sim.init()
    sim.step(first)
    assert not first.selection.state["visits"].any()
    state, rows = run(sim, 3)
    assert seen[1:] == [(0, 1, [0, 1]), (1, 3, [0, 1]), (2, 6, [0, 1, 2])]
    assert state.selection.state["visits"].tolist() == [1, 1, 1]
    assert state.selection.state["loss"] == pytest.approx(rows[-1]["train_loss"])
    assert state.selection.clock == 13
    with pytest.raises(fs.UsageError, match="no plan is known ahead"):
        sim.inputs(range(2))
    offline = fs.Selector(name="stubborn", choose=lambda state, pool: [2])
    sim = simulate(fs.fedavg(), federation((4, 4, 4)), sampler=offline, fleet=fleet)
    with pytest.raises(fs.UsageError, match="must be online clients that train, and client 2"):
        sim.step(sim.init())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("c0,0,0,9 c1,4,4,9 other,0,5,9", "no client that trains is ever online"),
        ("c0,0,5,9", "no row for 1 of the clients that train, such as 'c1'"),
        ("c0,0,5,9 c1,5,2,9", "line 3, client 'c1': end cannot be before start"),
        ("c0,0,5,9 c1,5,12,9", "period must be above 0, and at least the end"),
        ("c0,0,5,9 c1,0,1,9 c0,6,7,8", "line 4, client 'c0': a client's rows must have the same"),
        ("c0,0,5,9 c1,,2,9", "line 3"),
    ],
)
def test_a_wrong_trace_is_refused(rows, message, tmp_path):
    fleet = fs.Fleet(availability=trace(tmp_path, rows, "client,start,end,period"))
    with pytest.raises(fs.UsageError, match=message):
        fleet.equip(federation((4, 4)))


def test_a_misnamed_period_is_refused(tmp_path):
    fleet = fs.Fleet(availability=trace(tmp_path, "c0,0,1,9", "client,start,end,Period (s)"))
    with pytest.raises(fs.UsageError, match="Name it 'period'"):
        fleet.equip(federation((4,)))


@pytest.mark.slow
def test_a_run_in_which_nothing_arrives_says_so(tmp_path, caplog):
    settings = {"data": federation(), "model": "logreg", "rounds": 2, "flops_per_second": 1}
    fs.train(availability="day_night:0.5:1", out=tmp_path, **settings)
    assert "No update arrived in any round" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"fleet": fs.Fleet(over_selection=1.3)},
        {"fleet": fs.Fleet(availability="day_night")},
        {"sampler": "oort"},
    ],
)
def test_what_would_void_privacys_accounting_is_refused(options):
    with pytest.raises(fs.UsageError, match="would void the guarantee"):
        simulate(fs.privacy(clip=1.0, noise=1.0, rate=4 / 7), **options)


@pytest.mark.parametrize(
    "given", ["day_night:0", "day_night:x", "day_night:1:2:3", "daynight", "0.5"]
)
def test_a_wrong_pattern_is_refused(given):
    with pytest.raises(fs.UsageError, match="day"):
        fs.Fleet(availability=given)

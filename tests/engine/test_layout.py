import chex
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import fedjax_sim as fs
from fedjax_sim.data.federated import Split
from fedjax_sim.engine.plan.layout import Arranger, Lane
from fedjax_sim.engine.program import Program
from tests import support


def program_of(sizes, training):
    split = Split({"x": np.zeros(sum(sizes))}, np.cumsum([0, *sizes]))
    task = support.logreg(support.federation())
    return Program(fs.fedavg(), task, training, {"train": split}, None, None)


def plan_of(program, count):
    clients = np.arange(count)
    return fs.Plan(clients, program.routes[0].plan_batches(clients).steps, clients >= 0)


def arranged(sizes, training, chunk_size, devices):
    program = program_of(sizes, training)
    arranger = Arranger(program, len(sizes), chunk_size, devices)
    return arranger.arrange(plan_of(program, len(sizes)), 0, 0)


@given(st.lists(st.integers(0, 30), min_size=2, max_size=5), st.integers(1, 4), st.integers(1, 3))
def test_a_layout_depends_on_its_plan_and_on_no_earlier_one(cohorts, chunk_size, devices):
    program = program_of(range(1, 31), fs.Training(batch_size=2))
    used, fresh = (Arranger(program, 5, chunk_size, devices) for _ in range(2))
    plans = [plan_of(program, count) for count in cohorts]
    *_, last = (used.arrange(plan, 0, 0) for plan in plans)
    chex.assert_trees_all_equal(last, fresh.arrange(plans[-1], 0, 0))
    # More room adds empty chunks, and moves no client to another chunk or device.
    roomy = used.arrange(plans[-1], 0, 0, used.capacity(plans))
    places = [np.divmod(one.slots, len(one.lanes) // devices) for one in (last, roomy)]
    np.testing.assert_array_equal(*places)


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=25),
    st.integers(1, 9),
    st.integers(1, 3),
    st.integers(1, 6),
    st.integers(1, 4),
)
def test_each_client_has_one_slot_and_each_example_once_an_epoch(
    sizes, batch_size, epochs, chunk_size, devices
):
    training = fs.Training(batch_size=batch_size, local_epochs=epochs)
    layout = arranged(sizes, training, chunk_size, devices)
    lanes = Lane.read(layout.lanes.T)
    (walk,) = lanes.batch_plans
    assert sorted(layout.slots) == np.flatnonzero(lanes.occupied).tolist()
    assert not walk.steps[lanes.occupied == 0].any()
    for client, (slot, size) in enumerate(zip(layout.slots, sizes, strict=True)):
        assert lanes.index[slot] == client
        assert walk.examples[slot] == epochs * size
        order = layout.order[walk.order[slot] :][: epochs * size].reshape(epochs, size)
        assert (np.sort(order) == np.arange(size)).all()
    # A device stops at its first empty chunk, so no client may come after one.
    by_device = lanes.occupied.reshape(devices, -1)
    assert (np.diff(by_device) <= 0).all()


def test_one_large_client_pads_its_own_chunk_only():
    layout = arranged([10] * 50 + [50_000] + [10] * 49, fs.Training(batch_size=10), 4, 1)
    steps = Lane.read(layout.lanes.T).batch_plans[0].steps
    assert steps.reshape(-1, 4).max(axis=1).sum() == 5000 + 24


def test_the_device_of_a_large_client_gets_the_smallest_others():
    layout = arranged([100, 30, 30, 30, 1, 1], fs.Training(batch_size=1), 1, 2)
    assert Lane.read(layout.lanes.T).batch_plans[0].steps.reshape(2, -1).sum(axis=1).tolist() == [
        102,
        90,
    ]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 3))
def test_rounds_that_are_laid_out_together_get_their_own_layouts(cohorts, chunk_size, devices):
    program = program_of(range(1, 31), fs.Training(batch_size=2, local_epochs=2))
    arranger = Arranger(program, 5, chunk_size, devices, streamed=["train"])
    plans, rounds = [plan_of(program, count) for count in cohorts], range(7, 7 + len(cohorts))
    together = arranger.arrange_rounds(plans, 3, rounds)
    for at, plan in enumerate(plans):
        alone = arranger.arrange(plan, 3, rounds[at], together.capacity)
        np.testing.assert_array_equal(together.lanes[at], alone.lanes)
        np.testing.assert_array_equal(together.order[at], alone.order)

    own = [arranger.capacity([plan]) for plan in plans]
    capacity, count = arranger.shared_capacity([plans])
    assert own[:count] == [capacity] * count
    assert own[count : count + 1] != [capacity]

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import fedjax_sim as fs
from fedjax_sim.data.federated import Split
from fedjax_sim.engine.plan.layout import Arranger, Lane
from fedjax_sim.engine.program import Program
from tests import support


def arranged(sizes, training, chunk_size, devices):
    split = Split({"x": np.zeros(sum(sizes))}, np.cumsum([0, *sizes]))
    task = support.logreg(support.federation())
    program = Program(fs.fedavg(), task, training, {"train": split}, None)
    clients = np.arange(len(sizes))
    plan = fs.Plan(clients, program.routes[0].walk(clients).steps, clients >= 0)
    return Arranger(program, chunk_size, devices).arrange(plan, 0, 0)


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
    (walk,) = lanes.walks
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
    steps = Lane.read(layout.lanes.T).walks[0].steps
    assert steps.reshape(-1, 4).max(axis=1).sum() == 5000 + 24


def test_the_device_of_a_large_client_gets_the_smallest_others():
    layout = arranged([100, 30, 30, 30, 1, 1], fs.Training(batch_size=1), 1, 2)
    assert Lane.read(layout.lanes.T).walks[0].steps.reshape(2, -1).sum(axis=1).tolist() == [102, 90]

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedjax_sim as fs
from fedjax_sim.data.federated import Split, Windows, offsets_of
from fedjax_sim.data.store import open_store, save_store
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from fedjax_sim.engine.backend.device_data import DeviceData
from fedjax_sim.engine.backend.devices import Devices
from tests.support import (
    assert_close,
    devices,
    federation,
    on_four_devices,
    run,
    run_together,
    simulate,
    slow,
)


@pytest.fixture
def nothing_fits(monkeypatch):
    def begin():
        monkeypatch.setattr(DeviceData, "fits", lambda self, split, copied: False)
        monkeypatch.setattr(
            DeviceData, "whole", lambda self, split: pytest.fail(f"{split} was placed")
        )

    return begin


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.data())
def test_a_cohorts_table_holds_its_clients_examples_end_to_end(sizes, data):
    total = sum(sizes) + 1
    sizes = [*sizes, 1]
    windows = Windows(np.arange(total + 2, dtype=np.uint8), np.arange(total), 3)
    split = Split({"x": windows, "y": np.arange(total, dtype=np.int32) + 1}, offsets_of(sizes))
    clients = data.draw(st.lists(st.integers(0, len(sizes) - 1), unique=True, min_size=1))
    supply = DeviceData({"train": split}, {}, Devices(None, debug=False))
    table = supply.of_clients("train", np.array(clients), total + 1)
    for name, column in table.items():
        expected = np.concatenate([split.client(client)[name] for client in clients])
        assert len(column) == total + 1
        np.testing.assert_array_equal(np.asarray(column)[: len(expected)], expected)


@pytest.mark.slow
def test_streaming_from_the_store_changes_nothing(tmp_path, nothing_fits):
    def results(data):
        # It has a pass over the validation split too, and is scored client by client.
        sim = simulate(fs.local(rates=(0.1, 0.01)), data, clients_per_round=5, chunk_size=2)
        state, history = run(sim, 3)
        scores = sim.evaluate(state).by_example["loss"]
        return [row["train_loss"] for row in history], scores, sim.model(state, 6).params

    expected = results(federation())
    save_store(federation(), tmp_path / "store")
    nothing_fits()
    assert_close(results(open_store(tmp_path / "store")), expected, 1e-6)


@pytest.mark.parametrize(
    ("stored", "dtype", "count", "share", "fits"),
    [
        (True, np.float32, 1, 0.4, True),
        (True, np.float32, 1, 0.6, False),
        on_four_devices(True, np.float32, 2, 0.4, False),
        (True, np.float64, 1, 0.4, False),
        (False, np.float32, 1, 0.4, False),
    ],
)
def test_a_large_split_stays_whole_only_where_that_takes_no_copy(
    tmp_path, monkeypatch, stored, dtype, count, share, fits
):
    x = np.arange(4096, dtype=dtype).reshape(-1, 4)
    np.save(tmp_path / "x.npy", x)
    x = np.load(tmp_path / "x.npy", mmap_mode="r") if stored else x
    monkeypatch.setattr(Devices, "memory", x.nbytes / share)
    on = Devices(devices(count), debug=False)
    supply = DeviceData({"train": Split({"x": x}, offsets_of([len(x)]))}, {}, on)
    assert supply.fits("train", copied=False) == fits
    assert not supply.fits("train", copied=True)
    if fits:
        assert supply.whole("train")["x"].unsafe_buffer_pointer() == x.ctypes.data


@pytest.mark.parametrize(("batch_size", "streamed"), [(4, []), slow(0, ["train"])])
def test_a_store_is_read_in_place_unless_a_batch_is_taken_in_pieces(
    tmp_path, monkeypatch, batch_size, streamed
):
    def trained(data):
        task, training = fs.make_task("logreg", data), fs.Training(batch_size=batch_size)
        sim = fs.Simulation(task, data, fs.fedavg(), training)
        return sim, run(sim, 2)[0].server

    x = np.random.default_rng(0).standard_normal((100, 4), np.float32)
    data = fs.FederatedData.from_arrays(x, np.uint8(x[:, 0] > 0), np.repeat([0, 1, 2], [5, 5, 90]))
    expected = trained(data)[1]
    save_store(data, tmp_path / "store")
    monkeypatch.setattr(CpuBackend, "split_share", 0)
    sim, server = trained(open_store(tmp_path / "store"))
    assert sim.engine.runner.streamed == streamed
    assert_close(server, expected, 1e-6)


@pytest.mark.slow
def test_trials_stream_their_own_cohorts(nothing_fits):
    expected = run(simulate(fs.fedavg(), seed=1), 2)[0].server
    nothing_fits()
    base = simulate(fs.fedavg())
    trials = [base, base.variant(base.algorithm, replace(base.training), 1)]
    states, _ = run_together(trials, 2)
    assert_close(states[1].server, expected)


def test_a_users_sampler_is_asked_once_a_round_and_never_ahead():
    asked = []

    def sampler(generator, sizes, count):
        asked.append(count)
        return np.arange(count)

    run(simulate(fs.fedavg(), sampler=sampler), 2)
    assert len(asked) == 2

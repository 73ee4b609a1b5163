import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine import sizing
from fedjax_sim.engine.backend.cpu import streams
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from tests import support
from tests.support import assert_close, run, simulate, slow

CASES = {
    "client state": fs.scaffold,
    "each update": lambda: fs.fedavg() + fs.robust("median"),
    "clients' own models": fs.ditto,
}


def on_streams(monkeypatch, count, *args, **options):
    monkeypatch.setattr(streams, "available", lambda: count)
    monkeypatch.setattr(sizing, "_STREAM_OVERHEAD", 0)
    return simulate(*args, **options)


@pytest.mark.parametrize("case", ["client state", slow("each update"), slow("clients' own models")])
def test_streams_change_results_by_rounding_only_and_a_rerun_not_at_all(case, monkeypatch):
    def outcome(sim):
        state, history = run(sim, 3)
        own = [sim.client_state(state, client) for client in range(sim.data.num_clients)]
        losses = [metrics.by_client["train_loss"] for metrics in history]
        return state.server, own, losses, sim.evaluate(state).by_client["loss"]

    options = {"chunk_size": 1, "clients_per_round": 7, "fleet": fs.Fleet(dropout=0.3)}
    one, several = (on_streams(monkeypatch, n, CASES[case](), **options) for n in (1, 3))
    assert (one.engine.chunking.streams, several.engine.chunking.streams) == (1, 3)
    assert_close(outcome(several), outcome(one))
    assert_close(outcome(several), outcome(several), 0)


def test_a_stream_may_have_no_client(monkeypatch):
    one, several = (
        on_streams(monkeypatch, n, fs.scaffold(), chunk_size=1, clients_per_round=7) for n in (1, 3)
    )
    plan = fs.Plan([4], [3], [True])
    assert_close(*(sim.step(sim.init(), plan)[0].server for sim in (several, one)))


def test_scores_keep_their_order_over_streams_and_slices(monkeypatch):
    monkeypatch.setattr(CpuBackend, "slice_inputs", 1)
    data = support.federation((100, 7, 230))
    sim = on_streams(monkeypatch, 3, fs.fedavg(), data)
    state, _ = run(sim, 1)
    w = support.matrix(sim.model(state).params)
    expected = [
        support.softmax_loss_and_gradient(w, *support.examples(data, c))[0] for c in range(3)
    ]
    np.testing.assert_allclose(sim.evaluate(state, "train").by_client["loss"], expected, rtol=1e-5)


def test_only_work_that_outweighs_a_launch_is_divided(monkeypatch):
    monkeypatch.setattr(streams, "available", lambda: 8)
    assert simulate(fs.fedavg()).engine.chunking.streams == 1
    long = simulate(fs.fedavg(), training=fs.Training(local_steps=10**5), chunk_size=1)
    assert long.engine.chunking.streams == long.clients_per_round == 4

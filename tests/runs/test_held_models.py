"""Only models that someone holds are scored, saved and predicted with."""

from dataclasses import replace

import numpy as np
import pytest

import fedjax_sim as fs
from tests.support import federation, matrix, simulate, slow


@pytest.mark.parametrize(
    ("algorithm", "saved"),
    [(fs.local(rates=None), None), slow(fs.fedper(personal="bias"), ["head/kernel"])],
)
def test_a_run_without_a_whole_global_model_uses_only_the_clients_models(
    algorithm, saved, tmp_path
):
    x, y = (federation().splits["val"].fields[name] for name in "xy")
    data = replace(federation(), server_test={"x": x, "y": y})
    sim = simulate(algorithm, data, clients_per_round=7)
    summary = fs.train(sim, rounds=2, out=tmp_path)
    files = list(tmp_path.rglob("params.npz"))
    assert [np.load(file).files for file in files] == ([saved] * 2 if saved else [])

    run = fs.load_run(tmp_path, simulation=sim)
    inputs = np.column_stack([x, np.ones(len(x))])
    hits = [(inputs @ matrix(run.model(i).params)).argmax(axis=1) == y for i in range(7)]
    assert summary["global_test_accuracy"] == pytest.approx(np.mean(hits))
    some = sim.evaluate_server(run.state, clients=[2, 5])
    assert some["global_test_accuracy"] == pytest.approx(np.mean([hits[2], hits[5]]))
    assert np.array_equal(run.predict(x, client=3) == y, hits[3])

    for call in (lambda: run.predict(x), lambda: run.probabilities(x), lambda: run.evaluate(data)):
        with pytest.raises(fs.UsageError, match="Name a client"):
            call()
    with pytest.raises(fs.UsageError, match="no whole global model"):
        fs.diagnostics.sharpness(sim, run.state)
    with pytest.raises(fs.UsageError, match="no whole global model"):
        fs.train(sim, init_from=tmp_path, out=tmp_path / "next")

"""docs/new-algorithm.md, followed as a reader would follow it."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.cli.main import execute
from tests import support

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "new-algorithm.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("\n\n".join(blocks("python")), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield runpy.run_path("mine.py")
    sys.modules.pop("mine", None)


def test_its_commands_train_the_pages_formulas_and_cost_them(mine):
    # With more features or a larger rate the softmax saturates, and rounding decides some signs.
    gentle = ["--num_features=4", "--client_lr=0.01", "--batch_size=10"]
    for command in blocks("bash"):
        program, *arguments = shlex.split(command)
        assert (program, execute(arguments + gentle)) == ("fedjax-sim", 0)

    data = fs.load_data(num_clients=20, num_features=4)
    training = fs.Training(client_lr=0.01, batch_size=10)
    fedavg = support.simulate(fs.fedavg(), data, training=training, clients_per_round=10)
    w, errors = support.matrix(fedavg.model(fedavg.init()).params), {}
    for round in range(5):
        clients, updates = fedavg.plan(round).clients, []
        for client in clients:
            y = w
            for batch in support.batches(fedavg, round, client):
                y = y - training.client_lr * support.gradient(y, *batch)
            wanted = y - w + 0.9 * errors.get(client, 0)
            updates.append(np.vstack([abs(a).mean() * np.sign(a) for a in np.split(wanted, [-1])]))
            errors[client] = wanted - updates[-1]
        w = w + np.average(updates, axis=0, weights=data.splits["train"].sizes[clients])

    for folder, sent in (("signs", 4 * 25), ("packed", 3 + 1 + 2 * 4)):
        support.assert_close(support.matrix(np.load(f"runs/{folder}/params.npz")), w, 1e-4)
        summary = json.loads(Path(f"runs/{folder}/summary.json").read_text())
        assert (summary["bytes_down"], summary["bytes_up"]) == (50 * 4 * 25, 50 * sent)
        assert summary["flops"] > 4 * 20 * summary["examples_trained"]  # two matrix products


@pytest.mark.parametrize("name", ["test_signs", "test_packed_signs"])
def test_its_own_tests_pass(mine, name):
    mine[name]()

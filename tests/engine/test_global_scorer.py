import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fedjax_sim as fs
from fedjax_sim.data.federated import Split
from fedjax_sim.engine.backend.cpu import blockwise, spectral, streams
from fedjax_sim.engine.backend.cpu.backend import CpuBackend
from fedjax_sim.engine.evaluation import global_model
from tests import support


def cnn(activation):
    def init(key):
        shapes = {"kernel": (5, 5, 2, 4), "head": (8 * 8 * 4, 3)}
        return {name: jax.random.normal(key, shape) / 8 for name, shape in shapes.items()}

    def apply(params, x):
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, params["kernel"], (1, 1), "SAME", None, None, layout)
        return activation(x).reshape(len(x), -1) @ params["head"]

    return fs.Function(init, apply)


def on_the_host(outputs, examples):
    return jax.pure_callback(lambda a: a.max(axis=1), outputs[:, 0], outputs)


@pytest.mark.parametrize("devices", [1, support.on_four_devices(2)])
@pytest.mark.parametrize(
    ("activation", "in_blocks"),
    [(jax.nn.relu, True), (lambda a: jnp.where(a >= 0, 1.0, -1.0), False)],
)
def test_a_cnn_is_blockwise_only_if_its_scores_stay_the_same(
    activation, in_blocks, devices, monkeypatch
):
    monkeypatch.setattr(blockwise, "LARGE_MATRIX", 512)
    monkeypatch.setattr(spectral, "_WORTHWHILE", np.inf)
    monkeypatch.setattr(CpuBackend, "slice_inputs", 1)
    monkeypatch.setattr(global_model, "_BLOCKS", 2)
    rng = np.random.default_rng(0)
    x = np.zeros((101, 8, 8, 2), "float32")  # a blank background gives exact zeros
    x[:, :2, :2] = rng.normal(size=(101, 2, 2, 2))
    split = Split({"x": x, "y": rng.integers(3, size=101)}, np.array([0, 40, 101]))
    data = fs.FederatedData(np.array(["a", "b"]), {"train": split}, num_classes=3)
    task = fs.make_task(cnn(activation), data, metrics={"top": fs.Metric.of_means(on_the_host)})
    plain, fast = (
        support.simulate(fs.fedavg(), data, task, **mode)
        for mode in ({"debug": True}, {"devices": support.devices(devices)})
    )
    expected, found = (sim.evaluate(sim.init(), "train").by_example for sim in (plain, fast))
    support.assert_close(found, expected)
    assert (fast.engine.global_scorer.slicing.unit > 1) == in_blocks


@pytest.mark.parametrize(("share", "expected"), [(0.1, 4), (1e-9, 1)])
def test_only_as_many_streams_score_as_fit_in_memory(share, expected, monkeypatch):
    monkeypatch.setattr(streams, "available", lambda: 4)
    monkeypatch.setattr(global_model, "_MEMORY_SHARE", share)
    sim = support.simulate(fs.fedavg())
    sim.evaluate(sim.init())
    assert sim.engine.global_scorer.slicing.streams == expected

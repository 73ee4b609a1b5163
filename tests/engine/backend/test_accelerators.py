"""An accelerator's choices, run on the CPU. tests/gpu_compile compiles them for real ones."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fedjax_sim as fs
from fedjax_sim.core import jaxprs, resources
from fedjax_sim.engine.backend.devices import Devices
from fedjax_sim.engine.backend.gpu.backend import GpuBackend
from fedjax_sim.engine.state import stores
from fedjax_sim.runs.sharpness import sharpness
from tests.support import assert_close, federation, run, simulate

HIGH, HIGHEST = lax.Precision.HIGH, lax.Precision.HIGHEST
PRODUCTS = (lax.conv_general_dilated_p, lax.dot_general_p)
CARD = 64 * 10**9


@pytest.fixture
def as_gpu(monkeypatch):
    """Later simulations make a GPU's choices. Returns the statistics of its memory, to edit."""
    statistics = {"bytes_limit": CARD}
    monkeypatch.setattr("fedjax_sim.engine.backend.devices.backend_for", lambda _: GpuBackend())
    monkeypatch.setattr(jax.Device, "memory_stats", lambda _: statistics or None)
    return statistics


@pytest.fixture
def compiled(monkeypatch):
    """The trace and the compiler's options of each function that `Devices.compile` has run."""
    found = {}

    def jit(self, function, **options):
        jitted = jax.jit(function, **options)

        def call(*args):
            trace = jitted.trace(*args).jaxpr.jaxpr
            found[function.__name__] = SimpleNamespace(trace=trace, **options)
            return jitted(*args)

        return call

    monkeypatch.setattr(Devices, "jit", jit)
    return found


def precisions(trace):
    products = (one for one in jaxprs.equations(trace) if one.primitive in PRODUCTS)
    return [one.params["precision"][0] for one in products]


def two_convolutions():
    """The first gets patches and the second cuDNN."""

    def convolve(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jnp.tanh(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout))

    def init(key):
        rng = np.random.default_rng(0)
        shapes = {"first": (3, 3, 1, 8), "second": (3, 3, 8, 8), "head": (8, 3)}
        return {name: jnp.asarray(rng.normal(size=s) / 4, float) for name, s in shapes.items()}

    def apply(params, x):
        return (
            convolve(convolve(x, params["first"]), params["second"]).mean((1, 2)) @ params["head"]
        )

    data = federation(shape=(5, 5, 1))
    return data, fs.make_task(fs.Function(init, apply), data)


@pytest.mark.slow
def test_a_gpus_choices_give_the_cpus_results_and_costs(request, one_and_four_devices):
    expected, expected_history = run(simulate(fs.fedavg(), *two_convolutions()), 2)
    request.getfixturevalue("as_gpu")
    sim = simulate(fs.fedavg(), *two_convolutions(), chunk_size=2)
    state, history = run(sim, 2)
    assert_close(state.server, expected.server)
    assert [one["flops"] for one in history] == [one["flops"] for one in expected_history]


def test_blocks_of_steps_end_where_each_client_does(request):
    data = federation((8,) * 5)
    plain = simulate(fs.fedavg(), data)
    request.getfixturevalue("as_gpu")
    sim = simulate(fs.fedavg(), data)
    assert (plain.engine.chunking.inner_steps, sim.engine.chunking.inner_steps) == (
        1,
        2,
    )  # a client's steps
    plan = sim.plan(0)._replace(steps=np.array([1, 2, 3, 5]))
    assert_close(*(one.step(one.init(), plan)[0].server for one in (sim, plain)))


def test_uneven_clients_get_several_chunks_only_where_a_step_outweighs_its_launches(as_gpu):
    data = federation((40,) * 12 + (400,) * 4)

    def chunking(units):
        shapes = {"hidden": (6, units), "head": (units, 3)}
        model = fs.Function(
            lambda key: {name: jnp.zeros(shape) for name, shape in shapes.items()},
            lambda params, x: x @ params["hidden"] @ params["head"],
        )
        task = fs.make_task(model, data)
        return simulate(fs.fedavg(), data, task, clients_per_round=16).engine.chunking

    light, heavy = chunking(4), chunking(2**19)
    assert (light.chunk_size, heavy.chunk_size) == (16, 4)
    assert light.inner_steps > heavy.inner_steps


@pytest.mark.parametrize(
    ("precision", "of_jax", "expected"),
    [
        (None, None, [HIGH, HIGHEST, HIGHEST]),
        (None, "tensorfloat32", [HIGH, HIGH, HIGHEST]),
        ("float32", "tensorfloat32", [HIGHEST] * 3),
        ("tensorfloat32", None, [HIGH, HIGH, HIGHEST]),
    ],
)
def test_precision_holds_for_all_that_asks_for_none(as_gpu, compiled, precision, of_jax, expected):
    def products(x):
        convolved = lax.map(lambda x: lax.conv(x, x, (1, 1), "VALID"), x[None])
        return convolved, x @ x, lax.conv(x, x, (1, 1), "VALID", precision="highest")

    with jax.default_matmul_precision(of_jax):
        Devices(None, precision=precision).compile(products)(np.ones((1, 1, 2, 2), "float32"))
    assert precisions(compiled["products"].trace) == expected


@pytest.mark.parametrize(("precision", "expected"), [(None, HIGHEST), ("tensorfloat32", HIGH)])
def test_sharpness_has_the_simulations_precision(compiled, precision, expected):
    sim = simulate(fs.fedavg(), precision=precision)
    state = sim.init()
    sim.model(state)
    compiled.clear()
    sharpness(sim, state)
    assert {one for each in compiled.values() for one in precisions(each.trace)} == {expected}


def test_an_unknown_precision_is_refused():
    with pytest.raises(fs.UsageError, match=r"precision must be float32, .* not 'tf32'"):
        simulate(fs.fedavg(), precision="tf32")


def test_precision_and_determinism_are_recorded_and_precision_must_stay(tmp_path):
    settings = {"num_clients": 12, "rounds": 1, "eval_every": 0, "out": tmp_path}
    fs.train(**settings)
    folder = fs.load_run(tmp_path)
    assert (folder.precision, folder.settings["deterministic"]) == (
        "tensorfloat32_convolutions",
        True,
    )
    fs.train(**settings, precision=folder.precision, deterministic=False)
    with pytest.raises(fs.UsageError, match='precision was "tensorfloat32_convolutions"'):
        fs.train(**settings, precision="float32")


@pytest.mark.parametrize(
    ("deterministic", "flags", "expected"),
    [
        (True, "", {"xla_gpu_deterministic_ops": True}),
        (False, "", {}),
        (True, "--xla_gpu_deterministic_ops=false", {}),
    ],
)
def test_determinism_is_a_setting_and_yields_to_xla_flags(
    as_gpu, compiled, monkeypatch, deterministic, flags, expected
):
    jnp.negative(1.0)  # XLA reads its flags once, and must not get these
    monkeypatch.setenv("XLA_FLAGS", flags)
    Devices(None, deterministic=deterministic).compile(jnp.negative)(1.0)
    assert compiled["negative"].compiler_options == expected


@pytest.mark.parametrize("statistics", [{}, {"bytes_in_use": 0}], ids=["none", "no limit"])
def test_a_device_that_does_not_tell_its_memory_trains(as_gpu, statistics):
    as_gpu.clear()
    as_gpu.update(statistics)
    assert run(simulate(fs.scaffold()), 1)[0].round == 1


def test_the_state_of_hundreds_of_cnn_clients_stays_on_a_large_card(as_gpu, monkeypatch):
    monkeypatch.setattr(resources, "memory", lambda: 2 * CARD)
    variate = jax.ShapeDtypeStruct((6_603_710,), "float32")
    assert [stores.fits_device(variate, n, Devices(None)) for n in (600, 700)] == [True, False]
    monkeypatch.setattr(resources, "memory", lambda: CARD // 4)
    assert not stores.fits_device(variate, 600, Devices(None))  # a checkpoint would not fit


def test_sizing_counts_patches(as_gpu, monkeypatch):
    def lane_bytes(form):
        monkeypatch.setattr(GpuBackend, "convolution_form", form)
        return simulate(fs.fedavg(), *two_convolutions()).engine.sizing.lane_bytes

    of_a_channel = 4 * 25 * 9 * 4  # examples, positions, taps, bytes
    none = lane_bytes("cudnn")
    # Each layer has a forward pass and a kernel's gradient, and the second an input's gradient.
    assert lane_bytes("patches") - none == of_a_channel * (2 * 1 + 3 * 8)
    assert lane_bytes("by_layer") - none == of_a_channel * 2


ONLY_AN_ACCELERATOR = """
import jax, numpy as np
from jax.extend.backend import backends, register_backend_factory
from jaxlib.xla_client import make_cpu_client

register_backend_factory("standin", make_cpu_client)
jax.config.update("jax_platforms", "standin")
assert list(backends()) == ["standin"]

import fedjax_sim as fs
from fedjax_sim.runs.sharpness import sharpness
from tests.support import run, simulate

sim = simulate(fs.fedavg())
state, (metrics,) = run(sim, 1)
assert metrics["flops"] > 0 and sim.costs()["step_peak_memory_bytes"] > 0
assert jax.pure_callback(np.negative, np.float32(0), np.float32(2)) == -2
assert jax.devices() == backends()["standin"].devices() != jax.devices("cpu")
"""


@pytest.mark.slow
def test_a_process_that_was_told_to_use_only_an_accelerator_trains(pytestconfig):
    command = [sys.executable, "-c", ONLY_AN_ACCELERATOR]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)

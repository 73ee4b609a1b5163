"""Whole rounds compile for an H100, and lower for four and for a TPU. Nothing here runs on one.

Each reference model is paired with methods, so that every model and every kind of method occurs.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental import pallas

import fedjax_sim as fs
from benchmarks import hlo
from benchmarks.cross_compile import FOUR_H100, H100, TPU, targeting
from benchmarks.traffic import compiled_step
from fedjax_sim.algos.catalog import ALGORITHMS
from fedjax_sim.engine.backend.gpu.backend import GpuBackend
from fedjax_sim.engine.blocks import Blocks
from fedjax_sim.models import coupling
from fedjax_sim.models.catalog import MODELS
from fedjax_sim.models.transformer.families import architecture_of
from fedjax_sim.models.transformer.network import Transformer

CLIENTS, VOCABULARY = 8, 12


def federation(shape, *, classes=3, tokens=False, sequences=False, sizes=(4, 8) * 4):
    rng, count = np.random.default_rng(0), sum(sizes)
    x = rng.random((count, *shape), np.float32)
    x = rng.integers(VOCABULARY, size=x.shape) if tokens else x
    y = x if sequences else np.arange(count) // 2 % classes
    owners = np.repeat(np.arange(len(sizes)), sizes)
    data = fs.FederatedData.from_arrays(x, y, owners, sensitive=np.arange(count) % 2)
    return replace(data, splits=dict.fromkeys(("train", "val", "test"), data.splits["train"]))


vectors, pictures = partial(federation, (6,)), partial(federation, (16, 16, 3))
binary, text = partial(vectors, classes=2), partial(federation, (5,), tokens=True)


class Case(NamedTuple):
    model: str
    data: Callable
    methods: str
    stages: tuple = ()
    kind: str | None = None
    training: dict | None = None
    tuning: dict | None = None


# Four cards run the kernels of one, and add exchanges. These methods have every kind of exchange.
COMPILED_FOR_FOUR = ("fedprox", "scaffold+fedgh+reptile", "mocha")
TRIGGERS = np.zeros((CLIENTS, 3, 6), "float32")
HPARAMS = {
    "reptile": {"e_start": 2.0, "e_end": 0.0, "T": 3},
    "mocha": {"block": 2},
    "fedper": {"personal": "head"},
    "tramark": {"triggers": TRIGGERS, "verification": TRIGGERS, "r0": 2, "k": 0.2},
}
STAGES = (fs.faults("flip"), fs.compression(rotate=True, keep=0.5, bits=4), fs.robust("median"))
CASES = [  # the slowest first
    Case("resnet18", pictures, "fedavg"),
    Case("resnet10", partial(federation, (8, 8, 3)), "fedavg"),
    Case("celeba_cnn", pictures, "fednova"),
    Case("moon_cnn", pictures, "moon"),
    Case("leaf_cnn", partial(federation, (8, 8, 1)), "fedprox"),
    Case("fedavg_cnn", partial(federation, (8, 8, 1)), "fedsgd"),
    Case("small_cnn", pictures, "fedadam", training={"compute_dtype": "bfloat16"}),
    Case("leaf_lstm", text, "fedper", training={"clip_norm": 1.0}),
    Case("sent140_lstm", text, "centralized"),
    Case(
        "reddit_lstm",
        partial(text, sequences=True),
        "fedavg",
        (fs.privacy(clip=1.0, noise=1.0, rate=1.0),),
    ),
    Case("transformer", partial(text, sequences=True), "fedavg"),
    Case("audio_cnn", partial(federation, (12, 8)), "fedavg"),
    Case("bag_logreg", text, "scaffold+fedgh+reptile"),
    Case("logreg", partial(vectors, classes=CLIENTS), "tramark"),
    Case("mlp", vectors, "fedex_lora", tuning={"lora_rank": 2, "frozen_dtype": "bfloat16"}),
    Case("mlp", vectors, "qfedavg+ditto"),
    Case("mlp", vectors, "heterofl"),
    Case("mlp", vectors, "flexlora", tuning={"lora_rank": 4}),
    Case("mlp", vectors, "fedrep+mime", (fs.secure_aggregation(),)),
    Case("logreg", vectors, "fedavg", (fs.example_privacy(clip=1.0, noise=1.0),)),
    Case("logreg", vectors, "fedbuff"),
    Case("logreg", vectors, "gradient_tracking"),
    Case("logreg", binary, "mocha", kind="binary"),
    Case("leaf_logreg", vectors, "fedavg", STAGES),
]
# What the engine does differently for some algorithms.
KINDS = {
    "all updates at once": lambda one: one.needs_each,
    "any number of updates": lambda one: one.pads_each,
    "one pooled client": lambda one: one.pooled,
    "models of clients' own": lambda one: one.client_model,
    "several passes": lambda one: len(one.passes) > 1,
    "state for each example": lambda one: any(each.per_example for each in one.passes),
    "an adaptation": lambda one: one.adaptation,
    "a poll": lambda one: one.poll,
    "a schedule": lambda one: one.schedule,
    "links of its own": lambda one: one.charge,
    "tiers": lambda one: one.tiers,
    "a guarantee": lambda one: one.guarantee,
}


def algorithm_of(case):
    methods = [ALGORITHMS[name](**HPARAMS.get(name, {})) for name in case.methods.split("+")]
    return reduce(add, [*methods, *case.stages])


@pytest.fixture(autouse=True)
def no_compilation_cache():
    """An executable for an absent card cannot be loaded again."""
    jax.config.update("jax_enable_compilation_cache", False)


def test_every_model_and_every_kind_of_algorithm_has_a_case():
    assert {case.model for case in CASES} >= MODELS.keys()
    algorithms = list(map(algorithm_of, CASES))
    assert [kind for kind, has in KINDS.items() if not any(map(has, algorithms))] == []


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.model}, {case.methods}")
def test_a_round_and_its_evaluation_compile(case, monkeypatch):
    # FLOPs are counted for the CPU whatever the target, which takes as long as tracing a round.
    monkeypatch.setattr("fedjax_sim.accounting.costs.count_flops", lambda *args: 1.0)
    data, state = case.data(), None
    task = fs.make_task(case.model, data, case.kind, **case.tuning or {})
    training = fs.Training(batch_size=4, **case.training or {})
    four = FOUR_H100._replace(compiles=case.methods in COMPILED_FOR_FOUR)
    for target in (four, TPU, H100):
        with targeting(target) as programs:
            sim = fs.Simulation(task, data, algorithm_of(case), training)
            state = state or sim.init()
            del programs[:]
            # A round has two compiled forms: a loop of whole rounds, and a step's two phases.
            if target is H100:
                state, _ = sim.step(state)
                assert 0 < compiled_step(sim, programs).scratch < sim.engine.sizing.chunk_bytes
            else:
                launch_fused([sim], state)
            of_the_round = len(programs)
            sim.evaluate(state)
        assert len(programs) > of_the_round > 0
        if target is four and four.compiles:
            assert re.search("all-(reduce|gather)", programs[0].compiled.as_text())


def launch_fused(trials, state):
    blocks = Blocks(trials)
    blocks.launch(blocks.plan(0, 2), dict.fromkeys(range(len(trials)), state))


def compiled_round(model, data, **settings):
    with targeting(H100) as programs:
        sim = fs.Simulation(fs.make_task(model, data), data, fs.fedavg(), **settings)
        sim.step(sim.init())
    return sim, programs


@pytest.mark.parametrize(
    ("form", "chunk_size", "calls"),
    [
        ("by_layer", 8, ["BackwardFilter", "Forward", "Forward"]),  # the second layer's
        ("patches", 8, []),
        ("patches", 1, ["BackwardFilter", "BackwardInput", "Forward", "Forward"]),
    ],
)
def test_cudnn_gets_deep_layers_and_single_clients(monkeypatch, form, chunk_size, calls):
    def convolve(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout)

    shapes = {"first": (3, 3, 3, 32), "second": (3, 3, 32, 32)}
    model = fs.Function(
        lambda key: {name: jax.numpy.zeros(shape) for name, shape in shapes.items()},
        lambda p, x: jax.nn.tanh(convolve(convolve(x, p["first"]), p["second"])).mean((1, 2))[
            :, :3
        ],
    )
    monkeypatch.setattr(GpuBackend, "convolution_form", form)
    sim, programs = compiled_round(model, pictures(), chunk_size=chunk_size)
    step = compiled_step(sim, programs)
    targets = " ".join(one.instruction.attributes for one in step.kernels)
    assert set(re.findall(r'"__cudnn\$conv(\w+)"', targets)) == set(calls)
    assert step.scratch <= chunk_size * sim.engine.sizing.lane_bytes


def test_a_cohort_shares_each_product_with_a_frozen_transformer():
    class Gpt2(Transformer):
        pretrained = True

    sizes = {"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 2, "n_positions": 5}
    data = text(sequences=True)
    model = partial(Gpt2, architecture_of(sizes | {"vocab_size": VOCABULARY}))
    task = fs.make_task(model, data, lora_rank=8)
    with targeting(H100) as programs:
        sim = fs.Simulation(task, data, fs.fedavg(), fs.Training(batch_size=4))
        sim.step(sim.init())
    (phase,) = (one.compiled.as_text() for one in programs if one.name == "ClientsPhase")
    assert sim.chunk_size == CLIENTS and f"f32[{CLIENTS * 4 * 5},384]" in phase
    assert not re.search(rf"f32\[{CLIENTS},(128,384|384,128)\]", phase)


def test_the_host_waits_once_for_all_steps_of_equal_clients():
    sim, programs = compiled_round("logreg", federation((6,), sizes=(50,) * 8))
    assert compiled_step(sim, programs).steps == 5


def test_a_sweep_of_a_cnn_compiles_with_autotuning_on():
    data = federation((8, 8, 1))
    with targeting(H100) as programs:
        sim = fs.Simulation(fs.make_task("small_cnn", data), data, fs.fedavg(), deterministic=False)
        launch_fused([sim, sim.variant(sim.algorithm, sim.training, seed=1)], sim.init())
    assert "__cudnn$conv" in programs[-1].compiled.as_text()


def test_a_model_with_a_pallas_kernel_has_unknown_costs(monkeypatch):
    # The probe runs the model on the default device, which here cannot be the absent TPU.
    monkeypatch.setattr(coupling, "probe", lambda *args, **more: coupling.Coupling(False, False))

    def double(source, target):
        target[...] = 2 * source[...]

    def apply(params, x):
        doubled = pallas.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
        return doubled @ params["kernel"]

    model = fs.Function(lambda key: {"kernel": jax.numpy.zeros((128, 3))}, apply)
    data = federation((128,))
    with targeting(TPU):
        sim = fs.Simulation(fs.make_task(model, data), data, fs.fedavg(), chunk_size=1)
        _, metrics = sim.step(sim.init())
    assert np.isnan([metrics["flops"], sim.costs()["step_peak_memory_bytes"]]).all()


def test_traffic_is_that_of_the_arrays_that_kernels_touch():
    def triple_rows(table):
        return jax.lax.fori_loop(0, 100, lambda i, table: table.at[i].multiply(3.0), table)

    with targeting(H100) as programs:
        sim = fs.Simulation(fs.make_task("logreg", vectors()), vectors(), fs.fedavg())
        sim.engine.devices.compile(triple_rows)(np.zeros((1000, 4096), "float32"))
    module = hlo.Module(programs[-1].compiled.as_text())
    (loop,) = module.loops(module.entry)
    assert loop.trips == 100
    row = 4 * 4096
    assert row <= sum(one.traffic for one in module.iteration(loop)) < 5 * row

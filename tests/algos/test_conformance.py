"""One suite over every algorithm, with the traffic that its paper implies."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial, reduce
from operator import add
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fedjax_sim as fs
from fedjax_sim.algos.catalog import ALGORITHMS
from fedjax_sim.data.federated import Split
from tests.algos.two_layers import WIDTH, two_layers
from tests.support import federation

# In batches of 4 these need every kind of padding. The plain runs compile each operation for each
# number of rows, which is why the sizes repeat.
SIZES = (3, 4, 7, 3, 7, 4)
FEATURES = 6


def weights(*shape):
    """Arbitrary numbers that are cheaper to compile than random ones."""
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape) / 2, float)


@cache
def linear(classes=3):
    """Logistic regression. With two classes it is binary, and the data has two sensitive groups."""
    data, outputs = federation(SIZES, classes=classes), classes
    if classes == 2:
        splits = {
            name: Split({**split.fields, "sensitive": np.arange(len(split)) % 2}, split.offsets)
            for name, split in data.splits.items()
        }
        data, outputs = replace(data, splits=splits), 1
    model = fs.Function(
        lambda key: {"kernel": weights(FEATURES, outputs), "bias": weights(outputs)},
        lambda params, x: x @ params["kernel"] + params["bias"],
    )
    return fs.make_task(model, data, "binary" if classes == 2 else "multiclass"), data


binary = partial(linear, 2)


@cache
def capable():
    """A smooth two-layer model that offers features and a last stage."""

    @jax.jit
    def apply(params, x):
        hidden, narrow = jnp.tanh(x @ params["stage"]), jnp.tanh(x[:, :2] @ params["stage"][:2, :2])
        maps = tuple(a[:, None, None] for a in (x, hidden, x[:, :2], narrow))
        return {"outputs": hidden @ params["head"], "features": hidden, "last_stage": maps}

    model = fs.Function(lambda key: {"stage": weights(FEATURES, 3), "head": weights(3, 3)}, apply)
    return fs.make_task(model, federation(SIZES)), federation(SIZES)


@cache
def layered():
    """A smooth model with four hidden units."""
    model = fs.Function(
        lambda key: {"first": weights(FEATURES, 4), "bias": weights(4), "head": weights(4, 3)},
        lambda params, x: jnp.tanh(x @ params["first"] + params["bias"]) @ params["head"],
    )
    return fs.make_task(model, federation(SIZES)), federation(SIZES)


@cache
def headed():
    return two_layers(federation(SIZES)), federation(SIZES)


@cache
def normalized():
    """Logistic regression after a BatchNorm."""

    def model(spec, rngs):
        return nnx.Sequential(
            nnx.BatchNorm(FEATURES, rngs=rngs), nnx.Linear(FEATURES, 3, rngs=rngs)
        )

    return fs.make_task(model, federation(SIZES)), federation(SIZES)


@cache
def with_public_data():
    return linear()[0], fs.with_public(federation(SIZES), weights(9, FEATURES))


@cache
def adapted():
    """Logistic regression whose matrix is frozen under an adapter of rank 2."""
    model = fs.Function(
        lambda key: {"dense": {"kernel": weights(FEATURES, 3)}, "head": {"bias": weights(3)}},
        lambda params, x: x @ params["dense"]["kernel"] + params["head"]["bias"],
    )
    return fs.make_task(model, federation(SIZES), lora_rank=2), federation(SIZES)


class Case(NamedTuple):
    down: Callable[[int], int] = lambda p: p  # numbers, from the model's number of parameters
    up: Callable[[int], int] = lambda p: p
    problem: Callable = linear
    hparams: Mapping = {}
    server_rows: Callable | None = None


HEAD = 3 * (WIDTH + 1)


def body(p):
    return p - HEAD


def nothing(p):
    return 0


TRIGGERS = np.random.default_rng(0).normal(size=(len(SIZES), 3, FEATURES)).astype("float32")
CASES = {
    "fedavg": Case(),
    "fedsgd": Case(),
    "minibatch_sgd": Case(hparams={"f": 0.5}),
    "centralized": Case(nothing, nothing),
    "local": Case(nothing, nothing, hparams={"rates": (0.01, 0.3)}),
    "fedprox": Case(),
    "scaffold": Case(lambda p: 2 * p, lambda p: 2 * p),
    "scaffold, option 1": Case(lambda p: 2 * p, lambda p: 2 * p, hparams={"option": 1}),
    "fedgh": Case(),
    "fedsam": Case(),
    "fedinit": Case(),
    "fedntd": Case(),
    "fedalign": Case(problem=capable),
    "moon": Case(problem=capable),
    "fednova": Case(up=lambda p: p + 1),
    "fedavgm": Case(),
    "fedadagrad": Case(),
    "fedadam": Case(),
    "fedyogi": Case(),
    "reptile": Case(hparams={"e_start": 2.0, "e_end": 0.0, "T": 3}),
    "mocha": Case(
        lambda d: d + 1, problem=binary, hparams={"block": 2}, server_rows=lambda server: server.v
    ),
    "fedper": Case(lambda p: p - 3, lambda p: p - 3, hparams={"personal": "bias"}),
    "ditto": Case(),
    "qfedavg": Case(up=lambda p: p + 1),
    "fcfl": Case(up=lambda p: 2 * p + 2, problem=binary, hparams={"stage1_rounds": 2}),
    "tramark": Case(
        problem=partial(linear, len(SIZES)),
        hparams={"triggers": TRIGGERS, "verification": TRIGGERS, "r0": 2, "k": 0.2}
        | {"injection_epochs": 1, "injection_lr": 0.1},
    ),
    "ffa_lora": Case(lambda p: p - 2 * FEATURES, lambda p: p - 2 * FEATURES, adapted),
    "fedsa_lora": Case(lambda p: 2 * FEATURES, lambda p: 2 * FEATURES, adapted),
    "fedex_lora": Case(lambda p: p + 3 * FEATURES, problem=adapted),
    "diloco": Case(),
    "feddyn": Case(),
    "fedexp": Case(),
    "fedlc": Case(),
    "fedrs": Case(),
    "mimelite": Case(lambda p: 2 * p, lambda p: 2 * p),
    "apfl": Case(),
    "mime": Case(lambda p: 3 * p, lambda p: 2 * p),
    "afl": Case(up=lambda p: p + 1),
    "feddf": Case(problem=with_public_data, hparams={"distill_steps": 2, "distill_batch_size": 4}),
    "fedrep": Case(body, body, headed, {"adapt_rounds": 1}),
    "fedbabu": Case(body, body, headed, {"adapt_rounds": 1}),
    "lg_fedavg": Case(lambda p: HEAD, lambda p: HEAD, headed, {"adapt_rounds": 1}),
    "fedbn": Case(lambda p: p - 2 * FEATURES, lambda p: p - 2 * FEATURES, normalized),
    "pfedme": Case(hparams={"J": 2}),
    "per_fedavg": Case(),
    "per_fedavg, exact": Case(hparams={"exact": True}),
    "fedproto": Case(lambda p: 3 * WIDTH, lambda p: 3 * WIDTH, headed),  # some client has 3 classes
    "fedrod": Case(problem=headed),
    "ifca": Case(lambda p: 2 * p, lambda p: p + 1, hparams={"k": 2}),
    "fedbuff": Case(hparams={"concurrency": 4}),
    "fedasync": Case(hparams={"concurrency": 4}),
    # Of the five nodes that are drawn, one is dropped, so each of the others has three neighbours.
    "gossip_sgd": Case(lambda p: 3 * p, lambda p: 3 * p, hparams={"topology": "complete"}),
    "dfedavgm": Case(lambda p: 2 * p, lambda p: 2 * p, server_rows=lambda nodes: nodes.models),
    "gradient_tracking": Case(lambda p: 6 * p, lambda p: 6 * p, hparams={"topology": "complete"}),
    "hierfavg": Case(hparams={"edges": 2}),
    "heterofl": Case(problem=layered, hparams={"capacities": (1, 0.5)}),
    "fedrolex": Case(problem=layered, hparams={"capacities": (1, 0.5)}),
    "flexlora": Case(problem=adapted, hparams={"capacities": (1, 0.5)}),
    "conflicts": Case(),
    "divergence": Case(),
}


COMBINED = [
    ("fedprox", "fedsam", "fedinit", "fedavgm", "conflicts", "divergence"),
    ("scaffold", "fednova", "fedadam", "fedgh", "reptile"),
    ("qfedavg", "fedsgd", "fedyogi", "ditto", "fedntd"),
    ("minibatch_sgd", "fedper", "fedadagrad"),
    ("moon", "fedalign", "scaffold, option 1"),
    ("fedrep", "feddyn", "fedsam", "fedlc"),
]
# A check takes seconds, most of them in compiling the plain run's operations one by one.
QUICK = [("fedavg",), ("centralized",), COMBINED[3]]


def test_every_algorithm_in_the_catalog_has_a_case():
    assert ALGORITHMS.keys() <= CASES.keys()


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(names, marks=[pytest.mark.slow] * (names not in QUICK))
        for names in [*COMBINED, *zip(CASES)]
    ],
    ids="+".join,
)
def test_conforms(names):
    cases = [CASES[name] for name in names]
    methods = [ALGORITHMS[name.partition(",")[0]](**CASES[name].hparams) for name in names]
    # Each method sends the model, which travels once, and adds to or takes from that.
    fs.check_algorithm(
        reduce(add, methods),
        *cases[0].problem(),
        bytes_down=lambda p: 4 * (p + sum(case.down(p) - p for case in cases)),
        bytes_up=lambda p: 4 * (p + sum(case.up(p) - p for case in cases)),
        server_rows=cases[0].server_rows,
    )

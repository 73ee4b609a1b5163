"""Holds a card's results and FLOPs equal to the CPU's, and a rerun equal to the bit.

Run as a program, it computes one case on JAX's default devices and saves it: `agreement CASE FILE`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import fedjax_sim as fs
from benchmarks.gpu_check.processes import Session

_SIZES = (7, 10, 12, 15, 20, 23, 30, 31)
_ROUNDS = 2


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    algorithm: Callable[[], fs.Algorithm] = fs.fedavg
    precision: str | None = "float32"
    # Of the error in what training changed. Rounding can move a unit to the other side of a ReLU.
    tolerance: float = 1e-3
    kind: str = "multiclass"
    tuning: Mapping[str, Any] = {}


CASES = {
    "scaffold": Case("logreg", (6,), fs.scaffold, tolerance=1e-4),
    "mocha, with a callback": Case("logreg", (6,), fs.mocha, kind="binary"),
    "lstm": Case("leaf_lstm", (8,)),
    "lora in bfloat16": Case("mlp", (6,), tuning={"lora_rank": 2, "frozen_dtype": "bfloat16"}),
    "cnn": Case("leaf_cnn", (28, 28, 1), tolerance=1e-2),
    "cnn, default precision": Case("leaf_cnn", (28, 28, 1), precision=None, tolerance=1e-1),
}


def compute(case: Case) -> dict[str, np.ndarray]:
    """What training changed in the server's state, twice over; the FLOPs; and the final loss."""
    rng = np.random.default_rng(0)
    y = rng.integers(2 if case.kind == "binary" else 4, size=sum(_SIZES))
    x = (rng.random((4, *case.shape))[y] * rng.random((len(y), *case.shape))).astype("float32")
    x = (20 * x).astype("int32") if "lstm" in case.model else x
    data = fs.FederatedData.from_arrays(x, y, np.repeat(np.arange(len(_SIZES)), _SIZES))
    task = fs.make_task(case.model, data, case.kind, **case.tuning)
    training = fs.Training(client_optimizer="sgd", client_lr=0.02)
    sim = fs.Simulation(task, data, case.algorithm(), training, precision=case.precision)
    changes = []
    for _ in range(2):
        state, flops = sim.init(), []
        before = np.asarray(ravel_pytree(state.server)[0])
        for _ in range(_ROUNDS):
            state, metrics = sim.step(state)
            flops.append(metrics["flops"])
        changes.append(np.asarray(ravel_pytree(state.server)[0]) - before)
    loss = sim.evaluate(state, "train")["train_loss"]
    return {"changes": np.stack(changes), "flops": np.array(flops), "loss": np.array(loss)}


def judge(
    case: Case, found: dict[str, np.ndarray], expected: dict[str, np.ndarray]
) -> dict[str, Any]:
    """The errors of a result of `compute`, with a "fault" if they are too large."""
    (first, second), (reference, _) = found["changes"], expected["changes"]
    errors = {
        "model_error": float(np.linalg.norm(first - reference) / np.linalg.norm(reference)),
        "loss_error": float(abs(found["loss"] / expected["loss"] - 1)),
    }
    holds = {
        "the result is not the CPU's": all(one <= case.tolerance for one in errors.values()),
        "the FLOPs are not the CPU's": np.array_equal(found["flops"], expected["flops"], True),
        "a rerun differs": np.array_equal(first, second),
    }
    faults = [fault for fault, is_fine in holds.items() if not is_fine]
    return errors | ({"fault": "; ".join(faults)} if faults else {})


def compare(session: Session) -> Iterator[dict[str, Any]]:
    """A row for each case. The card's processes compile while this one computes on the CPU."""
    assert jax.default_backend() == "cpu"
    paths = {name: session.scratch / f"agreement{at}.npz" for at, name in enumerate(CASES)}
    with ExitStack() as stack:
        children = {
            name: stack.enter_context(
                session.start([sys.executable, "-m", __name__, name, str(path)], {})
            )
            for name, path in paths.items()
        }
        for name, child in children.items():
            expected = compute(CASES[name])
            if child.process.wait():
                yield {"name": name} | session.fault(child)
            else:
                yield {"name": name} | judge(CASES[name], dict(np.load(paths[name])), expected)


if __name__ == "__main__":
    np.savez(sys.argv[2], **compute(CASES[sys.argv[1]]))

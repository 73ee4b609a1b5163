"""Federated Reptile."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part, equal_weight
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.hparams import non_negative
from fedjax_sim.core.settings import check_count
from fedjax_sim.core.training import Batches, Training

DEFAULT_STEPS = 5


def reptile(*, e_start: float = 1.0, e_end: float | None = None, T: int | None = None) -> Algorithm:
    """Learns a model to fine-tune from: w += e_t * mean(delta_i), after K steps on each client.

    K is the run's `local_steps`, or 5 if the run gives neither steps nor epochs. Clients count
    equally, and in round t, from 0, e_t = (1 - t / T) * e_start + (t / T) * e_end. Evaluate it on
    clients held out from training, with `Simulation.evaluate(state, finetune=Training(...))`.

    Nichol, Achiam and Schulman, "On First-Order Meta-Learning Algorithms", arXiv:1803.02999.

    Args:
        e_start: The server's first step size. It multiplies `server_lr`.
        e_end: Its step size from round T on. None keeps it at `e_start`.
        T: The rounds over which it moves from one to the other.

    >>> dict(reptile(e_start=2.0, e_end=0.0, T=1000).hparams)
    {'e_start': 2.0, 'e_end': 0.0, 'T': 1000}
    """
    if (e_end is None) != (T is None):
        raise UsageError("Reptile's step size reaches e_end after T rounds: give both or neither.")

    def step_size(uploads: Uploads, context: Context) -> jax.Array:
        hparams = context.hparams
        if T is None:
            return hparams["e_start"]
        done = jnp.minimum(context.round / hparams["T"], 1)
        return (1 - done) * hparams["e_start"] + done * hparams["e_end"]

    decay = {} if e_end is None or T is None else {"e_end": e_end, "T": T}
    part = Part(
        name="reptile",
        hparams={"e_start": e_start, **decay},
        hparam_checks={
            "e_start": non_negative,
            "e_end": non_negative,
            "T": partial(check_count, least=1),
        },
        batches=_fixed_steps,
        weight=equal_weight,
        scale=step_size,
    )
    return compose(part)


def _fixed_steps(training: Training) -> Batches:
    if training.local_steps or training.local_epochs:
        return training.batches
    return replace(training.batches, steps=DEFAULT_STEPS)

"""A digest of what a program would compile, which shows the numbers that its hooks build in."""

import hashlib
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fedjax_sim.core.batch import Batch
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine import server
from fedjax_sim.engine.clients import conclude, contribution
from fedjax_sim.engine.program import Clock, Program


def outline(program: Program, cohort: int) -> str:
    """Equal for programs that differ only in their arguments. It traces, and compiles nothing.

    A hook that reads a number from `context.training` or from its closure, and not from
    `context.hparams`, gives another outline for each value.
    """
    program = replace(program)  # a variant has borrowed its base's routes
    lowered = jax.jit(partial(_every_hook, program, cohort)).lower(program.clock(0, 0))
    batches = [route.batches for route in program.routes]
    return hashlib.sha256(f"{batches}{lowered.as_text()}".encode()).hexdigest()


def _every_hook(program: Program, cohort: int, clock: Clock) -> Tree:
    algorithm, context = program.algorithm, program.context(clock)
    initial = server.initialize(program, clock)
    client = context.client(*[context.round] * 3)  # any traced integers will do
    client = replace(client, down=algorithm.broadcast(initial.server, client), state=initial.client)
    carry, results = None, []
    for route in program.routes:
        fields = jax.tree.map(lambda a: a[0], context.sample.fields)
        examples = replace(context.sample, fields=_repeated(fields, route.microbatch))
        carry = route.one.begin(carry, client)
        if route.one.per_example:
            examples = replace(examples, state=_repeated(initial.example, route.microbatch))
            carry, written = route.one.step(carry, examples, client)
            results.append(written)
        else:
            carry = route.one.step(carry, Batch.of(program.task, [examples]), client)
    upload, arrivals = conclude(program, carry, client), None
    if algorithm.needs_each:
        arrivals = server.Arrivals(_repeated(upload, cohort), *[jnp.arange(cohort)] * 2)
    uploads = contribution(upload, True, True)
    new, found = server.update(program, initial.server, uploads, arrivals, clock)
    results += [hook(new, context) for hook in (algorithm.global_model, algorithm.diagnose)]
    if algorithm.client_model:
        results.append(algorithm.client_model(new, replace(client, down=None)))
    return initial, upload, new, found, results


def _repeated(tree: Tree, times: int) -> Tree:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (times, *a.shape)), tree)

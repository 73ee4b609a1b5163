"""Traces an algorithm once without compiling it, for its shapes and to refuse it early."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.accounting.flops import count_flops
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Client, Upload, Uploads
from fedjax_sim.core.trees import Tree
from fedjax_sim.engine import server
from fedjax_sim.engine.clients import conclude, contribution
from fedjax_sim.engine.program import Program


class Rehearsal:
    """The abstract states and messages of a program, and its costs."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._clock = program.clock(0, 0)
        self.initial = jax.eval_shape(partial(server.initialize, program), self._clock)
        client = jax.eval_shape(self._client, self.initial)
        self.costs = ClientCosts(program.algorithm, client, self.initial.example)
        self.upload = jax.eval_shape(partial(conclude, program), self.costs.carries[-1], client)
        name = program.algorithm.name
        server.check_same_shapes(f"{name}'s client state", self.initial.client, self.upload.state)
        self._uploads = jax.eval_shape(contribution, self.upload, True, True)
        if program.algorithm.guarantee:  # what its server reads may void it
            jax.eval_shape(partial(self._apply, 1), self.initial.server, self._uploads, self.upload)

    def server_flops(self, delivered: int) -> float:
        """The FLOPs of receiving, adding up and applying this many uploads, or NaN."""
        program, client = self._program, replace(self.costs.client, down=None, state=None)

        def accumulate(message: Tree, total: Tree, weight: jax.Array, client: Client) -> Tree:
            return trees.add(total, trees.scale(weight, program.algorithm.receive(message, client)))

        uploads, apply = self._uploads, partial(self._apply, delivered)
        each = count_flops(accumulate, self.costs.message, uploads.sum, uploads.weight, client)
        return delivered * each + count_flops(apply, self.initial.server, uploads, self.upload)

    def _apply(self, delivered: int, state: Tree, uploads: Uploads, upload: Upload) -> Tree:
        arrivals = None
        if self._program.algorithm.needs_each:
            stacked = jax.tree.map(lambda a: jnp.broadcast_to(a, (delivered, *a.shape)), upload)
            arrivals = server.Arrivals(stacked, *[jnp.arange(delivered)] * 2)
        return server.update(self._program, state, uploads, arrivals, self._clock)[0]

    def _client(self, initial: server.Initial) -> Client:
        one = jnp.ones((), jnp.int32)
        client = self._program.context(self._clock).client(one, one, one)
        down = self._program.algorithm.broadcast(initial.server, client)
        return replace(client, down=down, state=initial.client)

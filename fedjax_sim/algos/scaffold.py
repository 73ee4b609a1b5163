"""SCAFFOLD."""

import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local, Part, equal_weight
from fedjax_sim.core import jaxprs, numerics, trees
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import Model, Params
from fedjax_sim.core.training import BY_SGD


def scaffold(*, option: int = 2) -> Algorithm:
    """Local steps corrected for drift: y -= lr * (g(y) - c_i + c).

    The control variates c_i (on each client) and c (on the server) start at zero. Clients count
    equally, and c stays the mean of all N clients' c_i.

    Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning",
    ICML 2020.

    Args:
        option: 1 sets c_i to the client's gradient at w, at the cost of one more pass. 2 infers
            it from the K steps taken: c_i - c + (w - y) / (K * lr), which needs plain SGD.

    >>> len(scaffold(option=1).passes), len(scaffold(option=2).passes)
    (2, 1)
    """
    if option not in (1, 2):
        raise UsageError(f"SCAFFOLD's option is 1 or 2, not {option!r}.")

    def zeros(params: Params, context: Context) -> Params:
        training = context.training
        if option == 2 and (training.client_momentum or training.client_optimizer != "sgd"):
            raise UsageError(
                "SCAFFOLD's option 2 infers gradients from plain SGD steps, so momentum or another "
                "client optimizer would distort its control variates. Use option=1."
            )
        return trees.zeros_like(params)

    def gradient_at_w(batch: Batch, local: Local) -> Params:
        return local.shared(batch.gradient(local.received).grads)

    def finish(trained: Model, delta: Params, local: Local) -> tuple[Params, Params]:
        c, c_i = local.down, local.state
        if option == 1:
            new = local.survey
            if local.task.summed_loss:
                # The survey sums over all its examples, and a step only over one batch of them.
                share = local.carry / jnp.maximum(local.steps, 1) / local.size
                new = trees.where(local.steps > 0, trees.scale(share, new), c_i)
        else:
            rate = local.hparams["client_lr"]
            length = jnp.maximum(local.steps, 1) * numerics.one_for_zero(rate)
            new = trees.sub(trees.sub(c_i, c), trees.scale(1 / length, delta))
            # A client that has not moved has learnt nothing about its gradient.
            moved = jaxprs.uncosted(local.steps > 0, (local.steps > 0) & (rate != 0))
            new = trees.where(moved, new, c_i)
        return trees.sub(new, c_i), new

    def update(c: Params, changes: Uploads, context: Context) -> Params:
        return trees.add(c, trees.scale(1 / context.population.num_training_clients, changes.sum))

    equal = "its c is the plain mean of all c_i, which cancels drift only if clients count equally"
    part = Part(
        name="scaffold",
        defaults=BY_SGD,
        forbids={"weight": equal, "sampler": equal},
        init_server=zeros,
        init_client=zeros,
        broadcast=lambda c: c,
        survey=gradient_at_w if option == 1 else None,
        begin=(lambda local: jnp.zeros(())) if option == 1 else None,
        step=(lambda seen, batch, local: seen + batch.size) if option == 1 else None,
        correction=lambda params, local: trees.sub(local.down, local.state),
        finish=finish,
        weight=equal_weight,
        update=update,
    )
    return compose(part)

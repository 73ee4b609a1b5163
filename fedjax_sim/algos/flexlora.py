"""FlexLoRA."""

from functools import partial

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.part import Part, real_rows, single_uploads
from fedjax_sim.algos.structures.structure import check_no_server_step
from fedjax_sim.algos.structures.tiers import TIER, Capacities, Widths, kept, tiered
from fedjax_sim.algos.structures.units import Narrowing, Units
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import LORA_A, LORA_B, Examples, Model, Task

_product = partial(jnp.matmul, precision="highest")


def flexlora(*, capacities: Capacities = (1, 0.5, 0.25)) -> Algorithm:
    """LoRA with unequal ranks. The server averages the adapters' products, and factors that again.

        U S V' = sum(p_i * A_i B_i)
        A = U,  B = S V'

    The global model has the first `lora_rank` singular values, and a client of capacity r gets the
    first ceil(r * lora_rank). Any other array that trains, such as the head, is averaged.

    Bai et al., "Federated Fine-tuning of Large Language Models under Heterogeneous Tasks and Client
    Resources", NeurIPS 2024.

    Args:
        capacities: As for `heterofl`.

    >>> flexlora().needs_each
    True
    """

    def ranks(task: Task, sample: Examples) -> Narrowing:
        if task.lora is None:
            raise UsageError("it needs the adapters that lora_rank adds")
        units, sides = Units(1, task.lora.rank, 1), ((LORA_A, 1), (LORA_B, 0))
        axes = {f"{layer}/{f}": {at: units} for layer in task.lora.kernels for f, at in sides}
        return Narrowing(axes, frozenset())

    def merge(widths: Widths, model: Model, uploads: Uploads, context: Context) -> Model:
        each, lora, delta = single_uploads(uploads), context.task.lora, uploads.mean.model
        assert lora is not None
        p = jnp.where(real_rows(uploads), each.weights, 0)
        own = jnp.array([kept(one, lora.rank) for one in widths.capacities])
        held = jnp.arange(lora.rank) < own[each.messages.parts[TIER].argmax(axis=1)][:, None]
        shares = held * p[:, None] / uploads.weight  # [clients, rank]
        for layer in lora.kernels:
            names = f"{layer}/{LORA_A}", f"{layer}/{LORA_B}"
            a, b = (model.params[name] + each.messages.model.params[name] for name in names)
            factors = _best_factors(jnp.hstack(a), jnp.vstack(shares[..., None] * b), lora.rank)
            for name, new in zip(names, factors, strict=True):
                delta.params[name] = new - model.params[name]
        return delta

    part = Part(
        name="flexlora",
        forbids={"server_optimizer": "its server sets the adapters, and takes no step"},
        init_server=lambda params, context: check_no_server_step("flexlora", context),
    )
    return tiered(part, capacities, ranks, merge, needs_each=True)


def _best_factors(a: jax.Array, b: jax.Array, rank: int) -> tuple[jax.Array, jax.Array]:
    """U and S V' of the product a b, cut or padded to `rank`. The product is never formed."""
    (left, upper), (right, lower) = jnp.linalg.qr(a), jnp.linalg.qr(b.T)
    u, s, vt = jnp.linalg.svd(_product(upper, lower.T), full_matrices=False)
    u, v = _product(left, u[:, :rank]), _product(right, vt[:rank].T) * s[:rank]
    # An SVD leaves each vector's sign open, and rounding would otherwise choose it.
    signs = jnp.sign(jnp.take_along_axis(u, jnp.abs(u).argmax(axis=0)[None], axis=0))
    u, v = (jnp.pad(signs * one, [(0, 0), (0, rank - one.shape[1])]) for one in (u, v))
    return u, v.T

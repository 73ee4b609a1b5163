"""FedEx-LoRA."""

import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Part, single_uploads
from fedjax_sim.core.algorithm import Algorithm, Uploads
from fedjax_sim.core.context import Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.task import LORA_A, LORA_B, Lora, Params


def fedex_lora() -> Algorithm:
    """FedAvg on adapters, and the error of averaging A and B apart goes into the base:

        R = sum(p_i * (A_i - mean A) (B_i - mean B))
        W += server_lr * s * R

    At the default `server_lr` of 1, W + s A B is then exactly the mean of the clients' layers. A
    client may have missed rounds, so each is sent the adapted layers' W whole. The global model has
    them among its buffers, and its adapters alone do not describe it.

    Singhal, Ponkshe and Vepakomma, "FedEx-LoRA: Exact Aggregation for Federated and Efficient
    Fine-Tuning of Foundation Models", ACL 2025.

    >>> fedex_lora().needs_each
    True
    """

    def bases(params: Params, context: Context) -> Params:
        if context.training.server_optimizer != "sgd":
            raise UsageError(
                "fedex_lora is exact for a plain mean, so it takes no server_optimizer."
            )
        # In float32, whatever the base is stored in, since R is small.
        return {k: context.task.frozen[k].astype(float) for k in _lora(context).kernels.values()}

    def add_residuals(frozen: Params, deltas: Uploads, context: Context) -> Params:
        lora, each, mean = _lora(context), single_uploads(deltas), deltas.mean
        p, rate, new = each.weights / deltas.weight, context.hparams["server_lr"], {}
        for layer, name in lora.kernels.items():
            # All clients start from one A and one B, so their changes have the same deviations.
            a, b = (each.messages[k] - mean[k] for k in (f"{layer}/{LORA_A}", f"{layer}/{LORA_B}"))
            residual = jnp.einsum("cir,cro->io", p[:, None, None] * a, b, precision="highest")
            new[name] = frozen[name] + rate * lora.scale * residual.reshape(frozen[name].shape)
        return new

    plain = "its residual is that of a plain mean of whole adapters that share a start"
    part = Part(
        name="fedex_lora",
        forbids=dict.fromkeys(("personal", "start", "delta", "scale", "server_optimizer"), plain),
        freeze=bases,
        refreeze=add_residuals,
        aggregate=lambda deltas, messages, context: deltas.mean,  # which no other rule may replace
        needs_each=True,
    )
    return compose(part)


def _lora(context: Context) -> Lora:
    if context.task.lora is None:
        raise UsageError("fedex_lora needs the adapters that lora_rank adds. Give it one.")
    return context.task.lora

"""Mime."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from fedjax_sim.algos.compose.averaging import compose
from fedjax_sim.algos.compose.part import Local
from fedjax_sim.algos.mimelite import with_server_momentum
from fedjax_sim.core import trees
from fedjax_sim.core.algorithm import Algorithm
from fedjax_sim.core.batch import Gradient
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.task import Model, Params


class Statistics(NamedTuple):
    """The server's state, which it also broadcasts."""

    s: Params
    c: Params  # of the round that is under way


def mime(*, momentum: float | Schedule = 0.9) -> Algorithm:
    """MimeLite with a correction for drift. A first exchange gives c = sum(p_i * G_i), and then

        client:  y -= lr * (g(y) - g(w) + c + momentum * s)
        server:  s = momentum * s + c

    G_i is a client's whole gradient at w. Both g are on one batch, with one dropout mask. The
    default `client_lr` is a fifth of the usual.

    Karimireddy et al., "Breaking the Centralized Barrier for Cross-Device Federated Learning",
    NeurIPS 2021.

    Args:
        momentum: That of the base optimizer, SGD.

    >>> mime().poll is not None
    True
    """
    lite: Any = with_server_momentum("mime", momentum)

    def gradient(gradient_at: Callable[[Model], Gradient], y: Model, local: Local) -> Gradient:
        found, at_w = gradient_at(y), gradient_at(y.updated(local.params)).grads
        moved = {k: g - at_w[k] for k, g in found.grads.items() if k in local.params}
        return found._replace(grads=found.grads | moved)

    def correction(params: Params, local: Local) -> Params:
        return trees.add(local.down.c, trees.scale(local.hparams["momentum"], local.down.s))

    part = replace(
        lite,
        forbids=dict.fromkeys(("loss", "outputs"), "its c is the gradient of the plain loss"),
        init_server=lambda *arguments: Statistics(*[lite.init_server(*arguments)] * 2),
        poll=lambda state, gradients, context: state._replace(c=gradients.mean),
        gradient=gradient,
        correction=correction,
        update=lambda state, *arguments: state._replace(s=lite.update(state.s, *arguments)),
    )
    return compose(part)

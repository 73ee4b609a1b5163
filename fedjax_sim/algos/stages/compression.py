"""Compression of uploads."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import Composed, Payload
from fedjax_sim.algos.stages import stage
from fedjax_sim.algos.stages.codecs import Encoded, Sketch, TopK
from fedjax_sim.core import keys, trees
from fedjax_sim.core.algorithm import Algorithm, Client, Context, Upload
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import check_count, check_number
from fedjax_sim.core.task import Model
from fedjax_sim.core.trees import Tree

_NAME = "compression"
_SMALL_VECTOR = 1024
_MOST_BITS = 16


def compression(
    *,
    rotate: bool = False,
    keep: float | None = None,
    bits: int | None = None,
    top_k: float | None = None,
) -> Algorithm:
    """Each client encodes each array of its update, and the server decodes it before averaging.

    `rotate`, `keep` and `bits` apply in that order, and are unbiased in any combination. `top_k` is
    biased, so a client keeps what it left out and adds that to its next update. Vectors of up to
    1,024 entries, such as biases, travel as they are.

    Konecny et al., "Federated Learning: Strategies for Improving Communication Efficiency",
    arXiv:1610.05492.

    Args:
        rotate: Pads to a power of two, and multiplies by random signs and the Hadamard matrix.
        keep: The share of the entries that is sent, chosen at random and scaled up to match.
        bits: Rounds each entry at random to one of 2^bits levels from the least to the greatest.
        top_k: Instead of those three, the share of the entries that is sent, the largest first.

    >>> compression(rotate=True, keep=0.25, bits=4).name
    'fedavg+compression(rotate=1, keep=0.25, bits=4)'
    """
    for name, share in (("compress_keep", keep), ("compress_top_k", top_k)):
        check_number(name, share, most=1, positive=True)
        if callable(share):
            raise UsageError(f"{name} sets the size of a message, so it cannot be a schedule.")
    check_count("compress_bits", bits, least=1, most=_MOST_BITS)
    if rotate not in (True, False):
        raise UsageError(f"compress_rotate is true or false, not {rotate!r}.")
    if top_k is not None and (rotate or keep or bits):
        raise UsageError(
            "compress_top_k goes with none of compress_rotate, compress_keep and compress_bits: "
            "its error feedback can grow without bound on the noise that those add."
        )
    codec = Sketch(rotate, keep, bits) if top_k is None else TopK(top_k)
    feeds_back = top_k is not None

    def key(client: Client, position: int) -> jax.Array:
        return keys.derive(client.key, _NAME, position)

    def encode(arrays: list[jax.Array], client: Client) -> list[Any]:
        if top_k == 1:  # with every entry sent, positions would only add bytes
            return arrays
        return [
            array if _is_small(array) else codec.encode(array, key(client, position))
            for position, array in enumerate(arrays)
        ]

    def decode(sent: list[Any], client: Client) -> list[jax.Array]:
        return [
            codec.decode(one, key(client, position)) if isinstance(one, Encoded) else one
            for position, one in enumerate(sent)
        ]

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        stage.check_alterable(_NAME, method)
        if feeds_back and not isinstance(method, Composed):
            stage.refuse(_NAME, method, "error feedback is defined only for federated averaging")

        def init_client(model: Model, context: Context) -> Payload:
            state = inner.init_client(model, context)
            trained = jax.eval_shape(method.init_server, model, context).model.params
            shared = {k: v for k, v in trained.items() if k not in state.model.params}
            return _with_residual(state, trees.zeros_like(jax.tree.leaves(shared)))

        def end(carry: Tree, client: Client) -> Upload:
            upload = inner.end(carry, client)
            arrays = stage.update_arrays(upload.message)
            if not arrays:
                stage.refuse(_NAME, method, "it sends no update")
            if all(map(_is_small, arrays)):
                raise UsageError(
                    f"There is nothing to compress: vectors of up to {_SMALL_VECTOR:,} entries "
                    "travel as they are, and this update has no other arrays."
                )
            if feeds_back:
                arrays = trees.add(arrays, client.state.parts[_NAME])
            sent = encode(arrays, client)
            if feeds_back:
                residual = trees.sub(arrays, decode(sent, client))
                upload = upload._replace(state=_with_residual(upload.state, residual))
            return upload._replace(message=stage.with_update_arrays(upload.message, sent))

        def receive(message: Tree, client: Client) -> Tree:
            arrays = decode(stage.update_arrays(message), client)
            return inner.receive(stage.with_update_arrays(message, arrays), client)

        start = init_client if feeds_back else inner.init_client
        return replace(inner, init_client=start, end=end, receive=receive)

    chosen = {"rotate": rotate, "keep": keep, "bits": bits, "top_k": top_k}
    options = ", ".join(f"{name}={float(value):g}" for name, value in chosen.items() if value)
    return stage.staged(stage.Stage(stage.Kind.COMPRESSION, wrap, options))


def _is_small(array: jax.Array) -> bool:
    return jnp.size(array) <= (_SMALL_VECTOR if jnp.ndim(array) < 2 else 0)


def _with_residual(state: Payload, residual: list[jax.Array]) -> Payload:
    return state._replace(parts=state.parts | {_NAME: residual})

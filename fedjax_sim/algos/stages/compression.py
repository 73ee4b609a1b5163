"""Compression of uploads and downloads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_sim.algos.compose.averaging import Composed
from fedjax_sim.algos.compose.hooks import Payload
from fedjax_sim.algos.stages import stage
from fedjax_sim.algos.stages.codecs import Encoded, Sketch, TopK
from fedjax_sim.core import keys, trees
from fedjax_sim.core.algorithm import Algorithm, Aside, Upload
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError
from fedjax_sim.core.settings import check_count, check_number, check_switch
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
    download_bits: int | None = None,
) -> Algorithm:
    """Each client encodes each array of its update, and the server decodes it before averaging.

    `rotate`, `keep` and `bits` apply in that order, and are unbiased in any combination. `top_k` is
    biased, so a client keeps what it left out and adds that to its next update. Vectors of up to
    1,024 entries, such as biases, travel as they are.

    With `download_bits` each client also starts from a rounded copy of the model, drawn anew for
    it. The server adds the updates to its exact one.

    Konecny et al., "Federated Learning: Strategies for Improving Communication Efficiency",
    arXiv:1610.05492; Caldas et al., "Expanding the Reach of Federated Learning by Reducing Client
    Resource Requirements", arXiv:1812.07210.

    Args:
        rotate: Pads to a power of two, and multiplies by random signs and the Hadamard matrix.
        keep: The share of the entries that is sent, chosen at random and scaled up to match.
        bits: Rounds each entry at random to one of 2^bits levels from the least to the greatest.
        top_k: Instead of those three, the share of the entries that is sent, the largest first.
        download_bits: As `bits`, for the parameters that a client downloads. `rotate` applies too.

    >>> compression(rotate=True, keep=0.25, bits=4).name
    'fedavg+compression(rotate=1, keep=0.25, bits=4)'
    """
    for name, share in (("compress_keep", keep), ("compress_top_k", top_k)):
        check_number(name, share, most=1, positive=True)
        if callable(share):
            raise UsageError(f"{name} sets the size of a message, so it cannot be a schedule.")
    check_count("compress_bits", bits, least=1, most=_MOST_BITS)
    check_count("compress_download_bits", download_bits, least=1, most=_MOST_BITS)
    check_switch("compress_rotate", rotate)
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
        compressed = replace(inner, init_client=start, end=end, receive=receive)
        if download_bits is None:
            return compressed
        if not isinstance(method, Composed):
            stage.refuse(_NAME, method, "only federated averaging's downloads can be compressed")
        return _with_small_downloads(compressed, Sketch(rotate, None, download_bits))

    chosen = {"rotate": rotate, "keep": keep, "bits": bits, "top_k": top_k}
    chosen["download_bits"] = download_bits
    options = ", ".join(f"{name}={float(value):g}" for name, value in chosen.items() if value)
    return stage.staged(stage.Stage(stage.Kind.COMPRESSION, wrap, options))


def _with_small_downloads(inner: Algorithm, codec: Sketch) -> Algorithm:
    """The broadcast is then (what is sent, an Aside of what the client decodes it to)."""

    def coded(code: Callable[..., Any], down: Payload, client: Client) -> Payload:
        arrays = [
            one
            if not isinstance(one, Encoded) and _is_small(one)
            else code(one, keys.derive(client.key, "download", position))
            for position, one in enumerate(stage.update_arrays(down))
        ]
        return stage.with_update_arrays(down, arrays)

    def broadcast(server: Tree, client: Client) -> tuple[Payload, Aside]:
        sent = coded(codec.encode, inner.broadcast(server, client), client)
        return sent, Aside(coded(codec.decode, sent, client))

    def begin(carry: Tree, client: Client) -> Tree:
        """Decodes for itself, so that the client is charged for that once."""
        down = coded(codec.decode, client.down[0], client)
        return inner.passes[inner.main].begin(carry, replace(client, down=down))

    decoding = stage.with_client(inner, lambda client: replace(client, down=client.down[1].value))
    passes = list(decoding.passes)
    passes[inner.main] = replace(passes[inner.main], begin=begin)
    return replace(decoding, broadcast=broadcast, passes=tuple(passes))


def _is_small(array: jax.Array) -> bool:
    return jnp.size(array) <= (_SMALL_VECTOR if jnp.ndim(array) < 2 else 0)


def _with_residual(state: Payload, residual: list[jax.Array]) -> Payload:
    return state._replace(parts=state.parts | {_NAME: residual})

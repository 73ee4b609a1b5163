"""Simulated faulty clients."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_sim.algos.compose.averaging import Composed
from fedjax_sim.algos.stages import backdoor, stage
from fedjax_sim.algos.stages.collusion import ATTACKS, colluding
from fedjax_sim.core import jaxprs, keys
from fedjax_sim.core.algorithm import Algorithm, Upload
from fedjax_sim.core.batch import Batch
from fedjax_sim.core.context import Client, Context
from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.hparams import non_negative, zero_to_one
from fedjax_sim.core.passes import Pass
from fedjax_sim.core.schedules import Schedule
from fedjax_sim.core.settings import check_count, check_whole
from fedjax_sim.core.task import Examples, Model
from fedjax_sim.core.trees import Tree

_CORRUPTIONS: dict[str, Callable[[jax.Array, jax.Array, jax.Array], jax.Array]] = {
    "flip": lambda update, scale, key: -scale * update,
    "scale": lambda update, scale, key: scale * update,
    "backdoor": lambda update, scale, key: scale * update,
    "noise": lambda update, scale, key: update + scale * jax.random.normal(key, update.shape),
}
_DEFAULT_SCALES = {"flip": 1.0, "backdoor": 1.0, "ipm": 0.1}


def faults(
    kind: str,
    *,
    fraction: float | Schedule = 0.2,
    scale: float | Schedule | None = None,
    target: int | None = None,
    seed: int = 0,
) -> Algorithm:
    """Makes round(fraction * clients) of the clients faulty, the same ones in every round.

    Each client's rows have the column "faulty", which is 1 or 0.

    Args:
        kind: What a faulty client does. "labels" trains on class C - 1 - y in place of class y.
            Of its update u, "flip" sends -scale * u, "scale" sends scale * u, and "noise" adds
            Gaussian noise with the deviation `scale` to each entry. The other two are made from
            the mean m and the deviation d of the round's honest updates: "alie" sends m + z * d
            (Baruch et al., NeurIPS 2019), and "ipm" sends -scale * m (Xie et al., UAI 2019).
            "backdoor" stamps a pattern on half of each batch and labels those `target`, and sends
            scale * u (Bagdasaryan et al., AISTATS 2020). Evaluation then has "attack_success".
        fraction: The share of all clients that is faulty. A larger share includes a smaller one.
        scale: 1 by default for "flip" and "backdoor". "scale" and "noise" need one, and "labels"
            takes none. For "ipm" it is 0.1 by default. For "alie" it is z, by default the paper's.
        target: The number of the backdoor's class; 0 by default.
        seed: Draws the faulty clients.

    >>> dict(faults("flip", scale=10).hparams)
    {'fault_fraction': 0.2, 'fault_scale': 10}
    """
    check_choice("fault", kind, ("labels", *_CORRUPTIONS, *ATTACKS))
    check_whole("seed", seed)
    check_count("fault_target", target)
    if target is not None and kind != "backdoor":
        raise UsageError("fault_target has no effect without the fault 'backdoor'.")
    if kind == "labels" and scale is not None:
        raise UsageError("fault_scale has no effect on flipped labels.")
    if kind in ("scale", "noise") and scale is None:
        raise UsageError(f"The fault {kind!r} needs a fault_scale.")
    hparams = {"fault_fraction": fraction}
    if scale is None:
        scale = _DEFAULT_SCALES.get(kind)
    if scale is not None:
        hparams["fault_scale"] = scale

    @cache
    def ranks(clients: int) -> np.ndarray:
        return keys.generator(seed, 0, "faults").permutation(clients).astype(np.int32)

    def is_faulty(index: jax.Array, context: Context) -> jax.Array:
        clients = context.population.num_clients
        count = jnp.round(context.hparams["fault_fraction"] * clients)
        return jnp.asarray(ranks(clients))[index] < count

    def if_faulty(client: Client, wrong: jax.Array, right: jax.Array) -> jax.Array:
        # Both are computed on every client, and a sound one must not be slowed by that.
        chosen = jnp.where(is_faulty(client.index, client), wrong.astype(right.dtype), right)
        return jaxprs.uncosted(right, chosen)

    def poison(examples: Examples, classes: int) -> dict[str, jax.Array]:
        if kind == "labels":
            return {"y": classes - 1 - examples.y}
        if (target or 0) >= classes:
            raise UsageError(f"fault_target is {target}, and the classes are 0 to {classes - 1}.")
        return backdoor.poisoned(examples, target or 0)

    def poisoned(pass_: Pass) -> Pass:
        def step(carry: Tree, batch: Batch | Examples, client: Client) -> Tree:
            def changed(examples: Examples) -> Examples:
                wrong = poison(examples, _classes(client))
                return examples.replace(
                    **{k: if_faulty(client, v, examples[k]) for k, v in wrong.items()}
                )

            seen = batch.map(changed) if isinstance(batch, Batch) else changed(batch)
            return pass_.step(carry, seen, client)

        return replace(pass_, step=step)

    def wrap(inner: Algorithm, method: Algorithm) -> Algorithm:
        def corrupted(message: Tree, client: Client) -> Tree:
            if not (arrays := stage.update_arrays(message)):
                stage.refuse("faults", method, "it sends no update")
            corrupt, by = _CORRUPTIONS[kind], client.hparams["fault_scale"]
            bad = (
                corrupt(a, by, keys.derive(client.key, "faults", i)) for i, a in enumerate(arrays)
            )
            sent = [if_faulty(client, *pair) for pair in zip(bad, arrays, strict=True)]
            return stage.with_update_arrays(message, sent)

        def end(carry: Tree, client: Client) -> Upload:
            upload = inner.end(carry, client)
            message = corrupted(upload.message, client) if kind in _CORRUPTIONS else upload.message
            metrics = {**upload.metrics, "faulty": is_faulty(client.index, client)}
            return upload._replace(message=message, metrics=metrics)

        if kind != "labels":
            stage.check_alterable("faults", method)
        marked = replace(inner, end=end)
        if kind in ("labels", "backdoor"):
            marked = replace(marked, passes=tuple(map(poisoned, inner.passes)))
        if kind == "backdoor":

            def init_server(model: Model, context: Context) -> Tree:
                poison(context.sample, _classes(context))  # so that it refuses other data early
                return inner.init_server(model, context)

            metrics = {**inner.metrics, "attack_success": backdoor.success(target or 0)}
            return replace(marked, init_server=init_server, metrics=metrics)
        if kind not in ATTACKS:
            return marked
        if not isinstance(method, Composed):
            stage.refuse("faults", method, "the attack is defined only for federated averaging")
        return colluding(kind, marked, is_faulty)

    checks = {"fault_fraction": zero_to_one, "fault_scale": non_negative}
    position = stage.Kind.COLLUSION if kind in ATTACKS else stage.Kind.FAULTS
    return stage.staged(
        stage.Stage(position, wrap, kind + f", target={target}" * bool(target), hparams, checks)
    )


def _classes(context: Context) -> int:
    task = context.task
    if task.kind not in ("binary", "multiclass"):
        raise UsageError(
            f"Only classes can be flipped or targeted, and this task is {task.kind!r}."
        )

    def outputs(key: jax.Array, sample: Examples) -> jax.Array:
        return task.apply(task.init(key), sample, train=False).outputs

    if task.kind == "binary":
        return 2
    return jax.eval_shape(outputs, context.key, context.sample).shape[-1]
